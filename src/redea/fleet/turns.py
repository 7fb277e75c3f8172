"""A worker's turn at a task: take the session, check its files out, and run it until it stops."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

from redea.config.ceiling import WorkerCeiling
from redea.config.declarations import FLEET_FREE_MB, FLEET_PATIENCE, FLEET_REPOS, FLEET_WORKFLOWS
from redea.config.options import Options
from redea.engine.inbox import apply_interrupts, drop_resumes, record_empty_run
from redea.engine.log import Log
from redea.engine.services import Services
from redea.errors import EnvironmentFault, Fault, RedeaError, cause_of
from redea.fleet import checkouts
from redea.fleet.checkouts import Checkout
from redea.fleet.hand_backs import HandBacks, Obstacle
from redea.fleet.mirrors import Mirrors
from redea.fleet.orchestration import TurnResult
from redea.fleet.slots import Slots
from redea.fleet.task_workflows import bind_workflow, load_workflows
from redea.journal.contract import StoreError
from redea.service.manager import RunInWorkspace, SessionManager
from redea.service.schedulers import is_task
from redea.session.commands import Interrupt, Resume
from redea.session.effects import End
from redea.settings.layers import Layer

# A session is a suspect once this many workers in a row have died while they ran it. With the
# second number it fails.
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
        self._hand_backs = HandBacks(
            name, self.slots, ceiling.settings[FLEET_PATIENCE], live_workers, report
        )
        self._handed_back: set[str] = set()  # sessions handed back in their present turn
        self._mirrors = Mirrors(
            services.paths.cache / "mirrors", services.environ, ceiling.settings
        )
        self._workflows = load_workflows(ceiling.settings[FLEET_WORKFLOWS])
        self._manager = SessionManager(services, Options(), placement=self._place)
        self._suspect_starting = asyncio.Lock()
        self._draining = asyncio.Event()

    async def take_turn(self, session: str) -> TurnResult:
        """Run a task if it is due, and return how it stands. It is safe to repeat.

        Raises SessionOwned and StoreError.
        """
        if not await is_task(self._services.store, session):
            return TurnResult("idle")
        self._handed_back.discard(session)
        await self._manager.wake(session)
        await self._manager.until_idle(session)
        if session in self._handed_back:
            self._handed_back.remove(session)
            return TurnResult("queued", 0.0, handed_back=True)
        if not (ended := (await self._manager.folded(session)).state.ended):
            return TurnResult("idle")
        return TurnResult(
            ended.outcome, ended.wake_at and max(ended.wake_at - self._services.now(), 0.0)
        )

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
            if not (obstacle := self._refusal(log) or self._hand_backs.known_for(log)):
                obstacle = await self._run(log, resumes, drive)
            if obstacle:
                await self._hand_backs.hand_back(log, obstacle, self._services.now())
                self._handed_back.add(log.session)
                return
        except StoreError:
            raise
        except RedeaError as error:
            drop_resumes(log, resumes)
            await self._end(log, End("failed", str(error)))
        self._report(f"Session {log.session}: {log.state.outcome}")

    def _refusal(self, log: Log) -> Obstacle | None:
        """What this worker's settings lack for a task. Another worker's may differ."""
        assert log.ledger.task
        repo, workflow = log.ledger.task.repo, log.state.workflow
        if not self._ceiling.allows_repo(repo):
            return Obstacle(None, f"The worker's {FLEET_REPOS.key} does not allow {repo}.")
        if workflow and workflow not in self._workflows:
            has = ", ".join(self._workflows) or "none"
            remedy = f"Add its file to the workers' {FLEET_WORKFLOWS.key}."
            return Obstacle(
                None, f"The worker has no workflow `{workflow}`. It has: {has}. {remedy}"
            )
        return None

    async def _run(self, log: Log, resumes: list[Resume], drive: RunInWorkspace) -> Obstacle | None:
        """Run the session. If it stops for something that this worker lacks, return that."""
        log.listeners.append(self.slots.follow_provider)
        try:
            self.slots.check_room()
            await self._check_out_and_drive(log, resumes, drive)
        except _Stopped:
            await self._end(log, self._handover())
        except EnvironmentFault as error:
            return self._hand_backs.note(log, error.fault, str(error))
        except OSError as error:
            return self._hand_backs.note(
                log, "disk", f"It cannot keep the files: {cause_of(error)}."
            )
        if log.ledger.placement_times:  # no run has ended since `Placed`
            await self._end(log, self._handover())
        ended = log.state.ended
        if ended and ended.outcome == "waiting" and ended.cause not in (None, "outage"):
            return self._hand_backs.note(log, cast(Fault, ended.cause), ended.text)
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
        if (
            deaths := _count_deaths(log.ledger.placement_times, self._services.now())
        ) >= _DEATHS_TO_FAIL:
            raise RedeaError(
                f"{deaths} workers in a row died while they ran this session, so it may be the "
                "cause. Look at its last calls, set sandbox.memory on the workers, and resume."
            )
        name = log.state.workflow
        options = Options(
            layers=[Layer("--set", resume.values) for resume in resumes],
            workflow=bind_workflow(self._workflows[name], task.arguments) if name else None,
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
        """Start suspects one at a time, so that a death counts only against its cause."""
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


def _count_deaths(placed: list[float], now: float) -> int:
    """How many workers in a row have died while they ran a session.

    `placed` has the times at which workers took it since a run last ended. A worker that lives
    always records an end, so each of these died.
    """
    deaths = 0
    for began in reversed(placed):
        if now - began > _CALM_TIME:
            break
        deaths, now = deaths + 1, began
    return deaths
