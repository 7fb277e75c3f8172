"""Knows a workspace's git folders, and tells cheaply which of them may have changed."""

import contextlib
import os
from collections.abc import Iterable

from redea.session.git import POINTER
from redea.workspace.disk import FOLDER_FLAGS
from redea.workspace.git.reading import Stamps
from redea.workspace.paths import join
from redea.workspace.recording.watcher import Watcher, open_watcher

# Checking a repository's stamps takes some 30 `stat` calls. With more folders than this, as with
# many submodules, that would slow each step, and is worth one of the user's few inotify instances.
MANY_FOLDERS = 12


class GitFolders:
    """The `Stamps` of each git folder. With many folders, a watcher saves checking them all."""

    def __init__(self) -> None:
        self.stamps: dict[str, Stamps | None] = {}  # by folder; None if it is yet to be read
        self.tops: set[str] = set()  # the folders of which only the `.git` file counts
        self._watcher: Watcher | None = None
        self._quiet: dict[str, Stamps] = {}  # those that are watched, and have had no event since

    def add(self, folders: Iterable[str] = (), *, tops: Iterable[str] = ()) -> None:
        """Add git folders, and work trees (`tops`), whose `.git` may be a file or a folder."""
        new = [top for top in tops if top not in self.tops]
        self.tops.update(new)
        for folder in (*folders, *new, *(join(top, POINTER) for top in new)):
            self.stamps.setdefault(folder, None)

    def stale(self) -> list[str]:
        """Return the folders that are to be read again."""
        if not self._watcher and len(self.stamps) > MANY_FOLDERS:
            self._quiet.clear()
            self._watcher = open_watcher()
        touched = self._watcher.drain() if self._watcher else None
        for name in list(self._quiet) if touched is None else (x.split("\0")[0] for x in touched):
            self._quiet.pop(name, None)
        found = []
        for name, stamps in self.stamps.items():
            # No event tells that a folder above this one has moved.
            if stamps and self._quiet.get(name) is stamps and stamps.is_in_place():
                continue
            if stamps and self._watcher and touched is not None:
                _watch(self._watcher, name, stamps)
            if stamps and stamps.are_current():
                self._quiet[name] = stamps
            else:
                self._quiet.pop(name, None)
                found.append(name)
        return found

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()
        self._watcher, self._quiet = None, {}


def _watch(watcher: Watcher, name: str, stamps: Stamps) -> None:
    """Watch the folders in which a change would show. Their events start with `name` and a NUL."""
    for path in stamps.places():
        with contextlib.suppress(OSError):
            descriptor = os.open(path, FOLDER_FLAGS)
            try:
                watcher.folder(f"{name}\0{path}", descriptor)
            finally:
                os.close(descriptor)
