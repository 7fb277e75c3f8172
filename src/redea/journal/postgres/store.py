"""A store in PostgreSQL, which any number of machines share. Its writes are in `format-1.sql`."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Self

from redea.errors import UsageError
from redea.journal import contract, files, reading, records
from redea.journal.contract import Batch, InboxEntry, Lease, SessionExcerpt, Spool, StoreError
from redea.journal.postgres import bucket, formats
from redea.journal.postgres.address import Address
from redea.journal.postgres.blobs import Blobs
from redea.journal.postgres.database import Database, unique
from redea.journal.postgres.presence import Claim, Presence, happens
from redea.journal.records import Record
from redea.session.commands import Command
from redea.session.events import Event
from redea.session.files import digest_of

_BRIEFLY = 2.0  # for what the heartbeat, or the end of the process, also brings about
_NUMBER = "(SELECT number FROM redea.sessions WHERE id = %s)"
_RECORD = "seq, parent, kind, digest, body"
_LISTINGS = f"""
WITH s AS MATERIALIZED (
    SELECT number, id, CASE WHEN redea.is_there(process, true) THEN owner END AS owner
    FROM redea.sessions WHERE head > 0
)
SELECT id, owner, is_first, {_RECORD} FROM s, LATERAL (
    (SELECT true AS is_first, * FROM redea.events WHERE session = number ORDER BY seq LIMIT %s)
    UNION ALL (SELECT false, * FROM redea.events WHERE session = number AND {reading.EDGE}
        ORDER BY seq DESC LIMIT 2)
    UNION ALL (SELECT false, * FROM redea.events WHERE session = number ORDER BY seq DESC LIMIT 1)
) e ORDER BY number, seq
"""


class PostgresStore:
    def __init__(
        self,
        db: Database,
        identity: formats.Identity,
        spools: files.Spools,
        environ: Mapping[str, str],
    ) -> None:
        self.name = db.address.name + (f" and {identity.blobs}" if identity.blobs else "")
        self._db, self._spools = db, spools
        self._me = Presence(db)
        self._blobs = Blobs(db, self._me, identity, environ)

    @classmethod
    async def open(cls, url: str, folder: Path, environ: Mapping[str, str]) -> Self:
        """Spools go in the folder. The environment may name a bucket, and have keys for one."""
        address, wanted = Address(url), bucket.checked(environ.get("REDEA_BLOBS", ""))
        db = await Database.open(address)
        try:
            present = await formats.version(db)
            if wanted and not present:  # the choice is for good, so it had better work
                await bucket.Bucket(wanted, environ, _BRIEFLY).probe()
            identity = await formats.migrate(db, present, wanted)
            if wanted not in ("", identity.blobs):
                raise UsageError(
                    f"REDEA_BLOBS is {wanted}, but the store {address.name} keeps its blobs in "
                    f"{identity.blobs or 'the database'}. Unset REDEA_BLOBS, or use a new database."
                )
            # The gc of one store must not take the spools of another for strays.
            spools = folder / f"spool-{identity.id}"
            files.make_folders(folder, spools)
            return cls(db, identity, files.Spools(spools), environ)
        except BaseException:
            await db.close()
            raise

    def wait_out_outages(self, report: Callable[[str], None]) -> None:
        self._db.patience, self._db.report = 86400.0, report

    async def close(self) -> None:
        try:
            await self._me.close()
            if self._me.announced and not self._db.refusal:
                with contextlib.suppress(StoreError):
                    await self._db.rows("SELECT redea.leave(%s)", self._me.id, patience=0)
        finally:
            await self._db.close()

    async def _call(self, function: str, *values: object) -> object:
        marks = ", ".join(["%s"] * len(values))
        return await self._db.value(f"SELECT redea.{function}({marks})", *values)

    def _proof(self, lease: Lease) -> tuple[str, int, int]:
        return lease.session, self._me.id, lease.fence

    def _claim(self, lease: Lease) -> Claim | None:
        claim = self._me.claims.get(lease.session)
        return claim if claim and claim.lease == lease else None

    async def acquire(self, session: str, owner: str) -> Lease:
        me = self._me
        await me.establish()
        if session in me.claims:
            raise contract.owned(session, await self.owner(session))
        claim = me.claims[session] = Claim(next(me.ticks))
        try:
            ((process, fence, holder, seen),) = await self._db.rows(
                "SELECT process, fence, owner, date_part('epoch', crashed_at)"
                " FROM redea.acquire(%s, %s, %s, %s)",
                *(session, me.id, claim.tick, owner),
            )
            if process != me.id:
                raise contract.owned(session, holder)
        except BaseException:
            del me.claims[session]  # if it was granted all the same, the next heartbeat frees it
            raise
        claim.lease = Lease(session, fence, seen)
        claim.mail.set()
        return claim.lease

    async def release(self, lease: Lease, crashed_at: float | None = None) -> None:
        if not (claim := self._claim(lease)):
            return
        me, claim.leaving = self._me, True
        others = (other.tick for other in me.claims.values() if not other.leaving)
        values = *self._proof(lease), crashed_at, min(others, default=next(me.ticks))
        try:
            with contextlib.suppress(StoreError):
                query = "SELECT redea.release(%s, %s, %s, %s, %s)"
                await self._db.rows(query, *values, patience=_BRIEFLY)
        finally:
            if self._claim(lease):
                del me.claims[lease.session]

    async def owner(self, session: str) -> str | None:
        query = (
            "SELECT CASE WHEN redea.is_there(process, true) THEN owner END"
            " FROM redea.sessions WHERE id = %s"
        )
        found: str | None = await self._db.value(query, session)
        return found

    async def append(self, lease: Lease, batch: Batch) -> None:
        await self._call(
            "append",
            *self._proof(lease),
            *_columns(batch.records),
            list(map(_key, batch.taken)) or None,
            None if batch.snapshot is None else records.seal(lease.session, batch.snapshot),
            *await self._blobs.staged(batch.blobs),
        )

    async def read(self, session: str, after: int, limit: int) -> list[Event]:
        query = (
            f"SELECT {_RECORD} FROM redea.events WHERE session = {_NUMBER} AND seq > %s"
            " ORDER BY seq LIMIT %s"
        )
        found = await self._db.rows(query, session, after, limit)
        return reading.page(session, itertools.starmap(Record, found), after, limit)

    async def head(self, session: str) -> int:
        return await self._db.value("SELECT head FROM redea.sessions WHERE id = %s", session) or 0

    async def snapshot(self, session: str) -> bytes | None:
        query = f"SELECT data FROM redea.snapshots WHERE session = {_NUMBER}"
        return records.unseal(session, await self._db.value(query, session))

    async def blob(self, digest: str) -> bytes | None:
        return await self._blobs.get(digest)

    async def missing(self, digests: Collection[str]) -> set[str]:
        return await self._blobs.missing(digests)

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        if blobs:
            await self._call("put", self._me.id, *await self._blobs.staged(blobs))

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> bool:
        entry = session, _key(command.id), records.seal_command(session, command), unique()
        return bool(await self._call("send", *entry, self._me.id, *await self._blobs.staged(blobs)))

    async def was_sent(self, session: str, command: str) -> bool:
        query = f"SELECT 1 FROM redea.inbox WHERE session = {_NUMBER} AND id = %s"
        return bool(await self._db.rows(query, session, _key(command)))

    async def inbox(self, session: str) -> list[InboxEntry]:
        query = (
            f"SELECT body, fence FROM redea.inbox WHERE session = {_NUMBER} AND body IS NOT NULL"
            " ORDER BY number"
        )
        return reading.letters(session, await self._db.rows(query, session))

    async def pending_inboxes(self) -> dict[str, int]:
        self._me.any_mail.clear()
        query = (
            "SELECT (SELECT id FROM redea.sessions s WHERE s.number = session), max(number)"
            " FROM redea.inbox WHERE body IS NOT NULL GROUP BY session"
        )
        return dict(await self._db.rows(query))

    async def wait_for_any_inbox(self) -> None:
        self._me.start()
        await happens(self._me.any_mail, contract.MAX_WAIT_SECONDS)

    async def wait_for_inbox(self, lease: Lease) -> None:
        if (claim := self._claim(lease)) and not claim.lost:
            await happens(claim.mail, contract.MAX_WAIT_SECONDS)
            claim.mail.clear()
        if not claim or claim.lost:
            query = "SELECT owner FROM redea.sessions WHERE id = %s"
            successor = await self._db.value(query, lease.session)
            raise contract.fenced(lease.session, successor or "a purge")

    def idle(self, lease: Lease) -> AbstractContextManager[None]:
        return contextlib.nullcontext()  # other machines take a silent process for dead

    async def wait_for_events(self, session: str, after: int) -> None:
        with self._me.watching(session) as grown:
            if await self._db.value("SELECT redea.watch(%s)", session) <= after:
                await happens(grown, contract.MAX_WAIT_SECONDS)

    async def sessions(self) -> list[SessionExcerpt]:
        excerpts = []
        found = await self._db.rows(_LISTINGS, reading.FIRST)
        for (session, owner), group in itertools.groupby(found, lambda row: row[:2]):
            first, last = list[Record](), dict[int, Record]()
            for row in group:
                record = Record(*row[3:])
                if row[2]:
                    first.append(record)
                else:
                    last[record.seq] = record
            opening = reading.page(session, first, 0, reading.FIRST)
            ending = [reading.event(session, record) for record in last.values()]
            excerpts.append(SessionExcerpt(session, opening, ending, owner))
        return excerpts

    async def create(self, sessions: Mapping[str, Sequence[Record]]) -> None:
        homes = [session for session, log in sessions.items() for _ in log]
        logs = [record for log in sessions.values() for record in log]
        await self._call("create_sessions", unique(), list(sessions), homes, *_columns(logs))

    async def rewrite(
        self, lease: Lease, log: Sequence[Record], commands: Sequence[Command]
    ) -> None:
        await self._call(
            "revise",
            *self._proof(lease),
            *_columns(list({record.seq: record for record in log}.values())),
            [_key(command.id) for command in commands],
            [records.seal_command(lease.session, command) for command in commands],
        )

    async def remove(self, lease: Lease) -> None:
        await self._call("remove", *self._proof(lease))

    async def blob_sizes(self) -> dict[str, int]:
        return await self._blobs.sizes()

    def collecting(self) -> AbstractAsyncContextManager[Callable[[str], bool]]:
        return self._blobs.collecting()

    async def delete_blobs(self, digests: Collection[str]) -> None:
        await self._blobs.delete_blobs(digests)

    async def size(self) -> int:
        """Of the contents. The server's files do not shrink, so no quota could be met by theirs."""
        query = (
            "SELECT (SELECT coalesce(sum(length(body)), 0) FROM redea.events)"
            " + (SELECT coalesce(sum(length(data)), 0) FROM redea.snapshots)"
            " + (SELECT coalesce(sum(size), 0) FROM redea.blobs)"
        )
        return int(await self._db.value(query))

    async def spool_times(self) -> dict[str, float]:
        return self._spools.times()

    async def compact(self) -> None:
        await self._blobs.sweep_objects()
        # A dead process's row says when it died, which the recovery of its sessions needs.
        await self._db.rows(
            "DELETE FROM redea.processes p WHERE NOT redea.is_there(id, false)"
            " AND NOT EXISTS (SELECT FROM redea.sessions WHERE process = p.id)"
        )
        await self._db.rows("VACUUM redea.events, redea.snapshots, redea.inbox, redea.blobs")

    async def check(self) -> list[str]:
        sessions = await self._db.rows("SELECT id FROM redea.sessions ORDER BY number")
        waiting = await self._db.rows(
            "SELECT s.id, i.number::text, body FROM redea.inbox i"
            " JOIN redea.sessions s ON session = s.number WHERE body IS NOT NULL"
        )
        return await reading.damage(self, [session for (session,) in sessions], waiting)

    def spool(self, key: str) -> Spool:
        return self._spools.open(key)


def _key(command: str) -> str:
    return digest_of(command.encode())[:32]


def _columns(log: Sequence[Record]) -> list[list[object]]:
    return [[record[place] for record in log] for place in range(len(Record._fields))]
