"""Finds and reads the files that hold secrets, so that their values can be redacted."""

import contextlib
import os
import stat
import threading
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from redea.checkouts import upwards
from redea.files import read_regular
from redea.redaction.finding import (
    FileKind,
    files_that_usually_hold_secrets,
    kind_of_file,
    secrets_in_file,
)
from redea.redaction.shapes import Reach, Secret, is_random

MAX_FILE_BYTES = 1 << 20
# Tools fill these, so they are not searched. A file in one is read when a call names it.
_INSTALLED = frozenset({".git", "node_modules", "site-packages", "__pycache__"})
_CACHE_MARKER = "CACHEDIR.TAG"


class Listing(Struct, frozen=True):
    """The result of a search."""

    paths: list[str] = []  # of the files whose names suggest secrets
    names: str = ""  # of all files and folders, with a slash before and after each

    def has_name(self, word: str) -> bool:
        """Return whether a file or a folder is called so, with or without an extension."""
        return f"/{word}/" in self.names or f"/{word}." in self.names

    def spare_names(self, secrets: Iterable[Secret]) -> list[Secret]:
        """Narrow where each secret is redacted, so that no file's name is taken for it.

        A password such as "postgres" may also name a folder, which the model must be able to see.
        """
        return [replace(x, reach=min(x.reach, self._widest_reach(x.value))) for x in secrets]

    def _widest_reach(self, value: str) -> Reach:
        if is_random(value) or value not in self.names:
            return Reach.ANYWHERE
        return Reach.IN_PLACE if self.has_name(value) else Reach.WORD


def search(
    workspace: str, others: Iterable[str] = (), stop: threading.Event | None = None
) -> Listing:
    """Walk the workspace, the rest of its repository and the other paths. No link is followed."""
    roots = {_repository_of(workspace), *others}
    pending = [root for root in roots if not any(root.startswith(f"{x}/") for x in roots)]
    paths, names = [*pending], set(workspace.split("/"))
    while pending and not (stop and stop.is_set()):
        folder = pending.pop()
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
            names.update(entries)
            paths += [f"{folder}/.git/config"] if ".git" in entries else []
            if _CACHE_MARKER not in entries:
                inner = {x for x, entry in entries.items() if entry.is_dir(follow_symlinks=False)}
                pending += [entries[name].path for name in inner - _INSTALLED]
                paths += files_that_usually_hold_secrets(folder, entries.keys() - inner)
    return Listing(paths, "/".join(["", *names, ""]))


def _repository_of(workspace: str) -> str:
    # The last folder is /, which is too large to walk.
    folders = list(upwards(workspace))[:-1]
    return next((folder for folder in folders if os.path.exists(f"{folder}/.git")), workspace)


def secrets_at(path: str) -> list[Secret]:
    """Return the secrets in a file. One that cannot be read has none."""
    try:
        return secrets_in_file(path, read_regular(path, MAX_FILE_BYTES) or b"")
    except (OSError, ValueError):
        return []


class SecretFiles:
    """Knows which files were read, so that each is read again only when it has changed.

    `on_host` translates a path in the sandbox into the one that this process must open.
    """

    def __init__(self, on_host: Callable[[str], str]) -> None:
        self._on_host = on_host
        self._stamps: dict[str, object] = {}
        self._watched: set[str] = set()

    def changed(self, also: Iterable[str]) -> list[str]:
        """Return the files that are new or have changed, among `also` and those with secrets."""
        found = []
        for path in dict.fromkeys([*self._watched, *also]):
            with contextlib.suppress(OSError, ValueError):
                status = os.stat(self._on_host(path))
                stamp = status.st_ctime_ns, status.st_size, status.st_ino
                if stat.S_ISREG(status.st_mode) and self._stamps.get(path) != stamp:
                    self._stamps[path] = stamp
                    found.append(path)
        return found

    def read(self, paths: Iterable[str]) -> dict[str, list[Secret]]:
        """Return the secrets of those files that have any. This can take a while."""
        found = {path: secrets_at(self._on_host(path)) for path in paths}
        self._watched.update(
            x for x in found if found[x] or kind_of_file(x) is FileKind.CREDENTIALS
        )
        return {path: secrets for path, secrets in found.items() if secrets}

    def forget(self, path: str) -> None:
        self._stamps.pop(path, None)
        self._watched.discard(path)
