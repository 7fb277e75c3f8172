"""Making a store's tables, and bringing older ones up to date."""

import os
from pathlib import Path
from typing import NamedTuple

from psycopg import errors, sql

from redea.journal.contract import StoreError
from redea.journal.postgres.database import Database

FORMAT = 1

# A step is sent as one script, and so is one transaction. Of several processes that try it at
# once, all but the first wait for the lock, and then fail to record the same number.
_STEP = """
SELECT pg_advisory_xact_lock(1919247461, 1);
CREATE SCHEMA IF NOT EXISTS redea;
CREATE TABLE IF NOT EXISTS redea.formats (number integer PRIMARY KEY);
INSERT INTO redea.formats VALUES ({});
"""


class Identity(NamedTuple):
    id: str
    blobs: str  # the URL of the bucket, if there is one


async def version(db: Database) -> int:
    """Zero for a database that has no store."""
    listed = "SELECT 1 FROM pg_tables WHERE schemaname = 'redea' AND tablename = 'formats'"
    if not await db.value(listed):
        return 0
    found = int(await db.value("SELECT coalesce(max(number), 0) FROM redea.formats"))
    if found > FORMAT:
        raise StoreError(
            f"The store {db.address.name} has format {found}, which is newer than this redea's "
            f"({FORMAT}). It was left untouched. Upgrade redea."
        )
    return found


async def migrate(db: Database, present: int, blobs: str) -> Identity:
    """`blobs` is recorded if the store is new."""
    for number in range(present + 1, FORMAT + 1):
        script = _STEP.format(number) + Path(__file__).with_name(f"format-{number}.sql").read_text()
        if number == 1:
            identity = sql.SQL("INSERT INTO redea.store VALUES ({}, {})")
            script += identity.format(os.urandom(6).hex(), blobs).as_string()
        try:
            await db.rows(script)
        except StoreError as error:
            if not isinstance(error.__cause__, errors.UniqueViolation):
                raise
            if await version(db) < number:
                raise
    return Identity(*(await db.rows("SELECT id, blobs FROM redea.store"))[0])
