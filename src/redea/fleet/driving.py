"""A worker's turn at a session: take it, set its files up, and resume it until it stops."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from redea.config.declarations import FLEET_WORKFLOWS
from redea.engine import dispatching
from redea.engine.ceiling import Ceiling
from redea.engine.controller import Controller
from redea.engine.inbox import letters
from redea.engine.log import Log, own
from redea.engine.opening import Options
from redea.engine.rebuilding import changed, rebuild, unkept
from redea.engine.world import Services
from redea.errors import RedeaError
from redea.fleet import folders
from redea.fleet.programs import Programs
from redea.fleet.repositories import Mirrors
from redea.journal.contract import StoreError
from redea.session.commands import Command, Interrupt, Resume
from redea.session.effects import End
from redea.session.events import Placed, RunEnded
from redea.settings.layers import Layer
from redea.workspace.disk import run_in_thread
from redea.workspace.paths import decode_path

# Workers that a session may lose, with no calm stretch between, before it is suspected and failed.
_SUSPECT, _MOST_DEATHS = 3, 5
_CALM = 600.0
_PROBATION = 60.0
_TRACKED = "tracked"


class Driver:
    def __init__(self, services: Services, ceiling: Ceiling, report: Callable[[str], None]) -> None:
        self._services, self._ceiling, self._report = services, ceiling, report
        self.root = folders.open_root(ceiling.settings)
        self._mirrors = Mirrors(
            services.paths.cache / "mirrors", services.environ, ceiling.settings
        )
        self._programs = Programs(ceiling.settings[FLEET_WORKFLOWS])
        self.name = f"process {os.getpid()} on {os.uname().nodename}"
        self._stoppers: dict[Log, Callable[[], object]] = {}
        self._probation = asyncio.Lock()
        self._draining = False

    def drain(self) -> None:
        """Hand every session over, once its step has had `run.grace` seconds to finish."""
        self._draining = True
        for stop in self._stoppers.values():
            stop()

    def _handing_over(self) -> End:
        return End("waiting", "The worker has let go of the session.", self._services.now())

    async def drive(self, session: str) -> RunEnded | None:
        """How the session stands afterwards. Raises Owned and StoreError, and may be repeated."""
        services = self._services
        async with own(services, session) as log:
            if log.ledger.task is None:
                return None
            await dispatching.heed_interrupt(services, log)
            mail = [letter.command for letter in await letters(services, log)]
            if dispatching.is_due(log.state, mail, services.now()):
                if end := await self._attempt(log, mail):
                    dispatching.end_unrun(log, end)
                    await dispatching.heed_interrupt(services, log)
                assert log.state.ended is not None
                self._report(f"Session {session}: {log.state.ended.outcome}")
            else:
                _take_resumes(log, mail)
            await log.commit()
            return log.state.ended

    async def _attempt(self, log: Log, mail: list[Command]) -> End | None:
        """Returns how the run ends, if it could not begin."""
        try:
            return None if await self._run(log, mail) else self._handing_over()
        except StoreError:
            raise
        except RedeaError as error:
            why = str(error)
        except OSError as error:
            why = f"The worker cannot keep the files: {error}. Mend that, and resume."
        finally:
            self._stoppers.pop(log, None)
        _take_resumes(log, mail)
        return End("failed", why)

    async def _run(self, log: Log, mail: list[Command]) -> bool:
        if (deaths := _deaths(log.ledger.placed, self._services.now())) >= _MOST_DEATHS:
            raise RedeaError(
                f"{deaths} workers in a row died while they ran this session, so it may be the "
                "cause. Look at its last calls, set sandbox.memory on the workers, and resume."
            )
        async with contextlib.AsyncExitStack() as stack:
            if deaths >= _SUSPECT and not await self._unless_stopped(log, self._alone(stack)):
                return False
            folder = await stack.enter_async_context(self._folder(log))
            if not (folder.is_whole or await self._unless_stopped(log, self._rebuild(log, folder))):
                return False
            if self._draining:
                return False
            controller = await self._controller(log, folder, mail)
            stack.push_async_callback(controller.aclose)
            self._stoppers[log] = lambda: controller.stop(end=self._handing_over())
            _take_resumes(log, mail)
            await controller.run()
        return True

    async def _alone(self, stack: contextlib.AsyncExitStack) -> None:
        """Suspects begin one at a time, so that a killer's neighbours do not share its verdict."""
        await self._probation.acquire()
        turn = asyncio.create_task(asyncio.sleep(_PROBATION))
        turn.add_done_callback(lambda _: self._probation.release())
        stack.callback(turn.cancel)

    async def _unless_stopped(self, log: Log, work: Awaitable[None]) -> bool:
        """Whether it was finished before the worker had to stop, or someone interrupted."""
        task = asyncio.ensure_future(work)
        self._stoppers[log] = task.cancel
        listener = asyncio.create_task(self._await_interrupt(log))
        listener.add_done_callback(lambda _: task.cancel())
        if self._draining:
            task.cancel()
        await asyncio.wait([task])
        listener.cancel()
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    async def _await_interrupt(self, log: Log) -> None:
        with contextlib.suppress(StoreError):  # the next commit meets it too
            while not any(
                isinstance(x.command, Interrupt) for x in await letters(self._services, log)
            ):
                await self._services.store.await_mail(log.lease)

    @contextlib.asynccontextmanager
    async def _folder(self, log: Log) -> AsyncIterator[folders.Folder]:
        before = _version(log)
        log.record(Placed(self.name))
        await log.commit()
        self._report(f"Session {log.session}: taken")
        folder = folders.Folder(self.root, f"{log.state.nonce} {log.session}", before)
        try:
            yield folder
        finally:
            store = self._services.store
            stamp = folders.Stamp(store.name, log.session, log.ledger.seq, _version(log))
            keep = False
            try:
                # It may come back here, where its ignored files and its commits still are. Or
                # these files may hold a part of its result that the journal could not.
                if folder.is_whole and (ended := log.state.ended):
                    keep = ended.outcome != "done" or bool(await unkept(store, log.session))
            finally:
                await run_in_thread(folder.close, stamp if keep else None)

    async def _rebuild(self, log: Log, folder: folders.Folder) -> None:
        task = log.ledger.task
        assert task is not None
        tracked = await self._mirrors.check_out(task.repo, task.commit, folder.workspace)
        (folder.path / _TRACKED).write_bytes(tracked)
        await rebuild(log, self._services.store, str(folder.workspace))
        folder.is_whole = True

    async def _controller(
        self, log: Log, folder: folders.Folder, mail: list[Command]
    ) -> Controller:
        assert log.ledger.task is not None
        name, arguments = log.state.workflow, log.ledger.task.arguments
        options = Options(
            str(folder.workspace),
            [Layer("--set", c.values) for c in mail if isinstance(c, Resume)],
            workflow=self._programs.bind(name, arguments) if name else None,
            ceiling=self._ceiling.clamp,
        )
        # The patch is all that is left of a task, so no ignore file may take anything out of it.
        tracked = os.fsdecode((folder.path / _TRACKED).read_bytes()).split("\0")[:-1]
        wanted = [*tracked, *map(decode_path, await changed(self._services.store, log.session))]
        places = msgspec.structs.replace(self._services.paths, scratch=folder.path)
        controller = Controller(msgspec.structs.replace(self._services, paths=places), log, options)
        controller.kit.bench.recording.also = wanted
        return controller


def _version(log: Log) -> str:
    """Another worker's turn changes this, and so does a rewind of the files."""
    return f"{log.ledger.placement} {log.ledger.changes}"


def _take_resumes(log: Log, mail: list[Command]) -> None:
    for command in mail:
        if isinstance(command, Resume):
            log.take(command.id)


def _deaths(placed: list[float], now: float) -> int:
    """Each placement since a run last ended was on a worker that is gone."""
    deaths = 0
    for began in reversed(placed):
        if now - began > _CALM:
            break
        deaths, now = deaths + 1, began
    return deaths
