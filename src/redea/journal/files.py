"""The files beside a store: ownership locks and spools."""

import contextlib
import fcntl
import os
import time
from collections.abc import Collection
from pathlib import Path

from redea.journal.contract import StoreError
from redea.session.files import digest_of


def make_folders(*folders: Path) -> None:
    try:
        for folder in folders:
            if not folder.is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(
            f"Cannot make the store's folder {error.filename}: {error.strerror}. "
            "Set REDEA_HOME to a writable folder."
        ) from error


def lock(path: Path) -> int | None:
    """Take a lock that the kernel drops when this process dies, or None if it is held."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        if os.fstat(descriptor).st_nlink:  # otherwise its last holder has just removed it
            return descriptor
        os.close(descriptor)


def beat(descriptor: int, ahead: float) -> None:
    """A lock's file outlives a crash, and its time then says when the crash was.

    An owner that beats seldom dates it `ahead`, since it may work for that long unseen.
    """
    with contextlib.suppress(OSError):
        os.utime(descriptor, (time.time() + ahead,) * 2)


def last_beat(descriptor: int) -> float | None:
    """Call this on a lock just taken. It is None unless a dead owner left the file behind."""
    status = os.fstat(descriptor)
    with contextlib.suppress(OSError):
        os.pwrite(descriptor, b"held", 0)
    return status.st_mtime if status.st_size else None


def unlock(path: Path, descriptor: int, crashed_at: float | None = None) -> None:
    with contextlib.suppress(OSError):
        if crashed_at is not None:
            os.utime(descriptor, (crashed_at, crashed_at))
        elif os.fstat(descriptor).st_nlink:
            path.unlink()
    os.close(descriptor)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def sweep_locks(folder: Path, wanted: Collection[str]) -> None:
    for name in times(folder).keys() - set(wanted):
        with contextlib.suppress(OSError):
            if (descriptor := lock(folder / name)) is not None:
                unlock(folder / name, descriptor)


def times(folder: Path) -> dict[str, float]:
    found = {}
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            found[path.name] = path.stat().st_mtime
    return found


class Spools:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def times(self) -> dict[str, float]:
        return times(self._folder)

    def open(self, key: str) -> "FileSpool":
        name = digest_of(key.encode()) if "/" in key or "\0" in key else key
        return FileSpool(f"{self._folder}/{name}")


class FileSpool:
    """Errors are dropped: a disk that fails here also fails the next commit, which reports it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None

    def append(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._descriptor is None:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                self._descriptor = os.open(self._path, flags, 0o600)
            os.write(self._descriptor, data)

    def replace(self, data: bytes) -> None:
        fresh = FileSpool(f"{self._path}.new")
        fresh.discard()
        fresh.append(data)
        with contextlib.suppress(OSError):
            os.replace(fresh._path, self._path)
        self._close()
        self._descriptor = fresh._descriptor

    def read(self) -> bytes:
        try:
            return Path(self._path).read_bytes()
        except OSError:
            return b""

    def discard(self) -> None:
        self._close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
