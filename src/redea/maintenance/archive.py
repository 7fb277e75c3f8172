"""Reads and writes archives. An archive is a zip file, whose members are never unpacked to disk.

redea.json         the format, and each session's id and the SHA-256 of its events
sessions/N.jsonl   the events of the Nth session, one a line; the first is the root
blobs/DIGEST       bytes, under their SHA-256
chunks/DIGEST      from format 2: the digests of the blobs that make up a large one, one a line
"""

import contextlib
import hashlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct

from redea import __version__
from redea.errors import RedeaError
from redea.session.changes import digest_of
from redea.session.events import Event
from redea.session.upgrades import decode_event

FORMAT = 2
MB = 1 << 20
MAX_TOTAL_BYTES = 8192 * MB
_MAX_JOINED_BYTES = 32 * MAX_TOTAL_BYTES  # of all lists of chunks, each of which must be hashed
_MAX_MEMBER_BYTES = 256 * MB  # also for all events together, which are held in memory
_MAX_DIRECTORY_BYTES = 48 * MB
_MAX_MEMBERS = 400_000
_MAX_EVENTS = 1_000_000
_MAX_RATIO = 100  # of compression; more suggests a zip bomb
_INDEX = "redea.json"
_MEMBER_NAME = re.compile(r"redea\.json|sessions/\d{1,4}\.jsonl|(blobs|chunks)/[0-9a-f]{64}")


class BadArchive(RedeaError):
    """The archive is damaged, forged or over a limit."""

    def __init__(self, why: str) -> None:
        super().__init__(f"Nothing was imported, because {why}.")


class _Versioned(Struct):
    """The part of the index that every format has."""

    format: Annotated[int, Meta(ge=1)]


class _IndexedSession(Struct):
    id: str
    digest: str


class _Index(_Versioned):
    redea: str
    sessions: Annotated[list[_IndexedSession], Meta(min_length=1, max_length=2000)]


