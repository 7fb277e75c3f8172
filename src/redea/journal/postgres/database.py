"""A few pooled connections, and patience with a server that restarts."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import Any, Self

import psycopg
from psycopg.rows import TupleRow
from psycopg_pool import AsyncConnectionPool, PoolClosed, PoolTimeout

from redea.journal import contract
from redea.journal.postgres.address import Address

Connection = psycopg.AsyncConnection[TupleRow]

PATIENCE = 60.0
_CONNECTIONS = 4
_PASSING = ("08", "40", "53300", "57P")  # lost, deadlocked, full, or shutting down
# The store's promises must not depend on the server's defaults. The last four let the server drop
# a client that has vanished, or that is paused in the middle of a long reply.
_SETTINGS = """
SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off';
SET default_transaction_isolation = 'read committed'; SET jit = off;
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;
SET tcp_user_timeout = 30000
"""

# Otherwise Python prints each of their warnings about a connection that is then retried.
logging.getLogger("psycopg").addHandler(logging.NullHandler())


def unique() -> int:
    return int.from_bytes(os.urandom(8), signed=True)


async def connect(address: Address) -> Connection:
    connection = await psycopg.AsyncConnection.connect(autocommit=True, **address.parameters)
    try:
        await connection.execute(_SETTINGS)
    except BaseException:
        await connection.close()
        raise
    return connection


class Database:
    def __init__(self, address: Address, first: Connection) -> None:
        self.address, self.patience = address, PATIENCE
        self.refusal: psycopg.Error | None = None  # why the latest connection failed, if it did
        self.report: Callable[[str], None] = lambda _: None
        spare, database = [first], self

        class Pooled(Connection):
            @classmethod
            async def connect(cls, *_: Any, **__: Any) -> Any:
                return spare.pop() if spare else await database.connect()

        # The pool's own pauses between attempts grow to minutes, so it is told to give up at once.
        self._pool = AsyncConnectionPool(
            connection_class=Pooled,
            min_size=1,
            max_size=_CONNECTIONS,
            open=False,
            reconnect_timeout=0.2,
        )

    @classmethod
    async def open(cls, address: Address) -> Self:
        """Unlike later connections, the first is tried only once."""
        try:
            database = cls(address, await connect(address))
        except psycopg.Error as error:
            raise address.failure(error) from error
        await database._pool.open(wait=True)
        return database

    async def connect(self) -> Connection:
        try:
            connection = await connect(self.address)
        except psycopg.Error as error:
            if self.refusal is None:
                self.report(f"{self.address.failure(error)} Waiting for it.")
            self.refusal = error
            raise
        if self.refusal:
            self.report("The store answers again.")
        self.refusal = None
        return connection

    async def value(self, query: str, *values: object) -> Any:
        found = await self.rows(query, *values)
        return found[0][0] if found else None

    async def rows(self, query: str, *values: object, patience: float | None = None) -> list[Any]:
        """One statement, which is its own transaction. It may be carried out more than once."""
        waited, pause = 0.0, 0.005
        while True:
            began = time.monotonic()
            try:
                return await self._once(query, values)
            except PoolTimeout:
                if self.refusal is None and patience is None:
                    continue  # every connection is busy, which is no failure
                failure = self.refusal or psycopg.OperationalError("no connection is free")
            except psycopg.Error as error:
                if not _passes(error):
                    raise self._explained(error) from error
                failure = error
            waited += pause + min(time.monotonic() - began, 15)  # a longer gap was our own pause
            if waited >= (self.patience if patience is None else patience):
                raise self.address.failure(failure) from failure
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.2)

    async def _once(self, query: str, values: tuple[object, ...]) -> list[Any]:
        connection = await self._pool.getconn(timeout=0.5)
        try:
            # Only the text protocol takes a script of several statements.
            cursor = await connection.execute(query, values or None, binary=bool(values))
            return await cursor.fetchall() if cursor.rownumber is not None else []
        finally:
            await self._pool.putconn(connection)

    def _explained(self, error: psycopg.Error) -> Exception:
        session = error.diag.message_detail or ""
        if error.sqlstate == "RD001":
            return contract.fenced(session, error.diag.message_hint or "a purge")
        if error.sqlstate == "RD002":
            return contract.taken(session)
        return self.address.failure(error)

    async def close(self) -> None:
        await self._pool.close(timeout=1)


def _passes(error: psycopg.Error) -> bool:
    if error.sqlstate:
        return error.sqlstate.startswith(_PASSING)
    return isinstance(error, psycopg.OperationalError) and not isinstance(error, PoolClosed)
