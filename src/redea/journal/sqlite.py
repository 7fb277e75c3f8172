"""The default store: one SQLite file that any number of local processes share.

Ownership is a file lock (see `locks`). SQLite cannot notify other processes, so waiting is polling.
"""

import asyncio
import contextlib
import itertools
import os
import sqlite3
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, Self

import msgspec

from redea.journal import records
from redea.journal.chunks import ChunkingStore
from redea.journal.contract import (
    MAX_WAIT_SECONDS,
    Batch,
    Fenced,
    InboxEntry,
    Lease,
    Record,
    SessionExists,
    SessionOwned,
    StoreError,
)
from redea.journal.database import Database
from redea.journal.locks import BlobPins, FileLock, WakeUpPipe, is_locked, make_folders
from redea.journal.spools import Spools
from redea.session.changes import digest_of
from redea.session.commands import Command
from redea.session.events import Event
from redea.session.summary import Summary

# An event's id is its session's number in the high bits and its `seq` in the low ones. One B-tree
# then serves as both table and index, and a commit dirties a single page.
_SEQ_BITS = 32
_SEQ_MASK = (1 << _SEQ_BITS) - 1
_IN_RANGE = "id > ? AND id <= ?"  # takes the two values of `_id_range`
_HEAD = (  # the latest `seq` of the session `number`, or NULL if it has no events
    f"(SELECT max(events.id) & {_SEQ_MASK} FROM events"
    f" WHERE events.id BETWEEN number << {_SEQ_BITS} AND number << {_SEQ_BITS} | {_SEQ_MASK})"
)
_SUMMARIES = f"""
SELECT number, id, owner, {_HEAD} AS head, data
FROM sessions LEFT JOIN summaries ON session = number WHERE head AND (
    ?1 IS NULL OR seq IS NOT head
    OR number IN (SELECT session FROM summaries WHERE workspace = ?1 OR repo = ?1)
) ORDER BY number
"""

_POLL_SECONDS = 0.04


class _Ownership(msgspec.Struct):
    """What this process holds for a session that it owns."""

    lease: Lease
    number: int
    lock: FileLock
    pipe: WakeUpPipe


