"""The disk that a SQLite store is on: how much room it has, and making more."""

import contextlib
import ctypes
import os
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

MB = 1 << 20
_RESERVE_BYTES = MB
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE and FALLOC_FL_KEEP_SIZE


def free_bytes(folder: Path) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0


def release_free_pages(database: Path) -> None:
    """Turn the free pages of a SQLite file into holes, if its file system has them.

    The caller must have checked the file, hold its write lock, and have emptied its WAL.
    """
    if sys.platform != "linux":
        return
    fallocate = ctypes.CDLL(None).fallocate
    # It is never closed, since that would drop every lock that SQLite has on the file.
    descriptor = os.open(database, os.O_RDWR)
    for offset, size in _free_pages(descriptor):
        if fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size)):
            return


def _free_pages(descriptor: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each leaf of the freelist (sqlite.org/fileformat2.html).

    SQLite never reads a leaf. The trunk pages, which list them, must stay.
    """
    size, trunk = struct.unpack(">16xH14xI", os.pread(descriptor, 36, 0))
    size = 65_536 if size == 1 else size
    while trunk:
        page = os.pread(descriptor, size, (trunk - 1) * size)
        trunk, count = struct.unpack_from(">II", page)
        for leaf in struct.unpack_from(f">{count}I", page, 8):
            yield (leaf - 1) * size, size


class Reserve:
    """A file that holds some room back, since even deleting from a database needs a little."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reserve"

    def fill(self) -> None:
        """Make the file whole, if the disk can spare the room."""
        with contextlib.suppress(OSError):
            lacking = _RESERVE_BYTES - self._size()
            if lacking > 0 and free_bytes(self._path.parent) > 2 * lacking:
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "ab") as file:
                    if hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
                    else:
                        file.write(bytes(lacking))

    def release(self, size: int = _RESERVE_BYTES) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._path, max(self._size() - size, 0))

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0
