"""A worker's turn at a task: take the session, check its files out, and run it until it stops."""

import asyncio
import contextlib
import os
import runpy
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from redea.config.ceiling import WorkerCeiling
from redea.config.declarations import FLEET_WORKFLOWS
from redea.config.options import Options
from redea.engine.inbox import apply_interrupts, drop_resumes, record_empty_run
from redea.engine.log import Log
from redea.engine.services import Services
from redea.errors import RedeaError, UsageError
from redea.extensions.calling import describe_error
from redea.extensions.declare import loading_file
from redea.extensions.flow import Workflow, is_workflow
from redea.fleet import checkouts
from redea.fleet.checkouts import Checkout
from redea.fleet.repositories import Mirrors
from redea.journal.contract import StoreError
from redea.service.manager import RunInWorkspace, SessionManager
from redea.service.schedulers import is_task
from redea.session.commands import Interrupt, Resume
from redea.session.effects import End
from redea.session.events import RunEnded
from redea.session.messages import Json
from redea.settings.layers import Layer

# How many workers in a row may die with a session before it is run alone, and before it fails.
_DEATHS_TO_SUSPECT, _DEATHS_TO_FAIL = 3, 5
_CALM_TIME = 600.0  # seconds without a death, after which earlier ones no longer count
_TIME_ALONE = 60.0  # seconds for which a suspect keeps other suspects from starting


class _Stopped(Exception):
    """The worker had to stop, or someone interrupted the task, before its run could begin."""


class TaskRunner:
    """Runs tasks through a `SessionManager`, for which it sets up each one's files."""

    def __init__(
        self, services: Services, ceiling: WorkerCeiling, report: Callable[[str], None]
    ) -> None:
        self._services, self._ceiling, self._report = services, ceiling, report
        self.name = f"process {os.getpid()} on {os.uname().nodename}"
        self.root = checkouts.open_root(ceiling.settings)
        self._mirrors = Mirrors(
            services.paths.cache / "mirrors", services.environ, ceiling.settings
        )
        self._workflows = _load_workflows(ceiling.settings[FLEET_WORKFLOWS])
        self._manager = SessionManager(services, Options(), placement=self._place)
        self._suspect_starting = asyncio.Lock()
        self._draining = asyncio.Event()

    async def take_turn(self, session: str) -> RunEnded | None:
        """Run a task if it is due, and return how it stands. It is safe to repeat.

        Raises SessionOwned and StoreError.
        """
        if not await is_task(self._services.store, session):
            return None
        await self._manager.wake(session)
        await self._manager.until_idle(session)
        return (await self._manager.folded(session)).state.ended

    async def drain(self) -> None:
        """Hand every session over, once its step has had `run.grace` seconds to finish."""
        self._draining.set()
        await self._manager.close(None, self._handover())

    def _handover(self) -> End:
        """The end of a run that another worker should go on with at once."""
        return End("waiting", "The worker has let go of the session.", self._services.now())

    async def _place(self, log: Log, drive: RunInWorkspace) -> None:
        """Run the session. If no run can begin, record why, since nobody is here to be told."""
        resumes = [command for command in await log.inbox() if isinstance(command, Resume)]
        end: End | None
        try:
            await self._check_out_and_drive(log, resumes, drive)
            end = (
                self._handover() if log.ledger.placement_times else None
            )  # no run ended since `Placed`
        except _Stopped:
            end = self._handover()
        except StoreError:
            raise
        except RedeaError as error:
            end = End("failed", str(error))
        except OSError as error:
            end = End(
                "failed", f"The worker cannot keep the files: {error}. Mend that, and resume."
            )
        if end:
            drop_resumes(log, resumes if end.outcome == "failed" else ())
            record_empty_run(log, end)
            await apply_interrupts(log, self._services.now(), supervised=True)
            await log.commit()
        self._report(f"Session {log.session}: {log.state.outcome}")

    async def _check_out_and_drive(
        self, log: Log, resumes: list[Resume], drive: RunInWorkspace
    ) -> None:
        task = log.ledger.task
        assert task is not None
        if (deaths := _deaths(log.ledger.placement_times, self._services.now())) >= _DEATHS_TO_FAIL:
            raise RedeaError(
                f"{deaths} workers in a row died while they ran this session, so it may be the "
                "cause. Look at its last calls, set sandbox.memory on the workers, and resume."
            )
        name = log.state.workflow
        options = Options(
            layers=[Layer("--set", resume.values) for resume in resumes],
            workflow=_bind(self._workflows, name, task.arguments) if name else None,
            hostile_project=True,
            configure=self._ceiling.configure,
        )
        unless_stopped = partial(self._unless_stopped, log)
        async with contextlib.AsyncExitStack() as stack:
            if deaths >= _DEATHS_TO_SUSPECT:
                await unless_stopped(self._start_alone(stack))
            files = Checkout(
                self._services.store, self._mirrors, self.root, self.name, unless_stopped
            )
            self._report(f"Session {log.session}: taken")
            await drive(options, files)

    async def _start_alone(self, stack: contextlib.AsyncExitStack) -> None:
        """Start suspects one at a time, so that one that kills its worker blames no other."""
        await self._suspect_starting.acquire()
        alone = asyncio.create_task(asyncio.sleep(_TIME_ALONE))
        alone.add_done_callback(lambda _: self._suspect_starting.release())
        stack.callback(alone.cancel)

    async def _unless_stopped(self, log: Log, work: Awaitable[None]) -> None:
        """Await `work`. Raise `_Stopped` if the worker drains or the task is interrupted first."""
        task = asyncio.ensure_future(work)
        stops = [asyncio.ensure_future(s) for s in (self._draining.wait(), self._interrupted(log))]
        await asyncio.wait([task, *stops], return_when=asyncio.FIRST_COMPLETED)
        for each in (task, *stops):
            each.cancel()
        await asyncio.wait([task])
        if task.cancelled() or (task.result() is None and self._draining.is_set()):
            raise _Stopped

    async def _interrupted(self, log: Log) -> None:
        with contextlib.suppress(StoreError):  # the next commit meets it too
            while not any(isinstance(command, Interrupt) for command in await log.inbox()):
                await self._services.store.wait_for_inbox(log.lease)


