"""Reads a session's log from the store, and appends to it.

Anyone can `load` a session. Appending needs a `Log`, which `acquire_log` gives to one process
at a time.

`Log.record` folds an event into the state at once, but only stages it for the store. The driver
commits before it acts on an event and before anyone is told of it, so several events share one
sync. Another task may commit at any `await`, so events that must be stored together are recorded
with no `await` between them.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from redea import __version__
from redea.config.paths import local_user
from redea.engine.services import Services
from redea.inference.contract import Delta
from redea.journal import records
from redea.journal.contract import Batch, InboxEntry, Lease, Store, StoreError, events
from redea.session import fold
from redea.session.changes import digest_of
from redea.session.commands import Command
from redea.session.events import (
    Compaction,
    CompactionUndone,
    Damaged,
    Event,
    Rewound,
    RunEnded,
    RunStarted,
)
from redea.session.ledger import Ledger, apply_to_ledger
from redea.session.messages import valid
from redea.session.state import Replaced, State
from redea.tracing.export import Tracer
from redea.views.status import Row, row

_SNAPSHOT_FORMAT = f"{__version__} {fold.VERSION}\n".encode()


class Folded(msgspec.Struct):
    """A session's state and ledger, as of some event."""

    state: State = msgspec.field(default_factory=State)
    ledger: Ledger = msgspec.field(default_factory=Ledger)

    def apply(self, event: Event) -> None:
        fold.evolve(self.state, event)
        apply_to_ledger(self.ledger, event, self.state)

    async def apply_stored(self, store: Store, session: str, event: Event) -> None:
        """Apply the next stored event. A rewind first restores the state of its target."""
        if isinstance(event, Rewound) and event.conversation:
            self.state = await state_at(store, session, self.ledger, event.to)
        elif isinstance(event, CompactionUndone):
            await self.load_replaced(store, session)
        self.apply(event)

    async def load_replaced(self, store: Store, session: str) -> None:
        """Read what the latest compaction in effect replaced, unless the state has that."""
        if self.state.compactions and not self.state.before_compaction:
            then = await state_at(store, session, self.ledger, self.state.compactions[-1])
            self.state.before_compaction = then.before_compaction

    async def catch_up(self, store: Store, session: str) -> None:
        async for event in events(store, session, self.ledger.seq):
            await self.apply_stored(store, session, event)

    def snapshot(self) -> bytes:
        return _SNAPSHOT_FORMAT + msgspec.msgpack.encode(self)


async def branch_events(
    store: Store, session: str, ledger: Ledger, end: int, after: int = 0
) -> AsyncIterator[Event]:
    """The events from the first to `end`, without those of other branches."""
    for part in ledger.path(end):
        if part.stop - 1 > after:
            async for event in events(store, session, max(part.start - 1, after)):
                if event.seq not in part:
                    break
                yield event


async def state_at(store: Store, session: str, ledger: Ledger, seq: int) -> State:
    """The state just after an event."""
    state, replaced = State(), list[Replaced | None]()
    async for event in branch_events(store, session, ledger, seq):
        if isinstance(event, CompactionUndone) and replaced:
            state.before_compaction = replaced.pop()
        fold.evolve(state, event)
        if isinstance(event, Compaction):
            replaced.append(state.before_compaction)
    return state


async def from_snapshot(store: Store, session: str) -> Folded:
    """The session as of its snapshot, or an empty one if this version cannot read that."""
    snapshot = await store.snapshot(session)
    if snapshot and snapshot.startswith(_SNAPSHOT_FORMAT):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(snapshot[len(_SNAPSHOT_FORMAT) :], type=Folded)
    return Folded()


async def load(store: Store, session: str) -> Folded:
    """The session as it is now. One that does not exist has `ledger.seq` 0."""
    folded = await from_snapshot(store, session)
    await folded.catch_up(store, session)
    return folded


async def waiting_commands(store: Store, session: str) -> list[Command]:
    """The commands in a session's inbox, oldest first."""
    return [entry.command for entry in await store.inbox(session)]


async def session_rows(store: Store, place: str | None = None) -> dict[str, Row]:
    """The row of each session of a workspace or repository, or of all, by id."""
    return {summary.id: row(summary) for summary in await store.sessions(place)}


class Observer(Protocol):
    """Is told of a session's progress as it happens."""

    def event(self, event: Event) -> None:
        """Called once the event is durable."""

    def delta(self, delta: Delta) -> None:
        """Called with live text, which is never stored."""


class _NoObserver:
    def event(self, event: Event) -> None:
        pass

    def delta(self, delta: Delta) -> None:
        pass


E = TypeVar("E", bound=Event)

_SNAPSHOT_EVERY = 400  # events


