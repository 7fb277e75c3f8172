"""The index of what was last seen at each path, and its cache, which speeds up the next baseline.

Entries are packed into bytes, since there may be a million. Each has a *stamp*, a hash of the
file's `stat`, and a file whose stamp is unchanged is not read again. The cache is disposable.
"""

import contextlib
import hashlib
import os
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from redea.session.changes import Version

Steps = Iterator[None]  # work that pauses now and then
Listing = dict[bytes, bytes]  # a packed `IndexEntry` for each name in a folder

_ENTRY = struct.Struct("<BH?Iq32s?")  # kind, mode, kept, size, stamp, digest, ignored
_KINDS: Final = ("file", "link", "tracked", "folder")
_TRACKED, _FOLDER, _LEFT_OUT = _KINDS.index("tracked"), _KINDS.index("folder"), len(_KINDS)
_MAX_PACKED_NAMES = 128  # a larger listing stays a dictionary, so that one change in it is cheap
_INDEX_FORMAT = b"redea stat cache 3"
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Listing).decode

NO_STAMP = 0  # a stamp that matches nothing


class IndexEntry(NamedTuple):
    """What was last seen of one name."""

    version: Version | None  # None for what is left out
    stamp: int = NO_STAMP
    size: int = 0  # of the bytes that are kept

    def pack(self) -> bytes:
        if (version := self.version) is None:
            return _ENTRY.pack(_LEFT_OUT, 0, False, 0, self.stamp, b"", True)
        kind, digest = _KINDS.index(version.kind), bytes.fromhex(version.digest)
        return _ENTRY.pack(
            kind, version.mode, version.kept, self.size, self.stamp, digest, version.ignored
        )


class FileIndex:
    """The listing of each folder that was entered."""

    def __init__(self) -> None:
        self._listings: dict[str, bytes | Listing] = {}

    def __contains__(self, folder: str) -> bool:
        return folder in self._listings

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._listings))

    def get(self, folder: str) -> Listing:
        """Return a folder's listing. After changing it, `put` it back."""
        listing = self._listings.get(folder, {})
        return _decode(listing) if isinstance(listing, bytes) else listing

    def encoded(self, folder: str) -> bytes:
        """Return a folder's listing as bytes, which are the same for equal listings."""
        listing = self._listings[folder]
        return listing if isinstance(listing, bytes) else _encode(dict(sorted(listing.items())))

    def put(self, folder: str, listing: Listing) -> None:
        small = len(listing) <= _MAX_PACKED_NAMES
        listing = dict(sorted(listing.items())) if small else listing
        # The encoder's result has room to spare, which a copy does not.
        self._listings[folder] = bytes(memoryview(_encode(listing))) if small else listing

    def pop(self, folder: str) -> Listing:
        listing = self.get(folder)
        self._listings.pop(folder, None)
        return listing

    def save(self, path: Path, limit: int) -> None:
        """Write the cache. If two sessions garble it by writing at once, its checksum fails."""
        fresh = path.with_suffix(".new")
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            checksum = _new_checksum(limit)
            with open(fresh, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                for folder in self._listings:
                    name, body = os.fsencode(folder), self.encoded(folder)
                    record = struct.pack("<II", len(name), len(body)) + name + body
                    checksum.update(record)
                    file.write(record)
                file.write(bytes(8) + checksum.digest())
            fresh.replace(path)

    @classmethod
    def load(cls, path: Path, limit: int) -> "FileIndex":
        """Read the cache. It is empty if damaged, or if saved with another file size limit."""
        index, checksum = cls(), _new_checksum(limit)
        with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while 0 < sum(lengths := struct.unpack("<II", head := file.read(8))) < size:
                name, body = map(file.read, lengths)
                checksum.update(head + name + body)
                index._listings[os.fsdecode(name)] = body
            if file.read(33) == checksum.digest():
                return index
        return cls()


def unpack(packed: bytes) -> IndexEntry:
    kind, mode, kept, size, stamp, digest, ignored = _ENTRY.unpack(packed)
    if kind == _LEFT_OUT:
        return IndexEntry(None, stamp)
    text = "" if _KINDS[kind] == "folder" else digest.hex()
    return IndexEntry(Version(_KINDS[kind], text, mode, kept, ignored), stamp, size)


# These work on packed entries, since unpacking each of a million would be too slow.


def pack_tracked(info: os.stat_result, digest: bytes) -> bytes:
    return _ENTRY.pack(_TRACKED, info.st_mode & 0o777, False, 0, stamp_of(info), digest, False)


def stamp_in(packed: bytes) -> int:
    """Return the stamp of a recorded file or link, and NO_STAMP for anything else."""
    kind, _, _, _, stamp, _, _ = _ENTRY.unpack(packed)
    return int(stamp) if kind < _FOLDER else NO_STAMP


def stored_digest_in(packed: bytes) -> bytes | None:
    """Return the digest of a file that will not be read again, so the store must hold it."""
    kind, _, kept, _, stamp, digest, _ = _ENTRY.unpack(packed)
    return digest if kind < _FOLDER and kept and stamp else None


def stored_digests_in(listing: Listing) -> Iterator[bytes]:
    files = (packed for packed in listing.values() if packed[0] < _TRACKED)
    return filter(None, map(stored_digest_in, files))


def is_unchanged(packed: bytes, folder: int, name: bytes) -> bool:
    """Return whether a kept file is as it was, and has no hard link."""
    kind, _, kept, _, stamp, _, _ = _ENTRY.unpack(packed)
    if kind >= _FOLDER or not kept:
        return False
    try:
        info = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return False
    return bool(stamp == stamp_of(info) and info.st_nlink == 1)


def is_kept(packed: bytes) -> bool:
    return bool(_ENTRY.unpack(packed)[2])


def is_ignored(packed: bytes) -> bool:
    return bool(packed[-1])


def is_tracked(packed: bytes) -> bool:
    return packed[0] == _TRACKED


def with_ignored(packed: bytes, ignored: bool) -> bytes:
    return packed[:-1] + bytes([ignored])


def is_folder_in(packed: bytes) -> bool:
    return packed[0] == _FOLDER


def size_in(packed: bytes) -> int:
    return int(_ENTRY.unpack(packed)[3])


def stamp_of(info: os.stat_result) -> int:
    facts = (info.st_ino, info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
    return hash(facts) | 1  # so that it is never NO_STAMP


def identity_of(info: os.stat_result) -> int:
    """Return a stamp for a left-out name. It survives a rename, but not the reuse of an inode."""
    return hash((info.st_ino, info.st_size, info.st_mtime_ns))


def settled_stamp(info: os.stat_result) -> int:
    """Return the stamp to store, which is NO_STAMP for a file that changed just now.

    Take it before reading. A second change within one tick of the clock would leave it the same.
    """
    # A round time suggests a file system with coarse times, of which FAT's are two seconds apart.
    tick = 50_000_000 if info.st_ctime_ns % 10_000_000 else 2_100_000_000
    unsure = stat.S_ISDIR(info.st_mode) or time.time_ns() - info.st_ctime_ns < tick
    return NO_STAMP if unsure else stamp_of(info)


def _new_checksum(limit: int) -> "hashlib._Hash":
    return hashlib.sha256(b"%s %d" % (_INDEX_FORMAT, limit))
