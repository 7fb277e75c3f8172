"""Holds a batch to its limits: how many of its tasks are under way, and what they cost in all.

The sweeper starts a batch's workflows only through this. It keeps no state that the journal and
Temporal cannot give the next sweeper.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from redea.config.declarations import BATCH_CONCURRENCY, BATCH_COST
from redea.engine.log import Folded, load
from redea.service.batches import stop_together
from redea.service.client import envelope
from redea.service.local import LocalClient
from redea.session.commands import Command, Interrupt, Set
from redea.session.schedule import will_run
from redea.settings.declare import Setting

_LIMITS = BATCH_COST.key, BATCH_CONCURRENCY.key


class _Task:
    """What is known of one task, as of the event `seq`."""

    def __init__(self) -> None:
        self.seq, self.cost = 0, 0.0
        self.is_due = self.has_answered = self.has_begun = False
        self.limits: dict[str, tuple[float, float]] = {}  # by key, since when and how much
        self.folded: Folded | None = None  # kept only while it runs, since it is large

    def update(self, folded: Folded, inbox: list[Command], now: float) -> None:
        state, ledger = folded.state, folded.ledger
        self.seq, self.cost, self.has_begun = ledger.seq, ledger.spent.cost, bool(ledger.placement)
        self.folded = folded if state.running else None
        self.has_answered = state.running and state.stop_reason == "end"
        is_stopped = bool(inbox) and isinstance(inbox[-1], Interrupt)
        self.is_due = bool(ledger.seq) and not is_stopped
        self.is_due &= will_run(state, inbox, now, supervised=True)
        self.limits = dict(ledger.batch_limits)
        for values in (command.values for command in inbox if isinstance(command, Set)):
            self.limits |= {key: (now, values[key]) for key in _LIMITS if values.get(key)}


class BatchLimiter:
    """Starts the workflows of one batch's tasks as its limits allow, and stops those past them."""

    def __init__(
        self,
        name: str,
        client: LocalClient,
        wake: Callable[[str, bool], Awaitable[None]],
        has_workflow: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._name, self._client, self._store = name, client, client.services.store
        self._wake, self._has_workflow = wake, has_workflow
        self._tasks: dict[str, _Task] = {}
        self._held: dict[str, None] = {}  # tasks that wait to be started, the oldest first
        self._started: set[str] = set()
        self._has_limits = False

    @property
    def needs_ticks(self) -> bool:
        """Whether a task waits to be started, or one is under way that a limit may concern."""
        return bool(self._held or (self._started and self._has_limits))

    async def adopt(self, sessions: Iterable[str]) -> None:
        """Learn of these tasks, whose workflows an earlier sweeper may have started."""
        for session in sessions:
            if (await self._read(session)).is_due:
                if await self._has_workflow(session):
                    self._started.add(session)
                else:
                    self._held[session] = None

    async def notify(self, session: str) -> None:
        """Learn that a task has a new command."""
        task = await self._read(session)
        if task.is_due and session not in self._started:
            self._held[session] = None
        else:
            await self._wake(session, task.has_begun)

    async def _read(self, session: str) -> _Task:
        task = self._tasks.setdefault(session, _Task())
        # The log is read last, since whatever has left the inbox is in it by then.
        inbox = [entry.command for entry in await self._store.inbox(session)]
        folded = task.folded or await load(self._store, session)
        await folded.catch_up(self._store, session)
        task.update(folded, inbox, self._client.services.now())
        self._has_limits |= bool(task.limits)
        if not task.is_due:
            self._started.discard(session)
            self._held.pop(session, None)
        return task

    async def tick(self) -> None:
        """Catch up with the tasks that are not over, and then stop or start some."""
        followed = [*self._held, *(self._started if self._has_limits else ())]
        for session, head in (await self._store.heads(followed)).items():
            if head != self._tasks[session].seq:
                await self._read(session)
        await self._stop_if_spent()
        most = self._limit(BATCH_CONCURRENCY)
        for session in sorted(self._held, key=lambda name: not self._tasks[name].has_begun):
            if len(self._started) < most:
                await self._wake(session, self._tasks[session].has_begun)
                self._started.add(session)
                del self._held[session]

    def _limit(self, setting: Setting[Any]) -> float:
        """A limit of the batch, which is the latest value that any of its tasks was given.

        Tasks may disagree, since a change does not reach those that are already done.
        """
        given = (task.limits.get(setting.key) for task in self._tasks.values())
        return max(filter(None, given), default=(0.0, math.inf))[1]

    async def _stop_if_spent(self) -> None:
        spent, most = sum(task.cost for task in self._tasks.values()), self._limit(BATCH_COST)
        if spent < most:
            return
        text = (
            f"The batch reached its limit of ${most:g} (${spent:.4f} spent). To go on: "
            f"redea resume --batch {self._name} --batch-cost USD"
        )
        stops = {
            session: Interrupt(text, **envelope())
            for session in (*self._held, *self._started)
            # One that has answered costs no more, unless its check sends it on.
            if not self._tasks[session].has_answered
        }
        await stop_together(self._client, stops, 0)
        for session in stops:
            await self._read(session)
