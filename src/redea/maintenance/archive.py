"""The archive format: a zip file that is read by name, and never unpacked.

redea.json         the format, and each session's id and the SHA-256 of its events
sessions/N.jsonl   the events of the Nth session, one a line; the first is the root
blobs/DIGEST       bytes, under their SHA-256
"""

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct

from redea import __version__
from redea.errors import RedeaError
from redea.session.events import Event
from redea.session.files import digest_of

FORMAT = 1
MB = 1 << 20
TOTAL = 8192 * MB
_MEMBER = 256 * MB  # also all events together, which are held in memory
_DIRECTORY = 48 * MB
_MEMBERS = 400_000
_EVENTS = 1_000_000
_RATIO = 100
_INDEX = "redea.json"
_NAME = re.compile(r"redea\.json|sessions/\d{1,4}\.jsonl|blobs/[0-9a-f]{64}")
_decode = msgspec.json.Decoder(Event).decode


class BadArchive(RedeaError):
    def __init__(self, why: str) -> None:
        super().__init__(f"Nothing was imported, because {why}.")


class _Stamp(Struct):
    format: int


class _Entry(Struct):
    id: str
    digest: str


class _Index(_Stamp):
    redea: str
    sessions: Annotated[list[_Entry], Meta(min_length=1, max_length=2000)]


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file, "w")
        self._sessions: list[_Entry] = []

    def session(self, name: str, log: Sequence[Event]) -> None:
        data = msgspec.json.Encoder().encode_lines(log)
        self._write(f"sessions/{len(self._sessions)}.jsonl", data)
        self._sessions.append(_Entry(name, digest_of(data)))

    def blob(self, digest: str, data: bytes) -> None:
        self._write(f"blobs/{digest}", data)

    def finish(self) -> None:
        self._write(_INDEX, msgspec.json.encode(_Index(FORMAT, __version__, self._sessions)))

    def close(self) -> None:
        self._zip.close()

    def _write(self, name: str, data: bytes) -> None:
        # What shrinks too well is stored as it is, or a reader would take it for a bomb.
        dense = len(data) > 4096 and len(zlib.compress(data, 1)) * _RATIO < len(data)
        method = zipfile.ZIP_STORED if dense else zipfile.ZIP_DEFLATED
        self._zip.writestr(zipfile.ZipInfo(name), data, method, 1)


class _Bounded(io.FileIO):
    """A zip file's directory is read in one piece, at whatever size the file claims."""

    opening = True

    def read(self, size: int | None = -1, /) -> bytes:
        if self.opening and size and size > _DIRECTORY:
            raise BadArchive(f"the archive has more than {_MEMBERS:,} members")
        return super().read(size)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, OverflowError),
        *(msgspec.DecodeError, RuntimeError, OSError),
    ) as error:
        cause = str(error)[:200]
        raise BadArchive(f"the file is damaged, or is not from `redea export` ({cause})") from None


@contextlib.contextmanager
def reading(path: str) -> Iterator["Reader"]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise BadArchive(f"{path} is not a file that can be read")
    with _Bounded(path) as file:
        with _explained():
            zipped = zipfile.ZipFile(file)
        file.opening = False
        yield Reader(zipped, os.fstat(file.fileno()).st_size)


class Reader:
    """Also the `Blobs` of a recorded tree. Sizes are judged before anything is inflated."""

    def __init__(self, zipped: zipfile.ZipFile, size: int) -> None:
        self._zip, members = zipped, zipped.infolist()
        if len(members) > _MEMBERS:
            raise BadArchive(f"the archive has more than {_MEMBERS:,} members")
        self._sizes = {member.filename: member.file_size for member in members}
        if self._sizes.get(_INDEX, MB) >= MB:
            raise BadArchive("the file is not from `redea export`")
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise BadArchive("the archive is compressed in a way that redea does not use")
        with _explained():
            index = self._read(_INDEX)
            if (found := msgspec.json.decode(index, type=_Stamp).format) != FORMAT:
                raise BadArchive(f"the archive has format {found}, not {FORMAT}. Upgrade redea")
            self._index = msgspec.json.decode(index, type=_Index)
        if len(self._sizes) < len(members) or not all(map(_NAME.fullmatch, self._sizes)):
            raise BadArchive("the archive has a member that redea does not write")
        self._check_sizes(size)

    def _check_sizes(self, packed: int) -> None:
        sizes = self._sizes
        logs = sum(size for name, size in sizes.items() if name.startswith("sessions/"))
        if max(logs, *sizes.values()) > _MEMBER or sum(sizes.values()) > TOTAL:
            raise BadArchive(
                f"the archive is over a limit: {_MEMBER // MB} MB for its events or for one file, "
                f"and {TOTAL // MB:,} MB in all"
            )
        if sum(sizes.values()) > 16 * MB + _RATIO * packed:
            raise BadArchive(f"the archive would grow to over {_RATIO} times its size")

    def _read(self, name: str) -> bytes:
        with _explained(), self._zip.open(name) as member:
            return member.read(self._sizes[name])  # without a size, it inflates all that it finds

    def sessions(self) -> dict[str, list[Event]]:
        found, count = {}, 0
        for number, entry in enumerate(self._index.sessions):
            data = self._read(f"sessions/{number}.jsonl")
            if digest_of(data) != entry.digest or entry.id in found:
                raise BadArchive("a session's events do not match their hash. Export it again")
            if (count := count + data.count(b"\n")) > _EVENTS:
                raise BadArchive(f"the archive has more than {_EVENTS:,} events")
            with _explained():
                found[entry.id] = [_decode(line) for line in io.BytesIO(data)]
        return found

    def size_of(self, digest: str) -> int:
        return self._sizes.get(f"blobs/{digest}", 0)

    async def blob(self, digest: str) -> bytes:
        if f"blobs/{digest}" not in self._sizes:
            raise BadArchive(f"the archive lacks the blob {digest[:12]!r}. Export it again")
        if digest_of(data := self._read(f"blobs/{digest}")) != digest:
            raise BadArchive(f"the blob {digest[:12]} does not match its hash. Export it again")
        return data

    async def missing(self, digests: Collection[str]) -> set[str]:
        return {digest for digest in digests if f"blobs/{digest}" not in self._sizes}

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        raise TypeError("An archive is only read.")
