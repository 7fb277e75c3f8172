"""How the processes that share a SQLite store coordinate, through files beside the database.

A `FileLock` marks a session's owner, `BlobPins` protects new blobs from the garbage collector, and
a `WakeUpPipe` tells an idle owner that a command has arrived.
"""

import asyncio
import contextlib
import fcntl
import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from pathlib import Path
from typing import Self

from redea.journal.contract import StoreError

_PINNED_DIGITS = 16  # of a digest; a collision only keeps a blob for longer
_RETRY_SECONDS = 0.02
_IDLE_POLL_SECONDS = 60.0  # a sender may die between storing its command and waking the owner
_IDLE_POLL_SECONDS_WITHOUT_PIPE = 0.5  # some file systems have no named pipes


def make_folders(*folders: Path) -> None:
    """Make the folders of a store, readable only by this user."""
    try:
        for folder in folders:
            if not folder.is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(
            f"Cannot make the store's folder {error.filename}: {error.strerror}. "
            "Set REDEA_HOME to a writable folder."
        ) from error


class FileLock:
    """An exclusive `flock`, which the kernel drops when this process dies.

    Releasing it removes the file. So a file that is left over means a crash, and its modification
    time, which `heartbeat` keeps current, says when that was.
    """

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor

    @classmethod
    def try_acquire(cls, path: Path) -> Self | None:
        """Take the lock, or return None if it is held."""
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return None
            if os.fstat(descriptor).st_nlink:  # otherwise its last holder has just removed it
                return cls(path, descriptor)
            os.close(descriptor)

    def mark_held(self) -> float | None:
        """Mark the file as used. Returns the last heartbeat of a holder that crashed, if any."""
        status = os.fstat(self.descriptor)
        with contextlib.suppress(OSError):
            os.pwrite(self.descriptor, b"held", 0)
        return status.st_mtime if status.st_size else None

    def heartbeat(self, ahead: float) -> None:
        """Date the file `ahead` seconds from now, since work goes on until the next heartbeat."""
        with contextlib.suppress(OSError):
            os.utime(self.descriptor, (time.time() + ahead,) * 2)

    def release(self, crashed_at: float | None = None) -> None:
        """Unlock. With `crashed_at`, leave the file as a crash at that time would have."""
        with contextlib.suppress(OSError):
            if crashed_at is not None:
                os.utime(self.descriptor, (crashed_at, crashed_at))
            elif os.fstat(self.descriptor).st_nlink:
                self.path.unlink()
        os.close(self.descriptor)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


class BlobPins:
    """This process's pins, which are lines in a file that it keeps locked.

    A process writes its pin and then looks for a garbage collector. A collector takes its lock and
    then reads the pins. So either the collector sees the pin, or the process waits for it to end.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._collector = folder, folder / "collector"
        self._lock: FileLock | None = None

    async def add(self, digests: Collection[str]) -> None:
        if not digests:
            return
        lines = "".join(f"{digest[:_PINNED_DIGITS]}\n" for digest in digests)
        # A disk that fails here also fails the next commit, which reports it.
        with contextlib.suppress(OSError):
            while self._lock is None:
                self._lock = FileLock.try_acquire(self._folder / f"pins-{os.urandom(8).hex()}")
            os.write(self._lock.descriptor, lines.encode())
        while is_locked(self._collector):
            await asyncio.sleep(_RETRY_SECONDS)

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    @contextlib.asynccontextmanager
    async def collecting(self) -> AsyncIterator[Callable[[str], bool]]:
        """Hold the collector's lock, and give a test for blobs that any live process has pinned."""
        try:
            while (lock := FileLock.try_acquire(self._collector)) is None:
                await asyncio.sleep(_RETRY_SECONDS)
        except OSError as error:
            raise StoreError(f"Cannot lock {self._collector}: {error.strerror}.") from error
        try:
            pinned: set[str] = set()
            for path in filter(is_locked, self._folder.glob("pins-*")):
                with contextlib.suppress(FileNotFoundError):
                    pinned.update(path.read_text().split())
            yield lambda digest: digest[:_PINNED_DIGITS] in pinned
        finally:
            lock.release()


class WakeUpPipe:
    """A named pipe on which a session's owner listens while it is idle, in place of polling."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._idle_poll_seconds: float | None = None  # None unless it is listening
        self.woken = asyncio.Event()

    def wake_other_process(self) -> None:
        with contextlib.suppress(OSError):  # nobody listens, or the pipe is full already
            descriptor = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, b"!")
            finally:
                os.close(descriptor)

    async def wait(self, poll_seconds: float) -> None:
        """Return when woken, or after `poll_seconds`. While listening, wait much longer."""
        seconds = self._idle_poll_seconds or poll_seconds
        timer = asyncio.get_running_loop().call_later(seconds, self.woken.set)
        try:
            await self.woken.wait()
            self.woken.clear()
        finally:
            timer.cancel()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        loop, descriptor = asyncio.get_running_loop(), self._create()
        self._idle_poll_seconds = _IDLE_POLL_SECONDS_WITHOUT_PIPE
        if descriptor is not None:
            loop.add_reader(descriptor, self._on_readable, descriptor)
            self._idle_poll_seconds = _IDLE_POLL_SECONDS
        self.woken.set()  # a command may have been sent just before the pipe existed
        try:
            yield
        finally:
            self._idle_poll_seconds = None
            self.woken.set()  # end a long wait, so that the heartbeats start again
            if descriptor is not None:
                loop.remove_reader(descriptor)
                os.close(descriptor)
                self.remove()

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _create(self) -> int | None:
        self.remove()  # a crash may have left one
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            os.mkfifo(self._path, 0o600)
            # Without a writer the pipe would be at its end, and so always readable.
            return os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            return None

    def _on_readable(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            os.read(descriptor, 1 << 16)
        self.woken.set()
