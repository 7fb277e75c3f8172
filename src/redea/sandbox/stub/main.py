"""The stub's entry point. It reads the plan, confines itself, and answers calls until the end."""

from __future__ import annotations

import marshal
import os
import sys

from redea.sandbox.stub import files, tree, wire, zones
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.jobs import Jobs
from redea.sandbox.stub.loop import Loop, Relay
from redea.sandbox.stub.outputs import Outputs
from redea.sandbox.stub.ports import Ports
from redea.sandbox.stub.workers import Worker, make_reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any
else:
    import _signal as signal
if tree.LINUX:
    from redea.sandbox.stub import linux
else:
    from redea.sandbox.stub import darwin

FILE_CALLS: dict[str, Callable[..., object]] = {
    "look": files.look,
    "lines": files.lines,
    "write": files.write,
    "remove": files.remove,
}
WALKS = ("search", "fingerprints")  # calls that visit whole trees


def main() -> None:
    size = int.from_bytes(sys.stdin.buffer.read(4), "big")
    plan = marshal.loads(sys.stdin.buffer.read(size))
    loop, confinement, stub = Loop(), make_confinement(plan), None
    try:
        stub = start(loop, plan, confinement)
        loop.send(wire.REPLY, 0, wire.pack(stub.probe()))
        while True:
            loop.run_once()
    except wire.Failure as failure:
        loop.send(wire.FAIL, 0, wire.pack_failure(*failure.args))
        loop.flush()
    except SystemExit:
        pass
    finally:
        if stub:
            stub.jobs.close()
            stub.outputs.remove()
    os._exit(0)


def make_confinement(plan: dict[str, Any]) -> Confinement:
    # Each stub imports only the one that it uses.
    if plan["confinement"] == "namespaces":
        from redea.sandbox.stub.namespaces import Namespaces

        return Namespaces(plan)
    if plan["confinement"] == "landlock":
        from redea.sandbox.stub.landlock import Landlock

        return Landlock(plan)
    if plan["confinement"] == "seatbelt":
        from redea.sandbox.stub.seatbelt import Seatbelt

        return Seatbelt(plan)
    return Confinement(plan)


def start(loop: Loop, plan: dict[str, Any], confinement: Confinement) -> Stub:
    """Confine this process, and return the stub that answers calls."""
    if plan["restarted"]:
        tree.kill_marked(plan["sandbox_id"])
    try:
        if tree.LINUX:
            if plan["namespace"]:
                linux.join_namespaces(plan["namespace"])
            linux.become_supervisor()
        else:
            darwin.allow_more_files()
        confinement.enter(loop)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise wire.Failure("start", "", cause) from None
    confinement.new_in_home()  # what is there already is not a command's doing
    tree.mark(plan["sandbox_id"], tree.NO_JOB)
    return Stub(loop, plan, confinement)


