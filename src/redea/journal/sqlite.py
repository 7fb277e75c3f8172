"""The default store: one SQLite file that any number of local processes share."""

import asyncio
import sqlite3
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Self

import msgspec

from redea.journal import bell, contract, files, reading, records
from redea.journal.contract import Batch, InboxEntry, Lease, SessionExcerpt, Spool
from redea.journal.database import Database
from redea.journal.pins import Pins
from redea.session.commands import Command
from redea.session.events import Event
from redea.session.files import digest_of

_SHIFT = 32
_SEQS = (1 << _SHIFT) - 1
_POLL = 0.04
_WITHIN = "WHERE id > ? AND id <= ?"


class SqliteStore:
    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._folder = folder
        self._numbers: dict[str, int] = {}  # only of owned sessions, which nobody can remove
        self._pins = Pins(folder / "locks")
        self._locks: dict[Lease, int] = {}
        self._bells: dict[str, bell.Bell] = {}
        self._mail: dict[str, int] = {}
        self._spools = files.Spools(folder / "spool")
        files.make_folders(folder, folder / "locks", folder / "spool")
        self._db = Database(folder / "journal.db")

    @classmethod
    async def open(cls, folder: Path) -> Self:
        store = cls(folder)
        try:
            await store._db.prepare()
        except BaseException:
            store._db.close()
            raise
        return store

    async def close(self) -> None:
        for lease in list(self._locks):
            await self.release(lease)
        self._pins.release()
        self._db.close()

    async def _number(self, session: str) -> int:
        """Zero, which holds nothing, for a session that does not exist."""
        if session in self._numbers:
            return self._numbers[session]
        found = await self._db.rows("SELECT number FROM sessions WHERE id = ?", session)
        return int(found[0][0]) if found else 0

    def _lock_path(self, session: str) -> Path:
        return self._folder / "locks" / digest_of(session.encode())[:32]

    def _bell_path(self, session: str) -> Path:
        return self._folder / "bells" / self._lock_path(session).name

    async def acquire(self, session: str, owner: str) -> Lease:
        def take(sql: sqlite3.Connection) -> int:
            sql.execute("INSERT OR IGNORE INTO sessions VALUES (NULL, ?, 0, '')", (session,))
            sql.execute(
                "UPDATE sessions SET fence = fence + 1, owner = ? WHERE id = ?", (owner, session)
            )
            (fence,) = sql.execute("SELECT fence FROM sessions WHERE id = ?", (session,)).fetchone()
            return int(fence)

        descriptor = await self._lock(session)
        try:
            lease = Lease(session, await self._db.write(take), files.last_beat(descriptor))
            self._numbers[session] = await self._number(session)
        except BaseException:
            files.unlock(self._lock_path(session), descriptor)
            raise
        self._locks[lease] = descriptor
        self._bells[session] = bell.Bell(self._bell_path(session))
        return lease

    async def _lock(self, session: str) -> int:
        for _ in range(10):  # someone who only looks at the lock holds it for an instant
            try:
                descriptor = files.lock(self._lock_path(session))
            except OSError as error:
                raise self._db.failure(error) from error
            if descriptor is not None:
                return descriptor
            await asyncio.sleep(0.01)
        raise contract.owned(session, await self.owner(session))

    async def release(self, lease: Lease, crashed_at: float | None = None) -> None:
        if (descriptor := self._locks.pop(lease, None)) is not None:
            self._numbers.pop(lease.session, None)
            bell.remove(self._bells.pop(lease.session).path)
            files.unlock(self._lock_path(lease.session), descriptor, crashed_at)
            if not self._locks:
                self._pins.release()

    async def owner(self, session: str) -> str | None:
        if not files.is_locked(self._lock_path(session)):
            return None
        found = await self._db.rows("SELECT owner FROM sessions WHERE id = ?", session)
        return str(found[0][0]) if found else None

    async def append(self, lease: Lease, batch: Batch) -> None:
        number = await self._number(lease.session)
        rows, blobs = _rows(number, batch.records), _packed(batch.blobs)
        await self._pins.hold(batch.blobs)

        def write(sql: sqlite3.Connection) -> None:
            _check_fence(sql, number, lease)
            sql.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", rows)
            _put_blobs(sql, blobs)
            for command in batch.taken:
                query = "UPDATE inbox SET body = NULL WHERE session = ? AND id = ?"
                sql.execute(query, (number, command))
            if batch.snapshot is not None:
                sealed = records.seal(lease.session, batch.snapshot)
                sql.execute("REPLACE INTO snapshots VALUES (?, ?)", (number, sealed))

        await self._db.write(write)

    async def read(self, session: str, after: int, limit: int) -> list[Event]:
        base = await self._number(session) << _SHIFT
        query = "SELECT * FROM events WHERE id > ? AND id <= ? ORDER BY id LIMIT ?"
        found = await self._db.rows(query, base | after, base | _SEQS, limit)
        log = (records.Record(key & _SEQS, *rest) for key, *rest in found)
        return reading.page(session, log, after, limit)

    async def head(self, session: str) -> int:
        base = await self._number(session) << _SHIFT
        query = "SELECT id FROM events WHERE id > ? AND id <= ? ORDER BY id DESC LIMIT 1"
        found = await self._db.rows(query, base, base | _SEQS)
        return int(found[0][0] & _SEQS) if found else 0

    async def snapshot(self, session: str) -> bytes | None:
        query = "SELECT data FROM snapshots WHERE session = ?"
        found = await self._db.rows(query, await self._number(session))
        return records.unseal(session, found[0][0]) if found else None

    async def blob(self, digest: str) -> bytes | None:
        found = await self._db.rows("SELECT data FROM blobs WHERE digest = ?", digest)
        return records.unpack_blob(digest, found[0][0]) if found else None

    async def missing(self, digests: Collection[str]) -> set[str]:
        await self._pins.hold(digests)
        query = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT digest FROM blobs)"
        listed = msgspec.json.encode(list(digests)).decode()
        return {digest for (digest,) in await self._db.rows(query, listed)}

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        packed = await asyncio.to_thread(_packed, blobs)
        await self._pins.hold(blobs)
        await self._db.write(lambda sql: _put_blobs(sql, packed))

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> bool:
        body, packed = records.seal_command(session, command), _packed(blobs)
        await self._pins.hold(blobs)

        def write(sql: sqlite3.Connection) -> bool:
            _put_blobs(sql, packed)
            added = sql.execute(
                "INSERT OR IGNORE INTO inbox"
                " SELECT NULL, number, ?, fence, ? FROM sessions WHERE id = ?",
                (command.id, body, session),
            )
            return added.rowcount > 0

        added = await self._db.write(write)
        if ours := self._bells.get(session):
            ours.wake()
        else:
            bell.ring(self._bell_path(session))
        return added

    async def was_sent(self, session: str, command: str) -> bool:
        query = "SELECT 1 FROM inbox WHERE session = ? AND id = ?"
        return bool(await self._db.rows(query, await self._number(session), command))

    async def inbox(self, session: str) -> list[InboxEntry]:
        query = (
            "SELECT body, fence FROM inbox INDEXED BY waiting"
            " WHERE session = ? AND body IS NOT NULL ORDER BY number"
        )
        return reading.letters(session, await self._db.rows(query, await self._number(session)))

    async def pending_inboxes(self) -> dict[str, int]:
        self._mail = await self._waiting()
        return dict(self._mail)

    async def _waiting(self) -> dict[str, int]:
        query = (
            "SELECT (SELECT id FROM sessions WHERE sessions.number = session), max(number)"
            " FROM inbox INDEXED BY waiting WHERE body IS NOT NULL GROUP BY session"
        )
        return dict(await self._db.rows(query))

    async def wait_for_any_inbox(self) -> None:
        for _ in range(int(contract.MAX_WAIT_SECONDS / (_POLL * 2))):
            await asyncio.sleep(_POLL * 2)
            if await self._waiting() != self._mail:
                return

    async def wait_for_inbox(self, lease: Lease) -> None:
        # A process with many sessions looks less often for each, so that polling stays cheap.
        pause = _POLL * min(max(len(self._locks) / 16, 1), 12)
        ours = self._bells.get(lease.session)
        await (ours.wait(ours.patience or pause) if ours else asyncio.sleep(pause))
        if (descriptor := self._locks.get(lease)) is not None:
            files.beat(descriptor, pause - _POLL)

    def idle(self, lease: Lease) -> AbstractContextManager[None]:
        return self._bells[lease.session].listening()

    async def wait_for_events(self, session: str, after: int) -> None:
        await asyncio.sleep(_POLL * 2)

    def wait_out_outages(self, report: Callable[[str], None]) -> None:
        pass

    async def sessions(self) -> list[SessionExcerpt]:
        excerpts = []
        for number, session in await self._db.rows("SELECT number, id FROM sessions"):
            span = _span(number)
            newest = "SELECT id FROM events {} id > ? AND id <= ? ORDER BY id DESC LIMIT {}"
            edges = f"INDEXED BY edges WHERE {reading.EDGE} AND"
            keys = await self._db.rows(newest.format(edges, 2), *span)
            keys += await self._db.rows(newest.format("WHERE", 1), *span)
            last: list[Event] = []
            for (key,) in sorted(set(keys)):
                last += await self.read(session, (key & _SEQS) - 1, 1)
            if last:
                first = await self.read(session, 0, reading.FIRST)
                excerpts.append(SessionExcerpt(session, first, last, await self.owner(session)))
        return excerpts

    async def create(self, sessions: Mapping[str, Sequence[records.Record]]) -> None:
        def write(sql: sqlite3.Connection) -> None:
            for session, log in sessions.items():
                sql.execute("INSERT OR IGNORE INTO sessions VALUES (NULL, ?, 0, '')", (session,))
                query = "SELECT number FROM sessions WHERE id = ?"
                (number,) = sql.execute(query, (session,)).fetchone()
                if sql.execute(f"SELECT 1 FROM events {_WITHIN}", _span(number)).fetchone():
                    raise contract.taken(session)
                sql.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", _rows(number, log))

        await self._db.write(write)

    async def rewrite(
        self, lease: Lease, log: Sequence[records.Record], commands: Sequence[Command]
    ) -> None:
        number = await self._number(lease.session)
        letters = [(records.seal_command(lease.session, c), number, c.id) for c in commands]

        def write(sql: sqlite3.Connection) -> None:
            _check_fence(sql, number, lease)
            sql.executemany("REPLACE INTO events VALUES (?, ?, ?, ?, ?)", _rows(number, log))
            sql.executemany("UPDATE inbox SET body = ? WHERE session = ? AND id = ?", letters)
            sql.execute("DELETE FROM snapshots WHERE session = ?", (number,))

        await self._db.write(write)

    async def remove(self, lease: Lease) -> None:
        number = await self._number(lease.session)

        def write(sql: sqlite3.Connection) -> None:
            _check_fence(sql, number, lease)
            sql.execute(f"DELETE FROM events {_WITHIN}", _span(number))
            sql.execute("DELETE FROM snapshots WHERE session = ?", (number,))
            sql.execute("DELETE FROM inbox WHERE session = ?", (number,))
            sql.execute("DELETE FROM sessions WHERE number = ?", (number,))

        await self._db.write(write)

    async def blob_sizes(self) -> dict[str, int]:
        return dict(await self._db.rows("SELECT digest, length(data) FROM blobs"))

    def collecting(self) -> AbstractAsyncContextManager[Callable[[str], bool]]:
        return self._pins.collecting()

    async def delete_blobs(self, digests: Collection[str]) -> None:
        rows = [(digest,) for digest in digests]
        await self._db.write(lambda q: q.executemany("DELETE FROM blobs WHERE digest = ?", rows))

    async def size(self) -> int:
        return await self._db.size()

    async def spool_times(self) -> dict[str, float]:
        return self._spools.times()

    async def compact(self) -> None:
        # A crashed session's lock says when it died, which its recovery needs.
        known = {self._lock_path(found.id).name for found in await self.sessions()}
        files.sweep_locks(self._folder / "locks", known)
        await self._db.compact()

    async def check(self) -> list[str]:
        problems = [row[0] for row in await self._db.rows("PRAGMA quick_check") if row[0] != "ok"]
        sessions = [session for (session,) in await self._db.rows("SELECT id FROM sessions")]
        waiting = await self._db.rows(
            "SELECT sessions.id, inbox.id, body FROM inbox, sessions ON session = sessions.number"
            " WHERE body IS NOT NULL"
        )
        return problems + await reading.damage(self, sessions, waiting)

    def spool(self, key: str) -> Spool:
        return self._spools.open(key)


def _span(number: int) -> tuple[int, int]:
    return number << _SHIFT, number << _SHIFT | _SEQS


def _rows(number: int, log: Sequence[records.Record]) -> list[tuple[object, ...]]:
    return [(number << _SHIFT | record.seq, *record[1:]) for record in log]


def _check_fence(sql: sqlite3.Connection, number: int, lease: Lease) -> None:
    query = "SELECT fence, owner FROM sessions WHERE number = ?"
    fence, owner = sql.execute(query, (number,)).fetchone() or (None, "a purge")
    if fence != lease.fence:
        raise contract.fenced(lease.session, owner)


def _packed(blobs: Mapping[str, bytes]) -> list[tuple[str, bytes]]:
    return [(digest, records.pack_blob(data)) for digest, data in blobs.items()]


def _put_blobs(sql: sqlite3.Connection, packed: list[tuple[str, bytes]]) -> None:
    if packed:  # a copy that differs is damaged, and this mends it
        sql.executemany(
            "INSERT INTO blobs VALUES (?, ?) ON CONFLICT (digest)"
            " DO UPDATE SET data = excluded.data WHERE data != excluded.data",
            packed,
        )
