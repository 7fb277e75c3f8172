"""Small helpers for the paths and tables of the sandbox's host side."""

import os
import sys
from collections.abc import Iterable

from redea.sandbox.stub.zones import within

if sys.platform == "darwin":
    from redea.sandbox.stub import darwin


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def within_any(path: str, folders: Iterable[str]) -> bool:
    return any(within(path, folder) for folder in folders)


def moved(path: str, old: str, new: str) -> str:
    """Return where a path is once the folder `old` is at `new`."""
    return new + path[len(old.rstrip("/")) :] if old != new and within(path, old) else path


class PathResolver:
    """A caching `os.path.realpath`, since a layout's hundreds of paths share a few folders."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def resolve(self, path: str) -> str:
        if path not in self._known:
            folder, _, name = path.rpartition("/")
            plain = folder.startswith("/") and name not in ("", ".", "..")
            real = f"{self.resolve(folder).rstrip('/')}/{name}" if plain else path
            settled = plain and not os.path.islink(real)
            real = real if settled else os.path.realpath(real)
            if sys.platform == "darwin":  # Seatbelt goes by the spelling on the disk
                real = darwin.as_on_disk(real)
            self._known[path] = real
        return self._known[path]


def list_folder(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