class Log:
    """The log of a session that this process owns, with the state that it folds into."""

    def __init__(
        self, services: Services, lease: Lease, folded: Folded, snapshot_at: int, observer: Observer
    ) -> None:
        self.session = lease.session
        self.lease = lease
        self._services = services
        self.observer = observer
        self._folded, self._snapshot_at = folded, snapshot_at
        self.tracer: Tracer | None = None
        self.listeners: list[Callable[[Event], None]] = []  # hear of each event before its commit
        self._batch = Batch()
        self._staged: list[Event] = []
        self._afterwards: list[Callable[[], None]] = []
        self._taken: set[str] = set()  # the ids of commands
        self._committing = asyncio.Lock()
        self._ran = False  # this owner has started a run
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
        """When a run that never recorded its end was last known to be alive."""
        state = self.state
        if state.crashed:  # an earlier crash, which no run has recovered from yet
            return state.crashed_at
        if self._ran:  # this owner's own run ends now, if it is still open or its commit failed
            return self._services.now() if state.running or self._failure else None
        if (seen := self.lease.crashed_at) is None:  # the last owner's final heartbeat
            return None
        return max(seen, self._last_written)  # a busy process may write between two heartbeats

    def record(self, event: E) -> E:
        """Number and stage an event, fold it into the state, and return it."""
        event = replace(event, seq=self.next_seq, parent=self.state.head, time=self._services.now())
        try:
            record = records.pack(self.session, event)
        except UnicodeEncodeError:
            event = records.map_strings(event, valid)
            record = records.pack(self.session, event)
        self._batch.records.append(record)
        self._staged.append(event)
        self._ran = self._ran or isinstance(event, RunStarted)
        self._folded.apply(event)
        for listener in self.listeners:
            listener(event)
        return event

    def record_rewind(self, state: State, event: Rewound) -> None:
        """Record a rewind, and go on from the earlier state."""
        self._folded.state = state
        self._snapshot_at = -(1 << 60)  # forces a snapshot, so that loading need not replay
        self.record(event)

    async def undo_compaction(self, actor: str) -> None:
        """Record that the latest compaction in effect is undone."""
        await self.commit()
        await self._folded.load_replaced(self._services.store, self.session)
        self.record(CompactionUndone(actor))

    def inherit(self, events: Sequence[Event], folded: Folded) -> None:
        """Begin an empty log with the events of another. What was damaged there is lost here."""
        for event in events:
            event = replace(event, accepted=True) if isinstance(event, Damaged) else event
            self._batch.records.append(records.pack(self.session, event))
        self._folded = folded

    def put_blob(self, data: bytes) -> str:
        """Stage a blob for the next commit. Returns its digest."""
        digest = digest_of(data)
        self._batch.blobs[digest] = data
        return digest

    async def put_blob_if_new(self, data: bytes) -> str:
        """Like `put_blob`, for large data that the store probably has already."""
        is_new = await self._services.store.missing([digest := digest_of(data)])
        return self.put_blob(data) if is_new else digest

    async def get_blob(self, digest: str) -> bytes | None:
        async with self._committing:
            return self._batch.blobs.get(digest) or await self._services.store.blob(digest)

    def take(self, command: str) -> None:
        """Remove a command from the inbox, in the same commit as the events that it caused."""
        self._batch.taken.add(command)
        self._taken.add(command)

    def has_taken(self, command: str) -> bool:
        return command in self._taken

    async def inbox_entries(self) -> list[InboxEntry]:
        entries = await self._services.store.inbox(self.session)
        return [entry for entry in entries if entry.command.id not in self._taken]

    async def inbox(self) -> list[Command]:
        """The commands that wait, oldest first, without those that are already taken."""
        return [entry.command for entry in await self.inbox_entries()]

    def after_commit(self, action: Callable[[], None]) -> None:
        self._afterwards.append(action)

    async def commit(self) -> None:
        """Write all that is staged in one transaction, and then tell the observers."""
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
                # It may have been written. A store accepts a batch again at the start of the next.
                self._batch = batch.followed_by(self._batch)
                self._staged[:0], self._afterwards[:0] = staged, afterwards
                raise
            for action in afterwards:
                action()
            for event in staged:
                self.observer.event(event)
                if self.tracer:
                    self.tracer.event(event)

    async def check_lease(self) -> None:
        """Raise Fenced if another process has taken the session."""
        async with self._committing:
            await self._services.store.append(self.lease, Batch())

    def _snapshot_is_due(self) -> bool:
        """Snapshots get rarer as they grow, so that their cost for each event stays constant."""
        since = self.ledger.seq - self._snapshot_at
        if self._staged and isinstance(self._staged[-1], RunEnded):
            return since > _SNAPSHOT_EVERY // 4
        return since > max(_SNAPSHOT_EVERY, len(self.state.history.messages))


@contextlib.asynccontextmanager
async def acquire_log(
    services: Services, session: str, observer: Observer | None = None
) -> AsyncIterator[Log]:
    """Become the one process that may append to a session. Raises SessionOwned if another is."""
    owner = f"process {os.getpid()} of {local_user()} on {os.uname().nodename}"
    lease = await services.store.acquire(session, owner)
    log = None
    try:
        folded = await from_snapshot(services.store, session)
        snapshot_at = folded.ledger.seq
        await folded.catch_up(services.store, session)
        log = Log(services, lease, folded, snapshot_at, observer or _NoObserver())
        yield log
    finally:
        await services.store.release(lease, log.crashed_at() if log else lease.crashed_at)
