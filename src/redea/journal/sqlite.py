"""The default store: one SQLite file that any number of local processes share.

Ownership is a file lock (see `locks`). SQLite cannot notify other processes, so waiting is polling.
"""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from redea.journal import records
from redea.journal.contract import (
    MAX_WAIT_SECONDS,
    Batch,
    Fenced,
    InboxEntry,
    Lease,
    Record,
    SessionExcerpt,
    SessionExists,
    SessionOwned,
    StoreError,
)
from redea.journal.locks import BlobPins, FileLock, WakeUpPipe, is_locked, make_folders
from redea.journal.spools import Spools
from redea.session.changes import digest_of
from redea.session.commands import Command
from redea.session.events import Event

T = TypeVar("T")

FORMAT = 1
_APPLICATION_ID = 0x72656465  # "rede"
_SCHEMA = (
    "CREATE TABLE sessions (number INTEGER PRIMARY KEY AUTOINCREMENT,"
    " id TEXT NOT NULL UNIQUE, fence INTEGER NOT NULL, owner TEXT NOT NULL)",
    "CREATE TABLE events (id INTEGER PRIMARY KEY, parent INTEGER, kind TEXT NOT NULL,"
    " digest BLOB NOT NULL, body BLOB NOT NULL)",
    f"CREATE INDEX edges ON events (id) WHERE {records.CHANGES_STATUS}",
    "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE snapshots (session INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    # A command that was taken keeps its id, without a body, so that a repeat does nothing.
    "CREATE TABLE inbox (number INTEGER PRIMARY KEY, session INTEGER NOT NULL, id TEXT NOT NULL,"
    " fence INTEGER NOT NULL, body BLOB, UNIQUE (session, id))",
    "CREATE INDEX waiting ON inbox (session) WHERE body IS NOT NULL",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
# An event's id is its session's number in the high bits and its `seq` in the low ones. One B-tree
# then serves as both table and index, and a commit dirties a single page.
_SEQ_BITS = 32
_SEQ_MASK = (1 << _SEQ_BITS) - 1
_IN_RANGE = "id > ? AND id <= ?"  # takes the two values of `_id_range`

_POLL_SECONDS = 0.04
_MAX_BUSY_SECONDS = 120.0  # how long to wait for other writers


class _Ownership(msgspec.Struct):
    """What this process holds for a session that it owns."""

    lease: Lease
    number: int
    lock: FileLock
    pipe: WakeUpPipe


class SqliteStore:
    """Implements `contract.Store` in one folder. Make it with `open`."""

    def __init__(self, folder: Path, db: "_Database") -> None:
        self.name, self.spools = str(folder), Spools(folder / "spool")
        self._folder, self._db = folder, db
        self._pins = BlobPins(folder / "locks")
        self._owned: dict[str, _Ownership] = {}
        self._last_pending: dict[str, int] = {}

    @classmethod
    async def open(cls, folder: Path) -> Self:
        make_folders(folder, folder / "locks", folder / "spool")
        db = _Database(folder / "journal.db")
        try:
            await db.prepare()
        except BaseException:
            db.close()
            raise
        return cls(folder, db)

    def wait_out_outages(self, report: Callable[[str], None]) -> None:
        """Do nothing, since there is no server."""

    async def close(self) -> None:
        for owned in list(self._owned.values()):
            await self.release(owned.lease)
        self._pins.release()
        self._db.close()

    # Ownership

    async def acquire(self, session: str, owner: str) -> Lease:
        def write(sql: sqlite3.Connection) -> tuple[int, int]:
            number, fence = _find_or_add_session(sql, session)
            query = "UPDATE sessions SET fence = fence + 1, owner = ? WHERE number = ?"
            sql.execute(query, (owner, number))
            return number, fence + 1

        lock = await self._lock(session)
        try:
            number, fence = await self._db.write(write)
            lease = Lease(session, fence, lock.mark_held())
        except BaseException:
            lock.release()
            raise
        self._owned[session] = _Ownership(lease, number, lock, self._pipe(session))
        return lease

    async def _lock(self, session: str) -> FileLock:
        for _ in range(10):  # `is_locked` in another process holds the lock for an instant
            try:
                if lock := FileLock.try_acquire(self._lock_path(session)):
                    return lock
            except OSError as error:
                raise self._db.failure(error) from error
            await asyncio.sleep(0.01)
        raise SessionOwned(session, await self.owner(session))

    async def release(self, lease: Lease, crashed_at: float | None = None) -> None:
        if owned := self._ownership(lease):
            del self._owned[lease.session]
            owned.pipe.remove()
            owned.lock.release(crashed_at)
            if not self._owned:
                self._pins.release()

    async def owner(self, session: str) -> str | None:
        if not is_locked(self._lock_path(session)):
            return None
        owner: str | None = await self._db.value("SELECT owner FROM sessions WHERE id = ?", session)
        return owner

    def idle(self, lease: Lease) -> AbstractContextManager[None]:
        return self._owned[lease.session].pipe.listening()

    def _ownership(self, lease: Lease) -> _Ownership | None:
        owned = self._owned.get(lease.session)
        return owned if owned and owned.lease == lease else None

    def _lock_path(self, session: str) -> Path:
        return self._folder / "locks" / digest_of(session.encode())[:32]

    def _pipe(self, session: str) -> WakeUpPipe:
        return WakeUpPipe(self._folder / "bells" / self._lock_path(session).name)

    async def _number(self, session: str) -> int:
        """Return a session's number. An unknown session gets zero, which has no rows."""
        if owned := self._owned.get(session):
            return owned.number
        return await self._db.value("SELECT number FROM sessions WHERE id = ?", session) or 0

    async def _write_as_owner(
        self, lease: Lease, work: Callable[[sqlite3.Connection, int], None]
    ) -> None:
        """Call `work` with the session's number, in a transaction that first checks the lease."""
        number = await self._number(lease.session)

        def write(sql: sqlite3.Connection) -> None:
            query = "SELECT fence, owner FROM sessions WHERE number = ?"
            fence, owner = sql.execute(query, (number,)).fetchone() or (None, None)
            if fence != lease.fence:
                raise Fenced(lease.session, owner)
            work(sql, number)

        await self._db.write(write)

    # Logs

    async def append(self, lease: Lease, batch: Batch) -> None:
        blobs = records.pack_blobs(batch.blobs)
        await self._pins.add(blobs)

        def write(sql: sqlite3.Connection, number: int) -> None:
            _write_events(sql, "INSERT", number, batch.records)
            _write_blobs(sql, blobs)
            for command in batch.taken:
                query = "UPDATE inbox SET body = NULL WHERE session = ? AND id = ?"
                sql.execute(query, (number, command))
            if batch.snapshot is not None:
                snapshot = records.with_checksum(lease.session, batch.snapshot)
                sql.execute("REPLACE INTO snapshots VALUES (?, ?)", (number, snapshot))

        await self._write_as_owner(lease, write)

    async def read(self, session: str, after: int, limit: int) -> list[Event]:
        query = f"SELECT * FROM events WHERE {_IN_RANGE} ORDER BY id LIMIT ?"
        rows = await self._db.rows(query, *_id_range(await self._number(session), after), limit)
        return records.unpack_page(session, map(_record, rows), after, limit)

    async def head(self, session: str) -> int:
        query = f"SELECT id FROM events WHERE {_IN_RANGE} ORDER BY id DESC LIMIT 1"
        latest = await self._db.value(query, *_id_range(await self._number(session)))
        return (latest or 0) & _SEQ_MASK

    async def snapshot(self, session: str) -> bytes | None:
        query = "SELECT data FROM snapshots WHERE session = ?"
        return records.verified(session, await self._db.value(query, await self._number(session)))

    async def sessions(self) -> list[SessionExcerpt]:
        query = (
            f"SELECT * FROM (SELECT * FROM events WHERE {_IN_RANGE} ORDER BY id DESC LIMIT 1)"
            " UNION SELECT * FROM (SELECT * FROM events INDEXED BY edges"
            f" WHERE {records.CHANGES_STATUS} AND {_IN_RANGE} ORDER BY id DESC LIMIT 2) ORDER BY id"
        )
        excerpts = []
        for number, session in await self._db.rows("SELECT number, id FROM sessions"):
            if rows := await self._db.rows(query, *_id_range(number), *_id_range(number)):
                first = await self.read(session, 0, records.FIRST_EVENTS)
                last = [records.unpack(session, _record(row)) for row in rows]
                excerpts.append(SessionExcerpt(session, first, last, await self.owner(session)))
        return excerpts

    async def wait_for_events(self, session: str, after: int) -> None:
        await asyncio.sleep(_POLL_SECONDS * 2)

    # Inboxes

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> bool:
        body, packed = records.pack_command(session, command), records.pack_blobs(blobs)
        await self._pins.add(blobs)

        def write(sql: sqlite3.Connection) -> bool:
            _write_blobs(sql, packed)
            query = (
                "INSERT OR IGNORE INTO inbox"
                " SELECT NULL, number, ?, fence, ? FROM sessions WHERE id = ?"
            )
            return sql.execute(query, (command.id, body, session)).rowcount > 0

        added = await self._db.write(write)
        if owned := self._owned.get(session):
            owned.pipe.woken.set()
        else:
            self._pipe(session).wake_other_process()
        return added

    async def was_sent(self, session: str, command: str) -> bool:
        query = "SELECT 1 FROM inbox WHERE session = ? AND id = ?"
        return bool(await self._db.rows(query, await self._number(session), command))

    async def inbox(self, session: str) -> list[InboxEntry]:
        query = (
            "SELECT body, fence FROM inbox INDEXED BY waiting"
            " WHERE session = ? AND body IS NOT NULL ORDER BY number"
        )
        rows = await self._db.rows(query, await self._number(session))
        return records.unpack_inbox(session, rows)

    async def wait_for_inbox(self, lease: Lease) -> None:
        # A process with many sessions looks less often for each, so that polling stays cheap.
        pause = _POLL_SECONDS * min(max(len(self._owned) / 16, 1), 12)
        owned = self._ownership(lease)
        await (owned.pipe.wait(pause) if owned else asyncio.sleep(pause))
        if owned := self._ownership(lease):  # it may have been released meanwhile
            owned.lock.heartbeat(pause - _POLL_SECONDS)

    async def pending_inboxes(self) -> dict[str, int]:
        self._last_pending = await self._pending()
        return dict(self._last_pending)

    async def wait_for_any_inbox(self) -> None:
        for _ in range(int(MAX_WAIT_SECONDS / (_POLL_SECONDS * 2))):
            await asyncio.sleep(_POLL_SECONDS * 2)
            if await self._pending() != self._last_pending:
                return

    async def _pending(self) -> dict[str, int]:
        query = (
            "SELECT (SELECT id FROM sessions WHERE sessions.number = session), max(number)"
            " FROM inbox INDEXED BY waiting WHERE body IS NOT NULL GROUP BY session"
        )
        return dict(await self._db.rows(query))

    # Blobs

    async def blob(self, digest: str) -> bytes | None:
        packed = await self._db.value("SELECT data FROM blobs WHERE digest = ?", digest)
        return records.unpack_blob(digest, packed) if packed else None

    async def missing(self, digests: Collection[str]) -> set[str]:
        await self._pins.add(digests)
        query = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT digest FROM blobs)"
        listed = msgspec.json.encode(list(digests)).decode()
        return {digest for (digest,) in await self._db.rows(query, listed)}

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        packed = await asyncio.to_thread(records.pack_blobs, blobs)
        await self._pins.add(blobs)
        await self._db.write(lambda sql: _write_blobs(sql, packed))

    async def put_stream(self, pieces: Iterable[bytes]) -> str:
        data = await asyncio.to_thread(b"".join, pieces)
        await self.put({(digest := digest_of(data)): data})
        return digest

    async def read_blob(self, digest: str, write: Callable[[bytes], object]) -> bool:
        if (data := await self.blob(digest)) is not None:
            write(data)
        return data is not None

    # Maintenance

    async def create(self, sessions: Mapping[str, Sequence[Record]]) -> None:
        def write(sql: sqlite3.Connection) -> None:
            for session, log in sessions.items():
                number, _ = _find_or_add_session(sql, session)
                query = f"SELECT 1 FROM events WHERE {_IN_RANGE}"
                if sql.execute(query, _id_range(number)).fetchone():
                    raise SessionExists(session)
                _write_events(sql, "INSERT", number, log)

        await self._db.write(write)

    async def rewrite(
        self, lease: Lease, log: Sequence[Record], commands: Sequence[Command]
    ) -> None:
        def write(sql: sqlite3.Connection, number: int) -> None:
            _write_events(sql, "REPLACE", number, log)
            rows = [(records.pack_command(lease.session, c), number, c.id) for c in commands]
            sql.executemany("UPDATE inbox SET body = ? WHERE session = ? AND id = ?", rows)
            sql.execute("DELETE FROM snapshots WHERE session = ?", (number,))

        await self._write_as_owner(lease, write)

    async def remove(self, lease: Lease) -> None:
        def write(sql: sqlite3.Connection, number: int) -> None:
            sql.execute(f"DELETE FROM events WHERE {_IN_RANGE}", _id_range(number))
            sql.execute("DELETE FROM snapshots WHERE session = ?", (number,))
            sql.execute("DELETE FROM inbox WHERE session = ?", (number,))
            sql.execute("DELETE FROM sessions WHERE number = ?", (number,))

        await self._write_as_owner(lease, write)

    async def blob_sizes(self) -> dict[str, int]:
        return dict(await self._db.rows("SELECT digest, length(data) FROM blobs"))

    def collecting(self) -> AbstractAsyncContextManager[Callable[[str], bool]]:
        return self._pins.collecting()

    async def delete_blobs(self, digests: Collection[str]) -> None:
        query, rows = "DELETE FROM blobs WHERE digest = ?", [(digest,) for digest in digests]
        await self._db.write(lambda sql: sql.executemany(query, rows))

    async def size(self) -> int:
        query = (
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(await self._db.value(query))

    async def compact(self) -> None:
        # The lock file of a crashed session says when it died, which its recovery needs.
        wanted = {self._lock_path(excerpt.id) for excerpt in await self.sessions()}
        for path in set((self._folder / "locks").iterdir()) - wanted:
            with contextlib.suppress(OSError):
                if stale := FileLock.try_acquire(path):
                    stale.release()
        # Until these two steps, deleted bytes stay in free pages, in used ones and in the WAL.
        await self._db.rows("VACUUM")
        for _ in range(1500):
            is_busy = await self._db.value("PRAGMA wal_checkpoint(TRUNCATE)")
            if not is_busy:
                return
            await asyncio.sleep(0.02)
        raise StoreError(
            f"Another program keeps reading {self._db.path}, so deleted data is still in its "
            "write-ahead log. Close that program, and run `redea gc`."
        )

    async def check(self) -> list[str]:
        problems = [row[0] for row in await self._db.rows("PRAGMA quick_check") if row[0] != "ok"]
        sessions = [session for (session,) in await self._db.rows("SELECT id FROM sessions")]
        commands = await self._db.rows(
            "SELECT sessions.id, inbox.id, body FROM inbox, sessions ON session = sessions.number"
            " WHERE body IS NOT NULL"
        )
        return problems + await records.find_damage(self, sessions, commands)


def _id_range(number: int, after: int = 0) -> tuple[int, int]:
    """Return the bounds of the ids of a session's events that follow the `seq` `after`."""
    return number << _SEQ_BITS | after, number << _SEQ_BITS | _SEQ_MASK


def _record(row: Sequence[Any]) -> Record:
    return Record(row[0] & _SEQ_MASK, *row[1:])


def _find_or_add_session(sql: sqlite3.Connection, session: str) -> tuple[int, int]:
    """Return a session's number and its fencing token."""
    sql.execute("INSERT OR IGNORE INTO sessions VALUES (NULL, ?, 0, '')", (session,))
    query = "SELECT number, fence FROM sessions WHERE id = ?"
    number, fence = sql.execute(query, (session,)).fetchone()
    return number, fence


def _write_events(sql: sqlite3.Connection, verb: str, number: int, log: Sequence[Record]) -> None:
    rows = [(number << _SEQ_BITS | record.seq, *record[1:]) for record in log]
    sql.executemany(f"{verb} INTO events VALUES (?, ?, ?, ?, ?)", rows)


def _write_blobs(sql: sqlite3.Connection, packed: Mapping[str, bytes]) -> None:
    if packed:  # a stored copy that differs is damaged, and the update repairs it
        sql.executemany(
            "INSERT INTO blobs VALUES (?, ?) ON CONFLICT (digest)"
            " DO UPDATE SET data = excluded.data WHERE data != excluded.data",
            packed.items(),
        )


class _Database:
    """One connection. It waits for other writers, and turns SQLite's errors into StoreError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not path.exists():  # SQLite gives its other files the same mode
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            # SQLite's own waiting would block the event loop, and with it Ctrl-C.
            self._sql = sqlite3.connect(path, timeout=0, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise self.failure(error) from error
        self._sql.text_factory = lambda data: data.decode(errors="replace")

    async def prepare(self) -> None:
        """Check the format, and make the tables if the file is new."""
        try:
            is_empty = await self._retrying(self._check_format)
        except StoreError:
            if os.access(self.path.parent, os.W_OK):
                raise
            # A read-only disk cannot hold the WAL's index, but nobody can be writing there.
            self._sql.close()
            self._sql = sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)
            await self._retrying(self._check_format)
            return
        # A short WAL is soon reused, and syncing a file costs less when it has not grown.
        for pragma in ("synchronous = FULL", "fullfsync = ON", "wal_autocheckpoint = 128"):
            await self.rows(f"PRAGMA {pragma}")
        if is_empty:
            await self.rows("PRAGMA journal_mode = WAL")
            await self.write(self._create_tables)

    def _check_format(self, sql: sqlite3.Connection) -> bool:
        """Refuse a newer store or another program's database. Returns whether it has no tables."""
        version, application, tables = sql.execute(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if version > FORMAT:
            raise StoreError(
                f"The store {self.path} has format {version}, which is newer than this redea's "
                f"({FORMAT}). It was left untouched. Upgrade redea, or set REDEA_HOME elsewhere."
            )
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self.path} is not a redea store. Set REDEA_HOME elsewhere.")
        return not tables

    def _create_tables(self, sql: sqlite3.Connection) -> None:
        if self._check_format(sql):  # another process may have been quicker
            for statement in _SCHEMA:
                sql.execute(statement)

    async def rows(self, query: str, *values: object) -> list[Any]:
        return await self._retrying(lambda sql: sql.execute(query, values).fetchall())

    async def value(self, query: str, *values: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = await self.rows(query, *values)
        return rows[0][0] if rows else None

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` in one transaction. It cannot await, so no other task can join in."""

        def transaction(sql: sqlite3.Connection) -> T:
            with sql:  # commits, or rolls back
                sql.execute("BEGIN IMMEDIATE")
                return work(sql)

        return await self._retrying(transaction)

    async def _retrying(self, work: Callable[[sqlite3.Connection], T]) -> T:
        waited, pause = 0.0, 0.0005
        while True:
            try:
                return work(self._sql)
            except sqlite3.Error as error:
                is_busy = _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
                if not is_busy or waited > _MAX_BUSY_SECONDS:
                    raise self.failure(error) from error
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(pause * 1.5, 0.02)

    def failure(self, error: Exception) -> StoreError:
        remedy = {
            sqlite3.SQLITE_FULL: "Free some disk space",
            sqlite3.SQLITE_BUSY: "Close the program that keeps it locked",
            sqlite3.SQLITE_CORRUPT: "Run `redea doctor`, and restore the file from a backup",
            sqlite3.SQLITE_NOTADB: "Restore the file from a backup, or set REDEA_HOME elsewhere",
        }.get(
            _code(error),
            "Check that its disk is writable and has room, or set REDEA_HOME elsewhere",
        )
        cause = error.strerror if isinstance(error, OSError) else error
        return StoreError(f"Cannot use the store {self.path}: {cause}. {remedy}.")

    def close(self) -> None:
        self._sql.close()


def _code(error: Exception) -> int:
    """Return SQLite's primary result code, or zero for another kind of error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
