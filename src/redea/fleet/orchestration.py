"""The workflows that Temporal runs. They see ids and outcomes, and never prompts, output or keys.

Temporal replays this code for workflows in flight. After a change to it, the upgrade step is to
drain the workers and let those workflows end, so that no `workflow.patched` branches are needed.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError

SESSIONS, SWEEPS = "redea", "redea-sweep"  # task queues; a sweep takes no session's slot
SWEEP_ID = "redea/sweep"  # which no session can be called
DRIVE, SWEEP = "redea.drive", "redea.sweep"
_HEARTBEAT_TIMEOUT = timedelta(seconds=7)  # after which a worker is taken for dead
TASK_TIMEOUT = timedelta(seconds=4)  # how long a worker that dies with a workflow's task delays it
_FOR_EVER = timedelta(days=3650)
_KEEP_RETRYING = RetryPolicy(backoff_coefficient=1.3, maximum_interval=timedelta(seconds=3))


@dataclass
class TurnResult:
    """How a session stands after a worker's turn, and when its timer is due."""

    outcome: str
    wake_in: float | None = None
    handed_back: bool = False  # the worker has left it to another


@workflow.defn(name="redea.session")
class Session:
    """Has its session's id, and lasts while the session has a run or a timer pending.

    `begun` says that a worker has run the session before, which puts it ahead of new tasks.
    """

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, begun: bool) -> str:
        while True:
            self._woken = False
            try:
                result = await self._drive(begun, RetryPolicy(maximum_attempts=1))
            except ActivityError:  # a plain retry would go to the back of the queue
                _end_if_cancelled()
                result = await self._drive(True, _KEEP_RETRYING)
            _end_if_cancelled()
            # A hand-back does not count, or a worker that can run no task would promote them all.
            begun = begun or not result.handed_back
            if result.wake_in is None and not self._woken:
                return result.outcome
            if result.wake_in:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=result.wake_in)
            if workflow.info().get_current_history_length() > 100:
                workflow.continue_as_new(begun)

    async def _drive(self, begun: bool, retries: RetryPolicy) -> TurnResult:
        result: TurnResult = await workflow.execute_activity(
            DRIVE,
            workflow.info().workflow_id,
            result_type=TurnResult,
            start_to_close_timeout=_FOR_EVER,
            heartbeat_timeout=_HEARTBEAT_TIMEOUT,
            retry_policy=retries,
            priority=Priority(priority_key=1 if begun else 3),  # begun work goes first
        )
        return result


def _end_if_cancelled() -> None:
    """End the workflow if it has been cancelled.

    Temporal delivers a cancellation only once, as the running activity's error. If the activity
    ends at that moment, there is not even an error.
    """
    if workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError


@workflow.defn(name="redea.sweep")
class Sweep:
    """Has one worker at a time run the `Sweeper`."""

    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(
            SWEEP,
            start_to_close_timeout=_FOR_EVER,
            heartbeat_timeout=_HEARTBEAT_TIMEOUT,
            retry_policy=_KEEP_RETRYING,
        )