def _deaths(placed: list[float], now: float) -> int:
    """How many workers died in a row. Each that took the session since a run ended is gone."""
    deaths = 0
    for began in reversed(placed):
        if now - began > _CALM_TIME:
            break
        deaths, now = deaths + 1, began
    return deaths


def _load_workflows(paths: Iterable[str]) -> dict[str, Callable[..., Workflow]]:
    """The workflows that this worker offers, by name. They are its own files, never a task's."""
    offered: dict[str, Callable[..., Workflow]] = {}
    for path in paths:
        if not (found := _workflows_in(Path(path).expanduser().absolute())):
            raise UsageError(f"{path} has no function that is marked with @redea.workflow.")
        for one in found:
            if offered.setdefault(one.__name__, one) is not one:
                raise UsageError(f"Two workflows are called `{one.__name__}`. Rename one.")
    return offered


def _workflows_in(path: Path) -> list[Callable[..., Workflow]]:
    if not path.is_file():
        raise UsageError(f"fleet.workflows names {path}, which is no file.")
    sys.path.append(str(path.parent))
    try:
        with loading_file():  # so that it cannot start an agent
            names = runpy.run_path(str(path), run_name=f"redea_workflows_{path.stem}")
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} cannot be loaded: {describe_error(error)}") from None
    return list(filter(is_workflow, names.values()))


def _bind(offered: Mapping[str, Callable[..., Workflow]], name: str, arguments: Json) -> Workflow:
    if name not in offered:
        raise RedeaError(
            f"The worker has no workflow `{name}`. It has: {', '.join(offered) or 'none'}. "
            "Add its file to the workers' fleet.workflows, and resume."
        )
    try:
        return offered[name](**arguments)
    except TypeError as error:
        raise RedeaError(f"The workflow `{name}` was given wrong arguments: {error}.") from None
