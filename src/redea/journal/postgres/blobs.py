"""The blobs of a PostgreSQL store. Their index is in the database, wherever their bytes are."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Collection, Mapping

from redea.journal import records
from redea.journal.contract import StoreError
from redea.journal.postgres.bucket import Bucket, new_name
from redea.journal.postgres.database import PATIENCE, Database, unique
from redea.journal.postgres.formats import Identity
from redea.journal.postgres.presence import Presence

_SMALL = 65_536  # quicker to compress here than to hand to a thread
_DROPPED_AT_ONCE = 2000  # whoever stores a blob waits for one such statement


class Blobs:
    def __init__(
        self, db: Database, presence: Presence, identity: Identity, environ: Mapping[str, str]
    ) -> None:
        self._db, self._presence, self._identity, self._environ = db, presence, identity, environ
        self._collection: int | None = None
        self._collecting = asyncio.Lock()

    @functools.cached_property
    def _bucket(self) -> Bucket | None:
        """Each store has a folder of its own, so that its gc cannot touch another's objects."""
        id, url = self._identity
        return Bucket(f"{url}/{id}", self._environ, PATIENCE) if url else None

    async def get(self, digest: str) -> bytes | None:
        stored = None
        query = "SELECT data FROM redea.blobs WHERE digest = %s"
        # An object may be replaced between the look-up of its name and the request for it.
        while (found := await self._db.value(query, digest)) not in (None, stored):
            stored = found
            packed = await self._bucket.get(found.decode()) if self._bucket else found
            if packed is not None:
                return records.unpack_blob(digest, packed)
        return None

    async def missing(self, digests: Collection[str]) -> set[str]:
        if not digests:
            return set()
        await self._pin(digests)
        query = (
            "SELECT wanted FROM unnest(%s::text[]) wanted"
            " WHERE NOT EXISTS (SELECT FROM redea.blobs WHERE digest = wanted)"
        )
        return {digest for (digest,) in await self._db.rows(query, list(digests))}

    async def _pin(self, digests: Collection[str]) -> None:
        me = self._presence
        await me.establish()
        await self._db.rows("SELECT redea.pin(%s, %s, %s)", me.id, next(me.ticks), list(digests))

    async def staged(self, blobs: Mapping[str, bytes]) -> tuple[object, ...]:
        """The last arguments of a function that stores blobs. Any objects are durable by now."""
        if not blobs:
            return 0, None, None, None
        await self._presence.establish()
        small = sum(map(len, blobs.values())) < _SMALL
        data = _packed(blobs) if small else await asyncio.to_thread(_packed, blobs)
        sizes = list(map(len, data))
        if self._bucket:
            await self._pin(blobs)
            query = "SELECT digest, data FROM redea.blobs WHERE digest = ANY (%s)"
            known = {d: name.decode() for d, name in await self._db.rows(query, list(blobs))}
            names = [known.get(digest) or new_name(digest) for digest in blobs]
            await self._bucket.put(dict(zip(names, data, strict=True)))  # this also mends
            data = [name.encode() for name in names]
        return next(self._presence.ticks), list(blobs), sizes, data

    async def sizes(self) -> dict[str, int]:
        return dict(await self._db.rows("SELECT digest, size FROM redea.blobs"))

    @contextlib.asynccontextmanager
    async def collecting(self) -> AsyncIterator[Callable[[str], bool]]:
        db, me = self._db, self._presence
        await me.establish()
        async with self._collecting:
            self._collection = unique()
            try:
                await db.rows("SELECT redea.begin_collection(%s, %s)", self._collection, me.id)
                pins = await db.rows("SELECT DISTINCT unnest(digests) FROM redea.pins")
                yield {digest for (digest,) in pins}.__contains__
            finally:
                await db.rows("DELETE FROM redea.collections WHERE id = %s", self._collection)

    async def delete_blobs(self, digests: Collection[str]) -> None:
        listed = list(digests)
        for start in range(0, len(listed), _DROPPED_AT_ONCE):
            part = listed[start : start + _DROPPED_AT_ONCE]
            if not await self._db.value("SELECT redea.drop_blobs(%s, %s)", self._collection, part):
                raise StoreError(
                    "The connection to the store was lost while another process was freeing space "
                    "too. Nothing was harmed. Run the command again."
                )

    async def sweep_objects(self) -> None:
        """An object is pinned from before its upload until after it is indexed."""
        if self._bucket and (names := await self._bucket.names()):
            query = (
                "SELECT name FROM unnest(%s::text[]) name WHERE NOT EXISTS ("
                " SELECT FROM redea.blobs"
                " WHERE digest = left(name, 64) AND data = convert_to(name, 'UTF8')"
                ") AND NOT EXISTS ("
                " SELECT FROM redea.pins, unnest(digests) pin WHERE pin = left(name, 64))"
            )
            if strays := await self._db.rows(query, names):
                await self._bucket.delete([name for (name,) in strays])


def _packed(blobs: Mapping[str, bytes]) -> list[bytes]:
    return list(map(records.pack_blob, blobs.values()))
