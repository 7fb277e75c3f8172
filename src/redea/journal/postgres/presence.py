"""A process's one standing connection. It holds the lock, beats the heart, and hears the news."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import psycopg

from redea.journal.contract import Lease
from redea.journal.postgres.database import Connection, Database, unique

_BEAT = 2.0
_RETRY = 0.2


@dataclass
class Claim:
    tick: int
    lease: Lease | None = None  # until the store has granted it
    lost: bool = False
    leaving: bool = False
    mail: asyncio.Event = field(default_factory=asyncio.Event)


class Presence:
    def __init__(self, db: Database) -> None:
        self.id = unique()
        self.ticks = itertools.count(1)
        self.claims: dict[str, Claim] = {}
        self.any_mail = asyncio.Event()
        self.announced = False
        self._db = db
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._connected = asyncio.Event()
        self._failure: psycopg.Error = psycopg.OperationalError("the server does not answer")
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """A process that only reads never needs to."""
        self._task = self._task or asyncio.create_task(self._stay())

    async def establish(self) -> None:
        """Until this returns, others would take the process for dead."""
        self.start()
        if not await happens(self._connected, self._db.patience):
            raise self._db.address.failure(self._failure)

    @contextlib.contextmanager
    def watching(self, session: str) -> Iterator[asyncio.Event]:
        self.start()
        grown, watchers = asyncio.Event(), self._watchers.setdefault(session, set())
        watchers.add(grown)
        try:
            yield grown
        finally:
            watchers.discard(grown)
            if not watchers:
                del self._watchers[session]

    async def close(self) -> None:
        if self._task is None:
            return
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _stay(self) -> None:
        while True:
            try:
                connection = await self._db.connect()
                try:
                    await self._attend(connection)
                finally:
                    await connection.close()
            except psycopg.Error as error:
                self._failure = error
            if not self._connected.is_set():
                await asyncio.sleep(_RETRY)
            self._connected.clear()

    async def _attend(self, connection: Connection) -> None:
        lock = unique()  # the server may not know yet that the last connection is gone
        await connection.execute(f"SELECT pg_advisory_lock({lock}); LISTEN redea")
        await self._beat(connection, lock)
        self.announced = True
        self._connected.set()
        self.any_mail.set()  # what was announced before now went unheard
        for session in (*self.claims, *self._watchers):
            self._hear("mail", session)
            self._hear("events", session)
        while True:
            async for notice in connection.notifies(timeout=_BEAT):
                kind, _, session = notice.payload.partition(" ")
                self._hear(kind, session)
            await self._beat(connection, lock)

    def _hear(self, kind: str, session: str) -> None:
        if kind == "events":
            for grown in self._watchers.get(session, ()):
                grown.set()
            return
        self.any_mail.set()
        if kind == "mail" and (claim := self.claims.get(session)):
            claim.mail.set()

    async def _beat(self, connection: Connection, lock: int) -> None:
        granted = [claim for claim in self.claims.values() if claim.lease]
        held = [claim.tick for claim in self.claims.values()]
        cursor = await connection.execute(
            "SELECT redea.beat(%s, %s, %s, %s)", (self.id, lock, held, next(self.ticks))
        )
        owned = set((await cursor.fetchall())[0][0])
        for claim in granted:
            if claim.tick not in owned:
                claim.lost = True
                claim.mail.set()


async def happens(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
