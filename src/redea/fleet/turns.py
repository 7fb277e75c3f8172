"""A worker's turn at a task: take the session, check its files out, and run it until it stops."""

import asyncio
import contextlib
import runpy
import sys
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import cast

from redea.config.ceiling import WorkerCeiling
from redea.config.declarations import FLEET_FREE_MB, FLEET_PATIENCE, FLEET_REPOS, FLEET_WORKFLOWS
from redea.config.options import Options
from redea.engine.inbox import apply_interrupts, drop_resumes, record_empty_run
from redea.engine.log import Log
from redea.engine.services import Services
from redea.errors import EnvironmentFault, Fault, RedeaError, UsageError, cause_of
from redea.extensions.declare import loading_file
from redea.extensions.exceptions import describe_error
from redea.extensions.flow import Workflow, is_workflow
from redea.fleet import checkouts
from redea.fleet.checkouts import Checkout
from redea.fleet.lacks import Lack, Lacks
from redea.fleet.mirrors import Mirrors
from redea.fleet.orchestration import Rest
from redea.fleet.slots import Slots
from redea.journal.contract import StoreError
from redea.service.manager import RunInWorkspace, SessionManager
from redea.service.schedulers import is_task
from redea.session.commands import Interrupt, Resume
from redea.session.effects import End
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
        self,
        services: Services,
        ceiling: WorkerCeiling,
        name: str,
        slots: int,
        live_workers: Callable[[], Awaitable[set[str]]],
        report: Callable[[str], None],
    ) -> None:
        self._services, self._ceiling, self._name, self._report = services, ceiling, name, report
        self.root = checkouts.open_root(ceiling.settings)
        self.slots = Slots(slots, self.root, ceiling.settings[FLEET_FREE_MB], report)
        self._lacks = Lacks(
            name, self.slots, ceiling.settings[FLEET_PATIENCE], live_workers, report
        )
        self._handed_back: set[str] = set()  # the sessions whose present turn has ended so
        self._mirrors = Mirrors(
            services.paths.cache / "mirrors", services.environ, ceiling.settings
        )
        self._workflows = _load_workflows(ceiling.settings[FLEET_WORKFLOWS])
        self._manager = SessionManager(services, Options(), placement=self._place)
        self._suspect_starting = asyncio.Lock()
        self._draining = asyncio.Event()

    async def take_turn(self, session: str) -> Rest:
        """Run a task if it is due, and return how it stands. It is safe to repeat.

        Raises SessionOwned and StoreError.
        """
        if not await is_task(self._services.store, session):
            return Rest("idle")
        self._handed_back.discard(session)
        await self._manager.wake(session)
        await self._manager.until_idle(session)
        if session in self._handed_back:
            self._handed_back.remove(session)
            return Rest("queued", 0.0, handed_back=True)
        if not (ended := (await self._manager.folded(session)).state.ended):
            return Rest("idle")
        return Rest(ended.outcome, ended.wake_at and max(ended.wake_at - self._services.now(), 0.0))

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
        try:
            if not (lack := self._refusal(log) or self._lacks.known_for(log)):
                lack = await self._run(log, resumes, drive)
            if lack:
                await self._lacks.hand_back(log, lack, self._services.now())
                self._handed_back.add(log.session)
                return
        except StoreError:
            raise
        except RedeaError as error:
            drop_resumes(log, resumes)
            await self._end(log, End("failed", str(error)))
        self._report(f"Session {log.session}: {log.state.outcome}")

    def _refusal(self, log: Log) -> Lack | None:
        """What this worker's settings lack for a task. Another worker's may differ."""
        assert log.ledger.task
        repo, workflow = log.ledger.task.repo, log.state.workflow
        if not self._ceiling.allows_repo(repo):
            return Lack(None, f"The worker's {FLEET_REPOS.key} does not allow {repo}.")
        if workflow and workflow not in self._workflows:
            has = ", ".join(self._workflows) or "none"
            remedy = f"Add its file to the workers' {FLEET_WORKFLOWS.key}."
            return Lack(None, f"The worker has no workflow `{workflow}`. It has: {has}. {remedy}")
        return None

    async def _run(self, log: Log, resumes: list[Resume], drive: RunInWorkspace) -> Lack | None:
        """Run the session. If it stops for something that this worker lacks, return that."""
        log.listeners.append(self.slots.follow_provider)
        try:
            self.slots.check_room()
            await self._check_out_and_drive(log, resumes, drive)
        except _Stopped:
            await self._end(log, self._handover())
        except EnvironmentFault as error:
            return self._lacks.note(log, error.fault, str(error))
        except OSError as error:
            return self._lacks.note(log, "disk", f"It cannot keep the files: {cause_of(error)}.")
        if log.ledger.placement_times:  # no run has ended since `Placed`
            await self._end(log, self._handover())
        ended = log.state.ended
        if ended and ended.outcome == "waiting" and ended.cause not in (None, "outage"):
            return self._lacks.note(log, cast(Fault, ended.cause), ended.text)
        return None

    async def _end(self, log: Log, end: End) -> None:
        record_empty_run(log, end)
        await apply_interrupts(log, self._services.now(), supervised=True)
        await log.commit()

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
            workflow=_bind(self._workflows[name], task.arguments) if name else None,
            hostile_project=True,
            puts_off_faults=True,
            check_machine=self.slots.check_room,
            configure=self._ceiling.for_repo(task.repo).configure,
        )
        unless_stopped = partial(self._unless_stopped, log)
        async with contextlib.AsyncExitStack() as stack:
            if deaths >= _DEATHS_TO_SUSPECT:
                await unless_stopped(self._start_alone(stack))
            files = Checkout(self._services, self._mirrors, self.root, self._name, unless_stopped)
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


def _bind(workflow: Callable[..., Workflow], arguments: Json) -> Workflow:
    try:
        return workflow(**arguments)
    except TypeError as error:
        name = workflow.__name__
        raise RedeaError(f"The workflow `{name}` was given wrong arguments: {error}.") from None
