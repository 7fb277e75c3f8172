"""One SQLite connection: its format, its patience with other writers, and its errors."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from redea.journal.contract import StoreError
from redea.journal.reading import EDGE

T = TypeVar("T")

FORMAT = 1
_APPLICATION = 0x72656465  # "rede"
_PATIENCE = 120.0
# An event's id is its session's number shifted up, plus its `seq`. One B-tree then serves as both
# table and index, and a commit dirties a single page.
_SCHEMA = (
    "CREATE TABLE sessions (number INTEGER PRIMARY KEY AUTOINCREMENT,"
    " id TEXT NOT NULL UNIQUE, fence INTEGER NOT NULL, owner TEXT NOT NULL)",
    "CREATE TABLE events (id INTEGER PRIMARY KEY, parent INTEGER, kind TEXT NOT NULL,"
    " digest BLOB NOT NULL, body BLOB NOT NULL)",
    f"CREATE INDEX edges ON events (id) WHERE {EDGE}",
    "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE snapshots (session INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    # A command that was taken keeps its id, without a body, so that a repeat does nothing.
    "CREATE TABLE inbox (number INTEGER PRIMARY KEY, session INTEGER NOT NULL, id TEXT NOT NULL,"
    " fence INTEGER NOT NULL, body BLOB, UNIQUE (session, id))",
    "CREATE INDEX waiting ON inbox (session) WHERE body IS NOT NULL",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)


class Database:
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
        try:
            fresh = await self.attempt(self._is_fresh)
        except StoreError:
            if os.access(self.path.parent, os.W_OK):
                raise
            # A read-only disk cannot hold the WAL's index, but nobody can be writing there.
            self._sql.close()
            self._sql = sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)
            await self.attempt(self._is_fresh)
            return
        if fresh:
            await self.rows("PRAGMA journal_mode = WAL")
        # A short WAL is soon reused, and syncing a file costs less when it has not grown.
        for pragma in ("synchronous = FULL", "fullfsync = ON", "wal_autocheckpoint = 128"):
            await self.rows(f"PRAGMA {pragma}")
        if fresh:
            await self.write(self._create)

    def _is_fresh(self, sql: sqlite3.Connection) -> bool:
        version, application, tables = sql.execute(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if version > FORMAT:
            raise StoreError(
                f"The store {self.path} has format {version}, which is newer than this redea's "
                f"({FORMAT}). It was left untouched. Upgrade redea, or set REDEA_HOME elsewhere."
            )
        if tables and application != _APPLICATION:
            raise StoreError(f"{self.path} is not a redea store. Set REDEA_HOME elsewhere.")
        return not tables

    def _create(self, sql: sqlite3.Connection) -> None:
        if self._is_fresh(sql):  # another process may have been quicker
            for statement in _SCHEMA:
                sql.execute(statement)

    async def rows(self, query: str, *values: object) -> list[Any]:
        return await self.attempt(lambda sql: sql.execute(query, values).fetchall())

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction(sql: sqlite3.Connection) -> T:
            sql.execute("BEGIN IMMEDIATE")
            try:
                result = work(sql)
                sql.execute("COMMIT")
            finally:
                if sql.in_transaction:
                    sql.execute("ROLLBACK")
            return result

        return await self.attempt(transaction)

    async def attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        waited, pause = 0.0, 0.0005
        while True:
            try:
                return work(self._sql)
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or waited > _PATIENCE:
                    raise self.failure(error) from error
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(pause * 1.5, 0.02)

    async def size(self) -> int:
        query = (
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int((await self.rows(query))[0][0])

    async def compact(self) -> None:
        """Deleted bytes stay in free pages, in the gaps of used ones and in the WAL until this."""
        await self.rows("VACUUM")
        for _ in range(1500):
            ((busy, *_),) = await self.rows("PRAGMA wal_checkpoint(TRUNCATE)")
            if not busy:
                return
            await asyncio.sleep(0.02)
        raise StoreError(
            f"Another program keeps reading {self.path}, so deleted data is still in its "
            "write-ahead log. Close that program, and run `redea gc`."
        )

    def failure(self, error: Exception) -> StoreError:
        remedy = {
            sqlite3.SQLITE_FULL: "Free some disk space",
            sqlite3.SQLITE_BUSY: "Close the program that keeps it locked",
            sqlite3.SQLITE_CORRUPT: "Run `redea doctor`, and restore the file from a backup",
            sqlite3.SQLITE_NOTADB: "Restore the file from a backup, or set REDEA_HOME elsewhere",
        }.get(
            getattr(error, "sqlite_errorcode", 0) & 0xFF,
            "Check that its disk is writable and has room, or set REDEA_HOME elsewhere",
        )
        cause = error.strerror if isinstance(error, OSError) else error
        return StoreError(f"Cannot use the store {self.path}: {cause}. {remedy}.")

    def close(self) -> None:
        self._sql.close()
