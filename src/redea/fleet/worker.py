"""`redea worker`: Temporal's worker around the driver."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from datetime import timedelta
from typing import Any

from temporalio import activity, runtime
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from redea.config.declarations import ATTENDED, ENGINE
from redea.engine.ceiling import Ceiling
from redea.engine.opening import Options, mode_of
from redea.engine.trying import try_sandbox
from redea.engine.world import Services
from redea.errors import RedeaError, UsageError
from redea.extensions.settings import EXTENSIONS
from redea.fleet import folders
from redea.fleet import orchestration as plan
from redea.fleet.driving import Driver
from redea.fleet.sweeping import TASK_TIMEOUT, sweep, wake_unfinished
from redea.inference.settings import MODEL
from redea.journal.contract import Owned, StoreError
from redea.sandbox.settings import ADD_DIRS, BACKEND, READ
from redea.settings.declare import Settings
from redea.workspace.settings import ENABLED

_BEAT = 2.0  # each is a write to Temporal's database, for each running session
_CONNECT_TIME = 10.0
_ROUND = 30.0
_FIRST_SWEEPS = 3  # a sweep that is this new to Temporal may mean that it has lost its data
_FAREWELL = 10.0  # for telling Temporal, which may be down, that the sessions are free

Report = Callable[[str], None]


class Activities:
    def __init__(self, services: Services, driver: Driver, client: Client, report: Report) -> None:
        self._services, self._driver, self._client, self._report = services, driver, client, report
        self.drives: set[asyncio.Task[object]] = set()

    @activity.defn(name=plan.DRIVE)
    async def drive(self, session: str) -> plan.Rest:
        work = asyncio.create_task(self._driver.drive(session))
        self.drives.add(work)
        work.add_done_callback(self.drives.discard)
        async with self._attended(f"Session {session}"):
            # Temporal gives up on a worker that it has not heard, as when it restarts. The journal
            # says who owns the session, so the run goes on, and the next attempt finds it taken.
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([work])
            ended = work.result()
        if ended is None:
            return plan.Rest("idle")
        wake_at = ended.wake_at
        return plan.Rest(ended.outcome, wake_at and max(wake_at - self._services.now(), 0.0))

    @activity.defn(name=plan.SWEEP)
    async def sweep(self) -> None:
        async with self._attended("The sweep"):
            if activity.info().attempt <= _FIRST_SWEEPS:
                await wake_unfinished(self._services.store, self._client)
            await sweep(self._services.store, self._client)

    @contextlib.asynccontextmanager
    async def _attended(self, subject: str) -> AsyncIterator[None]:
        """Beats meanwhile, and keeps the words of an error on this machine."""

        async def beat() -> None:
            while True:
                activity.heartbeat()
                await asyncio.sleep(_BEAT)

        beating = asyncio.create_task(beat())
        try:
            yield
        except Exception as error:
            if not isinstance(error, RedeaError | RPCError):
                logging.getLogger("redea").exception("%s met a fault in redea", subject)
            elif not isinstance(error, Owned):
                self._report(f"{subject}: {error}")
            failure = type(error).__name__
        else:
            return
        finally:
            beating.cancel()
        raise ApplicationError(failure, type=failure) from None


async def work(services: Services, options: Options, slots: int, report: Report) -> int:
    """Until a signal, whose number this returns."""
    ceiling = Ceiling(services, options)
    settings = ceiling.settings
    _check(settings)
    services.store.outlast_outages(report)  # or it would lose what its running commands have done
    driver = Driver(services, ceiling, report)
    probe = await try_sandbox(services.paths, services.environ, settings, ceiling.workspace)
    client = await _connect(services, settings, driver.name)
    activities = Activities(services, driver, client, report)
    workers = _workers(client, activities, slots)
    stop = _on_signal(report)
    running = [asyncio.create_task(worker.run()) for worker in workers]
    chores = asyncio.create_task(_keep_house(services, client, driver))
    mode = mode_of(settings)
    for line in filter(None, [probe.caveat, *ceiling.warnings]):
        report(line)
    report(f"{settings[MODEL]} · {mode} mode · sandbox {settings[BACKEND]} · {ceiling.budgets}")
    report(f"Ready, with {slots} slot{'s' * (slots > 1)}, as {driver.name}.")
    try:
        endings: list[asyncio.Future[Any]] = [stop, chores, *running]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        chores.cancel()
        leaving = [asyncio.create_task(worker.shutdown()) for worker in workers]
        driver.drain()
        while activities.drives:
            await asyncio.wait(activities.drives)
        await asyncio.wait(leaving, timeout=_FAREWELL)
    if stop.done():
        return stop.result()
    cause = next(task.exception() for task in [*running, chores] if task.done())
    raise RedeaError(f"Temporal refused this worker: {_reason(cause)}. Check TEMPORAL_NAMESPACE.")


def _check(settings: Settings) -> None:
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


def _workers(client: Client, activities: Activities, slots: int) -> list[Worker]:
    def worker(
        queue: str, flow: type, task: Callable[..., object], most: int, grace: int
    ) -> Worker:
        return Worker(
            client,
            task_queue=queue,
            workflows=[flow],
            activities=[task],
            max_concurrent_activities=most,
            workflow_runner=UnsandboxedWorkflowRunner(),
            # A cached workflow would be offered to its dead worker first, and histories are short.
            max_cached_workflows=0,
            # Each open poll of a paused worker swallows a task until that times out.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            disable_eager_activity_execution=True,  # it would pass the queue's priorities by
            max_heartbeat_throttle_interval=timedelta(seconds=_BEAT),
            graceful_shutdown_timeout=timedelta(days=grace),
            debug_mode=True,  # or a pause counts as a deadlock
        )

    return [
        worker(plan.SESSIONS, plan.Session, activities.drive, slots, 1),
        worker(plan.SWEEPS, plan.Sweep, activities.sweep, 2, 0),
    ]


async def _ensure_sweep(client: Client) -> None:
    await client.start_workflow(
        plan.Sweep.run,
        id=plan.SWEEP_ID,
        task_queue=plan.SWEEPS,
        task_timeout=TASK_TIMEOUT,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )


async def _keep_house(services: Services, client: Client, driver: Driver) -> None:
    while True:
        with contextlib.suppress(StoreError):
            await folders.release_outdated(driver.root, services.store)
        await asyncio.to_thread(folders.sweep, driver.root)
        await asyncio.sleep(_ROUND)
        with contextlib.suppress(RPCError):
            await _ensure_sweep(client)


def _on_signal(report: Report) -> asyncio.Future[int]:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[int] = loop.create_future()

    def handle(number: int) -> None:
        if not stop.done():
            report("Stopping. Other workers will go on with the sessions.")
            stop.set_result(number)
        elif number == signal.SIGINT:
            os._exit(130)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, handle, number)
    return stop
