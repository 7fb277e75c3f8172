"""Reading a session's state and ledger out of a store."""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from redea import __version__
from redea.journal.contract import Store, events
from redea.session import fold
from redea.session.events import Event, Rewound
from redea.session.ledger import Ledger, enter
from redea.session.state import State

_SNAPSHOT_FORMAT = f"{__version__} {fold.VERSION}\n".encode()


class Folded(msgspec.Struct):
    state: State = msgspec.field(default_factory=State)
    ledger: Ledger = msgspec.field(default_factory=Ledger)

    def apply(self, event: Event) -> None:
        fold.evolve(self.state, event)
        enter(self.ledger, event)

    async def follow(self, store: Store, session: str, event: Event) -> None:
        """Apply the next stored event, which may begin a branch."""
        if isinstance(event, Rewound) and event.conversation:
            self.state = await state_at(store, session, self.ledger, event.to)
        self.apply(event)

    async def catch_up(self, store: Store, session: str) -> None:
        async for event in events(store, session, self.ledger.seq):
            await self.follow(store, session, event)

    def snapshot(self) -> bytes:
        return _SNAPSHOT_FORMAT + msgspec.msgpack.encode(self)


async def branch(
    store: Store, session: str, ledger: Ledger, end: int, after: int = 0
) -> AsyncIterator[Event]:
    """The events from the root to `end`, without those of other branches."""
    for part in ledger.path(end):
        if part.stop - 1 > after:
            async for event in events(store, session, max(part.start - 1, after)):
                if event.seq not in part:
                    break
                yield event


async def state_at(store: Store, session: str, ledger: Ledger, seq: int) -> State:
    state = State()
    async for event in branch(store, session, ledger, seq):
        fold.evolve(state, event)
    return state


async def from_snapshot(store: Store, session: str) -> Folded:
    """The session as far as its snapshot goes, if this version can read that."""
    snapshot = await store.snapshot(session)
    if snapshot and snapshot.startswith(_SNAPSHOT_FORMAT):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(snapshot[len(_SNAPSHOT_FORMAT) :], type=Folded)
    return Folded()


async def load(store: Store, session: str) -> Folded:
    folded = await from_snapshot(store, session)
    await folded.catch_up(store, session)
    return folded
