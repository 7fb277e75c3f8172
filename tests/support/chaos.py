"""Tasks on a fleet whose workers are killed, paused and cut off, and whose services restart.

Each task has effects outside its sandbox that nothing deduplicates, so a repeat would show. It ends
as a branch on a server that wants a password, which one worker lacks.
"""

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
from tests.support.cli import bash, call, say, until
from tests.support.fleet import NO_LOGIN

FAULTS = ("kill", "pause", "postgres", "kill", "temporal", "terminate")
PARTITIONS = ("cut from postgres", "cut from temporal")
_ROUNDS = 3
_PARTITION = 25.0  # seconds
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
        steps += [bash("git commit -qam First --allow-empty")] * (n == 0)
    return [*steps, call("write", path="made/here.txt", content=name), say("Done.")]


def run(fleet, tasks, workers, faults, *, every, pace, seed=0, outage=0, hosts=None):
    """Returns what was counted, once every task has been checked.

    The provider fails for `outage` seconds, from when a third of the tasks are done. With `hosts`,
    each worker has a network of its own, and the faults can be partitions.
    """
    outside, chance = Outside(fleet.redea.stack), random.Random(seed)
    names = [f"task-{number:04}" for number in range(tasks)]
    fleet.serve_git()
    fleet.serve({name: _script(name, outside, pace) for name in names})
    fleet.redea.model.log_bodies = False

    def start(**options):
        host = hosts and hosts.add()
        worker = fleet.worker(*outside.allowed, through=host.enter if host else (), **options)
        worker.host = host
        return worker

    alive = [start() for _ in range(workers)]
    start(env=NO_LOGIN)
    fleet.submit(*names, flags=["--batch", "chaos", "--push"])
    began, tally = time.monotonic(), Counter()
    waiting = fleet.redea.spawn("wait", "--batch", "chaos")
    printed = []
    reader = threading.Thread(target=lambda: printed.extend(waiting.stdout))
    reader.start()
    until(lambda: outside.hits)
    for fault in faults:
        reader.join(every * chance.uniform(0.5, 1.5))
        if not reader.is_alive():
            break
        if outage and len(outside.hits) >= tasks * _ROUNDS / 3:
            fleet.redea.model.outage = 529
            _later(outage, setattr, fleet.redea.model, "outage", None)
            outage = 0
        tally[fault] += 1
        _inflict(fleet, fault, alive, chance, start)
    assert waiting.wait(240) == 0, (
        [x for x in printed if " done " not in x],
        waiting.stderr.read(),
    )
    tally["seconds"] = round(time.monotonic() - began)
    tally["refused requests"] = sum(x.status == 529 for x in fleet.redea.model.requests)
    for name in names:
        tally.update(_check(fleet, name, outside.hits))
    fleet.assert_healthy()
    return tally


def _later(seconds, action, *arguments):
    timer = threading.Timer(seconds, action, arguments)
    timer.daemon = True
    timer.start()


def _inflict(fleet, fault, alive, chance, start):
    if fault in ("postgres", "temporal"):
        service = getattr(fleet, fault)
        service.stop(signal.SIGQUIT if fault == "postgres" else signal.SIGKILL)
        time.sleep(1)
        service.start()
        return
    alive[:] = [worker for worker in alive if worker.poll() is None]
    victim = chance.choice(alive)
    if fault in PARTITIONS:
        with victim.host.cut_off(getattr(fleet, fault.split()[-1]).port):
            time.sleep(_PARTITION)
    elif fault == "pause":
        victim.send_signal(signal.SIGSTOP)
        _later(_PAUSE, victim.send_signal, signal.SIGCONT)
    else:
        victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        alive.remove(victim)
        alive.append(start())


def _check(fleet, name, hits):
    """The diff and the branch hold every edit, and the line of each command that has finished."""
    results = fleet.events(name, "tool_result")
    commands = [result["status"] for result in results if result["name"] == "bash"]
    assert len(commands) == _ROUNDS + 1 and set(commands) <= {"ok", "unknown"}, (name, results)
    has_committed = commands.pop(1) == "ok"
    assert all(r["status"] == "ok" for r in results if r["name"] != "bash"), (name, results)
    for n, status in enumerate(commands):
        assert hits[f"{name}/{n}"] in ([1] if status == "ok" else [0, 1]), (name, n)
    world = Services(fleet.store, find_paths(fleet.redea.env), {})
    patch, warnings, _ = astuple(fleet.call(patch_of(world, name, redacted=True)))
    lines = "".join(f"{n}\n" for n, status in enumerate(commands) if status == "ok")
    subjects = fleet.git("log", "--format=%s", f"redea/{name}", cwd=fleet.origin).splitlines()
    assert subjects in [[name, *["First"] * n, "A change"] for n in (has_committed, 1)], name
    assert not warnings and fleet.pushes(name) == 1, name
    assert (
        fleet.patched(patch.decode())
        == fleet.branch(name)
        == {
            ".gitignore": "build/\n",
            "notes.txt": "".join(f"{name} {n}\n" for n in range(_ROUNDS)) + "first\n",
            "made/here.txt": name,
            **({"shell.txt": lines} if lines else {}),
        }
    ), name
    return {
        "tasks": 1,
        "effects": sum(hits[f"{name}/{n}"] for n in range(_ROUNDS)),
        "unknown": commands.count("unknown"),
        "moves": sum(bool(run["crashed_at"]) for run in fleet.events(name, "run_started")),
        "handed back": bool(fleet.events(name, "handed_back")),
        "pushes resumed": len(fleet.events(name, "push_started")) - 1,
    }
