"""Keeps a large blob as a list of chunks, so that the store grows only with what changed.

Chunks end where their content says (FastCDC), so an append or an insertion leaves the others as
they were. A chunk is an ordinary blob. A list is stored after its chunks, under the digest of the
whole.
"""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from redea.journal import records
from redea.session.changes import digest_of

_AVERAGE_BYTES = 32_768
MAX_CHUNK_BYTES = 4 * _AVERAGE_BYTES  # a blob that is no larger is kept whole
_BATCH_BYTES = 4 << 20  # how much is cut, and then written, at a time
_PARALLEL_READS = 16


class ChunkingStore(ABC):
    """Implements the contract's methods for blobs, on a store of whole blobs and of lists."""

    @abstractmethod
    async def missing(self, digests: Collection[str]) -> set[str]: ...

    @abstractmethod
    async def _read_whole(self, digest: str) -> bytes | None:
        """Return a blob that is not in chunks, or None if it is missing or damaged."""

    @abstractmethod
    async def _write_whole(self, blobs: Mapping[str, bytes]) -> None:
        """Pin and store blobs as they are."""

    @abstractmethod
    async def _read_list(self, digest: str) -> bytes | None: ...

    @abstractmethod
    async def _write_list(self, digest: str, packed: bytes) -> None:
        """Pin and store a list of chunks."""

    async def chunks(self, digest: str) -> list[str] | None:
        data = records.verified(digest, await self._read_list(digest))
        return data.hex(" ", 32).split() if data else None

    async def blob(self, digest: str) -> bytes | None:
        pieces: list[bytes] = []
        return b"".join(pieces) if await self.read_blob(digest, pieces.append) else None

    async def read_blob(self, digest: str, write: Callable[[bytes], object]) -> bool:
        if (data := await self._read_whole(digest)) is not None:
            write(data)
            return True
        chunks, whole = await self.chunks(digest) or [], hashlib.sha256()
        for start in range(0, len(chunks), _PARALLEL_READS):
            reads = map(self._read_whole, chunks[start : start + _PARALLEL_READS])
            for data in await asyncio.gather(*reads):
                if data is None:
                    return False
                whole.update(data)
                write(data)
        return bool(chunks) and whole.hexdigest() == digest

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        if small := await self._put_large(blobs):
            await self._write_whole(small)

    async def put_stream(self, pieces: Iterable[bytes]) -> str:
        return await self._put_chunks(pieces, repair=False)

    async def _put_large(self, blobs: Mapping[str, bytes]) -> dict[str, bytes]:
        """Store the blobs that are kept in chunks, and return the others."""
        for digest, data in blobs.items():
            if len(data) > MAX_CHUNK_BYTES:
                # Whoever stores a blob again may have found it damaged.
                await self._put_chunks([data], repair=await self._read_list(digest) is not None)
        return {digest: data for digest, data in blobs.items() if len(data) <= MAX_CHUNK_BYTES}

    async def _put_chunks(self, pieces: Iterable[bytes], *, repair: bool) -> str:
        """Store a blob's new chunks, or with `repair` all of them, and then its list."""
        whole, chunks = hashlib.sha256(), list[str]()
        batches = _cut(pieces, whole.update)
        while batch := await asyncio.to_thread(next, batches, ()):
            chunks += (digest for digest, _ in batch)
            contents = dict(batch)
            if wanted := contents.keys() if repair else await self.missing(contents):
                await self._write_whole({digest: contents[digest] for digest in wanted})
        digest = whole.hexdigest()
        if len(chunks) > 1:  # a single chunk is the blob itself
            listed = bytes.fromhex("".join(chunks))
            await self._write_list(digest, records.with_checksum(digest, listed))
        return digest


def _cut(
    pieces: Iterable[bytes], observe: Callable[[bytes], object]
) -> Iterator[Sequence[tuple[str, bytes]]]:
    """Yield batches of chunks, each with its digest. `observe` is given every byte, in order."""
    from pyfastcdc import FastCDC  # heavy

    chunker, pending = FastCDC(_AVERAGE_BYTES, max_size=MAX_CHUNK_BYTES), bytearray()

    def chunks() -> list[bytes]:
        data = bytes(pending)
        return [bytes(chunk.data) for chunk in chunker.cut_buf(data)] or [b""]

    for piece in pieces:
        observe(piece)
        for start in range(0, len(piece), _BATCH_BYTES):
            pending += piece[start : start + _BATCH_BYTES]
            if len(pending) >= _BATCH_BYTES:
                *complete, pending[:] = chunks()  # the last one ends only because the data does
                yield [(digest_of(chunk), chunk) for chunk in complete]
    yield [(digest_of(chunk), chunk) for chunk in chunks()]
