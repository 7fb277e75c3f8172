"""The host's side of a sandbox: it keeps a stub running, and turns tools' calls into requests."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from redea.sandbox import denials, withheld
from redea.sandbox.backends.base import Backend
from redea.sandbox.backends.command import CommandBackend
from redea.sandbox.backends.namespaces import NamespacesBackend
from redea.sandbox.backends.none import NoneBackend
from redea.sandbox.backends.seatbelt import SeatbeltBackend
from redea.sandbox.connection import PendingCall, SandboxProcess, StubConnection
from redea.sandbox.contract import (
    AccessDenied,
    ChangeGate,
    Command,
    FileChanged,
    FileError,
    Fingerprint,
    Grant,
    HeldChange,
    NetworkGate,
    PathInfo,
    Preserve,
    Probe,
    Process,
    ProposedChange,
    Sandbox,
    SandboxError,
    SearchQuery,
    SearchResult,
    Sink,
    UserAccess,
)
from redea.sandbox.guard import Guard
from redea.sandbox.held_versions import HeldVersions
from redea.sandbox.hosts import Address
from redea.sandbox.layout import Layout, SandboxOptions
from redea.sandbox.network import SandboxNetwork
from redea.sandbox.settings import BACKEND, ENV
from redea.sandbox.stub import tree, wire, zones
from redea.session.changes import digest_of
from redea.settings.declare import Settings

# The backend to try first, for each value of `sandbox.backend`.
BACKENDS: dict[str, Callable[[Settings, Mapping[str, str]], Backend]] = {
    "native": SeatbeltBackend if sys.platform == "darwin" else NamespacesBackend,
    "command": CommandBackend,
    "none": NoneBackend,
}
_MAX_NOTES = 10
_EXIT_SECONDS = 1.0  # for a stub to end its processes and itself


def open_sandbox(
    settings: Settings,
    workspace: str,
    *,
    read_only: bool,
    private: Sequence[str],
    cache: str,
    environ: Mapping[str, str],
    gate: NetworkGate,
    namespace: int | None = None,
    tmp: str | None = None,
    original: str | None = None,
    shared: bool = True,
    changes: ChangeGate | None = None,
    preserve: Preserve | None = None,
    user: UserAccess | None = None,
    shared_cache: str = "",
) -> Sandbox:
    """Start a sandbox without waiting for it. If it cannot start, the first call says why.

    `SandboxOptions` describes the arguments.
    """
    workspace, cache = os.path.abspath(workspace), os.path.abspath(cache)
    options = SandboxOptions(
        settings,
        workspace,
        read_only,
        private,
        cache,
        environ,
        namespace,
        tmp,
        original,
        shared,
        changes,
        preserve,
        user,
        shared_cache,
    )
    return SandboxClient(options, gate)


class SandboxClient:
    """Implements `Sandbox` with requests to a stub."""

    def __init__(self, options: SandboxOptions, gate: NetworkGate) -> None:
        self._options = options
        self._tasks: set[asyncio.Task[None]] = set()
        # Warnings, such as of a restored protected file, for the next `Exit`. An ordered set.
        self._notes: dict[str, None] = {}
        self._network = SandboxNetwork(options, gate, self._note, partial(_start_task, self._tasks))
        self._ran_commands: list[_Stub] = []  # since `untouched` was last asked, and just before
        self._named_grants: set[Grant] = set()
        self._process = StubProcess(options, self._network, self._note)

    @property
    def _settings(self) -> Settings:
        return self._network.settings

    async def adopt(self, settings: Settings) -> bool:
        try:
            backend = (await self._process.ready()).backend
            return backend.can_adopt(settings) and await self._network.adopt(settings)
        except SandboxError:
            return False

    async def admit(self, host: str, port: int) -> list[Address]:
        return await self._network.admit(host, port)

    async def publish(self, port: int) -> None:
        await self._network.publish(port)

    async def probe(self) -> Probe:
        stub = await self._process.ready()
        hello: _Hello = await stub.hello.result()
        top = os.path.join(stub.layout.workspace, "")
        return Probe(
            system=hello.system,
            shell=hello.shell,
            workspace=self._options.workspace,
            programs=hello.programs,
            confinement=stub.backend.name,
            confined=stub.backend.capabilities.confined,
            can_mount=stub.backend.capabilities.can_mount,
            outputs=hello.outputs,
            caveat=stub.backend.caveat(stub.layout, hello.gaps),
            ask_first=stub.backend.ask_first(hello.gaps),
            tracked_hidden=tuple(
                path[len(top) :] for path in stub.layout.tracked if path.startswith(top)
            ),
        )

    async def look(self, path: str, *, limit: int = 0) -> PathInfo:
        stub = await self._process.ready()
        limit = min(limit, wire.FILE_LIMIT)
        info: PathInfo = await self._call(stub, "look", PathInfo, path=path, limit=limit)
        if info.kind == "missing" and denials.is_shadowed(stub.layout, info.path):
            raise self._error(stub, "unreadable", info.path, "")
        if info.data is None:
            return info
        return replace(info, digest=digest_of(info.data))

    async def fingerprints(self, paths: Sequence[str], *, trees: bool) -> list[Fingerprint]:
        stub, reply = await self._process.ready(), list[Fingerprint]
        return list(await self._call(stub, "fingerprints", reply, paths=list(paths), trees=trees))

    async def untouched(self, paths: Sequence[str]) -> set[str]:
        stubs, self._ran_commands = self._ran_commands, self._ran_commands[-1:]
        if len(stubs) == 1:  # what an earlier stub saw has died with it
            with contextlib.suppress(SandboxError):
                names = list(map(os.fsencode, paths))
                found = set(await self._call(stubs[0], "untouched", list[int], paths=names))
                return {path for index, path in enumerate(paths) if index in found}
        return set()

    async def resolve(self, path: str) -> str:
        return str(await self._call(await self._process.ready(), "resolve", str, path=path))

    async def lines(self, path: str, first: int, limit: int) -> bytes:
        stub, limit = await self._process.ready(), max(min(limit, wire.FILE_LIMIT), 0)
        return bytes(await self._call(stub, "lines", bytes, path=path, first=first, limit=limit))

    async def write(self, path: str, data: bytes, *, expect: str | None) -> None:
        stub = await self._process.ready()
        # The file must not land in the private /tmp when a folder in the user's was meant.
        folder = os.path.dirname(os.path.abspath(path))
        if expect is None and denials.is_shadowed(stub.layout, folder):
            try:
                await self.look(folder)
            except FileError:
                raise self._error(stub, "unwritable", path, "") from None
        stub.guard.auto_run.accept(path, data)
        await self._call(stub, "write", None, path=path, data=data, expect=expect)

    async def remove(self, path: str, *, expect: str) -> None:
        await self._call(await self._process.ready(), "remove", None, path=path, expect=expect)

    async def save_output(self, name: str, data: bytes) -> None:
        await self._call(await self._process.ready(), "save_output", None, file=name, data=data)

    async def search(self, query: SearchQuery) -> SearchResult:
        stub = await self._process.ready()
        if denials.is_shadowed(stub.layout, query.path):
            await self.look(query.path)  # which raises the denial
        excludes = await asyncio.to_thread(lambda: stub.layout.git_excludes)
        found: SearchResult = await self._call(
            stub, "search", SearchResult, excludes=excludes, **asdict(query)
        )
        return found

    async def spawn(self, command: Command, sink: Sink, *, intended: Sequence[str] = ()) -> Process:
        stub = await self._process.ready()
        hello: _Hello = await stub.hello.result()
        self._ran_commands += [] if stub in self._ran_commands else [stub]
        stub.guard.command_started(
            stub.connection.next_number, intended, supervised=hello.supervised
        )
        arguments = {
            **asdict(command),
            "env": dict(command.env),
            "variables": {**command.variables},
        }
        number, call = stub.connection.call("spawn", arguments, None)
        take_notes = partial(self._take_notes, stub, command, number)
        process = SandboxProcess(stub.connection, number, command, take_notes)
        _start_task(self._tasks, process.pump(sink))
        try:
            await self._wait_for_reply(stub, number, call)
        except FileError:
            self._note(*stub.guard.check(number, ended=True))
            raise
        return process

    async def explain(self, output: str, command: Command | None = None) -> str | None:
        stub = self._process.stub
        if not stub or not stub.backend.capabilities.enforces_zones:
            return None
        layout, settings, user = stub.layout, self._settings, self._options.user
        command = command or Command("", layout.workspace)
        needed = withheld.grants(layout, settings, self._options.environ, command, output)
        # A variable is named once, since a command may well do without it.
        if grant := next((x for x in needed if x not in self._named_grants), None):
            self._named_grants |= {grant} if grant.key == ENV.key else set()
            if output and grant.key and user and await user.offer(grant):
                return f"{grant.cause} The user has now allowed it, so run the command again."
            return denials.describe_grant(settings, grant)
        return withheld.missing_login(layout, command, output) or denials.explain(
            layout, settings, output
        )

    async def refusal_to_write(self, path: str) -> str | None:
        layout = (await self._process.ready()).layout
        if layout.zone(path) not in (zones.HIDDEN, zones.PROTECTED):
            return None
        return denials.denial(layout, self._settings, path, writing=True)

    async def needs_approval(
        self, path: str, *, is_link: bool = False, content: bytes | None = None
    ) -> bool:
        guard = (await self._process.ready()).guard.auto_run
        return guard.needs_approval(path, is_link=is_link, content=content)

    async def hold(
        self, changes: Mapping[str, ProposedChange]
    ) -> tuple[Collection[str], list[str]]:
        guard = (await self._process.ready()).guard.auto_run
        held = [
            one._replace(source=change.source, source_content=one.new if change.source else b"")
            for path, change in changes.items()
            if (one := guard.hold(path, change.old, change.new))
        ]
        return [one.path for one in held], guard.ask(held)

    async def describe_held(self, changes: Sequence[str]) -> list[HeldChange]:
        return (await self._process.ready()).guard.auto_run.describe(changes)

    def release(self, changes: Sequence[str]) -> list[tuple[bool, str]]:
        return list(map(self._process.held.release, changes))

    async def close(self) -> None:
        self._network.close()
        await self._process.close()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _call(self, stub: _Stub, name: str, reply_type: Any, **arguments: Any) -> Any:
        return await self._wait_for_reply(stub, *stub.connection.call(name, arguments, reply_type))

    async def _wait_for_reply(self, stub: _Stub, number: int, call: PendingCall) -> Any:
        try:
            return await call.result()
        except asyncio.CancelledError:
            stub.connection.send(wire.DROP, number)
            raise
        except wire.Failure as failure:
            raise self._error(stub, *failure.args) from None

    def _error(self, stub: _Stub, kind: str, path: str, cause: str) -> Exception:
        """Return the exception for a `wire.Failure`."""
        if kind in ("unreadable", "unwritable"):
            writing = kind == "unwritable"
            return AccessDenied(denials.denial(stub.layout, self._settings, path, writing=writing))
        if kind == "command":
            return FileError(f"The command could not start: {cause}.")
        error = {"changed": FileChanged, "lost": SandboxError}.get(kind, FileError)
        return error(f"{path}: {cause}." if path else f"{cause}.")

    def _note(self, *notes: str) -> None:
        self._notes = dict.fromkeys([*self._notes, *notes][-_MAX_NOTES:])

    def _take_notes(
        self, stub: _Stub, command: Command, number: int, ended: bool, new_in_home: list[str]
    ) -> tuple[str, ...]:
        """Check the guarded files, and return the notes that go with a command's exit."""
        self._note(*stub.guard.check(number, ended=ended))
        self._note(*denials.misplaced_files(stub.layout, new_in_home))
        if not command.stderr:  # a helper such as a language server, whose exit nobody is shown
            return ()
        notes, self._notes = tuple(self._notes), {}
        return notes


