"""The interface that every store implements, with its values and its errors."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from redea.errors import RedeaError
from redea.journal.spools import Spools
from redea.session.commands import Command
from redea.session.events import Event
from redea.session.summary import Summary

MAX_WAIT_SECONDS = 5.0  # a wait for a notification ends after this long, in case it was lost


class StoreError(RedeaError):
    """The store cannot be read or written."""


class Fenced(StoreError):
    """The lease is no longer valid, because the session has a newer owner or was purged."""

    def __init__(self, session: str, successor: str | None) -> None:
        super().__init__(
            f"Session {session} was taken over by {successor or 'a purge'}, so this run stops."
        )


class SessionOwned(RedeaError):
    """Another live process owns the session."""

    def __init__(self, session: str, owner: str | None, opening: str = "Session") -> None:
        super().__init__(
            f"{opening} {session} is owned by {owner or 'another process'}. "
            f"Wait for it, or stop its run with `redea interrupt {session}`. "
            "A terminal owns a session until you leave it, and has /merge and /rewind."
        )


class SessionExists(RedeaError):
    """The name for a new session is in use."""

    def __init__(self, session: str) -> None:
        super().__init__(f"Session {session} exists. Choose another name with --session.")


class Lease(Struct, frozen=True):
    """Proves that this process owns a session."""

    session: str
    fence: int  # the fencing token, which grows with each new owner
    crashed_at: float | None = None  # when the previous owner was last alive, if it crashed


class Record(NamedTuple):
    """An event as it is stored."""

    seq: int
    parent: int | None
    kind: str
    checksum: bytes
    body: bytes


class Batch(Struct):
    """What one `append` writes."""

    records: list[Record] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)  # the ids of commands that leave the inbox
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
    fence: int  # the session's fencing token when the command was sent


class Store(Protocol):
    """Where sessions are kept. Any method may raise StoreError."""

    name: str  # its location, for messages, without any password
    spools: Spools

    # Ownership

    async def acquire(self, session: str, owner: str) -> Lease:
        """Become the owner of a session, new or old. Raises SessionOwned."""

    async def release(self, lease: Lease, crashed_at: float | None = None) -> None:
        """Give a session up. Pass `crashed_at`, for the next lease, if a run is left open."""

    async def owner(self, session: str) -> str | None:
        """Return the name that the session's owner gave, or None if no live process owns it."""

    def idle(self, lease: Lease) -> AbstractContextManager[None]:
        """Declare that nothing runs during the block, so the store may stop polling."""

    # Logs

    async def append(self, lease: Lease, batch: Batch) -> None:
        """Write all of the batch, or none of it. Raises Fenced.

        A cancelled append may have been written. Either way, the next may begin with its batch.
        """

    async def read(self, session: str, after: int, limit: int) -> list[Event]:
        """Return events in `seq` order, with a `Damaged` for each that is bad or missing."""

    async def head(self, session: str) -> int:
        """Return the latest `seq`, or zero."""

    async def heads(self, sessions: Collection[str]) -> dict[str, int]:
        """Return `head` for each of these sessions."""

    async def snapshot(self, session: str) -> bytes | None:
        """Return the latest snapshot, or None if there is none or it is damaged."""

    async def sessions(self, place: str | None = None) -> list[Summary]:
        """Summarize the sessions of one workspace or repository, or all that have any events."""

    async def wait_for_events(self, session: str, after: int) -> None:
        """Return when the log may have grown past this `seq`."""

    # Inboxes

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> bool:
        """Add a command to an inbox. Returns False for a repeated id, or an unknown session."""

    async def was_sent(self, session: str, command: str) -> bool:
        """Return whether a command with this id was ever sent, even if it has left the inbox."""

    async def inbox(self, session: str) -> list[InboxEntry]:
        """Return the commands that wait, oldest first."""

    async def wait_for_inbox(self, lease: Lease) -> None:
        """Return when the inbox may have changed since this last returned. May raise Fenced.

        An owner keeps calling this, so the SQLite store also uses it as the heartbeat.
        """

    async def pending_inboxes(self) -> dict[str, int]:
        """Return each session that has a waiting command, with the number of its latest one."""

    async def wait_for_any_inbox(self) -> None:
        """Return when `pending_inboxes` may give a new answer, or after a few seconds."""

    # Blobs, which are named by their SHA-256

    async def blob(self, digest: str) -> bytes | None:
        """Return a blob, or None if it is missing or damaged."""

    async def missing(self, digests: Collection[str]) -> set[str]:
        """Pin these blobs, and return those that the store does not have."""

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        """Pin and store blobs, ahead of the event that will refer to them."""

    async def put_stream(self, pieces: Iterable[bytes]) -> str:
        """Pin and store one blob of any size, and return its digest.

        `pieces` is iterated in a thread, so it may read a file. What it raises is passed on.
        """

    async def read_blob(self, digest: str, write: Callable[[bytes], object]) -> bool:
        """Pass a blob of any size to `write`, a piece at a time.

        Returns False if it is missing or damaged. Then discard what was written.
        """

    # Maintenance

    async def create(self, sessions: Mapping[str, Sequence[Record]]) -> None:
        """Add all of these sessions, or none. Raises SessionExists."""

    async def rewrite(
        self, lease: Lease, log: Sequence[Record], commands: Sequence[Command]
    ) -> None:
        """Atomically add or replace records, replace waiting commands, and drop the snapshot."""

    async def remove(self, lease: Lease) -> None:
        """Delete a session's events, snapshot and inbox."""

    async def blob_sizes(self) -> dict[str, int]:
        """Return the stored size of every blob. That of a list of chunks is only the list's."""

    async def chunked_blobs(self) -> set[str]:
        """Return the blobs that are kept as lists of chunks."""

    async def chunks(self, digest: str) -> list[str] | None:
        """Return the blobs that make up this one, or None if it has no list that can be read."""

    async def absent_blobs(self) -> set[str]:
        """Return the blobs that the store lists, but whose bucket has no object for them."""

    def make_room(self) -> None:
        """Give up the space that is held back so that one can delete from a full disk."""

    def collecting(self) -> AbstractAsyncContextManager[Callable[[str], bool]]:
        """Hold a garbage collection open, and give a function that says whether a blob is pinned.

        A later pin is safe too: its process waits for the block to end, or the blob is spared.
        """

    async def delete_blobs(self, digests: Collection[str]) -> None:
        """Delete blobs. Call this only inside `collecting`."""

    async def size(self) -> int:
        """Return how many bytes are in use."""

    async def compact(self, *, erase: bool = False) -> list[str]:
        """Give back the space of what was deleted, and return notes on any that must stay.

        With `erase`, also overwrite its bytes, as far as the store can. That needs room.
        """

    async def check(self) -> list[str]:
        """Verify everything, and describe each piece of damage."""

    # The connection

    def wait_out_outages(self, report: Callable[[str], None]) -> None:
        """From now on, wait up to a day for a server that is down, and report that."""

    async def close(self) -> None: ...


async def events(store: Store, session: str, after: int = 0) -> AsyncIterator[Event]:
    """Yield a session's events from `seq` `after + 1` to the end, a page at a time."""
    while page := await store.read(session, after, 256):
        for event in page:
            yield event
        after = page[-1].seq
