"""The host's side of a sandbox: it keeps a stub running, and turns tools' calls into requests."""

import asyncio
import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from redea.sandbox import denials, grants
from redea.sandbox.connection import PendingCall, SandboxProcess
from redea.sandbox.contract import (
    AccessDenied,
    Command,
    FileChanged,
    FileError,
    Fingerprint,
    Grant,
    HeldChange,
    PathInfo,
    Probe,
    Process,
    ProposedChange,
    SandboxError,
    SandboxOptions,
    SearchQuery,
    SearchResult,
    Sink,
)
from redea.sandbox.hosts import Address
from redea.sandbox.network.manager import SandboxNetwork
from redea.sandbox.settings import ENV
from redea.sandbox.stub import wire, zones
from redea.sandbox.stub_process import Hello, RunningStub, StubProcess, start_task
from redea.session.changes import digest_of
from redea.settings.declare import Settings

_MAX_NOTES = 10


class SandboxClient:
    """Implements `Sandbox` with requests to a stub.

    The stub starts at once, in the background. If it cannot start, the first call says why.
    """

    def __init__(self, options: SandboxOptions) -> None:
        workspace, cache = os.path.abspath(options.workspace), os.path.abspath(options.cache)
        self._options = options = replace(options, workspace=workspace, cache=cache)
        self._tasks: set[asyncio.Task[None]] = set()
        # Warnings, such as of a restored protected file, for the next `Exit`. An ordered set.
        self._notes: dict[str, None] = {}
        self._network = SandboxNetwork(options, self._note, partial(start_task, self._tasks))
        # The stubs that have run a command since `untouched` was last called, and the last before.
        self._stubs_with_commands: list[RunningStub] = []
        self._explained_grants: set[Grant] = set()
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
        hello: Hello = await stub.hello.result()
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
        stubs = self._stubs_with_commands
        self._stubs_with_commands = stubs[-1:]
        if len(stubs) == 1:  # after a restart, nobody knows what the lost stub's commands wrote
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
        hello: Hello = await stub.hello.result()
        if stub not in self._stubs_with_commands:
            self._stubs_with_commands.append(stub)
        stub.guard.command_started(
            stub.connection.next_number, intended, supervised=hello.supervised
        )
        arguments = {
            **asdict(command),
            "env": dict(command.env),
            "variables": dict(command.variables),
        }
        number, call = stub.connection.call("spawn", arguments, None)
        take_notes = partial(self._take_notes, stub, command, number)
        process = SandboxProcess(stub.connection, number, command, take_notes)
        start_task(self._tasks, process.pump(sink))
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
        needed = grants.needed(layout, settings, self._options.environ, command, output)
        if grant := next((one for one in needed if one not in self._explained_grants), None):
            if grant.key == ENV.key:  # mentioned only once, since a command may well do without it
                self._explained_grants.add(grant)
            if output and grant.key and user and await user.offer(grant):
                return f"{grant.cause} The user has now allowed it, so run the command again."
            return denials.describe_grant(settings, grant)
        return grants.missing_login(layout, command, output) or denials.explain(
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
        held = []
        for path, change in changes.items():
            if one := guard.hold(path, change.old, change.new):
                moved_content = one.new if change.source else b""
                held.append(one._replace(source=change.source, source_content=moved_content))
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

    async def _call(self, stub: RunningStub, name: str, reply_type: Any, **arguments: Any) -> Any:
        return await self._wait_for_reply(stub, *stub.connection.call(name, arguments, reply_type))

    async def _wait_for_reply(self, stub: RunningStub, number: int, call: PendingCall) -> Any:
        try:
            return await call.result()
        except asyncio.CancelledError:
            stub.connection.send(wire.DROP, number)
            raise
        except wire.Failure as failure:
            raise self._error(stub, *failure.args) from None

    def _error(self, stub: RunningStub, kind: str, path: str, cause: str) -> Exception:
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
        self, stub: RunningStub, command: Command, number: int, ended: bool, new_in_home: list[str]
    ) -> tuple[str, ...]:
        """Check the guarded files, and return the notes that go with a command's exit."""
        self._note(*stub.guard.check(number, ended=ended))
        self._note(*denials.misplaced_files(stub.layout, new_in_home))
        if not command.stderr:  # a helper such as a language server, whose exit nobody is shown
            return ()
        notes, self._notes = tuple(self._notes), {}
        return notes
