"""The long-lived connection by which a process shows that it is alive, and receives notifications.

It holds an advisory lock, so others learn at once when the process dies. It also sends heartbeats,
so they learn within seconds when the process is paused or cut off.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import psycopg

from redea.journal.contract import Lease, StoreError
from redea.journal.postgres.database import Database, PgConnection, random_id

_HEARTBEAT_SECONDS = 2.0  # `redea.acquire` and `redea.lapse` in the schema assume this
_RECONNECT_SECONDS = 0.2


@dataclass
class Claim:
    """A session that this process owns, or is acquiring."""

    tick: int  # from `Heartbeat.ticks`; it identifies this claim to the server
    lease: Lease | None = None  # None until the store has granted it
    lost: bool = False  # another process has taken the session over
    releasing: bool = False
    inbox_changed: asyncio.Event = field(default_factory=asyncio.Event)


class Heartbeat:
    """Keeps the connection open in a task. A process that only reads never starts it."""

    def __init__(self, db: Database) -> None:
        self.process = random_id()
        self.ticks = itertools.count(1)  # orders this process's claims, pins and heartbeats
        self.claims: dict[str, Claim] = {}
        self.any_inbox_changed = asyncio.Event()
        self._db = db
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._connected = asyncio.Event()
        self._has_connected = False
        self._failure: psycopg.Error = psycopg.OperationalError("the server does not answer")
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._keep_connected())

    async def wait_until_connected(self) -> None:
        """Start, and return once other processes can see that this one is alive."""
        self.start()
        if not await wait_until_set(self._connected, self._db.retry_seconds):
            raise self._db.failure(self._failure)

    @contextlib.contextmanager
    def watching(self, session: str) -> Iterator[asyncio.Event]:
        """Give an event that is set when the session's log may have grown."""
        self.start()
        log_grew, watchers = asyncio.Event(), self._watchers.setdefault(session, set())
        watchers.add(log_grew)
        try:
            yield log_grew
        finally:
            watchers.discard(log_grew)
            if not watchers:
                del self._watchers[session]

    async def close(self) -> None:
        """Stop, and tell the server that this process has gone, if it can be reached."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._has_connected and not self._db.connect_error:
            with contextlib.suppress(StoreError):
                await self._db.call("leave", self.process, retry_seconds=0)

    async def _keep_connected(self) -> None:
        while True:
            try:
                connection = await self._db.connect()
                try:
                    await self._listen(connection)
                finally:
                    await connection.close()
            except psycopg.Error as error:
                self._failure = error
            if not self._connected.is_set():
                await asyncio.sleep(_RECONNECT_SECONDS)
            self._connected.clear()

    async def _listen(self, connection: PgConnection) -> None:
        lock = random_id()  # a new one, as the server may not know that the last connection is gone
        await connection.execute(f"SELECT pg_advisory_lock({lock}); LISTEN redea")
        await self._beat(connection, lock)
        self._has_connected = True
        self._connected.set()
        # Notifications may have been missed, so everyone who waits must look again.
        self.any_inbox_changed.set()
        for session in (*self.claims, *self._watchers):
            self._on_notification("mail", session)
            self._on_notification("events", session)
        while True:
            async for notification in connection.notifies(timeout=_HEARTBEAT_SECONDS):
                kind, _, session = notification.payload.partition(" ")
                self._on_notification(kind, session)
            await self._beat(connection, lock)

    def _on_notification(self, kind: str, session: str) -> None:
        """Wake the waiters. The schema's kinds are "events", "mail" (a new command) and "taken"."""
        if kind == "events":
            for log_grew in self._watchers.get(session, ()):
                log_grew.set()
            return
        self.any_inbox_changed.set()
        if kind == "mail" and (claim := self.claims.get(session)):
            claim.inbox_changed.set()

    async def _beat(self, connection: PgConnection, lock: int) -> None:
        """Send a heartbeat, and mark the claims that the server no longer lists as ours."""
        granted = [claim for claim in self.claims.values() if claim.lease]
        ticks = [claim.tick for claim in self.claims.values()]
        cursor = await connection.execute(
            "SELECT redea.beat(%s, %s, %s, %s)", (self.process, lock, ticks, next(self.ticks))
        )
        owned = set((await cursor.fetchall())[0][0])
        for claim in granted:
            if claim.tick not in owned:
                claim.lost = True
                claim.inbox_changed.set()


async def wait_until_set(event: asyncio.Event, seconds: float) -> bool:
    """Wait for an event for at most this long, and return whether it is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
