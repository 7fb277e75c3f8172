"""A session's log, and the state and ledger that are folded from it.

`record` only stages an event. The driver commits before it does anything to the world and before
anyone hears of the event, so several events share one sync and no promise is weakened.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from redea.engine.folding import Folded, from_snapshot
from redea.engine.world import Observer, Services, Unobserved, local_user
from redea.journal import records
from redea.journal.contract import Batch, Lease, StoreError
from redea.session.events import Event, Rewound, RunEnded, RunStarted
from redea.session.files import digest_of
from redea.session.ledger import Ledger
from redea.session.messages import valid
from redea.session.state import State
from redea.tracing.settings import Tracer

E = TypeVar("E", bound=Event)

_SNAPSHOT_EVERY = 400


class Log:
    def __init__(
        self, services: Services, lease: Lease, folded: Folded, snapshot_at: int, observer: Observer
    ) -> None:
        self.session = lease.session
        self.lease = lease
        self._services = services
        self.observer = observer
        self._folded, self._snapshot_at = folded, snapshot_at
        self.tracer: Tracer | None = None
        self._batch = Batch()
        self._staged: list[Event] = []
        self._afterwards: list[Callable[[], None]] = []
        self._taken: set[str] = set()
        self._committing = asyncio.Lock()
        self._ran = False
        self._last_written = self.ledger.time if self.ledger.running else 0.0
        self._failure: StoreError | None = None

    @property
    def state(self) -> State:
        return self._folded.state

    @property
    def ledger(self) -> Ledger:
        return self._folded.ledger

    @property
    def next_seq(self) -> int:
        return self.ledger.seq + 1

    def crashed_at(self) -> float | None:
        """When the work of a run that never recorded its end was last under way."""
        state = self.state
        if self._ran and state.crashed:
            return state.crashed_at
        if self._ran:
            return self._services.now() if state.running or self._failure else None
        if state.crashed:
            return state.crashed_at
        if (seen := self.lease.predecessor_seen) is None:
            return None
        return max(seen, self._last_written)  # a busy process may write between two heartbeats

    def record(self, event: E) -> E:
        event = replace(event, seq=self.next_seq, parent=self.state.head, time=self._services.now())
        try:
            record = records.pack(self.session, event)
        except UnicodeEncodeError:
            event = records.reworded(event, valid)
            record = records.pack(self.session, event)
        self._batch.records.append(record)
        self._staged.append(event)
        self._ran = self._ran or isinstance(event, RunStarted)
        self._folded.apply(event)
        return event

    def branch(self, state: State, event: Rewound) -> None:
        """Go on from an earlier state."""
        self._folded.state = state
        self._snapshot_at = -(1 << 60)  # so that nobody has to fold up to the target again
        self.record(event)

    def inherit(self, events: Sequence[Event], folded: Folded) -> None:
        """Begin an empty log with the events of another. A damaged one becomes a gap."""
        sound = (event for event in events if event.kind != "damaged")
        self._batch.records += (records.pack(self.session, event) for event in sound)
        self._folded = folded

    def keep(self, data: bytes) -> str:
        digest = digest_of(data)
        self._batch.blobs[digest] = data
        return digest

    async def fetch(self, digest: str) -> bytes | None:
        async with self._committing:
            return self._batch.blobs.get(digest) or await self._services.store.blob(digest)

    def take(self, command: str) -> None:
        """The command leaves the inbox in the same commit as the events that it caused."""
        self._batch.taken.add(command)
        self._taken.add(command)

    def has_taken(self, command: str) -> bool:
        return command in self._taken

    def after_commit(self, action: Callable[[], None]) -> None:
        self._afterwards.append(action)

    async def commit(self) -> None:
        async with self._committing:
            if self._failure:  # the state is ahead of the store, so nothing may build on it
                raise self._failure
            if not (self._staged or self._batch.taken):
                return
            if self._snapshot_is_due():
                self._batch.snapshot = self._folded.snapshot()
                self._snapshot_at = self.ledger.seq
            batch, staged, afterwards = self._batch, self._staged, self._afterwards
            self._batch, self._staged, self._afterwards = Batch(), [], []
            try:
                await self._services.store.append(self.lease, batch)
            except StoreError as error:
                self._failure = error
                raise
            except asyncio.CancelledError:
                self._batch = batch.followed_by(self._batch)
                self._staged[:0], self._afterwards[:0] = staged, afterwards
                raise
            for action in afterwards:
                action()
            for event in staged:
                self.observer.event(event)
                if self.tracer:
                    self.tracer.event(event)

    def _snapshot_is_due(self) -> bool:
        """Rarely enough that writing one costs each event a constant."""
        since = self.ledger.seq - self._snapshot_at
        if self._staged and isinstance(self._staged[-1], RunEnded):
            return since > _SNAPSHOT_EVERY // 4
        return since > max(_SNAPSHOT_EVERY, len(self.state.history.messages))


@contextlib.asynccontextmanager
async def own(
    services: Services, session: str, observer: Observer | None = None
) -> AsyncIterator[Log]:
    """Become a session's one writer. This never acts."""
    owner = f"process {os.getpid()} of {local_user()} on {os.uname().nodename}"
    lease = await services.store.acquire(session, owner)
    log = None
    try:
        folded = await from_snapshot(services.store, session)
        snapshot_at = folded.ledger.seq
        await folded.catch_up(services.store, session)
        log = Log(services, lease, folded, snapshot_at, observer or Unobserved())
        yield log
    finally:
        await services.store.release(lease, log.crashed_at() if log else lease.predecessor_seen)
