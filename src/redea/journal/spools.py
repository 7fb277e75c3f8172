"""Spools: small local files for what should outlive a crash of the process but is not in the log.

They hold the output of running commands, and how far a trace has been exported. They are not
synced, and errors are ignored: a disk that fails here also fails the next commit, which reports it.
"""

import contextlib
import os
from pathlib import Path

from redea.session.changes import digest_of


class Spools:
    """The folder that holds one store's spools."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def open(self, key: str) -> "Spool":
        """Return the spool with this key. Its file is made by the first write."""
        name = digest_of(key.encode()) if "/" in key or "\0" in key else key
        return Spool(f"{self.folder}/{name}")

    def modified_times(self) -> dict[str, float]:
        """Return when each spool was last written, by its key."""
        times = {}
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):
                times[path.name] = path.stat().st_mtime
        return times


class Spool:
    """One spool's file."""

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
        """Replace the contents atomically."""
        fresh = Spool(f"{self._path}.new")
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