class Stub:
    """Reads the host's frames and carries them out."""

    def __init__(self, loop: Loop, plan: dict[str, Any], confinement: Confinement) -> None:
        self.loop, self.plan, self.confinement = loop, plan, confinement
        self.inbox = bytearray()
        self.workers: dict[int, Worker] = {}
        self.env = environment(plan, start_relays(loop, plan, confinement))
        self.jobs = Jobs(loop, confinement, self.which("bash") or "/bin/sh", self.env)
        self.outputs, self.ports = Outputs(self.env, plan), Ports(self.jobs)
        self.configure(plan["resolvable"], plan["published"], {})
        self.quick_calls: dict[str, Callable[..., object]] = {
            "configure": self.configure,
            "connect": self.ports.connect,
            "resolve": files.resolve,
            "untouched": self.untouched,
            "signal": lambda job, name: self.jobs.signal(job, getattr(signal, name)),
            "save_output": lambda **file: confinement.run(self.outputs.save, **file),
        }
        self.signal_pipe, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # As the first process of a namespace, it cannot be sent signals that it does not handle.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL if os.getpid() == 1 else lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        loop.readers[self.signal_pipe] = self.on_signal
        loop.readers[loop.source] = self.on_input

    def configure(self, resolvable: list[str], published: list[int], env: dict[str, str]) -> None:
        """Take the settings that can change while commands run."""
        self.env.update(env)
        self.confinement.publish(published)
        if self.confinement.supervisor:
            self.confinement.supervisor.direct.resolvable = resolvable

    def which(self, program: str) -> str | None:
        for folder in self.env.get("PATH", "").split(":"):
            path = f"{folder}/{program}"
            if folder.startswith("/") and os.access(path, os.X_OK) and os.path.isfile(path):
                return path
        return None

    def probe(self) -> dict[str, object]:
        """Return the reply to the plan, with the fields of the host's `Hello`."""
        if not os.path.isdir(self.plan["workspace"]):
            raise wire.Failure("start", "", f"it has no folder {self.plan['workspace']}")
        system = os.uname()
        return {
            "system": f"{distribution() or system.sysname} {system.machine}",
            "shell": self.jobs.shell,
            "programs": [name for name in self.plan["programs"] if self.which(name)],
            "outputs": self.outputs.folder,
            "gaps": self.confinement.gaps,
            "supervised": self.confinement.sees_files,
        }

    def on_signal(self) -> None:
        """Reap children on SIGCHLD, and exit on any other signal."""
        if set(os.read(self.signal_pipe, 4096)) - {signal.SIGCHLD}:
            raise SystemExit
        self.jobs.on_child()

    def on_input(self) -> None:
        try:
            data = os.read(self.loop.source, 1 << 17)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise SystemExit
        self.inbox += data
        while len(self.inbox) >= wire.HEADER_SIZE:
            size, kind, number = wire.parse_header(self.inbox[: wire.HEADER_SIZE])
            if len(self.inbox) < wire.HEADER_SIZE + size:
                return
            payload = bytes(self.inbox[wire.HEADER_SIZE : wire.HEADER_SIZE + size])
            del self.inbox[: wire.HEADER_SIZE + size]
            self.on_frame(kind, number, payload)

    def on_frame(self, kind: int, number: int, payload: bytes) -> None:
        stream = self.loop.streams.get(number)
        if kind == wire.CALL:
            self.call(number, *marshal.loads(payload))
        elif kind == wire.PING:
            self.loop.send(wire.PING, 0)
        elif kind == wire.TOUCH and self.confinement.supervisor:
            self.confinement.supervisor.on_answer(number, marshal.loads(payload))
        elif kind == wire.DROP and number in self.workers:
            self.workers.pop(number).cancel()
        elif kind == wire.DROP and number < wire.FIRST_CONNECTION:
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
        """Answer a call at once or, if it may be slow, from a worker."""
        path = arguments.get("path", "")
        work = self.work_for(number, name, arguments)
        if name in WALKS or (name in FILE_CALLS and files.is_large(path)):
            self.workers = {key: one for key, one in self.workers.items() if one.source >= 0}
            try:
                worker = Worker(self.loop, number, work, path)
            except OSError as error:
                self.loop.send(
                    wire.FAIL, number, wire.pack_failure("file", path, error.strerror or "")
                )
                return
            if name not in ("write", "remove"):  # a change is never cut short
                self.workers[number] = worker
        else:
            kind, payload = make_reply(work, path)
            self.loop.send(kind, number, payload)

    def work_for(self, number: int, name: str, arguments: dict[str, Any]) -> Callable[[], object]:
        """Return the function that carries out a call."""
        if name == "spawn":
            return lambda: self.spawn(number, arguments)
        if name in self.quick_calls:
            return lambda: self.quick_calls[name](**arguments)
        action = self.load_walk(name) if name in WALKS else FILE_CALLS[name]
        return lambda: self.confinement.run(action, self.plan["zones"], **arguments)

    def spawn(self, number: int, command: dict[str, Any]) -> None:
        self.jobs.spawn(number, command)
        self.ports.watch()

    def untouched(self, paths: list[bytes]) -> list[int]:
        """Return the indices of the paths that certainly no command has written."""
        if not (self.confinement.sees_files and self.confinement.supervisor):
            return []
        # A running command may still write to a file that it opened earlier.
        return self.confinement.supervisor.untouched(paths, forget=not self.jobs.running)

    def load_walk(self, name: str) -> Callable[..., object]:
        # Imported here and not in the worker, so that only the first such call pays for `re`.
        if name == "fingerprints":
            from redea.sandbox.stub.fingerprint import fingerprints

            return fingerprints
        from redea.sandbox.stub.search import search

        # A search is not supervised, so it runs no program that a command could have written.
        rg = self.which("rg")
        if rg and self.plan["confinement"]:
            rg = os.path.realpath(rg)
            rg = rg if zones.zone(self.plan["zones"], rg) == zones.READ else None
        return lambda zone_map, **query: search(zone_map, rg, **query)


def start_relays(loop: Loop, plan: dict[str, Any], confinement: Confinement) -> int:
    """Listen for commands' connections. Returns the proxy's port, or 0 if there is none."""
    if not plan["proxy_env"] or "network" in confinement.gaps:
        return 0
    for port in plan["forwarded_ports"]:
        confinement.forward(loop, port)
    return Relay(loop, confinement.socket(), plan["proxy_port"], 0).port


def environment(plan: dict[str, Any], port: int) -> dict[str, str]:
    """Return the variables for commands. On a remote system they start from the stub's own."""
    env = {}
    if (unwanted := plan["inherit_env_except"]) is not None:
        env = {name: value for name, value in os.environ.items() if name not in unwanted}
    env.update(plan["env"])
    if port:
        env.update({name: value.format(port=port) for name, value in plan["proxy_env"].items()})
    return env


def distribution() -> str:
    if sys.platform == "darwin":
        return "macOS"
    try:
        with open("/etc/os-release", "rb") as file:
            named = [line for line in file if line.startswith(b"PRETTY_NAME=")]
    except OSError:
        return ""
    return named[0][12:].strip(b"\"'\n").decode(errors="replace")[:80] if named else ""
