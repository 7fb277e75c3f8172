"""Whether a set of changes can be applied to the files as they are now."""

import os
from collections.abc import Iterable

from redea.session.files import Change, Version, digest_of
from redea.workspace import versions
from redea.workspace.paths import inside, join, parents, split
from redea.workspace.settings import LARGEST_FILE_MB
from redea.workspace.trees import check
from redea.workspace.versions import MB, is_folder, net

LARGEST = LARGEST_FILE_MB * MB


def temporary(name: str) -> str:
    """Always the same for a name, so that a second attempt finds what the first one left."""
    return f".redea-{digest_of(os.fsencode(name))[:24]}.tmp"


class Plan:
    def __init__(self, root: str, changes: Iterable[Change]) -> None:
        self.root = root
        self.changes: dict[str, Change] = {}  # by the system's spelling, folders first
        for change in net(changes):
            check(change.path, change.before)
            self.changes[check(change.path, change.after)] = change

    def conflicts(self) -> list[str]:
        return [change.path for path, change in self.changes.items() if not self._is_clear(path)]

    def now(self, path: str, limit: int = LARGEST) -> Version | None:
        return versions.read_path(self.root, path, limit)[0]

    def names(self, path: str) -> list[str]:
        with inside(self.root, path) as folder:
            return os.listdir(folder)

    def accepts(self, path: str) -> bool:
        """It holds its `before`, its `after`, or what an interrupted attempt leaves between."""
        change, now = self.changes[path], self.now(path, -1)
        ends = (change.before, change.after)
        folders = [end.mode for end in ends if end and is_folder(end)]
        if now is None:
            return None in ends or len(folders) == 1
        if is_folder(now):
            return len(folders) == 1 or any(now.mode in (mode, mode | 0o700) for mode in folders)
        return now in ends or self.now(path) in ends

    def _is_clear(self, path: str) -> bool:
        after = self.changes[path].after
        try:
            if not self.accepts(path):
                return False
            now = self.now(path, -1)
            if after and is_folder(now) and not is_folder(after) and not self._empties(path):
                return False
            return (not after and not now) or self._is_reachable(path) or self.now(path) == after
        except PermissionError:
            # An attempt that got as far as shutting a folder had finished with what it holds.
            return any(self._is_shut_as_wanted(above) for above in parents(path))
        except OSError:  # such as a name that is too long
            return False

    def _is_shut_as_wanted(self, path: str) -> bool:
        try:
            change = self.changes.get(path)
            return (
                change is not None and is_folder(now := self.now(path, -1)) and now == change.after
            )
        except OSError:
            return False

    def _empties(self, top: str) -> bool:
        pending = [top]
        while pending:
            folder = pending.pop()
            for path in (join(folder, name) for name in self.names(folder)):
                if path not in self.changes or self.changes[path].after:
                    return False
                if is_folder(self.now(path, -1)):
                    pending.append(path)
        return True

    def _is_reachable(self, path: str) -> bool:
        """Its folder is one that can be written, or will be."""
        needed = self.changes[path].after is not None
        for above in parents(path):
            if change := self.changes.get(above):
                return not needed or is_folder(change.after)
            if now := self.now(above, -1):
                return is_folder(now) and self._is_writable(above, path)
        return self._is_writable("", path)

    def _is_writable(self, above: str, path: str) -> bool:
        change = self.changes[path]
        if above == split(path)[0] and is_folder(change.before) and is_folder(change.after):
            return True
        with inside(self.root, above) as folder:
            return os.access(".", os.W_OK | os.X_OK, dir_fd=folder)
