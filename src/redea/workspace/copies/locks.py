"""The file locks by which several processes share the copies of a workspace."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from redea.errors import RedeaError


class CopyError(RedeaError):
    """A copy cannot be made, opened or removed."""


@contextlib.contextmanager
def lock_copy(folder: Path, kind: int = fcntl.LOCK_EX) -> Iterator[int]:
    """Create and lock a copy's folder, and yield its descriptor. Raises CopyError if it is in use.

    Those who have it open share the lock. Making, converting and removing it take it alone.
    """
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CopyError(
                "The copy of the files is in use. Stop its session, and leave any `redea shell`."
            ) from None
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.asynccontextmanager
async def locked(path: Path, kind: int = fcntl.LOCK_EX) -> AsyncIterator[None]:
    """Wait for the lock of a file, and hold it during the block."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.open("ab") as file:
        while True:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.02)
        yield


@contextlib.contextmanager
def announce_mount(folder: Path, helper: int) -> Iterator[None]:
    """During the block, let other processes find the helper that keeps a copy mounted.

    They must join its namespace, since two overlays on one layer do not see each other's changes.
    """
    folder.mkdir(exist_ok=True)
    with (path := folder / str(helper)).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def announced_mounts(folder: Path) -> Iterator[int]:
    """Yield the helpers of `announce_mount` whose processes are still in that block."""
    for path in folder.glob("*"):
        try:
            with path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
        except BlockingIOError:
            yield int(path.name)
        except FileNotFoundError:
            pass
