"""A process's pool of connections: it makes the schema, retries statements and explains errors."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import TupleRow
from psycopg_pool import AsyncConnectionPool, PoolClosed, PoolTimeout

from redea.errors import UsageError
from redea.journal.contract import Fenced, SessionExists, StoreError

PgConnection = psycopg.AsyncConnection[TupleRow]

FORMAT = 2
RETRY_SECONDS = 60.0  # how long to wait for a server that is down, by default

_POOL_SIZE = 4
_TRANSIENT_STATES = ("08", "40", "53300", "57P")  # lost, deadlocked, full, or shutting down
_DEFAULT_PARAMETERS = {
    "application_name": "redea",
    "target_session_attrs": "read-write",  # or libpq takes a standby while the primary restarts
    # Without these, a server that vanishes is noticed only after many minutes.
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}
# The store's promises must not depend on the server's defaults. The last four let the server drop
# a client that has vanished, or that is paused in the middle of a long reply.
_SETTINGS = """
SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off';
SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN
    ('statement_timeout', 'lock_timeout', 'transaction_timeout', 'idle_session_timeout');
SET default_transaction_isolation = 'read committed'; SET jit = off;
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;
SET tcp_user_timeout = 30000
"""
# A migration is sent as one script, and so is one transaction. Of several processes that try it at
# once, all but the first wait for the lock, and then fail to record the same number.
# `CREATE SCHEMA IF NOT EXISTS` would need the right to create one, even where it exists.
_BEGIN_MIGRATION = """
SELECT pg_advisory_xact_lock(1919247461, 1);
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'redea') THEN
        CREATE SCHEMA redea;
    END IF;
