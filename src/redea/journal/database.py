"""The SQLite store's connection: its schema and migration, its transactions, and its file's size.

SQLite before 3.51.3 can lose a commit if one connection restarts the write-ahead log (WAL) just as
another begins a checkpoint (sqlite.org/wal.html#walresetbug). Only a write restarts the log, and a
checkpoint runs only inside a commit, on request, or when no other connection is left. So every
write and checkpoint here holds one lock, and the two cannot meet in any version of SQLite.

A WAL also needs memory that all its users share, so a network disk gets a rollback journal.
"""

import asyncio
import contextlib
import fcntl
import math
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from redea.journal.contract import StoreError
from redea.journal.disk import MB, Reserve, free_bytes, release_free_pages
from redea.mounts import is_shared

T = TypeVar("T")

FORMAT = 2
_APPLICATION_ID = 0x72656465  # "rede"
_FORMAT_1 = (
    "CREATE TABLE sessions (number INTEGER PRIMARY KEY AUTOINCREMENT,"
    " id TEXT NOT NULL UNIQUE, fence INTEGER NOT NULL, owner TEXT NOT NULL)",
    "CREATE TABLE events (id INTEGER PRIMARY KEY, parent INTEGER, kind TEXT NOT NULL,"
    " digest BLOB NOT NULL, body BLOB NOT NULL)",
    "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE snapshots (session INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    # A command that was taken keeps its id, without a body, so that a repeat does nothing.
    "CREATE TABLE inbox (number INTEGER PRIMARY KEY, session INTEGER NOT NULL, id TEXT NOT NULL,"
    " fence INTEGER NOT NULL, body BLOB, UNIQUE (session, id))",
    "CREATE INDEX waiting ON inbox (session) WHERE body IS NOT NULL",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
# Format 2 only adds to format 1. So the migration needs a few pages, whatever the store's size.
_FORMAT_2 = (
    "CREATE TABLE {}.chunk_lists (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE {}.summaries (session INTEGER PRIMARY KEY, seq INTEGER NOT NULL,"
    " workspace TEXT NOT NULL, repo TEXT NOT NULL, data BLOB NOT NULL)",
    "CREATE INDEX {}.by_workspace ON summaries (workspace)",
    "CREATE INDEX {}.by_repo ON summaries (repo)",
    "CREATE TABLE {}.removed (session INTEGER PRIMARY KEY)",  # their events are being deleted
    "CREATE TABLE {}.format_checked (yes)",  # has a row only inside `format_checked`
)
# A process of format 1 checks the format only when it opens the store. It may finish the sessions
# that it has. It must not take another, whose events it would misread, nor delete blobs.
_FORMAT_1_GUARDS = tuple(
    f"CREATE TRIGGER {name} BEFORE {statement} WHEN NOT EXISTS (SELECT 1 FROM format_checked) BEGIN"
    " SELECT RAISE(ABORT, 'a newer redea has upgraded it, so start this again with that one'); END"
    for name, statement in [
        ("guard_sessions", "UPDATE OF fence ON sessions"),
        ("guard_blobs", "DELETE ON blobs"),
    ]
)

_REMEDIES = {
    sqlite3.SQLITE_FULL: "Free some disk space. With 1 MB, `redea gc --quota SIZE` can free more",
    sqlite3.SQLITE_BUSY: "Close the program that keeps it locked",
    sqlite3.SQLITE_CORRUPT: "Run `redea doctor`, and restore the file from a backup",
    sqlite3.SQLITE_NOTADB: "Restore the file from a backup, or set REDEA_HOME elsewhere",
}
_MAX_BUSY_SECONDS = 120.0  # how long to wait for other writers
_INCREMENTAL = 2  # of `PRAGMA auto_vacuum`
_BYTES_TO_OPEN = 128 << 10  # for the WAL's index, and a few pages of the WAL
_WAL_BYTES_PER_ITEM = 64 << 10  # more than deleting one row or moving one page can write
_MAX_VACUUM_IN_MEMORY = 256 * MB  # a larger one needs a temporary file


class Database:
    """One connection. It waits for other writers, and turns SQLite's errors into StoreError."""

    def __init__(self, path: Path) -> None:
        self.path, self.reserve = path, Reserve(path.parent)
        self._write_lock: int | None = None  # the folder's descriptor, if there is a WAL
        self._unwritable: StoreError | None = None  # why the migration failed
        try:
            if not path.exists():  # SQLite gives its other files the same mode
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._sql = _connect(path)
        except (OSError, sqlite3.Error) as error:
            raise self.failure(error) from error

    def close(self) -> None:
        self._sql.close()
        if self._write_lock is not None:
            os.close(self._write_lock)
            self._write_lock = None

    # Opening

    async def prepare(self) -> None:
        """Check the format, and make the tables or migrate them."""
        is_writable = os.access(self.path.parent, os.W_OK)
        try:
            found = await self._retrying(self._stored_format)
        except StoreError:
            if not is_writable:
                await self._reopen_without_locks()
            elif free_bytes(self.path.parent) < _BYTES_TO_OPEN:
                self.reserve.release(_BYTES_TO_OPEN)
            found = await self._retrying(self._stored_format)
        # A short WAL is soon reused, and syncing a file costs less when it has not grown. Where
        # `secure_delete` is on, deleting takes as much room as it frees.
        for pragma in (
            *("synchronous = FULL", "fullfsync = ON"),
            *("wal_autocheckpoint = 128", "secure_delete = FAST"),
        ):
            await self.rows(f"PRAGMA {pragma}")
        if is_writable:
            await self._choose_journal(is_new=not found)
        try:
            if found < FORMAT:
                await self.write(self._migrate)
        except StoreError as error:
            if not found or await self._retrying(self._stored_format) == FORMAT:
                raise
            # The disk is full or read-only. With empty tables in memory, the store can be read.
            self._unwritable = error
            for statement in ("PRAGMA temp_store = MEMORY", *_FORMAT_2):
                await self.rows(statement.format("temp"))
        self.reserve.fill()

    async def _reopen_without_locks(self) -> None:
        """A read-only disk cannot hold the WAL's index, but nobody can be writing there."""
        has_wal = Path(f"{self.path}-wal").exists()  # which `immutable` would ignore
        self._sql.close()
        self._sql = _connect(self.path, "mode=ro&vfs=unix-none" if has_wal else "immutable=1")
        await self.rows("PRAGMA locking_mode = EXCLUSIVE")  # which keeps the index in memory

    async def _choose_journal(self, *, is_new: bool) -> None:
        # A store never goes back to a WAL: the machine that serves its disk sees a local one.
        if is_shared(self.path.parent.stat().st_dev):
            try:
                await self._retrying(_run("PRAGMA journal_mode = TRUNCATE"), seconds=2)
            except StoreError as error:
                if _code(error.__cause__) != sqlite3.SQLITE_BUSY:
                    raise
                raise StoreError(
                    f"The store {self.path} is on a network disk, where its write-ahead log is not "
                    "safe. Close the other programs that have it open, and redea will change that."
                ) from error
            mode = "TRUNCATE"
        else:
            self._write_lock, mode = os.open(self.path.parent, os.O_RDONLY), "WAL"
        if is_new:
            await self._alone(f"PRAGMA auto_vacuum = {_INCREMENTAL}; PRAGMA journal_mode = {mode}")

    def _stored_format(self, sql: sqlite3.Connection) -> int:
        """Return the format, or zero if it is empty. Refuses a newer one, or another program's."""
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
        return int(version) if tables else 0

    def _migrate(self, sql: sqlite3.Connection) -> None:
        found = self._stored_format(sql)  # again, since another process may have been quicker
        steps = {0: _FORMAT_1 + _FORMAT_2, 1: _FORMAT_2 + _FORMAT_1_GUARDS}
        for statement in (*steps.get(found, ()), f"PRAGMA user_version = {FORMAT}"):
            sql.execute(statement.format("main"))

    @contextlib.contextmanager
    def format_checked(self) -> Iterator[None]:
        """Allow what an outdated process must not do. Use it inside `write`."""
        self._stored_format(self._sql)
        self._sql.execute("INSERT INTO format_checked VALUES (1)")
        yield
        self._sql.execute("DELETE FROM format_checked")

    # Statements

    async def rows(self, query: str, *values: object) -> list[Any]:
        """Run a statement that writes nothing."""
        return await self._retrying(_run(query, *values))

    async def value(self, query: str, *values: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = await self.rows(query, *values)
        return rows[0][0] if rows else None

    async def write(
        self, work: Callable[[sqlite3.Connection], T], seconds: float = _MAX_BUSY_SECONDS
    ) -> T:
        """Run `work` in one transaction. It cannot await, so no other task can join in."""

        def transaction(sql: sqlite3.Connection) -> T:
            with sql:  # commits, or rolls back
                sql.execute("BEGIN IMMEDIATE")
                return work(sql)

        return await self._locked(transaction, seconds)

    async def _alone(self, script: str) -> None:
        """Run statements that write, but cannot be part of a transaction."""
        await self._locked(lambda sql: sql.executescript(script))

    async def _locked(
        self, work: Callable[[sqlite3.Connection], T], seconds: float = _MAX_BUSY_SECONDS
    ) -> T:
        if self._unwritable:
            raise self._unwritable
        if (lock := self._write_lock) is None:
            return await self._retrying(work, seconds)

        def locked(sql: sqlite3.Connection) -> T:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                return work(sql)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)

        return await self._retrying(locked, seconds)

    async def _retrying(
        self, work: Callable[[sqlite3.Connection], T], seconds: float = _MAX_BUSY_SECONDS
    ) -> T:
        waited, pause = 0.0, 0.0005
        while True:
            try:
                return work(self._sql)
            except (sqlite3.Error, OSError) as error:
                is_busy = _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
                if not is_busy or waited >= seconds:
                    raise self.failure(error) from error
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(pause * 1.5, 0.02)

    def failure(self, error: Exception) -> StoreError:
        folder = self.path.parent
        remedy = _REMEDIES.get(_code(error))
        if not remedy and not os.access(folder, os.W_OK):
            remedy = "To write to it, copy its folder to a writable disk and set REDEA_HOME to that"
        elif not remedy and free_bytes(folder) < MB:
            remedy = _REMEDIES[sqlite3.SQLITE_FULL]
        elif not remedy:
            remedy = "Check that its disk is writable and has room, or set REDEA_HOME elsewhere"
        cause = error.strerror if isinstance(error, OSError) else error
        return StoreError(f"Cannot use the store {self.path}: {cause}. {remedy}.")

    # Freeing space

    def step_size(self) -> int:
        """Return how many rows or pages one transaction has room to delete or move."""
        return min(max(free_bytes(self.path.parent) // _WAL_BYTES_PER_ITEM, 4), 2000)

    async def write_step(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Like `write`, and then empty the WAL, so that the next step uses the same room."""
        result = await self.write(work)
        await self._checkpoint("PASSIVE")
        return result

    async def _checkpoint(self, mode: str) -> bool:
        """Move the WAL's pages into the database. Returns False if a reader kept some back."""
        ((is_busy, *_),) = await self._locked(_run(f"PRAGMA wal_checkpoint({mode})"))
        await asyncio.sleep(0.001)  # which gives other writers a turn
        return not is_busy

    async def used_bytes(self) -> int:
        query = (
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(await self.value(query))

    async def shrink(self) -> list[str]:
        """Give the free pages back to the disk. Returns a note if some must stay."""
        can_move_pages = await self._release_free_pages()
        lacking = 0 if can_move_pages else await self._vacuum()  # after which it can
        await self._checkpoint("TRUNCATE")
        if lacking and self._allocated_bytes() > 1.05 * await self.used_bytes() + MB:
            return [
                f"What was freed will be reused, but {self.path} cannot shrink until it has been "
                f"rewritten once. For that, free another {lacking} MB and run `redea gc` again."
            ]
        return []

    async def _release_free_pages(self) -> bool:
        """Free what takes no room to free. Returns whether the file can shrink without a VACUUM."""
        if await self.value("PRAGMA auto_vacuum") == _INCREMENTAL:
            while await self.value("PRAGMA freelist_count"):
                await self._alone(f"PRAGMA incremental_vacuum({self.step_size()})")
                await self._checkpoint("PASSIVE")
            return True

        # A file that began in format 1 lacks the map that SQLite needs to move its pages.
        def make_holes(_: sqlite3.Connection) -> None:
            wal = Path(f"{self.path}-wal")
            if not (wal.exists() and wal.stat().st_size):  # so the file is all that anyone reads
                release_free_pages(self.path)

        if await self._room_lacking() and await self.value("PRAGMA quick_check") == "ok":
            await self._checkpoint("TRUNCATE")
            await self.write(make_holes)
        return False

    def _allocated_bytes(self) -> int:
        return self.path.stat().st_blocks * 512

    async def erase_deleted(self) -> None:
        """Rewrite the file. Until then, deleted bytes stay in its pages and in the WAL."""
        await self._release_free_pages()
        if lacking := await self._vacuum():
            raise StoreError(
                f"What was erased is still in the unused parts of {self.path}, whose disk has no "
                f"room to rewrite it. Free another {lacking} MB, and run `redea gc`."
            )
        for _ in range(1500):
            if await self._checkpoint("TRUNCATE"):
                return
            await asyncio.sleep(0.02)
        raise StoreError(
            f"Another program keeps reading {self.path}, so deleted data is still in its "
            "write-ahead log. Close that program, and run `redea gc`."
        )

    async def _vacuum(self) -> int:
        """Rewrite the file and return zero, or else return how many MB the disk lacks for that."""
        if not (lacking := await self._room_lacking()):
            in_memory = await self.used_bytes() <= _MAX_VACUUM_IN_MEMORY
            await self._alone(
                f"PRAGMA temp_store = {'MEMORY' if in_memory else 'FILE'};"
                f" PRAGMA auto_vacuum = {_INCREMENTAL}; VACUUM"
            )
        return lacking

    async def _room_lacking(self) -> int:
        """Return how many MB the disk lacks for a VACUUM."""
        await self._checkpoint("TRUNCATE")
        used = await self.used_bytes()
        # The new pages go to the journal, perhaps by way of a temporary file, and may fill holes.
        holes = max(self.path.stat().st_size - self._allocated_bytes(), 0)
        needed = used * (1 if used <= _MAX_VACUUM_IN_MEMORY else 2) + min(holes, used)
        lacking = needed * 1.02 + _BYTES_TO_OPEN - free_bytes(self.path.parent)
        return max(math.ceil(lacking / MB), 0)


def _connect(path: Path, options: str = "") -> sqlite3.Connection:
    # SQLite's own waiting would block the event loop, and with it Ctrl-C.
    uri = f"{path.absolute().as_uri()}?{options}"
    sql = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None)
    sql.text_factory = lambda data: data.decode(errors="replace")
    return sql


def _run(query: str, *values: object) -> Callable[[sqlite3.Connection], list[Any]]:
    return lambda sql: sql.execute(query, values).fetchall()


def _code(error: BaseException | None) -> int:
    """Return SQLite's primary result code, or zero for another kind of error."""
    if isinstance(error, BlockingIOError):  # the write lock is held
        return sqlite3.SQLITE_BUSY
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
