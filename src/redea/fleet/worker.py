"""`redea worker`: connects to Temporal, and carries out the activities of its workflows."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import timedelta
from typing import Any

from temporalio import activity, runtime
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    PollerBehaviorSimpleMaximum,
    UnsandboxedWorkflowRunner,
    Worker,
    WorkerTuner,
)

from redea.config.ceiling import WorkerCeiling
from redea.config.declarations import ATTENDED, ENGINE
from redea.config.loading import mode_of
from redea.engine.services import Services
from redea.errors import RedeaError, UsageError
from redea.extensions.settings import EXTENSIONS
from redea.fleet import checkouts, orchestration
from redea.fleet.sweeping import Sweeper
from redea.fleet.turns import TaskRunner
from redea.inference.catalog import provider_of
from redea.inference.settings import MODEL
from redea.journal.contract import SessionOwned, StoreError
from redea.processes import stop_signal
from redea.sandbox.settings import ADD_DIRS, BACKEND, READ
from redea.service.checks import check_sandbox
from redea.service.remote_git import run_git
from redea.settings.declare import Settings
from redea.settings.layers import Layer
from redea.text import count
from redea.workspace.settings import ENABLED

_HEARTBEAT = 2.0  # each is a write to Temporal's database, for each running session
_CONNECT_TIME = 10.0
_POLL_TIME = 90.0  # within which a live worker polls again
_CLEAN_UP_EVERY = 30.0
# The sweep's workflow lasts for ever. If it is on one of its first attempts, Temporal may have lost
# its data, and so the workflows of unfinished tasks too.
_FIRST_SWEEPS = 3
_SHUTDOWN_TIME = 10.0  # for telling Temporal, which may be down, that the sessions are free

Report = Callable[[str], None]
SlotSupplier = CustomSlotSupplier | FixedSizeSlotSupplier


class Activities:
    """What Temporal's workflows ask a worker to do."""

    def __init__(
        self, services: Services, runner: TaskRunner, client: Client, report: Report
    ) -> None:
        self._services, self._runner, self._client, self._report = services, runner, client, report
        self.drives: set[asyncio.Task[object]] = set()

    @activity.defn(name=orchestration.DRIVE)
    async def drive(self, session: str) -> orchestration.TurnResult:
        work = asyncio.create_task(self._runner.take_turn(session))
        self.drives.add(work)
        work.add_done_callback(self.drives.discard)
        async with self._heartbeating(f"Session {session}"):
            # Temporal cancels an activity whose heartbeats it has missed, as when it restarts.
            # That is ignored, since the journal says who owns the session. The run goes on here,
            # and Temporal's next attempt finds the session owned.
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([work])
            return work.result()

    @activity.defn(name=orchestration.SWEEP)
    async def sweep(self) -> None:
        async with self._heartbeating("The sweep"):
            sweeper = Sweeper(self._services, self._client, self._report)
            await sweeper.run(wake_unfinished=activity.info().attempt <= _FIRST_SWEEPS)

    @contextlib.asynccontextmanager
    async def _heartbeating(self, subject: str) -> AsyncIterator[None]:
        """Send heartbeats meanwhile. Temporal learns only the type of an error, never its text."""

        async def beat() -> None:
            while True:
                # A worker that is cut off from the store must lose its work to the others.
                if self._runner.slots.reaches_store:
                    activity.heartbeat()
                await asyncio.sleep(_HEARTBEAT)

        beating = asyncio.create_task(beat())
        try:
            yield
        except Exception as error:
            if not isinstance(error, RedeaError | RPCError):
                logging.getLogger("redea").exception("%s met a fault in redea", subject)
            elif not isinstance(error, SessionOwned):
                self._report(f"{subject}: {error}")
            failure = type(error).__name__
        else:
            return
        finally:
            beating.cancel()
        raise ApplicationError(failure, type=failure) from None


async def work(
    services: Services, workspace: str, layers: Sequence[Layer], slots: int, report: Report
) -> int:
    """Take tasks until a signal comes, and return its number."""
    ceiling = WorkerCeiling(services.paths, services.environ, workspace, layers)
    settings = ceiling.settings
    await run_git(services.environ, "--version")  # which fails at once if git is not installed
    _check(ceiling)
    services.store.wait_out_outages(report)  # giving up would lose running commands' results
    name = f"process {os.getpid()} on {os.uname().nodename}"
    runner = TaskRunner(services, ceiling, name, slots, lambda: _live_workers(client), report)
    probe = await check_sandbox(services.paths, services.environ, settings, ceiling.workspace)
    client = await _connect(services, settings, name)
    activities = Activities(services, runner, client, report)
    workers = _workers(client, activities, runner.slots)
    stop = stop_signal(lambda: report("Stopping. Other workers will go on with the sessions."))
    running = [asyncio.create_task(worker.run()) for worker in workers]
    upkeep = asyncio.create_task(_clean_up_regularly(services, client, runner))
    watching = asyncio.create_task(runner.slots.watch_store(services.store))
    mode = mode_of(settings)
    for line in filter(None, [probe.caveat, *ceiling.warnings]):
        report(line)
    budgets = ceiling.describe_budgets()
    report(f"{settings[MODEL]} · {mode} mode · sandbox {settings[BACKEND]} · {budgets}")
    report(f"Ready, with {count(slots, 'slot')}, as {name}.")
    try:
        endings: list[asyncio.Future[Any]] = [stop, upkeep, *running]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        upkeep.cancel()
        leaving = [asyncio.create_task(worker.shutdown()) for worker in workers]
        await runner.drain()
        while activities.drives:
            await asyncio.wait(activities.drives)
        watching.cancel()
        await asyncio.wait(leaving, timeout=_SHUTDOWN_TIME)
    if stop.done():
        return stop.result()
    cause = next(task.exception() for task in [*running, upkeep] if task.done())
    raise RedeaError(f"Temporal refused this worker: {_reason(cause)}. Check TEMPORAL_NAMESPACE.")


