"""How quick the terminal is, on a pseudo-terminal: python -m benchmarks.terminal [CHECK ...]

The model is scripted. Times are those at which bytes reach the terminal, and leave out the time
that it takes to paint them. Run it on a quiet Linux machine.
"""

import compileall
import contextlib
import os
import select
import statistics
import sys
import time
from pathlib import Path

import redea as package
from benchmarks.engine import memory, trial
from tests.support.cli import bash, say
from tests.support.scripted_model import BYTES_PER_TOKEN, CHUNK_CHARS
from tests.support.terminal import Terminal

SECTION = (
    "## Part\n\nSome **bold** words, `code` and plain prose that goes on for a while. "
    + "More. " * 40
) + '\n\n- One item\n- Another\n\n```python\ndef f(x):\n    return f"{x}!"  # why\n```\n\n'
FRAME = b"\x1b[?2026l"


@contextlib.contextmanager
def started(script, *more):
    with trial() as redea:
        flags = [*redea.serve(script), "--set", "context.window=10000000", *more]
        redea.model.log_bodies = False
        began = time.perf_counter()
        terminal = Terminal(flags, redea.workspace, redea.env, 100, 40)
        redea.stack.callback(terminal.close)
        wait_for(terminal, "auto mode")
        terminal.ready = time.perf_counter() - began
        yield terminal


def take(terminal, seconds):
    """Without the emulator, which is slower than what is measured."""
    ready = select.select([terminal.master], [], [], seconds)[0]
    return os.read(terminal.master, 1 << 16) if ready else b""


def wait_for(terminal, text):
    seen, deadline = b"", time.monotonic() + 30
    while text.encode() not in seen[-(1 << 17) :]:
        assert time.monotonic() < deadline, f"{text} never came"
        seen += take(terminal, 1)
    return seen


def drain(terminal, seconds):
    seen, end = b"", time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        seen += take(terminal, left)
    return seen


def ask(terminal):
    terminal.press("Go.")
    drain(terminal, 0.1)
    terminal.press("\r")


def cpu(terminal):
    tasks = Path(f"/proc/{terminal.process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in tasks) / 1e9


def paced(text, tokens_a_second):
    return {"text": text, "chunk_delay": CHUNK_CHARS / BYTES_PER_TOKEN / tokens_a_second}


def ready():
    times, work = [], []
    for _ in range(15):
        with started([]) as terminal:
            times.append(terminal.ready)
            work.append(cpu(terminal))
    print(
        f"Ready for input: median {statistics.median(times):.3f} s, worst {max(times):.3f} s, "
        f"with a median of {statistics.median(work):.3f} s of CPU"
    )


def echo():
    text, delays = f"BEGIN\n\n{SECTION * 55}FINISH\n", []
    with started([paced(text, 1100)]) as terminal:
        ask(terminal)
        wait_for(terminal, "BEGIN")
        began, seen = time.perf_counter(), b""
        while b"FINISH" not in seen:
            key, pressed = chr(0x4E00 + len(delays)), time.perf_counter()
            terminal.press(key)
            seen = wait_for(terminal, key)
            delays.append((time.perf_counter() - pressed) * 1000)
            seen += drain(terminal, 0.037)
        rate = len(text) / BYTES_PER_TOKEN / (time.perf_counter() - began)
    cuts = statistics.quantiles(delays, n=100, method="inclusive")
    print(
        f"Echo of {len(delays)} keys at {rate:,.0f} tokens a second: median {cuts[49]:.1f} ms, "
        f"95th percentile {cuts[94]:.1f} ms, worst {max(delays):.1f} ms"
    )


def frames():
    """All of the process's CPU time, the engine's included, for each frame."""
    texts = {"Markdown": SECTION * 280, "one paragraph": "Plain words go on. " * 5600}
    for name, body in texts.items():
        early, late = body[: len(body) // 10], body[: len(body) * 7 // 10]
        text = f"{early} MARK0 {early} MARK1 {late} MARK2 {early} MARK3 {early[:2000]}"
        with started([paced(text, 6000)]) as terminal:
            ask(terminal)
            marks = [(wait_for(terminal, f"MARK{n}").count(FRAME), cpu(terminal)) for n in range(4)]
        first, last = ((marks[n][1] - marks[n - 1][1]) / marks[n][0] * 1000 for n in (1, 3))
        print(
            f"CPU a frame in a reply of {len(text) // 1000} KB, {name}: "
            f"{first:.1f} ms near its start, {last:.1f} ms at its end"
        )
    with (
        started([say(f"{SECTION}FINISH")]) as short,
        started([say(f"{SECTION * 400}FINISH")]) as long,
    ):
        for terminal in (short, long):
            ask(terminal)
            wait_for(terminal, "FINISH")
            drain(terminal, 0.5)
        # Turn by turn, so that both meet the same moods of the machine.
        rounds = [(key_cost(short), key_cost(long)) for _ in range(15)]
    first, last = map(statistics.median, zip(*rounds, strict=True))
    print(f"CPU a frame after 14 and 5,600 rows: {first:.1f} ms, {last:.1f} ms")


def key_cost(terminal):
    before = cpu(terminal)
    for _ in range(20):
        terminal.press("x\x7f")
        wait_for(terminal, FRAME.decode())
    return (cpu(terminal) - before) / 20 * 1000


def wakings(pid):
    """How often the threads of a process and of all below it have been given a core."""
    total = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        total += int((task / "schedstat").read_text().split()[2])
        total += sum(map(wakings, (task / "children").read_text().split()))
    return total


def idle():
    script = [bash("true"), say("FINISH"), bash("date")]
    with started(script, "--set", "policy.ask=date") as terminal:
        pid = terminal.process.pid
        for when in ("before the first prompt", "after a run", "at an approval"):
            drain(terminal, 2)
            before, woken, written = cpu(terminal), wakings(pid), len(drain(terminal, 10))
            share, woken = (cpu(terminal) - before) / 10, wakings(pid) - woken
            print(
                f"Idle for 10 s {when}: {share:.3%} of a core, woken {woken} times, "
                f"{written} bytes drawn, {memory(pid):.0f} MB"
            )
            ask(terminal)
            drain(terminal, 1)


CHECKS = {check.__name__: check for check in (ready, echo, frames, idle)}

if __name__ == "__main__":
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    for name in sys.argv[1:] or CHECKS:
        CHECKS[name]()
