"""The PostgreSQL store. Its reads are here, and its writes are the functions in `format-N.sql`."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from redea.errors import UsageError
from redea.journal import records
from redea.journal.chunks import ChunkingStore
from redea.journal.contract import (
    MAX_WAIT_SECONDS,
    Batch,
    Fenced,
    InboxEntry,
    Lease,
    Record,
    SessionOwned,
    StoreError,
)
from redea.journal.locks import make_folders
from redea.journal.postgres.bucket import Bucket, checked_url, new_object_name
from redea.journal.postgres.database import FORMAT, RETRY_SECONDS, Database, random_id
from redea.journal.postgres.heartbeat import Claim, Heartbeat, wait_until_set
from redea.journal.spools import Spools
from redea.session.changes import digest_of
from redea.session.commands import Command
from redea.session.events import Event
from redea.session.summary import Summary

_SHORT_RETRY_SECONDS = 2.0
_MIN_BYTES_FOR_THREAD = 65_536  # less is quicker to compress here than to hand to a thread
_MAX_BLOBS_PER_DELETE = 2000  # whoever stores a blob has to wait for one such statement

_NUMBER = "(SELECT number FROM redea.sessions WHERE id = %s)"
_LIVE_OWNER = "CASE WHEN redea.is_there(process, true) THEN owner END"
_RECORD = "seq, parent, kind, digest, body"
_SUMMARIES = f"""
SELECT number, id, {_LIVE_OWNER}, head, data
FROM redea.sessions LEFT JOIN redea.summaries ON session = number WHERE head > 0 AND (
    %s OR seq IS DISTINCT FROM head
    OR number IN (SELECT session FROM redea.summaries WHERE workspace = %s OR repo = %s)
) ORDER BY number
"""
_EVENTS_TO_SUMMARIZE = f"""
SELECT session, {_RECORD}
FROM unnest(%s::bigint[], %s::bigint[], %s::bigint[]) wanted (number, known, head)
JOIN redea.events ON session = number AND seq > known AND seq <= head
WHERE {records.SUMMARIZED} OR seq IN (1, head) ORDER BY session, seq
"""
_MAX_SUMMARIES_PER_QUERY = 200


class PostgresStore(ChunkingStore):
    """Implements `contract.Store`. Make it with `open`."""

    def __init__(
        self, db: Database, id: str, bucket_url: str, folder: Path, environ: Mapping[str, str]
    ) -> None:
        self.name = db.name + (f" and {bucket_url}" if bucket_url else "")
        # The store's id keeps its spools and objects from the garbage collector of another store.
        self.spools = Spools(folder / f"spool-{id}")
        self._objects_url, self._environ = bucket_url and f"{bucket_url}/{id}", environ
        make_folders(folder, self.spools.folder)
        self._db, self._heartbeat = db, Heartbeat(db)
        self._collection: int | None = None  # the id of this process's garbage collection
        self._collecting = asyncio.Lock()

    @classmethod
    async def open(cls, url: str, folder: Path, environ: Mapping[str, str]) -> Self:
        """Connect, and make the store if it is new. `folder` is for spools.

        The environment may name a bucket for the blobs, and have the keys for it.
        """
        db, wanted = Database(url), checked_url(environ.get("REDEA_BLOBS", ""))
        try:
            await db.open()
            stored_format = await db.stored_format()
            if wanted and not stored_format:  # the choice cannot be changed later, so try it first
                await Bucket(wanted, environ, _SHORT_RETRY_SECONDS).probe()
            await db.migrate(stored_format, wanted)
            ((id, bucket_url),) = await db.rows("SELECT id, blobs FROM redea.store")
            if wanted not in ("", bucket_url):
                raise UsageError(
                    f"REDEA_BLOBS is {wanted}, but the store {db.name} keeps its blobs in "
                    f"{bucket_url or 'the database'}. Unset REDEA_BLOBS, or use a new database."
                )
            return cls(db, id, bucket_url, folder, environ)
        except BaseException:
            await db.close()
            raise

    def wait_out_outages(self, report: Callable[[str], None]) -> None:
        self._db.retry_seconds, self._db.report = 86_400.0, report

    async def close(self) -> None:
        try:
            await self._heartbeat.close()
        finally:
            await self._db.close()

    # Ownership

    async def acquire(self, session: str, owner: str) -> Lease:
        heartbeat = self._heartbeat
        await heartbeat.wait_until_connected()
        if session in heartbeat.claims:
            raise SessionOwned(session, await self.owner(session))
        claim = heartbeat.claims[session] = Claim(next(heartbeat.ticks))
        try:
            ((process, fence, current_owner, crashed_at),) = await self._db.rows(
                "SELECT process, fence, owner, date_part('epoch', crashed_at)"
                " FROM redea.acquire(%s, %s, %s, %s, %s)",
                *(session, heartbeat.process, claim.tick, owner, FORMAT),
            )
            if process != heartbeat.process:
                raise SessionOwned(session, current_owner)
        except BaseException:
            del heartbeat.claims[session]  # if it was granted after all, the next beat frees it
            raise
        claim.lease = Lease(session, fence, crashed_at)
        claim.inbox_changed.set()
        return claim.lease

    async def release(self, lease: Lease, crashed_at: float | None = None) -> None:
        if not (claim := self._claim(lease)):
            return
        heartbeat, claim.releasing = self._heartbeat, True
        # Only pins made since the oldest remaining claim can still be needed.
        remaining = (other.tick for other in heartbeat.claims.values() if not other.releasing)
        pinned_from = min(remaining, default=next(heartbeat.ticks))
        try:
            with contextlib.suppress(StoreError):  # a heartbeat, or our exit, frees it too
                values = *self._as_owner(lease), crashed_at, pinned_from
                await self._db.call("release", *values, retry_seconds=_SHORT_RETRY_SECONDS)
        finally:
            if self._claim(lease):
                del heartbeat.claims[lease.session]

    async def owner(self, session: str) -> str | None:
        query = f"SELECT {_LIVE_OWNER} FROM redea.sessions WHERE id = %s"
        owner: str | None = await self._db.value(query, session)
        return owner

    def idle(self, lease: Lease) -> AbstractContextManager[None]:
        return contextlib.nullcontext()  # there is no polling, and the heartbeats must go on

    def _claim(self, lease: Lease) -> Claim | None:
        claim = self._heartbeat.claims.get(lease.session)
        return claim if claim and claim.lease == lease else None

    def _as_owner(self, lease: Lease) -> tuple[str, int, int]:
        """Return the first arguments of each SQL function that only the owner may call."""
        return lease.session, self._heartbeat.process, lease.fence

    # Logs

    async def append(self, lease: Lease, batch: Batch) -> None:
        snapshot = batch.snapshot
        await self._db.call(
            "append",
            *self._as_owner(lease),
            *_columns(batch.records),
            list(map(_command_key, batch.taken)) or None,
            None if snapshot is None else records.with_checksum(lease.session, snapshot),
            *await self._prepare_blobs(await self._put_large(batch.blobs)),
        )

    async def read(self, session: str, after: int, limit: int) -> list[Event]:
        query = (
            f"SELECT {_RECORD} FROM redea.events WHERE session = {_NUMBER} AND seq > %s"
            " ORDER BY seq LIMIT %s"
        )
        rows = await self._db.rows(query, session, after, limit)
        return records.unpack_page(session, map(Record._make, rows), after, limit)

    async def head(self, session: str) -> int:
        return await self._db.value("SELECT head FROM redea.sessions WHERE id = %s", session) or 0

    async def heads(self, sessions: Collection[str]) -> dict[str, int]:
        query = "SELECT id, head FROM redea.sessions WHERE id = ANY (%s)"
        return dict.fromkeys(sessions, 0) | dict(await self._db.rows(query, list(sessions)))

    async def snapshot(self, session: str) -> bytes | None:
        query = f"SELECT data FROM redea.snapshots WHERE session = {_NUMBER}"
        return records.verified(session, await self._db.value(query, session))

    async def sessions(self, place: str | None = None) -> list[Summary]:
        key = records.place_key(place or "")
        rows = await self._db.rows(_SUMMARIES, place is None, key, key)
        found = {number: records.unpack_summary(id, data) for number, id, _, _, data in rows}
        behind = [(number, head) for number, _, _, head, _ in rows if found[number].seq != head]
        for start in range(0, len(behind), _MAX_SUMMARIES_PER_QUERY):
            await self._catch_up(found, dict(behind[start : start + _MAX_SUMMARIES_PER_QUERY]))
        for number, _, owner, _, _ in rows:
            found[number].owner = owner
        return [x for x in found.values() if place in (None, x.workspace, x.repo)]

    async def _catch_up(self, summaries: Mapping[int, Summary], heads: Mapping[int, int]) -> None:
        """Bring summaries up to these events, and store them. Both are by session number."""
        numbers, known = list(heads), [summaries[number].seq for number in heads]
        rows = await self._db.rows(_EVENTS_TO_SUMMARIZE, numbers, known, list(heads.values()))
        for number, *record in rows:
            summaries[number].apply(records.unpack(summaries[number].id, Record(*record)))
        columns = zip(*(records.pack_summary(summaries[n]) for n in numbers), strict=True)
        with contextlib.suppress(StoreError):  # it is only a cache
            await self._db.call("summarize", numbers, *map(list, columns), retry_seconds=0)

    async def wait_for_events(self, session: str, after: int) -> None:
        with self._heartbeat.watching(session) as log_grew:
            if await self._db.call("watch", session) <= after:
                await wait_until_set(log_grew, MAX_WAIT_SECONDS)

    # Inboxes

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> bool:
        entry = session, _command_key(command.id), records.pack_command(session, command)
        uploads = await self._prepare_blobs(await self._put_large(blobs))
        added = await self._db.call("send", *entry, random_id(), self._heartbeat.process, *uploads)
        return bool(added)

    async def was_sent(self, session: str, command: str) -> bool:
        query = f"SELECT 1 FROM redea.inbox WHERE session = {_NUMBER} AND id = %s"
        return bool(await self._db.rows(query, session, _command_key(command)))

    async def inbox(self, session: str) -> list[InboxEntry]:
        query = (
            f"SELECT body, fence FROM redea.inbox WHERE session = {_NUMBER} AND body IS NOT NULL"
            " ORDER BY number"
        )
        return records.unpack_inbox(session, await self._db.rows(query, session))

    async def wait_for_inbox(self, lease: Lease) -> None:
        if (claim := self._claim(lease)) and not claim.lost:
            await wait_until_set(claim.inbox_changed, MAX_WAIT_SECONDS)
            claim.inbox_changed.clear()
        if not claim or claim.lost:
            query = "SELECT owner FROM redea.sessions WHERE id = %s"
            raise Fenced(lease.session, await self._db.value(query, lease.session))

    async def pending_inboxes(self) -> dict[str, int]:
        self._heartbeat.any_inbox_changed.clear()
        query = (
            "SELECT (SELECT id FROM redea.sessions s WHERE s.number = session), max(number)"
            " FROM redea.inbox WHERE body IS NOT NULL GROUP BY session"
        )
        return dict(await self._db.rows(query))

    async def wait_for_any_inbox(self) -> None:
        self._heartbeat.start()
        await wait_until_set(self._heartbeat.any_inbox_changed, MAX_WAIT_SECONDS)

    # Blobs. Each has a row, which holds its bytes or else the name of its object in the bucket.

    @functools.cached_property
    def _bucket(self) -> Bucket | None:
        url = self._objects_url
        return Bucket(url, self._environ, RETRY_SECONDS) if url else None

    async def _read_whole(self, digest: str) -> bytes | None:
        tried, query = None, "SELECT data FROM redea.blobs WHERE digest = %s"
        # An object may be replaced between the look-up of its name and the request for it.
        while (data := await self._db.value(query, digest)) not in (None, tried):
            packed = await self._bucket.get(data.decode()) if self._bucket else data
            if packed is not None:
                return records.unpack_blob(digest, packed)
            tried = data
        return None

    async def missing(self, digests: Collection[str]) -> set[str]:
        if not digests:
            return set()
        await self._pin(digests)
        query = (
            "SELECT wanted FROM unnest(%s::text[]) wanted"
            " WHERE NOT EXISTS (SELECT FROM redea.blobs WHERE digest = wanted)"
            " AND NOT EXISTS (SELECT FROM redea.chunk_lists WHERE digest = wanted)"
        )
        return {digest for (digest,) in await self._db.rows(query, list(digests))}

    async def _write_whole(self, blobs: Mapping[str, bytes]) -> None:
        await self._db.call("put", self._heartbeat.process, *await self._prepare_blobs(blobs))

    async def _read_list(self, digest: str) -> bytes | None:
        query = "SELECT data FROM redea.chunk_lists WHERE digest = %s"
        packed: bytes | None = await self._db.value(query, digest)
        return packed

    async def _write_list(self, digest: str, packed: bytes) -> None:
        heartbeat = self._heartbeat
        await self._db.call("put_list", heartbeat.process, next(heartbeat.ticks), digest, packed)

    async def _pin(self, digests: Collection[str]) -> None:
        heartbeat = self._heartbeat
        await heartbeat.wait_until_connected()
        await self._db.call("pin", heartbeat.process, next(heartbeat.ticks), list(digests))

    async def _prepare_blobs(self, blobs: Mapping[str, bytes]) -> tuple[object, ...]:
        """Compress blobs, and upload them if there is a bucket.

        Returns the last arguments of each SQL function that stores blobs.
        """
        if not blobs:
            return 0, None, None, None
        await self._heartbeat.wait_until_connected()
        if sum(map(len, blobs.values())) < _MIN_BYTES_FOR_THREAD:
            packed = records.pack_blobs(blobs)
        else:
            packed = await asyncio.to_thread(records.pack_blobs, blobs)
        data = list(packed.values())
        sizes = list(map(len, data))
        if self._bucket:
            await self._pin(blobs)
            query = "SELECT digest, data FROM redea.blobs WHERE digest = ANY (%s)"
            known = {d: name.decode() for d, name in await self._db.rows(query, list(blobs))}
            names = [known.get(digest) or new_object_name(digest) for digest in blobs]
            # A known object is uploaded again, which repairs it if it was lost or damaged.
            await self._bucket.put(dict(zip(names, data, strict=True)))
            data = [name.encode() for name in names]
        return next(self._heartbeat.ticks), list(blobs), sizes, data

    # Maintenance

    async def create(self, sessions: Mapping[str, Sequence[Record]]) -> None:
        session_of_each = [session for session, log in sessions.items() for _ in log]
        columns = _columns([record for log in sessions.values() for record in log])
        await self._db.call(
            "create_sessions", random_id(), list(sessions), session_of_each, *columns
        )

    async def rewrite(
        self, lease: Lease, log: Sequence[Record], commands: Sequence[Command]
    ) -> None:
        await self._db.call(
            "revise",
            *self._as_owner(lease),
            *_columns(list({record.seq: record for record in log}.values())),
            [_command_key(command.id) for command in commands],
            [records.pack_command(lease.session, command) for command in commands],
        )

    async def remove(self, lease: Lease) -> None:
        await self._db.call("remove", *self._as_owner(lease))

    async def blob_sizes(self) -> dict[str, int]:
        query = (
            "SELECT digest, length(data) FROM redea.chunk_lists"
            " UNION ALL SELECT digest, size FROM redea.blobs"
        )
        return dict(await self._db.rows(query))

    async def chunked_blobs(self) -> set[str]:
        return {digest for (digest,) in await self._db.rows("SELECT digest FROM redea.chunk_lists")}

    async def absent_blobs(self) -> set[str]:
        if not self._bucket:
            return set()
        # An object is there from before its row is added until after that is deleted.
        query = "SELECT digest, convert_from(data, 'UTF8') FROM redea.blobs"
        before, objects = set(await self._db.rows(query)), set(await self._bucket.names())
        rows = before.intersection(await self._db.rows(query))
        return {digest for digest, name in rows if name not in objects}

    def make_room(self) -> None:
        """Do nothing, since the disk is the server's."""

    @contextlib.asynccontextmanager
    async def collecting(self) -> AsyncIterator[Callable[[str], bool]]:
        await self._heartbeat.wait_until_connected()
        async with self._collecting:
            self._collection = collection = random_id()
            try:
                await self._db.call("begin_collection", collection, self._heartbeat.process)
                pins = await self._db.rows("SELECT DISTINCT unnest(digests) FROM redea.pins")
                yield {digest for (digest,) in pins}.__contains__
            finally:
                await self._db.rows("DELETE FROM redea.collections WHERE id = %s", collection)

    async def delete_blobs(self, digests: Collection[str]) -> None:
        listed = list(digests)
        for start in range(0, len(listed), _MAX_BLOBS_PER_DELETE):
            part = listed[start : start + _MAX_BLOBS_PER_DELETE]
            if not await self._db.call("drop_blobs", self._collection, part, FORMAT):
                raise StoreError(
                    "The connection to the store was lost while another process was freeing space "
                    "too. Nothing was harmed. Run the command again."
                )

    async def size(self) -> int:
        # The server's files do not shrink, so their size could never be brought under a quota.
        query = (
            "SELECT (SELECT coalesce(sum(length(body)), 0) FROM redea.events)"
            " + (SELECT coalesce(sum(length(data)), 0) FROM redea.snapshots)"
            " + (SELECT coalesce(sum(size), 0) FROM redea.blobs)"
            " + (SELECT coalesce(sum(length(data)), 0) FROM redea.chunk_lists)"
        )
        return int(await self._db.value(query))

    async def compact(self, *, erase: bool = False) -> list[str]:
        if self._bucket and (names := await self._bucket.names()):
            # A new object is pinned from before its upload until it has a row.
            query = (
                "SELECT name FROM unnest(%s::text[]) name WHERE NOT EXISTS ("
                " SELECT FROM redea.blobs"
                " WHERE digest = left(name, 64) AND data = convert_to(name, 'UTF8')"
                ") AND NOT EXISTS ("
                " SELECT FROM redea.pins, unnest(digests) pin WHERE pin = left(name, 64))"
            )
            if unused := await self._db.rows(query, names):
                await self._bucket.delete([name for (name,) in unused])
        # A dead process's row says when it died, which the recovery of its sessions needs.
        await self._db.rows(
            "DELETE FROM redea.processes p WHERE NOT redea.is_there(id, false)"
            " AND NOT EXISTS (SELECT FROM redea.sessions WHERE process = p.id)"
        )
        tables = ("events", "snapshots", "summaries", "inbox", "blobs", "chunk_lists")
        await self._db.rows(f"VACUUM {', '.join(f'redea.{table}' for table in tables)}")
        return []

    async def check(self) -> list[str]:
        sessions = await self._db.rows("SELECT id FROM redea.sessions ORDER BY number")
        commands = await self._db.rows(
            "SELECT s.id, i.number::text, body FROM redea.inbox i"
            " JOIN redea.sessions s ON session = s.number WHERE body IS NOT NULL"
        )
        return await records.find_damage(self, [session for (session,) in sessions], commands)


def _command_key(id: str) -> str:
    """Hash a command's id, since a client may choose text that PostgreSQL cannot index."""
    return digest_of(id.encode())[:32]


def _columns(log: Sequence[Record]) -> list[list[object]]:
    """Return one list for each field of the records, as the SQL functions take them."""
    return [[record[place] for record in log] for place in range(len(Record._fields))]
