"""The sandbox that tools use."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from redea.sandbox import advice, denials
from redea.sandbox.channel import Channel
from redea.sandbox.contract import (
    Command,
    FileChanged,
    FileError,
    NetworkGate,
    PathInfo,
    Probe,
    Process,
    Sandbox,
    SandboxError,
    SearchQuery,
    SearchResult,
    Sink,
)
from redea.sandbox.keeper import Keeper, Stub
from redea.sandbox.layout import NATIVE, Layout, Tier
from redea.sandbox.link import Call, Link
from redea.sandbox.process import Tree
from redea.sandbox.stub import wire
from redea.session.files import digest_of
from redea.settings.declare import Settings

if TYPE_CHECKING:
    from redea.sandbox.proxy import Proxy

MOST_NOTES = 10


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
) -> Sandbox:
    """Launch a box without waiting for it. If it cannot start, the first call says why.

    `private` are folders to hide wherever they are. `cache` holds the workspace's package caches.
    `namespace` is a process whose mounts show a subagent's view at the workspace's path.
    `tmp` is a folder to keep the box's temporary files in, so that a later box finds them.
    """
    workspace, cache = os.path.abspath(workspace), os.path.abspath(cache)

    def lay_out(tier: Tier) -> Layout:
        return Layout(tier, settings, workspace, read_only, private, cache, environ, namespace)

    return Box(settings, workspace, cache, environ, lay_out, gate, tmp)


class Box:
    def __init__(
        self,
        settings: Settings,
        workspace: str,
        cache: str,
        environ: Mapping[str, str],
        lay_out: Callable[[Tier], Layout],
        gate: NetworkGate,
        tmp: str | None = None,
    ) -> None:
        self._settings, self._gate = settings, gate
        self._tasks: set[asyncio.Task[None]] = set()
        self._notes: dict[str, None] = {}  # for the next command that ends
        self._proxy: Proxy | None = None
        self.keeper = Keeper(
            settings, workspace, cache, environ, lay_out, self._serve, self._note, tmp
        )

    async def probe(self) -> Probe:
        stub = await self.keeper.ready()
        hello, tier = await stub.hello.result(), stub.layout.tier
        caveat = advice.caveat(tier, hello.gaps, Keeper.refusal)
        if tier in NATIVE:
            caveat = f"{caveat} {advice.ownership(stub.layout.workspace)}".strip()
        return Probe(
            hello.system,
            hello.shell,
            self.keeper.workspace,
            hello.programs,
            tier,
            tier != "none",
            tier == "namespaces",
            caveat,
        )

    async def look(self, path: str, *, limit: int = 0) -> PathInfo:
        stub = await self.keeper.ready()
        limit = min(limit, wire.FILE_LIMIT)
        entry: PathInfo = await self._call(stub, "look", PathInfo, path=path, limit=limit)
        if entry.kind == "missing" and denials.shadowed(stub.layout, entry.path):
            raise self._error(stub, "unreadable", entry.path, "")
        if entry.data is None:
            return entry
        return replace(entry, digest=digest_of(entry.data))

    async def resolve(self, path: str) -> str:
        return str(await self._call(await self.keeper.ready(), "resolve", str, path=path))

    async def lines(self, path: str, first: int, limit: int) -> bytes:
        stub, limit = await self.keeper.ready(), max(min(limit, wire.FILE_LIMIT), 0)
        return bytes(await self._call(stub, "lines", bytes, path=path, first=first, limit=limit))

    async def write(self, path: str, data: bytes, *, expect: str | None) -> None:
        stub = await self.keeper.ready()
        # It would land in the box's own /tmp, and not in the user's folder that was meant.
        folder = os.path.dirname(os.path.abspath(path))
        if expect is None and denials.shadowed(stub.layout, folder):
            try:
                await self.look(folder)
            except FileError:
                raise self._error(stub, "unwritable", path, "") from None
        await self._call(stub, "write", None, path=path, data=data, expect=expect)

    async def remove(self, path: str, *, expect: str) -> None:
        await self._call(await self.keeper.ready(), "remove", None, path=path, expect=expect)

    async def search(self, query: SearchQuery) -> SearchResult:
        stub = await self.keeper.ready()
        if denials.shadowed(stub.layout, query.path):
            await self.look(query.path)
        found: SearchResult = await self._call(stub, "search", SearchResult, **asdict(query))
        return found

    async def spawn(self, command: Command, sink: Sink) -> Process:
        stub = await self.keeper.ready()
        stub.watch.enter()
        number, call = stub.link.call("spawn", {**asdict(command), "env": dict(command.env)}, None)
        process = Tree(stub.link, number, command, partial(self._take_notes, stub, command))
        self._own(process.pump(sink))
        try:
            await self._answer(stub, number, call)
        except FileError:
            stub.watch.check(leaving=True)
            raise
        return process

    async def explain(self, output: str) -> str | None:
        from redea.sandbox.explain import explain

        stub = self.keeper.stub
        if not stub or stub.layout.tier not in NATIVE:
            return None
        return explain(stub.layout, self._settings, output)

    async def close(self) -> None:
        await self.keeper.close()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _call(self, stub: Stub, name: str, shape: Any, **arguments: Any) -> Any:
        return await self._answer(stub, *stub.link.call(name, arguments, shape))

    async def _answer(self, stub: Stub, number: int, call: Call) -> Any:
        try:
            return await call.result()
        except asyncio.CancelledError:
            stub.link.send(wire.DROP, number)
            raise
        except wire.Failure as failure:
            raise self._error(stub, *failure.args) from None

    def _error(self, stub: Stub, kind: str, path: str, cause: str) -> Exception:
        if kind in ("unreadable", "unwritable"):
            writing = kind == "unwritable"
            return FileError(denials.denial(stub.layout, self._settings, path, writing=writing))
        if kind == "command":
            return FileError(f"The command could not start: {cause}.")
        error = {"changed": FileChanged, "lost": SandboxError}.get(kind, FileError)
        return error(f"{path}: {cause}." if path else f"{cause}.")

    def _own(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _serve(self, link: Link, number: int, port: int) -> None:
        if not self._proxy:
            from redea.sandbox.proxy import Proxy

            self._proxy = Proxy(self._settings, self.keeper.environ, self._gate, self._note)
        self._own(self._proxy.serve(Channel(link, number), port % 65536))

    def _note(self, *notes: str) -> None:
        self._notes = dict.fromkeys([*self._notes, *notes][-MOST_NOTES:])

    def _take_notes(
        self, stub: Stub, command: Command, last: bool, strays: list[str]
    ) -> tuple[str, ...]:
        self._note(*stub.watch.check(leaving=last), *denials.lost(stub.layout, strays))
        if not command.stderr:  # nobody hears this one's complaints
            return ()
        notes, self._notes = tuple(self._notes), {}
        return notes