class ArchiveWriter:
    """Writes sessions, the root first, and blobs. The archive is valid only after `finish`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file, "w")
        self._sessions: list[_IndexedSession] = []

    def add_session(self, name: str, log: Sequence[Event]) -> None:
        data = msgspec.json.Encoder().encode_lines(log)
        self._write(f"sessions/{len(self._sessions)}.jsonl", data)
        self._sessions.append(_IndexedSession(name, digest_of(data)))

    def add_blob(self, digest: str, data: bytes) -> None:
        self._write(f"blobs/{digest}", data)

    def add_chunk_list(self, digest: str, chunks: Sequence[str]) -> None:
        self._write(f"chunks/{digest}", "\n".join(chunks).encode())

    def finish(self) -> None:
        self._write(_INDEX, msgspec.json.encode(_Index(FORMAT, __version__, self._sessions)))

    def close(self) -> None:
        self._zip.close()

    def _write(self, name: str, data: bytes) -> None:
        # What shrinks too well is stored as it is, or a reader would take it for a zip bomb.
        too_compressible = len(data) > 4096 and len(zlib.compress(data, 1)) * _MAX_RATIO < len(data)
        method = zipfile.ZIP_STORED if too_compressible else zipfile.ZIP_DEFLATED
        self._zip.writestr(zipfile.ZipInfo(name), data, method, 1)


class _BoundedFile(io.FileIO):
    """Limits `zipfile`, which reads the whole directory at whatever size the file claims."""

    opening = True

    def read(self, size: int | None = -1, /) -> bytes:
        if self.opening and size and size > _MAX_DIRECTORY_BYTES:
            raise BadArchive(f"the archive has more than {_MAX_MEMBERS:,} members")
        return super().read(size)


@contextlib.contextmanager
def _as_bad_archive() -> Iterator[None]:
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, OverflowError),
        *(msgspec.DecodeError, RuntimeError, OSError),
    ) as error:
        cause = str(error)[:200]
        raise BadArchive(f"the file is damaged, or is not from `redea export` ({cause})") from None


@contextlib.contextmanager
def open_archive(path: str) -> Iterator["ArchiveReader"]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise BadArchive(f"{path} is not a file that can be read")
    with _BoundedFile(path) as file:
        with _as_bad_archive():
            zipped = zipfile.ZipFile(file)
        file.opening = False
        yield ArchiveReader(zipped, os.fstat(file.fileno()).st_size)


class ArchiveReader:
    """Reads an untrusted archive, and checks every size before it inflates anything.

    It implements `BlobReader`, so a recorded tree can be read straight from it.
    """

    def __init__(self, zipped: zipfile.ZipFile, size: int) -> None:
        self._zip, members = zipped, zipped.infolist()
        if len(members) > _MAX_MEMBERS:
            raise BadArchive(f"the archive has more than {_MAX_MEMBERS:,} members")
        self._sizes = {member.filename: member.file_size for member in members}
        if self._sizes.get(_INDEX, MB) >= MB:
            raise BadArchive("the file is not from `redea export`")
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise BadArchive("the archive is compressed in a way that redea does not use")
        with _as_bad_archive():
            index = self._read(_INDEX)
            if (found := msgspec.json.decode(index, type=_Versioned).format) > FORMAT:
                raise BadArchive(f"the archive has the newer format {found}. Upgrade redea")
            self._index = msgspec.json.decode(index, type=_Index)
        if len(self._sizes) < len(members) or not all(map(_MEMBER_NAME.fullmatch, self._sizes)):
            raise BadArchive("the archive has a member that redea does not write")
        self.id = digest_of(index)  # which depends on every event, and so on every blob
        self._check_sizes(size)

    def _check_sizes(self, packed: int) -> None:
        sizes = self._sizes
        logs = sum(size for name, size in sizes.items() if name.startswith("sessions/"))
        if max(logs, *sizes.values()) > _MAX_MEMBER_BYTES or sum(sizes.values()) > MAX_TOTAL_BYTES:
            raise BadArchive(
                f"the archive is over a limit: {_MAX_MEMBER_BYTES // MB} MB for its events or for "
                f"one member, and {MAX_TOTAL_BYTES // MB:,} MB in all"
            )
        if sum(sizes.values()) > 16 * MB + _MAX_RATIO * packed:
            raise BadArchive(f"the archive would grow to over {_MAX_RATIO} times its size")
        joined = [self.size_of(x.removeprefix("chunks/")) for x in sizes if x.startswith("chunks/")]
        if max(joined, default=0) > MAX_TOTAL_BYTES or sum(joined) > _MAX_JOINED_BYTES:
            raise BadArchive(
                f"the archive is over a limit: {MAX_TOTAL_BYTES // MB:,} MB for one file, and "
                f"{_MAX_JOINED_BYTES // MB:,} MB for all versions of all files"
            )

    def _read(self, name: str) -> bytes:
        with _as_bad_archive(), self._zip.open(name) as member:
            return member.read(self._sizes[name])  # without a size, it inflates all that it finds

    def sessions(self) -> dict[str, list[Event]]:
        """Return each session's events by its old name, the root first."""
        found, count = {}, 0
        for number, entry in enumerate(self._index.sessions):
            data = self._read(f"sessions/{number}.jsonl")
            if digest_of(data) != entry.digest or entry.id in found:
                raise BadArchive("a session's events do not match their hash. Export it again")
            if (count := count + data.count(b"\n")) > _MAX_EVENTS:
                raise BadArchive(f"the archive has more than {_MAX_EVENTS:,} events")
            try:
                found[entry.id] = list(map(decode_event, io.BytesIO(data)))
            except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                cause = str(error)[:200]
                raise BadArchive(
                    f"an event is of no known shape ({cause}). Upgrade redea"
                ) from None
        return found

    def size_of(self, digest: str) -> int:
        return sum(self._sizes.get(f"blobs/{chunk}", 0) for chunk in self._chunks(digest))

    def _chunks(self, digest: str) -> list[str]:
        if f"chunks/{digest}" not in self._sizes:
            return [digest]
        return self._read(f"chunks/{digest}").decode(errors="replace").split()

    def pieces(self, digest: str) -> Iterator[bytes]:
        """Yield a blob's bytes. Its hash is checked after the last piece."""
        whole = hashlib.sha256()
        for chunk in self._chunks(digest):
            if f"blobs/{chunk}" not in self._sizes:
                raise BadArchive(f"the archive lacks the blob {chunk[:12]!r}. Export it again")
            whole.update(piece := self._read(f"blobs/{chunk}"))
            yield piece
        if whole.hexdigest() != digest:
            raise BadArchive(f"the blob {digest[:12]} does not match its hash. Export it again")

    async def blob(self, digest: str) -> bytes:
        if self.size_of(digest) > _MAX_MEMBER_BYTES:
            raise BadArchive(f"the blob {digest[:12]} is over {_MAX_MEMBER_BYTES // MB} MB")
        return b"".join(self.pieces(digest))

    def verify(self, digest: str) -> None:
        """Raise BadArchive unless the archive has this blob, and it matches its hash."""
        for _ in self.pieces(digest):
            pass