class SqliteStore(ChunkingStore):
    """Implements `contract.Store` in one folder. Make it with `open`."""

    def __init__(self, folder: Path, db: Database) -> None:
        self.name, self.spools = str(folder), Spools(folder / "spool")
        self._folder, self._db = folder, db
        self._pins = BlobPins(folder / "locks")
        self._owned: dict[str, _Ownership] = {}
        self._last_pending: dict[str, int] = {}

    @classmethod
    async def open(cls, folder: Path) -> Self:
        make_folders(folder)
        if os.access(folder, os.W_OK):  # a read-only copy may have only the database
            make_folders(folder / "locks", folder / "spool")
        db = Database(folder / "journal.db")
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
            with self._db.format_checked():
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
        blobs = records.pack_blobs(await self._put_large(batch.blobs))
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

    async def heads(self, sessions: Collection[str]) -> dict[str, int]:
        return {session: await self.head(session) for session in sessions}

    async def snapshot(self, session: str) -> bytes | None:
        query = "SELECT data FROM snapshots WHERE session = ?"
        return records.verified(session, await self._db.value(query, await self._number(session)))

    async def sessions(self, place: str | None = None) -> list[Summary]:
        found, updated = [], []
        rows = await self._db.rows(_SUMMARIES, place and records.place_key(place))
        locks = {path.name for path in (self._folder / "locks").glob("*")}
        for number, session, owner, head, stored in rows:
            summary = records.unpack_summary(session, stored)
            if summary.seq != head:
                summary = await self._caught_up(summary, number, head)
                updated.append((*records.pack_summary(summary), number))
            if place in (None, summary.workspace, summary.repo):
                lock = self._lock_path(session)
                summary.owner = owner if lock.name in locks and is_locked(lock) else None
                found.append(summary)
        # Only a summary that is still current is kept, since a purge may have come in between.
        query = (
            "REPLACE INTO summaries SELECT number, ?1, ?2, ?3, ?4 FROM sessions"
            f" WHERE number = ?5 AND {_HEAD} = ?1"
        )
        if updated:
            with contextlib.suppress(StoreError):  # it is only a cache
                await self._db.write(lambda sql: sql.executemany(query, updated), seconds=0.05)
        return found

    async def _caught_up(self, summary: Summary, number: int, head: int) -> Summary:
        summary = summary if summary.seq < head else Summary(summary.id)
        query = (
            f"SELECT * FROM events WHERE {_IN_RANGE}"
            f" AND ({records.SUMMARIZED} OR id & {_SEQ_MASK} IN (1, ?)) ORDER BY id"
        )
        bounds = number << _SEQ_BITS | summary.seq, number << _SEQ_BITS | head
        for row in await self._db.rows(query, *bounds, head):
            summary.apply(records.unpack(summary.id, _record(row)))
        return summary

    async def wait_for_events(self, session: str, after: int) -> None:
        await asyncio.sleep(_POLL_SECONDS * 2)

    # Inboxes

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> bool:
        body = records.pack_command(session, command)
        packed = records.pack_blobs(await self._put_large(blobs))
        await self._pins.add(packed)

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

    async def _read_whole(self, digest: str) -> bytes | None:
        packed = await self._db.value("SELECT data FROM blobs WHERE digest = ?", digest)
        return records.unpack_blob(digest, packed) if packed else None

    async def missing(self, digests: Collection[str]) -> set[str]:
        await self._pins.add(digests)
        query = (
            "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT digest FROM blobs)"
            " AND value NOT IN (SELECT digest FROM chunk_lists)"
        )
        listed = msgspec.json.encode(list(digests)).decode()
        return {digest for (digest,) in await self._db.rows(query, listed)}

    async def _write_whole(self, blobs: Mapping[str, bytes]) -> None:
        packed = await asyncio.to_thread(records.pack_blobs, blobs)
        await self._pins.add(blobs)
        await self._db.write(lambda sql: _write_blobs(sql, packed))

    async def _read_list(self, digest: str) -> bytes | None:
        packed: bytes | None = await self._db.value(
            "SELECT data FROM chunk_lists WHERE digest = ?", digest
        )
        return packed

    async def _write_list(self, digest: str, packed: bytes) -> None:
        await self._pins.add([digest])
        await self._db.write(lambda sql: _write_blobs(sql, {digest: packed}, "chunk_lists"))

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
            for table in ("snapshots", "summaries"):
                sql.execute(f"DELETE FROM {table} WHERE session = ?", (number,))

        await self._write_as_owner(lease, write)

    async def remove(self, lease: Lease) -> None:
        def write(sql: sqlite3.Connection, number: int) -> None:
            for table in ("snapshots", "summaries", "inbox"):
                sql.execute(f"DELETE FROM {table} WHERE session = ?", (number,))
            sql.execute("DELETE FROM sessions WHERE number = ?", (number,))
            sql.execute("INSERT INTO removed VALUES (?)", (number,))

        await self._write_as_owner(lease, write)
        await self._delete_removed_events()

    async def _delete_removed_events(self) -> None:
        """Delete the events of removed sessions, in steps that a nearly full disk has room for."""
        query = f"DELETE FROM events WHERE id IN (SELECT id FROM events WHERE {_IN_RANGE} LIMIT ?)"

        def write(sql: sqlite3.Connection) -> None:
            if not sql.execute(query, (*_id_range(number), self._db.step_size())).rowcount:
                sql.execute("DELETE FROM removed WHERE session = ?", (number,))

        while number := await self._db.value("SELECT session FROM removed"):
            await self._db.write_step(write)

    async def blob_sizes(self) -> dict[str, int]:
        query = "SELECT digest, length(data) FROM {}"
        return {
            **dict(await self._db.rows(query.format("chunk_lists"))),
            **dict(await self._db.rows(query.format("blobs"))),
        }

    async def chunked_blobs(self) -> set[str]:
        return {digest for (digest,) in await self._db.rows("SELECT digest FROM chunk_lists")}

    async def absent_blobs(self) -> set[str]:
        return set()

    def make_room(self) -> None:
        self._db.reserve.release()

    def collecting(self) -> AbstractAsyncContextManager[Callable[[str], bool]]:
        return self._pins.collecting()

    async def delete_blobs(self, digests: Collection[str]) -> None:
        def write(sql: sqlite3.Connection) -> None:
            with self._db.format_checked():
                for table in ("chunk_lists", "blobs"):
                    sql.executemany(f"DELETE FROM {table} WHERE digest = ?", step)

        rows = ((digest,) for digest in digests)
        while step := list(itertools.islice(rows, self._db.step_size())):
            await self._db.write_step(write)

    async def size(self) -> int:
        return await self._db.used_bytes()

    async def compact(self, *, erase: bool = False) -> list[str]:
        # The lock file of a crashed session says when it died, which its recovery needs.
        wanted = {self._lock_path(summary.id) for summary in await self.sessions()}
        for path in set((self._folder / "locks").iterdir()) - wanted:
            with contextlib.suppress(OSError):
                if stale := FileLock.try_acquire(path):
                    stale.release()
        await self._delete_removed_events()  # which a killed process has left
        if erase:
            await self._db.erase_deleted()
        notes = await self._db.shrink()
        self._db.reserve.fill()
        return notes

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


def _write_blobs(
    sql: sqlite3.Connection, packed: Mapping[str, bytes], table: str = "blobs"
) -> None:
    if packed:  # a stored copy that differs is damaged, and the update repairs it
        sql.executemany(
            f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT (digest)"
            " DO UPDATE SET data = excluded.data WHERE data != excluded.data",
            packed.items(),
        )
