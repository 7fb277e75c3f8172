"""Computes the digests to which an approval is bound: of files, of folders and of patterns.

A folder's digest covers the name and content of all that is in it, and what its links lead to. Past
a budget, a file counts by its size and its change time, which no program can set back. So a change
is still noticed. Only a tree that has too many entries to visit is not covered, and says so.
"""

from __future__ import annotations

import glob
import hashlib
import os
import stat

from redea.sandbox.stub import files
from redea.sandbox.stub.wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

MAX_ENTRIES = 250_000
MAX_READ_FILES = 20_000
MAX_READ_BYTES = 1 << 30
MAX_LISTED = 5000
# Git changes these when it only looks or fetches, as an editor has it do all the time.
GIT_CACHES = ("/.git/index", "/.git/objects", "/.git/FETCH_HEAD")


def fingerprints(
    zone_map: dict[str, str], paths: list[str], *, trees: bool = True
) -> list[dict[str, Any]]:
    """Return the fields of a `Fingerprint` for each path. They share one budget."""
    walker = Walker(zone_map)
    return [walker.fingerprint(path, trees=trees) for path in paths]


class Walker:
    """Computes fingerprints within one budget of entries, files and bytes."""

    def __init__(self, zone_map: dict[str, str]) -> None:
        self.zone_map = zone_map
        self.entries_left = MAX_ENTRIES
        self.files_left, self.bytes_left = MAX_READ_FILES, MAX_READ_BYTES

    def fingerprint(self, path: str, *, trees: bool) -> dict[str, Any]:
        try:
            real = files.readable(self.zone_map, path)
            if os.path.isfile(real):
                return {"path": real, "kind": "file", "digest": content_digest(real)}
            if os.path.isdir(real):
                if not trees:
                    return {"path": real, "kind": "folder"}
                return self.tree(real, os.listdir(real))
            if os.path.exists(real):
                return {"path": real, "kind": "other"}
            folder, name = os.path.split(real)
            pattern = glob.escape(real).replace("[*]", "*") if trees and "*" in name else ""
            if found := pattern and glob.glob(pattern):
                return self.tree(folder, [os.path.basename(one) for one in found])
            return {"path": real, "kind": "missing"}
        except (Failure, OSError, ValueError):
            return {"path": "", "kind": "unreadable"}

    def tree(self, root: str, names: list[str]) -> dict[str, Any]:
        """Return the fingerprint of these entries of a folder, with all that is below them."""
        state = hashlib.sha256()
        listed: dict[str, str] = {}
        for name, version in self.walk(root, names):
            state.update(f"{name}\0{version}\0".encode(errors="surrogateescape"))
            if version != "folder" and len(listed) < MAX_LISTED:
                listed[printable(name)] = printable(version)
        whole = self.entries_left >= 0
        digest = state.hexdigest()
        return {"path": root, "kind": "folder", "digest": digest, "files": listed, "whole": whole}

    def walk(self, root: str, names: list[str]) -> Iterator[tuple[str, str]]:
        """Yield each entry's path from the root and a text that changes with it, in fixed order."""
        pending, entered = sorted(names, reverse=True), {root}
        while pending:
            self.entries_left -= 1
            if self.entries_left < 0:
                return
            path = os.path.join(root, name := pending.pop())
            if path.endswith(GIT_CACHES):
                continue
            version = ""
            try:
                if os.path.islink(path):
                    version = f"-> {os.readlink(path)} "
                info = os.stat(real := files.readable(self.zone_map, path))
                version += self.version(real, info)
                if stat.S_ISDIR(info.st_mode) and real not in entered:
                    entered.add(real)
                    pending += sorted((f"{name}/{one}" for one in os.listdir(real)), reverse=True)
            except (Failure, OSError):
                version += "unreadable"
            yield name, version

    def version(self, path: str, info: os.stat_result) -> str:
        if not stat.S_ISREG(info.st_mode):
            return "folder" if stat.S_ISDIR(info.st_mode) else "special"
        if not self.files_left or info.st_size > self.bytes_left:
            return f"{info.st_size} bytes, changed at {info.st_ctime_ns}"
        self.files_left, self.bytes_left = self.files_left - 1, self.bytes_left - info.st_size
        return content_digest(path) + " executable" * bool(info.st_mode & 0o111)


def content_digest(path: str) -> str:
    state = hashlib.sha256()
    with files.open_file(path) as file:
        while block := file.read(files.BLOCK_SIZE):
            state.update(block)
    return state.hexdigest()


def printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
