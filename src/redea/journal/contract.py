"""What the engine asks of a store."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol

from msgspec import Struct, field

from redea.errors import RedeaError
from redea.journal.records import Record
from redea.session.commands import Command
from redea.session.events import Event

MAX_WAIT_SECONDS = 5.0  # for news, in seconds


class StoreError(RedeaError):
    """The store cannot be read or written."""


class SessionOwned(RedeaError):
    """Another live process owns the session."""


class SessionExists(RedeaError):
    """A session of this name exists."""


class Fenced(StoreError):
    """The session has a newer owner."""


def owned(session: str, owner: str | None, lead: str = "Session") -> SessionOwned:
    return SessionOwned(
        f"{lead} {session} is owned by {owner or 'another process'}. "
        f"Wait for it, or stop its run with `redea interrupt {session}`. "
        "A terminal owns a session until you leave it."
    )


def taken(session: str) -> SessionExists:
    return SessionExists(f"Session {session} exists. Choose another name with --session.")


def fenced(session: str, successor: str) -> Fenced:
    return Fenced(f"Session {session} was taken over by {successor}, so this run stops.")


class Lease(Struct, frozen=True):
    session: str
    fence: int
    # When an owner that crashed was last known to be alive, if the store can tell.
    crashed_at: float | None = None


class Batch(Struct):
    records: list[Record] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)  # commands that leave the inbox
    snapshot: bytes | None = None

    def followed_by(self, later: "Batch") -> "Batch":
        return Batch(
            self.records + later.records,
            self.blobs | later.blobs,
            self.taken | later.taken,
            later.snapshot or self.snapshot,
        )


class InboxEntry(Struct, frozen=True):
    command: Command
    fence: int  # of the owner at the time when it was sent


class SessionExcerpt(Struct, frozen=True):
    id: str
    first: list[Event]  # enough to hold the first prompt
    last: list[Event]  # the latest start of a run, any end after it, and the latest event
    owner: str | None


class Spool(Protocol):
    """Where a running command's output outlives a crash of the process. Best effort."""

    def append(self, data: bytes) -> None: ...

    def replace(self, data: bytes) -> None: ...

    def read(self) -> bytes: ...

    def discard(self) -> None: ...


class Store(Protocol):
    name: str  # where it is, for people, without any password

    async def acquire(self, session: str, owner: str) -> Lease:
        """Become the one writer of a session, new or old. Raises SessionOwned."""

    async def release(self, lease: Lease, crashed_at: float | None = None) -> None:
        """With a run left open, `crashed_at` is the next owner's `crashed_at`."""

    async def owner(self, session: str) -> str | None: ...

    async def append(self, lease: Lease, batch: Batch) -> None:
        """Write all of the batch durably, or none of it. Raises Fenced.

        A cancelled append may have been written. Either way, the next may begin with its batch.
        """

    async def read(self, session: str, after: int, limit: int) -> list[Event]:
        """Events in `seq` order, with a `Damaged` in place of each that is bad or missing."""

    async def head(self, session: str) -> int:
        """The latest `seq`, or zero."""

    async def snapshot(self, session: str) -> bytes | None: ...

    async def blob(self, digest: str) -> bytes | None: ...

    async def missing(self, digests: Collection[str]) -> set[str]: ...

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        """Store blobs durably, ahead of the event that will refer to them."""

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> bool:
        """False if a command with this id was sent before."""

    async def was_sent(self, session: str, command: str) -> bool:
        """Whether a command with this id was ever sent, even if it has left the inbox."""

    async def inbox(self, session: str) -> list[InboxEntry]: ...

    async def wait_for_inbox(self, lease: Lease) -> None:
        """Return when the inbox may have changed since this last returned. May raise Fenced.

        In a local store, this is also the owner's sign of life.
        """

    def idle(self, lease: Lease) -> AbstractContextManager[None]:
        """Meanwhile the owner has nothing running, and so need give no sign of life."""

    async def pending_inboxes(self) -> dict[str, int]:
        """Each session that has a waiting command, with the number of its latest one."""

    async def wait_for_any_inbox(self) -> None:
        """Return when `mail` may have changed since it was last called, or after a few seconds."""

    async def wait_for_events(self, session: str, after: int) -> None:
        """Return when the log may have grown past this `seq`."""

    def wait_out_outages(self, report: Callable[[str], None]) -> None:
        """From now on, wait for a server that is down for as long as a day, and say so."""

    async def sessions(self) -> list[SessionExcerpt]: ...

    async def create(self, sessions: Mapping[str, Sequence[Record]]) -> None:
        """Add all of these sessions, or none. Raises SessionExists."""

    async def rewrite(
        self, lease: Lease, log: Sequence[Record], commands: Sequence[Command]
    ) -> None:
        """At once: add or replace records, replace waiting commands, and drop the snapshot."""

    async def remove(self, lease: Lease) -> None:
        """Delete a session's events, snapshot and inbox."""

    async def blob_sizes(self) -> dict[str, int]:
        """The bytes that each blob takes up."""

    def collecting(self) -> AbstractAsyncContextManager[Callable[[str], bool]]:
        """Gives a test for blobs that a live process has stored or asked after, and so may be about
        to refer to. Whoever stores or asks after one meanwhile waits, or `drop` spares it."""

    async def delete_blobs(self, digests: Collection[str]) -> None:
        """Delete blobs. Call this while collecting."""

    async def size(self) -> int:
        """The bytes that are in use."""

    async def spool_times(self) -> dict[str, float]:
        """When each was last written."""

    async def compact(self) -> None:
        """Clear away what was deleted, as far as the store can, and remove stale locks."""

    async def check(self) -> list[str]:
        """Verify everything, and describe the damage."""

    def spool(self, key: str) -> Spool: ...

    async def close(self) -> None: ...


async def events(store: Store, session: str, after: int = 0) -> AsyncIterator[Event]:
    while page := await store.read(session, after, 256):
        for event in page:
            yield event
        after = page[-1].seq