class StubProcess:
    """Keeps one stub running, and starts another on the next call after it has been lost.

    If the system refuses the backend at the first start, the backend's fallback takes over, for
    this sandbox only. Once a stub has started, a restart never weakens what `probe` reported.
    """

    def __init__(
        self,
        options: SandboxOptions,
        network: SandboxNetwork,
        note: Callable[..., None],
    ) -> None:
        self._options, self._network, self._note = options, network, note
        self._backend = BACKENDS[options.settings[BACKEND]](options.settings, options.environ)
        # A random 30-bit number, never zero, that marks the sandbox's processes.
        self._id = int.from_bytes(os.urandom(4)) >> 2 | 1
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_started = self._closed = False
        self.held = HeldVersions(f"{options.cache}/held")
        self.stub: _Stub | None = None
        with contextlib.suppress(SandboxError):  # the first call tries again, and raises
            self._launch()

    async def ready(self) -> _Stub:
        """Return a stub that has set itself up, starting one if need be."""
        if self.stub and self.stub.connection.error and self._tasks:
            await asyncio.wait(self._tasks)
        if self._closed:
            raise SandboxError("The sandbox was closed.")
        stub = self.stub if self.stub and not self.stub.connection.error else self._launch()
        try:
            await stub.hello.result()
        except wire.Failure as failure:
            if self._fall_back(stub):
                return await self.ready()
            raise SandboxError(stub.backend.start_error(failure.args[2])) from None
        if not self._has_started:
            self._has_started = True
            await self._network.open_ports()
        return stub

    async def close(self) -> None:
        self._closed = True
        if self.stub:
            self.stub.connection.abort("was closed")
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _launch(self) -> _Stub:
        backend, options = self._backend, self._options
        backend.check_available()
        # The interpreter starts first, so that it boots while its paths and limits are worked out.
        connection = backend.launch(options.workspace)
        try:
            os.makedirs(f"{options.packages}/box", mode=0o700, exist_ok=True)
            layout = Layout(options, backend.capabilities)
            plan = backend.plan(layout, options.tmp)
        except (OSError, SandboxError) as error:
            connection.abort("was not needed")
            connection.process.kill()
            connection.process.wait()
            backend.clean_up()
            cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else error
            raise SandboxError(f"The sandbox cannot start: {cause}") from None
        plan.update(sandbox_id=self._id, restarted=self._has_started)
        self._network.attach(connection, backend, layout, plan)
        backend.confine(connection, layout, plan)
        hello = connection.send_plan(plan, _Hello)
        guard = Guard(layout, f"{options.cache}/kept", self.held, options.changes)
        stub = self.stub = _Stub(backend, layout, connection, guard, hello)
        connection.on_touch = partial(self._on_touch, stub)
        connection.on_heartbeat = lambda: self._note(*guard.check())
        connection.on_end = partial(self._on_exit, stub)
        hello.outcome.add_done_callback(lambda _: self._fall_back(stub))
        return stub

    def _fall_back(self, stub: _Stub) -> bool:
        """Abandon a stub that failed to start. Returns whether another backend takes over.

        This runs as soon as the stub answers, and again for each caller that was waiting.
        """
        failure = stub.hello.outcome.result()
        if not isinstance(failure, wire.Failure):
            return False
        stub.connection.abort("failed")
        kind, _, cause = failure.args
        if kind != "refused" or self._has_started or not (fallback := stub.backend.fallback(cause)):
            return False
        if stub is self.stub and not self._closed:
            self._backend = fallback
            with contextlib.suppress(SandboxError):
                self._launch()
        return True

    def _on_touch(self, stub: _Stub, question: int, command: int, paths: list[str]) -> None:
        code, preserve = stub.guard.on_touch(command, paths), self._options.preserve

        async def answer() -> None:
            try:
                if preserve and not code:
                    await preserve(paths)
            finally:
                stub.connection.answer_touch(question, code)

        _start_task(self._tasks, answer())

    def _on_exit(self, stub: _Stub) -> None:
        _start_task(self._tasks, self._reap(stub))

    async def _reap(self, stub: _Stub) -> None:
        """Wait for a disconnected stub to exit, or kill it and what it left running."""
        process, loop = stub.connection.process, asyncio.get_running_loop()
        deadline = loop.time() + (0 if stub.connection.hung else _EXIT_SECONDS)
        try:
            while process.poll() is None and loop.time() < deadline:
                await asyncio.sleep(0.001)
        finally:
            process.kill()
            crashed = process.wait() != 0 and stub.connection.started
            if crashed and not stub.backend.capabilities.kills_orphans:
                tree.kill_marked(self._id)
            stub.backend.clean_up()
            self._note(*stub.guard.all_commands_ended())


def _start_task(owned: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
    owned.add(task := asyncio.create_task(work))
    task.add_done_callback(owned.discard)


class _Hello(Struct):
    """A stub's reply to its plan."""

    system: str
    shell: str
    programs: tuple[str, ...]
    gaps: tuple[str, ...]  # what this kernel cannot enforce, by names that the backend knows
    outputs: str = ""
    supervised: bool = False  # it reports the watched paths that commands touch


class _Stub(Struct):
    """One start of the stub, and what belongs to it."""

    backend: Backend
    layout: Layout
    connection: StubConnection
    guard: Guard
    hello: PendingCall
