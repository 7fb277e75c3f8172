"""Tasks on a fleet whose workers are killed and paused, and whose services restart.

Each task has effects outside its sandbox that nothing deduplicates, so a repeat would show.
"""

import itertools
import random
import signal
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from msgspec.structs import astuple

from redea.config.paths import find_paths
from redea.engine.history.patches import patch_of
from redea.engine.services import Services
from tests.support.cli import bash, call, say

FAULTS = ("kill", "pause", "postgres", "kill", "temporal", "terminate")
_ROUNDS = 3
_PAUSE = 12.0  # long enough for the paused worker's sessions to be taken


class Outside(ThreadingHTTPServer):
    """Counts the requests for each path. Those for /hold/… are answered once `released` is set."""

    def __init__(self, stack):
        self.hits, self.released, lock = Counter(), threading.Event(), threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):
                with lock:
                    self.hits[handler.path[1:]] += 1
                if handler.path.startswith("/hold/"):
                    self.released.wait()
                handler.send_response(204)
                handler.end_headers()

            def log_message(handler, *words):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.allowed = ["--set", f"network.allow={self.address}"]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        for step in (self.server_close, self.shutdown, self.released.set):
            stack.callback(step)

    def handle_error(self, *request):
        pass  # a client was killed

    def touch(self, path):
        return f"curl -fsS --noproxy '' http://{self.address}/{path}"


def _script(name, outside, pace):
    steps = [call("read", path="notes.txt")]
    for n in range(_ROUNDS):
        steps += [
            bash(f"{outside.touch(f'{name}/{n}')} && sleep {pace} && echo {n} >> shell.txt"),
            call("edit", path="notes.txt", old="first", new=f"{name} {n}\nfirst"),
        ]
    return [*steps, call("write", path="made/here.txt", content=name), say("Done.")]


def run(fleet, tasks, workers, faults, *, every, pace, seed=0):
    """Returns what was counted, once every task has been checked."""
    outside, chance = Outside(fleet.redea.stack), random.Random(seed)
    names = [f"task-{number:04}" for number in range(tasks)]
    fleet.serve({name: _script(name, outside, pace) for name in names})
    fleet.redea.model.log_bodies = False
    alive = [fleet.worker(*outside.allowed) for _ in range(workers)]
    fleet.submit(*names)
    began, tally = time.monotonic(), Counter()
    waiting = fleet.redea.spawn("wait", *names)
    printed = []
    reader = threading.Thread(target=lambda: printed.extend(waiting.stdout))
    reader.start()
    fleet.await_event(names[0], "tool_result")
    for fault in itertools.cycle(FAULTS) if faults is None else faults:
        reader.join(every * chance.uniform(0.5, 1.5))
        if not reader.is_alive():
            break
        tally[fault] += 1
        _inflict(fleet, fault, alive, chance, outside.allowed)
    assert waiting.wait(240) == 0, (
        [x for x in printed if " done " not in x],
        waiting.stderr.read(),
    )
    tally["seconds"] = round(time.monotonic() - began)
    for name in names:
        tally.update(_check(fleet, name, outside.hits))
    fleet.assert_healthy()
    return tally


def _inflict(fleet, fault, alive, chance, flags):
    if fault in ("postgres", "temporal"):
        service = getattr(fleet, fault)
        service.stop(signal.SIGQUIT if fault == "postgres" else signal.SIGKILL)
        time.sleep(1)
        service.start()
        return
    alive[:] = [worker for worker in alive if worker.poll() is None]
    victim = chance.choice(alive)
    if fault == "pause":
        victim.send_signal(signal.SIGSTOP)
        waking = threading.Timer(_PAUSE, victim.send_signal, [signal.SIGCONT])
        waking.daemon = True
        waking.start()
    else:
        victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        alive.remove(victim)
        alive.append(fleet.worker(*flags))


def _check(fleet, name, hits):
    """The diff holds every edit, and the line of each command that is known to have finished."""
    results = fleet.events(name, "tool_result")
    commands = [result["status"] for result in results if result["name"] == "bash"]
    assert len(commands) == _ROUNDS and set(commands) <= {"ok", "unknown"}, (name, results)
    assert all(r["status"] == "ok" for r in results if r["name"] != "bash"), (name, results)
    for n, status in enumerate(commands):
        assert hits[f"{name}/{n}"] in ([1] if status == "ok" else [0, 1]), (name, n)
    world = Services(fleet.store, find_paths(fleet.redea.env), {})
    patch, warnings, _ = astuple(fleet.call(patch_of(world, name, redacted=True)))
    lines = "".join(f"{n}\n" for n, status in enumerate(commands) if status == "ok")
    assert not warnings and fleet.patched(patch.decode()) == {
        ".gitignore": "build/\n",
        "notes.txt": "".join(f"{name} {n}\n" for n in range(_ROUNDS)) + "first\n",
        "made/here.txt": name,
        **({"shell.txt": lines} if lines else {}),
    }, name
    return {
        "tasks": 1,
        "effects": sum(hits[f"{name}/{n}"] for n in range(_ROUNDS)),
        "unknown": commands.count("unknown"),
        "moves": len(fleet.events(name, "placed")) - 1,
    }
