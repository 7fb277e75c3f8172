"""The stub's life: read the plan, enter the box, answer calls, and take everything down with it."""

from __future__ import annotations

import marshal
import os
import sys

from redea.sandbox.stub import files, tree, wire
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.jobs import Jobs
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.relay import Relay
from redea.sandbox.stub.worker import Worker, attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any
else:
    import _signal as signal
if tree.LINUX:
    from redea.sandbox.stub import linux

FILE_CALLS: dict[str, Callable[..., object]] = {
    "look": files.look,
    "lines": files.lines,
    "write": files.write,
    "remove": files.remove,
}


class Stub:
    def __init__(self, loop: Loop, plan: dict[str, Any], box: Confinement) -> None:
        self.loop, self.plan, self.box = loop, plan, box
        self.inbox = bytearray()
        self.workers: dict[int, Worker] = {}
        self.env = environment(plan, open_doors(loop, plan, box))
        self.jobs = Jobs(loop, box, self.which("bash") or "/bin/sh", self.env)
        self.alarm, ring = os.pipe()
        os.set_blocking(ring, False)
        signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The first process of a namespace is deaf to signals that it does not handle.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL if os.getpid() == 1 else lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        loop.readers[self.alarm] = self.on_signal
        loop.readers[loop.source] = self.on_host

    def which(self, program: str) -> str | None:
        for folder in self.env.get("PATH", "").split(":"):
            path = f"{folder}/{program}"
            if folder.startswith("/") and os.access(path, os.X_OK) and os.path.isfile(path):
                return path
        return None

    def probe(self) -> dict[str, object]:
        if not os.path.isdir(self.plan["workspace"]):
            raise wire.Failure("start", "", f"it has no folder {self.plan['workspace']}")
        system = os.uname()
        return {
            "system": f"{distribution() or system.sysname} {system.machine}",
            "shell": self.jobs.shell,
            "programs": [name for name in self.plan["programs"] if self.which(name)],
            "gaps": self.box.gaps,
        }

    def on_signal(self) -> None:
        if set(os.read(self.alarm, 4096)) - {signal.SIGCHLD}:
            raise SystemExit
        self.jobs.on_child()

    def on_host(self) -> None:
        try:
            data = os.read(self.loop.source, 1 << 17)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise SystemExit
        self.inbox += data
        while len(self.inbox) >= wire.HEADER:
            size, kind, number = wire.parse(self.inbox[: wire.HEADER])
            if len(self.inbox) < wire.HEADER + size:
                return
            payload = bytes(self.inbox[wire.HEADER : wire.HEADER + size])
            del self.inbox[: wire.HEADER + size]
            self.on_frame(kind, number, payload)

    def on_frame(self, kind: int, number: int, payload: bytes) -> None:
        stream = self.loop.streams.get(number)
        if kind == wire.CALL:
            self.call(number, *marshal.loads(payload))
        elif kind == wire.PING:
            self.loop.send(wire.PING, 0)
        elif kind == wire.DROP and number in self.workers:
            self.workers.pop(number).cancel()
        elif kind == wire.DROP and number < wire.CONNECTIONS:
            self.jobs.kill(number)
        elif stream is None:
            return
        elif kind == wire.DROP:
            stream.drop()
        elif kind == wire.CREDIT:
            stream.grant(marshal.loads(payload))
        else:
            stream.take(payload, end=kind == wire.END)

    def call(self, number: int, name: str, arguments: dict[str, Any]) -> None:
        path = arguments.get("path", "")
        action = self.searcher() if name == "search" else FILE_CALLS.get(name, files.look)

        def work() -> object:
            if name == "spawn":
                self.jobs.spawn(number, arguments)
                return None
            if name == "resolve":
                return files.resolve(path)
            return self.box.run(action, self.plan["zones"], **arguments)

        if name == "search" or (name in FILE_CALLS and files.is_large(path)):
            self.workers = {key: one for key, one in self.workers.items() if one.source >= 0}
            try:
                worker = Worker(self.loop, number, work, path)
            except OSError as error:
                self.loop.send(wire.FAIL, number, wire.pack(("file", path, error.strerror)))
                return
            if name not in ("write", "remove"):  # a change is never cut short
                self.workers[number] = worker
        else:
            kind, payload = attempt(work, path)
            self.loop.send(kind, number, payload)

    def searcher(self) -> Callable[..., object]:
        """Imported here and not in the worker, so that only the first search pays for it."""
        from redea.sandbox.stub.search import search

        return lambda areas, **query: search(areas, self.which("rg"), **query)


def open_doors(loop: Loop, plan: dict[str, Any], box: Confinement) -> int:
    """Return the proxy's port, or 0 if there is none."""
    if not plan["proxied"] or "network" in box.gaps:
        return 0
    for port in plan["forwarded"]:
        box.forward(loop, port)
    return Relay(loop, box.socket(), 0, 0).port


def environment(plan: dict[str, Any], port: int) -> dict[str, str]:
    """The host builds it, except in a container or on another machine, which has its own."""
    own = os.environ.items() if plan["tier"] == "command" else ()
    env = {name: value for name, value in own if name not in plan["unset"]}
    env.update(plan["env"])
    if port:
        env.update({name: value.format(port=port) for name, value in plan["proxied"].items()})
    return env


def distribution() -> str:
    try:
        with open("/etc/os-release", "rb") as file:
            named = [line for line in file if line.startswith(b"PRETTY_NAME=")]
    except OSError:
        return ""
    return named[0][12:].strip(b"\"'\n").decode(errors="replace")[:80] if named else ""


def confinement(plan: dict[str, Any]) -> Confinement:
    if plan["tier"] == "namespaces":
        from redea.sandbox.stub.namespaces import Namespaces

        return Namespaces(plan)
    if plan["tier"] == "landlock":
        from redea.sandbox.stub.landlock import Landlock

        return Landlock(plan)
    return Confinement(plan)


def start(loop: Loop, plan: dict[str, Any], box: Confinement) -> Stub:
    if plan["restarted"]:
        tree.sweep(plan["box"])
    try:
        if tree.LINUX:
            if plan["namespace"]:
                linux.join(plan["namespace"])
            linux.supervise()
        box.enter(loop)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise wire.Failure("start", "", cause) from None
    box.strays()
    tree.mark(plan["box"], tree.NOBODY)
    return Stub(loop, plan, box)


def main() -> None:
    size = int.from_bytes(sys.stdin.buffer.read(4), "big")
    plan = marshal.loads(sys.stdin.buffer.read(size))
    loop, box, stub = Loop(), confinement(plan), None
    try:
        stub = start(loop, plan, box)
        loop.send(wire.REPLY, 0, wire.pack(stub.probe()))
        while True:
            loop.turn()
    except wire.Failure as failure:
        loop.send(wire.FAIL, 0, wire.pack(failure.args))
        loop.flush()
    except SystemExit:
        pass
    finally:
        if stub:
            stub.jobs.close()
    os._exit(0)
