"""Keeping one stub at a time, and starting another whenever it has been lost."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from redea.sandbox import advice, launch
from redea.sandbox.contract import SandboxError
from redea.sandbox.layout import Layout, Tier
from redea.sandbox.link import Call, Link
from redea.sandbox.plan import make_plan
from redea.sandbox.settings import BACKEND, COMMAND
from redea.sandbox.stub import tree, wire
from redea.sandbox.watch import Watch
from redea.settings.declare import Settings

LEAVING = 1.0  # seconds for a stub to end its processes and itself


class Hello(Struct):
    system: str
    shell: str
    programs: tuple[str, ...]
    gaps: tuple[str, ...]


class Stub(Struct):
    link: Link
    layout: Layout
    watch: Watch
    hello: Call


class Keeper:
    refusal = ""  # why this process gets no namespaces, so that its later boxes need not try

    def __init__(
        self,
        settings: Settings,
        workspace: str,
        cache: str,
        environ: Mapping[str, str],
        lay_out: Callable[[Tier], Layout],
        on_open: Callable[[Link, int, int], None],
        note: Callable[..., None],
        tmp: str | None = None,
    ) -> None:
        self.settings, self.workspace, self.cache, self.tmp = settings, workspace, cache, tmp
        self.environ, self.lay_out, self.on_open, self.note = environ, lay_out, on_open, note
        self.stub: Stub | None = None
        self._id = int.from_bytes(os.urandom(4)) >> 2 | 1  # marks the box's processes
        self._burials: set[asyncio.Task[None]] = set()
        self._settled: Tier | None = None  # a restart never weakens what `probe` reported
        self._closed = False
        with contextlib.suppress(SandboxError):  # the first call tries again, and raises
            self._launch()

    async def ready(self) -> Stub:
        if self.stub and self.stub.link.error and self._burials:
            await asyncio.wait(self._burials)
        if self._closed:
            raise SandboxError("The sandbox was closed.")
        stub = self.stub if self.stub and not self.stub.link.error else self._launch()
        try:
            await stub.hello.result()
        except wire.Failure as failure:
            if self._fall_back(stub):
                return await self.ready()
            cause = advice.cannot_start(stub.layout.tier, failure.args[2], Keeper.refusal)
            raise SandboxError(cause) from None
        self._settled = stub.layout.tier
        return stub

    async def close(self) -> None:
        self._closed = True
        if self.stub:
            self.stub.link.abort("was closed")
        if self._burials:
            await asyncio.wait(self._burials)

    def _tier(self) -> Tier:
        backend = self.settings[BACKEND]
        if backend == "command" and not self.settings[COMMAND]:
            raise SandboxError(advice.NO_COMMAND)
        if backend == "native" and not tree.LINUX:
            raise SandboxError(advice.not_linux(sys.platform))
        if backend != "native":
            return backend
        return self._settled or ("landlock" if Keeper.refusal else "namespaces")

    def _launch(self) -> Stub:
        tier = self._tier()
        words = self.settings[COMMAND] if tier == "command" else ()
        command = [word.replace("{workspace}", self.workspace) for word in words]
        # The interpreter starts and loads its code first, and its plan is made in the meantime.
        link = Link(*launch.start(command, self.environ))
        try:
            os.makedirs(f"{self.cache}/box", mode=0o700, exist_ok=True)
            code = launch.sources() if command else launch.bytecode(self.cache)
            link.load(code, remote=bool(command))
            layout = self.lay_out(tier)
            plan = make_plan(layout, self.settings, self.environ, self._id, self.tmp)
        except (OSError, SandboxError) as error:
            link.abort("was not needed")
            link.process.kill()
            link.process.wait()
            cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else error
            raise SandboxError(f"The sandbox cannot start: {cause}") from None
        hello = link.greet({**plan, "restarted": bool(self._settled)}, Hello)
        stub = self.stub = Stub(link, layout, Watch(layout, f"{self.cache}/kept"), hello)
        link.on_open = partial(self.on_open, link) if plan["proxied"] else None
        link.on_beat = lambda: self.note(*stub.watch.check(leaving=False))
        link.on_end = partial(self._mourn, stub)
        hello.outcome.add_done_callback(lambda _: self._fall_back(stub))
        return stub

    def _fall_back(self, stub: Stub) -> bool:
        """Landlock takes over where namespaces are refused, and `probe` says so."""
        failure = stub.hello.outcome.result()
        if not isinstance(failure, wire.Failure):
            return False
        stub.link.abort("failed")
        if failure.args[0] != "refused" or stub.layout.tier != "namespaces" or self._settled:
            return False
        Keeper.refusal = failure.args[2] or "for no given reason"
        if stub is self.stub and not self._closed:
            with contextlib.suppress(SandboxError):
                self._launch()
        return True

    def _mourn(self, stub: Stub) -> None:
        burial = asyncio.create_task(self._bury(stub))
        self._burials.add(burial)
        burial.add_done_callback(self._burials.discard)

    async def _bury(self, stub: Stub) -> None:
        """A stub that has lost its pipe leaves by itself. One that does not is killed."""
        process, loop = stub.link.process, asyncio.get_running_loop()
        give_up = loop.time() + (0 if stub.link.hung else LEAVING)
        try:
            while process.poll() is None and loop.time() < give_up:
                await asyncio.sleep(0.001)
        finally:
            process.kill()
            if process.wait() != 0 and stub.layout.tier != "namespaces" and stub.link.started:
                tree.sweep(self._id)
            self.note(*stub.watch.leave_all())
