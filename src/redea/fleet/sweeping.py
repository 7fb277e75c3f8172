"""Keeps Temporal and the journal in step. One worker at a time does this.

A task with a new command has its workflow signalled. So senders only write to an inbox: they need
no access to Temporal, and there is no second write for them to crash before.

A task of a batch is signalled by the batch's `BatchLimiter`, when its limits allow.

A task whose workflow an operator has cancelled or terminated is interrupted. That is done here
because a terminated workflow is never told.

Doing either twice does no harm, so a sweeper that takes over needs no state from the last one.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from redea.config.options import Options
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.fleet.batches import BatchLimiter
from redea.fleet.orchestration import SESSIONS, TASK_TIMEOUT, Session
from redea.service.local import LocalClient
from redea.service.schedulers import is_task
from redea.session.commands import Interrupt
from redea.session.events import RunStarted, Submitted

_WAKES_AT_ONCE = 16
_PAUSE = 0.05  # seconds between two rounds, at least
_BATCH_TICK = 0.2  # seconds between two looks at the batches that have work left
_SUBMITTING = 0.5  # seconds to wait for a task whose command came before its events
_LISTING_PAUSE = 2.0  # seconds between two listings of the stopped workflows, at least
_LISTING_OVERLAP = timedelta(minutes=5)  # Temporal's lists lag, and its clock may differ from ours
_INTERRUPT_TIME = 1.0  # seconds to wait for a running task to take its interrupt
_STOPPED = "WorkflowType = 'redea.session' AND ExecutionStatus IN ('Canceled', 'Terminated')"


class Sweeper:
    """Signals workflows and interrupts tasks, for as long as its worker has the sweep."""

    def __init__(self, services: Services, temporal: Client, report: Callable[[str], None]) -> None:
        self._store, self._temporal, self._report = services.store, temporal, report
        self._sessions = LocalClient(services, Options())
        self._next_listing = 0.0
        self._closed_after: datetime | None = None  # where the next listing starts
        self._listed: set[str] = set()  # the run ids in the last one
        self._listing_fails = False
        self._limiters: dict[str, BatchLimiter] = {}  # by batch

    async def run(self, *, wake_unfinished: bool) -> None:
        """Sweep for ever. Pass `wake_unfinished` if Temporal may have lost its workflows."""
        await self._interrupt_stopped()  # first, or a signal would start their workflows again
        await self._take_over(wake_unfinished=wake_unfinished)
        store, known = self._store, dict[str, int]()
        # `known` has the latest inbox entry that has been seen of each session, and `unsignalled`
        # the tasks whose workflows are yet to be woken, with whether each has begun.
        unsignalled: dict[str, bool] = {}
        while True:
            await self._interrupt_stopped()
            pending = await store.pending_inboxes()
            known = {name: last for name, last in known.items() if pending.get(name) == last}
            for session in sorted(pending.keys() - known.keys(), key=pending.__getitem__):
                # Events 2 to 5. A submitted task has four events, so a fifth means it has begun.
                if first := await store.read(session, 1, 4):
                    known[session] = pending[session]
                    if isinstance(first[0], Submitted) and first[0].batch:
                        await (await self._limiter(first[0].batch)).notify(session)
                    elif isinstance(first[0], Submitted):
                        unsignalled[session] = len(first) > 3
            # An approval must not wait for thousands of new tasks to be announced.
            next_ones = sorted(unsignalled, key=unsignalled.__getitem__, reverse=True)[
                :_WAKES_AT_ONCE
            ]
            await asyncio.gather(*(self._wake(name, unsignalled.pop(name)) for name in next_ones))
            busy = [limiter for limiter in self._limiters.values() if limiter.needs_ticks]
            for limiter in busy:
                await limiter.tick()
            if not unsignalled:
                await asyncio.sleep(_PAUSE)
                is_submitting = len(known) < len(pending)
                with contextlib.suppress(TimeoutError):
                    limit = _BATCH_TICK if busy else _SUBMITTING if is_submitting else None
                    await asyncio.wait_for(store.wait_for_any_inbox(), limit)

    async def _take_over(self, *, wake_unfinished: bool) -> None:
        """Take up the tasks that have no command, but were running or wait for a timer."""
        for task in await self._store.sessions():
            if task.repo and (run := task.run) and (isinstance(run, RunStarted) or run.wake_at):
                if task.batch:
                    await self._limiter(task.batch)
                elif wake_unfinished:
                    await self._wake(task.id, True)

    async def _limiter(self, batch: str) -> BatchLimiter:
        if batch not in self._limiters:
            limiter = BatchLimiter(batch, self._sessions, self._wake, self._has_workflow)
            await limiter.adopt(x.id for x in await self._store.sessions() if x.batch == batch)
            self._limiters[batch] = limiter
        return self._limiters[batch]

    async def _wake(self, session: str, begun: bool) -> None:
        await self._temporal.start_workflow(
            Session.run,
            begun,
            id=session,
            task_queue=SESSIONS,
            task_timeout=TASK_TIMEOUT,
            start_signal="wake",
        )

    async def _interrupt_stopped(self) -> None:
        """Interrupt the tasks whose workflows were stopped lately, if it is time to look again."""
        if time.monotonic() < self._next_listing:
            return
        query, began = _STOPPED, datetime.now(UTC)
        if self._closed_after:
            query += f" AND CloseTime > '{self._closed_after.isoformat()}'"
        try:
            stopped = {run.run_id: run async for run in self._temporal.list_workflows(query)}
            for run_id in stopped.keys() - self._listed:
                await self._interrupt(stopped[run_id])
        except RPCError as error:  # lists have a database of their own, and tasks run without it
            if not self._listing_fails:
                self._report(f"Cancels in Temporal go unseen until it lists workflows: {error}")
            self._listing_fails = True
        else:
            self._listed, self._closed_after = set(stopped), began - _LISTING_OVERLAP
            self._listing_fails = False
        self._next_listing = time.monotonic() + _LISTING_PAUSE

    async def _interrupt(self, run: WorkflowExecution) -> None:
        session, command = run.id, Interrupt(id=f"stopped {run.run_id}", actor="Temporal")
        if (
            await is_task(self._store, session)
            and not await self._store.was_sent(session, command.id)
            and await self._is_latest(run)
        ):
            self._report(f"Session {session}: its workflow was stopped, so it is interrupted")
            try:
                await self._sessions.apply_without_run(session, command, _INTERRUPT_TIME)
            except RedeaError as error:  # one damaged session must not stop the sweep
                self._report(f"Session {session}: {error}")

    async def _is_latest(self, run: WorkflowExecution) -> bool:
        """Return whether no later command has started the task's workflow again."""
        latest = await self._latest_workflow(run.id)
        return latest is not None and latest.run_id == run.run_id

    async def _has_workflow(self, session: str) -> bool:
        latest = await self._latest_workflow(session)
        return latest is not None and latest.status == WorkflowExecutionStatus.RUNNING

    async def _latest_workflow(self, session: str) -> WorkflowExecution | None:
        """None if the task has had none within the namespace's retention."""
        try:
            return await self._temporal.get_workflow_handle(session).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None