def _check(ceiling: WorkerCeiling) -> None:
    """Refuse to start with settings with which no task could work."""
    model = ceiling.settings[MODEL]
    if provider_of(model) == "local" and MODEL.key not in ceiling.settings.origins:
        raise UsageError(
            f"This worker has no provider's key, so its tasks would get the small model {model}. "
            f"Set a key, such as ANTHROPIC_API_KEY. To use that model, pass --model {model}."
        )
    for pattern in ("", *(pattern for pattern, _ in ceiling.environments)):
        _check_settings(ceiling.for_repo(pattern).settings)


def _check_settings(settings: Settings) -> None:
    if settings[ATTENDED] or not settings[ENABLED]:
        raise UsageError(
            f"A worker needs {ENABLED.key}, to rebuild workspaces, and never waits for a person "
            f"as {ATTENDED.key} asks. Leave both at their defaults."
        )
    for setting in (EXTENSIONS, READ, ADD_DIRS):
        for path in (path for path in settings[setting] if not path.startswith(("/", "~/"))):
            raise UsageError(
                f"{setting.key} names {path}, which would be taken from each task's repository. "
                "Give a worker absolute paths."
            )


async def _connect(services: Services, settings: Settings, name: str) -> Client:
    # Its own log is a line for each failed poll, and the worker says what matters.
    quiet = runtime.Runtime(telemetry=runtime.TelemetryConfig(logging=None))
    logging.getLogger("temporalio").setLevel(logging.ERROR)
    address = settings[ENGINE]
    try:
        config = ClientConfig.load_client_connect_config(override_env_vars=services.environ)
        address = config["target_host"] = address or config.get("target_host", "127.0.0.1:7233")
        async with asyncio.timeout(_CONNECT_TIME):
            client = await Client.connect(**config, runtime=quiet, identity=name)
            await _ensure_sweep(client)
    except (RuntimeError, ValueError, OSError, RPCError) as error:
        raise RedeaError(
            f"Cannot use Temporal at {address or 'its address'}: {_reason(error)}. Start it, or "
            f"check {ENGINE.key} and the TEMPORAL_ variables. `redea fleet` starts one for a trial."
        ) from None
    return client


def _reason(error: BaseException | None) -> str:
    text = str(error) or "it does not answer"
    return "the connection was refused" if "ConnectionRefused" in text else text[:300].rstrip(".")


async def _live_workers(client: Client) -> set[str]:
    """The workers that ask for workflow tasks, which even a busy one does. Empty if unknown."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=orchestration.SESSIONS),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    try:
        pollers = (await client.workflow_service.describe_task_queue(request)).pollers
    except RPCError:
        return set()
    return {x.identity for x in pollers if x.last_access_time.seconds > time.time() - _POLL_TIME}


def _workers(client: Client, activities: Activities, slots: SlotSupplier) -> list[Worker]:
    def worker(
        queue: str,
        flow: type,
        task: Callable[..., object],
        supplier: SlotSupplier,
        grace: timedelta,
    ) -> Worker:
        plenty = FixedSizeSlotSupplier(100)
        return Worker(
            client,
            task_queue=queue,
            workflows=[flow],
            activities=[task],
            tuner=WorkerTuner.create_composite(
                workflow_supplier=plenty,
                activity_supplier=supplier,
                local_activity_supplier=plenty,
                nexus_supplier=plenty,
            ),
            workflow_runner=UnsandboxedWorkflowRunner(),
            # A cached workflow would be offered to its dead worker first, and histories are short.
            max_cached_workflows=0,
            # A frozen worker's open polls still get tasks, which then wait for a time-out.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            disable_eager_activity_execution=True,  # it would bypass the queue's priorities
            max_heartbeat_throttle_interval=timedelta(seconds=_HEARTBEAT),
            graceful_shutdown_timeout=grace,
            debug_mode=True,  # turns off the deadlock detector, which a frozen process would trip
        )

    # At shutdown, `TaskRunner.drain` ends the sessions' activities, and Temporal cancels the sweep.
    until_drained, at_once = timedelta(days=1), timedelta(0)
    return [
        worker(
            orchestration.SESSIONS, orchestration.Session, activities.drive, slots, until_drained
        ),
        worker(
            orchestration.SWEEPS,
            orchestration.Sweep,
            activities.sweep,
            FixedSizeSlotSupplier(2),
            at_once,
        ),
    ]


async def _ensure_sweep(client: Client) -> None:
    await client.start_workflow(
        orchestration.Sweep.run,
        id=orchestration.SWEEP_ID,
        task_queue=orchestration.SWEEPS,
        task_timeout=orchestration.TASK_TIMEOUT,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )


async def _clean_up_regularly(services: Services, client: Client, runner: TaskRunner) -> None:
    while True:
        with contextlib.suppress(StoreError):
            await checkouts.release_outdated(runner.root, services.store)
        await asyncio.to_thread(checkouts.remove_stale, runner.root)
        await asyncio.sleep(_CLEAN_UP_EVERY)
        with contextlib.suppress(RPCError):
            await _ensure_sweep(client)
