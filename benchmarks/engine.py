"""What the harness costs, against a scripted model: python -m benchmarks.engine [CHECK ...]

The sandbox, the synced journal and file recording are all on. Run it on a quiet Linux machine.
"""

import compileall
import contextlib
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import redea as package
from benchmarks.recording import plant
from tests.support.cli import REDEA, Redea, bash, call, say, together, until

FLOOR = Path(__file__).with_name("floor.py")
VAST = ("--set", "context.window=10000000")


@contextlib.contextmanager
def trial():
    with tempfile.TemporaryDirectory() as root, (redea := Redea(Path(root))).stack:
        yield redea


def memory(pid):
    """The resident megabytes of a process and all below it."""
    total = 0.0
    with contextlib.suppress(OSError, IndexError):
        total = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6
        own = Path(f"/proc/{pid}/statm").read_text().split()[0]
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                # Between vfork and exec, a child shows its parent's very pages.
                if Path(f"/proc/{child}/statm").read_text().split()[0] != own:
                    total += memory(child)
    return total


def measure(redea, script, *flags, floor=False, verb=("run",)):
    """Seconds to the first request, milliseconds for each step, and megabytes over time."""
    model = redea.serve(script)
    redea.model.log_bodies = False
    command = [*REDEA, *verb, *model, *flags, "Do the task."]
    if floor:
        command = [sys.executable, FLOOR, redea.model.url, redea.root / "floor.db"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    began, sizes = time.time(), [0.0]
    with subprocess.Popen(command, cwd=redea.workspace, env=redea.env, **quiet) as process:
        while process.poll() is None:
            time.sleep(0.05)
            if redea.model.requests:
                sizes.append(memory(process.pid))
    assert process.returncode == 0
    steps = [1000 * (b.received - a.finished) for a, b in pairwise(redea.turns)]
    return redea.turns[0].received - began, steps, sizes


def launches(ways):
    """Turn by turn, so that all meet the same moods of the machine. The last is the yardstick."""
    rounds = [[way([say("Done.")])[0] for way in ways.values()] for _ in range(21)][1:]
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        ratio = statistics.median(took / row[-1] for took, row in zip(times, rounds, strict=True))
        print(
            f"{name}: median {statistics.median(times):.3f} s, best {min(times):.3f}, x{ratio:.2f}"
        )


def echoes(count):
    return [bash("echo step {i}") | {"repeat": count}, say("Done.")]


def launch():
    with trial() as redea:
        ours = partial(measure, redea)
        launches({"launch, redea": ours, "launch, floor": partial(ours, floor=True)})


def steps():
    for name, floor in (("redea", False), ("floor", True)) * 2:
        with trial() as redea:
            _, times, sizes = measure(redea, echoes(300), floor=floor)
        first, last = statistics.median(times[:20]), statistics.median(times[-20:])
        print(
            f"step, {name}: {first:.1f} ms at first, {last:.1f} ms at 300; peak {max(sizes):.0f} MB"
        )


def late_steps():
    """Nothing is compacted, so step 3,000 sends all before it. The scripted model takes minutes."""
    for name, floor in (("redea", False), ("floor", True)):
        with trial() as redea:
            _, times, sizes = measure(redea, echoes(3000), *VAST, floor=floor)
        first, last = statistics.median(times[:100]), statistics.median(times[-100:])
        print(
            f"step, {name}: {first:.1f} ms at first, {last:.1f} ms at 3,000 "
            f"(x{last / first:.2f}); peak {max(sizes):.0f} MB"
        )


def resume():
    with trial() as redea:
        measure(redea, echoes(300), "--session", "s")
        again = partial(measure, redea, verb=("resume", "s"))
        launches({"resume after 300 steps": again, "a new session": partial(measure, redea)})


def history():
    """Both sessions have been compacted many times, and end with one more compaction."""
    reads = together(*(call("read", path=f"absent-{{i}}-{n}") for n in range(50)))
    with trial() as long, trial() as short:
        ways = {}
        for redea, replies in ((long, 1000), (short, 20)):
            script = [reads | {"repeat": replies}, say("Done.")]
            measure(redea, script, "--session", "s", "--set", "context.window=40000")
            redea("compact", "s")
            again = partial(measure, redea, verb=("resume", "s"))
            events = redea.events()[-1]["seq"]
            again([say("Done.")])
            sent = redea.turns[0].prompt_bytes
            ways[f"resume after {events:,} events, sending {sent:,} bytes"] = again
        launches(ways)


def repository():
    """After a first session, which stores the files. The model answers at once."""
    with trial() as large, trial() as empty:
        plant(large.workspace, 50_000)
        trials = {"50,000 files": large, "no files": empty}
        for name, redea in trials.items():
            subprocess.run(["git", "init", "-q", redea.workspace], check=True)
            print(f"first call ever, {name}: {measure(redea, echoes(1))[1][0] / 1000:.2f} s")
        launches({f"launch, {name}": partial(measure, redea) for name, redea in trials.items()})
        for name, redea in [*trials.items()] * 3:
            _, times, sizes = measure(redea, echoes(100))
            print(
                f"step, {name}: {times[0]:.0f} ms for the first, then "
                f"{statistics.median(times):.1f} ms; peak {max(sizes):.0f} MB"
            )


def growth():
    with trial() as redea:
        script = [bash("seq {i} 200 20000") | {"repeat": 5000}, say("Done.")]
        _, times, sizes = measure(redea, script, "--set", "context.window=20000")
        stored = sum(path.stat().st_size for path in redea.home.glob("journal.db*"))
    for fifth in range(5):
        step = statistics.median(times[fifth * 1000 :][:1000])
        size = max(sizes[fifth * len(sizes) // 5 : (fifth + 1) * len(sizes) // 5])
        print(f"steps {fifth * 1000 + 1} to {fifth * 1000 + 1000}: {step:.1f} ms, {size:.0f} MB")
    print(f"store: {stored / 5000:,.0f} bytes a step")


def flood():
    with trial() as redea:
        _, times, sizes = measure(redea, [bash("yes output | head -c 500000000"), say("Done.")])
    print(f"500 MB of output: {times[0] / 1000:.1f} s, peak {max(sizes):.0f} MB")


def interrupts():
    tree = bash("for i in $(seq 20); do setsid sleep 300 & done; touch ready; wait")
    stream = say("word " * 100) | {"fault": {"cut_after": 8, "hang": True}}
    for name, step in (("a tree of 20 processes", tree), ("a stream", stream)):
        times = []
        for _ in range(10):
            with trial() as redea:
                process = redea.start([step])
                until(
                    lambda r=redea: (
                        (r.workspace / "ready").exists() or any(x.error for x in r.model.requests)
                    )
                )
                time.sleep(0.1)
                sent = time.time()
                process.send_signal(signal.SIGINT)
                process.wait()
                times.append(1000 * (redea.events("run_ended")[0]["time"] - sent))
        print(f"stopping {name}: median {statistics.median(times):.0f} ms, worst {max(times):.0f}")


def imports():
    for use in ("", "redea.tool"):
        code = f"from time import time; t = time(); import redea; {use or 0}; print(time() - t)"
        times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
        print(f"import redea{use and f', and use {use}'}: {1000 * statistics.median(times):.0f} ms")


if __name__ == "__main__":
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)  # as an installer does
    every = launch, steps, late_steps, resume, history, repository, growth, flood, interrupts
    checks = {check.__name__: check for check in (*every, imports)}
    for name in sys.argv[1:] or checks:
        checks[name]()