END $$;
CREATE TABLE IF NOT EXISTS redea.formats (number integer PRIMARY KEY);
INSERT INTO redea.formats VALUES ({});
"""
_REMEDIES_BY_STATE = {
    "42501": (
        "Give the user in REDEA_STORE the right to create and use the schema `redea`. After an "
        "upgrade of redea, run `redea doctor` once as the user who owns that schema"
    ),
    "53100": "Free some disk space on the server",
    "25006": "Point REDEA_STORE at the primary server",
}
# libpq gives no code for a failed connection, so these are looked for in its message.
_REMEDIES_BY_TEXT = {
    "password": "Check the user and the password in REDEA_STORE",
    'role "': "Check the user in REDEA_STORE",
    'database "': "Make the database with `createdb`, or correct REDEA_STORE",
    "pg_hba.conf": "Let this machine in, in the server's pg_hba.conf",
    "too many": "Raise the server's max_connections",
    "read-only": _REMEDIES_BY_STATE["25006"],
}

# Otherwise Python prints each of psycopg's warnings about a connection that is then retried.
logging.getLogger("psycopg").addHandler(logging.NullHandler())


def random_id() -> int:
    """Return a random `bigint`."""
    return int.from_bytes(os.urandom(8), signed=True)


class Database:
    """A small pool of connections to the server that a URL names."""

    def __init__(self, url: str) -> None:
        given = _parse_url(url)
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.retry_seconds = RETRY_SECONDS
        self.report: Callable[[str], None] = lambda _: None  # is told of outages
        self.connect_error: psycopg.Error | None = None  # of the latest attempt, if it failed
        self._parameters = {**_DEFAULT_PARAMETERS, **given, "client_encoding": "UTF8"}
        self._first: list[PgConnection] = []  # from `open`, until the pool takes it

        # Makes the pool connect through `self.connect`, which applies settings and reports outages.
        class Pooled(PgConnection):
            @staticmethod
            async def connect(*_: Any, **__: Any) -> Any:
                return self._first.pop() if self._first else await self.connect()

        # The pool's own pauses between attempts grow to minutes, so it is told to give up at once.
        self._pool = AsyncConnectionPool(
            connection_class=Pooled,
            min_size=1,
            max_size=_POOL_SIZE,
            open=False,
            reconnect_timeout=0.2,
        )

    async def open(self) -> None:
        """Make the first connection. It is tried only once, so that a wrong URL fails at once."""
        try:
            self._first.append(await self.connect())
        except psycopg.Error as error:
            raise self.failure(error) from error
        await self._pool.open(wait=True)

    async def close(self) -> None:
        await self._pool.close(timeout=1)

    async def connect(self) -> PgConnection:
        """Make a new connection, and report the start or the end of an outage."""
        try:
            connection = await PgConnection.connect(autocommit=True, **self._parameters)
            try:
                await connection.execute(_SETTINGS)
            except BaseException:
                await connection.close()
                raise
        except psycopg.Error as error:
            if self.connect_error is None:
                self.report(f"{self.failure(error)} Waiting for it.")
            self.connect_error = error
            raise
        if self.connect_error:
            self.report("The store answers again.")
        self.connect_error = None
        return connection

    # The schema

    async def stored_format(self) -> int:
        """Return the store's format, or zero if there is no store yet. Refuses a newer format."""
        query = "SELECT 1 FROM pg_tables WHERE schemaname = 'redea' AND tablename = 'formats'"
        if not await self.value(query):
            return 0
        found = int(await self.value("SELECT coalesce(max(number), 0) FROM redea.formats"))
        if found > FORMAT:
            raise StoreError(
                f"The store {self.name} has format {found}, which is newer than this redea's "
                f"({FORMAT}). It was left untouched. Upgrade redea."
            )
        return found

    async def migrate(self, stored_format: int, bucket_url: str) -> None:
        """Run the script of each later format. A new store records its bucket, if it has one."""
        for number in range(stored_format + 1, FORMAT + 1):
            script = _BEGIN_MIGRATION.format(number)
            script += Path(__file__).with_name(f"format-{number}.sql").read_text()
            if number == 1:
                identity = sql.SQL("INSERT INTO redea.store VALUES ({}, {})")
                script += identity.format(os.urandom(6).hex(), bucket_url).as_string()
            try:
                await self.rows(script)
            except StoreError as error:
                lost_race = isinstance(error.__cause__, psycopg.errors.UniqueViolation)
                if not lost_race or await self.stored_format() < number:
                    raise

    # Statements

    async def call(self, function: str, *values: object, retry_seconds: float | None = None) -> Any:
        """Call one of the schema's functions, and return its result."""
        query = f"SELECT redea.{function}({', '.join(['%s'] * len(values))})"
        return (await self.rows(query, *values, retry_seconds=retry_seconds))[0][0]

    async def value(self, query: str, *values: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = await self.rows(query, *values)
        return rows[0][0] if rows else None

    async def rows(
        self, query: str, *values: object, retry_seconds: float | None = None
    ) -> list[Any]:
        """Run one statement as its own transaction. A retry may carry it out a second time."""
        waited, pause = 0.0, 0.005
        while True:
            began = time.monotonic()
            try:
                return await self._execute(query, values)
            except PoolTimeout:
                if self.connect_error is None and retry_seconds is None:
                    continue  # every connection is busy, which is no failure
                cause = self.connect_error or psycopg.OperationalError("no connection is free")
            except psycopg.Error as error:
                if not self._is_transient(error):
                    raise self._translated(error) from error
                cause = error
            # An attempt that seems to take longer than 15 s means that this process was paused.
            waited += pause + min(time.monotonic() - began, 15)
            if waited >= (self.retry_seconds if retry_seconds is None else retry_seconds):
                raise self.failure(cause) from cause
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.2)

    async def _execute(self, query: str, values: tuple[object, ...]) -> list[Any]:
        connection = await self._pool.getconn(timeout=0.5)
        try:
            # Only the text protocol takes a script of several statements.
            cursor = await connection.execute(query, values or None, binary=bool(values))
            return await cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.errors.ReadOnlySqlTransaction:
            await connection.close()  # so that the pool looks for the primary again
            raise
        finally:
            await self._pool.putconn(connection)

    # Errors

    def _is_transient(self, error: psycopg.Error) -> bool:
        if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
            # A server that took writes when we connected is handing over to another.
            return bool(self._parameters["target_session_attrs"] == "read-write")
        if error.sqlstate:
            return error.sqlstate.startswith(_TRANSIENT_STATES)
        return isinstance(error, psycopg.OperationalError) and not isinstance(error, PoolClosed)

    def _translated(self, error: psycopg.Error) -> Exception:
        """Return the contract's error for one that the schema raises, or else a StoreError."""
        session = error.diag.message_detail or ""
        if error.sqlstate == "RD001":
            return Fenced(session, error.diag.message_hint)
        return SessionExists(session) if error.sqlstate == "RD002" else self.failure(error)

    def failure(self, error: psycopg.Error) -> StoreError:
        cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
        cause = cause.rpartition("failed: ")[2].removeprefix("FATAL:").strip(" .")
        if error.sqlstate:
            remedy = _REMEDIES_BY_STATE.get(error.sqlstate, "The server's log may say more")
        else:
            known = (remedy for text, remedy in _REMEDIES_BY_TEXT.items() if text in cause)
            remedy = next(known, "Check that the server runs, and that REDEA_STORE names it")
        return StoreError(f"Cannot use the store {self.name}: {cause}. {remedy}.")


def _parse_url(url: str) -> dict[str, Any]:
    """Return a URL's parameters, or raise an error that quotes none of it.

    libpq's own errors quote the URL, and it takes a piece of an unescaped password for the host.
    """
    invalid = UsageError(
        "REDEA_STORE is not a valid URL. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any @, /, % or space in the password as %40, %2F, %25 or %20."
    )
    # An @ ends the login, except in a query that follows the database's name.
    address = re.sub(r"(/[^?]*)\?.*", r"\1", url.partition("://")[2], count=1)
    if re.search(r"[@/]|\?\w+=", address.rpartition("@")[0]):
        raise invalid
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise invalid from None
    if str(given.get("port", "")).strip("0123456789,"):
        raise invalid
    return given
