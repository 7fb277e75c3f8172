"""Writes a tree of files into an empty folder, in a way that can be finished after a kill.

The files are written into a work folder inside it, and then moved up. The work folder is removed
last, so while it exists the same import or fork knows that the other entries are its own.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from redea.errors import RedeaError
from redea.workspace import restore
from redea.workspace.contract import BlobReader, Tree
from redea.workspace.disk import remove_folder

_PARTS = ("partial", "whole", ".")  # of the work folder, in the order of their removal


class FolderFilling:
    """Fills one folder from one archive or session, which `source_id` identifies."""

    def __init__(self, folder: str, source_id: str) -> None:
        self._folder = Path(folder)
        # No source can hold a file of this name, since its id is a hash that it cannot know.
        self._work = self._folder / f".redea-partial-{source_id[:16]}"

    @property
    def is_due(self) -> bool:
        """Whether the folder is new, empty or partly filled."""
        with self._explaining():
            return not self._folder.is_dir() or self._has_begun or not os.listdir(self._folder)

    @property
    def _has_begun(self) -> bool:
        # A link would lead the removal of the work folder somewhere else.
        parts = (self._work / part for part in _PARTS)
        return self._work.is_dir() and not any(part.is_symlink() for part in parts)

    def was_begun_for(self, session: str) -> bool:
        """Whether an interrupted attempt was for this session, or has recorded no session."""
        return self._has_begun and self.session in (session, None)

    @property
    def session(self) -> str | None:
        """The name that an interrupted attempt gave its session."""
        with contextlib.suppress(OSError):
            return os.readlink(self._work / "session") if self._has_begun else None
        return None

    async def fill(self, session: str, tree: Tree, blobs: BlobReader) -> None:
        """Put the files in place. One that the user has made meanwhile is left as it is."""
        partial, whole = self._work / "partial", self._work / "whole"
        with self._explaining():
            self._work.mkdir(parents=True, exist_ok=True)
            (self._work / "session").unlink(missing_ok=True)
            (self._work / "session").symlink_to(session)  # which, unlike a file, is never half made
            if not whole.is_dir():
                remove_folder(partial)
                await restore.checkout(tree, partial, blobs)
                partial.rename(whole)
            for entry in whole.iterdir():
                if not os.path.lexists(target := self._folder / entry.name):
                    _move(entry, target)

    def finish(self) -> None:
        with self._explaining():
            for part in _PARTS:
                remove_folder(self._work / part)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RedeaError(
                f"Cannot write the files into {self._folder}: {error.strerror}. "
                "Put that right and run the same command again, or choose another folder."
            ) from error


def _move(source: Path, target: Path) -> None:
    mode = source.lstat().st_mode
    if is_locked := stat.S_ISDIR(mode) and not mode & stat.S_IWUSR:
        source.chmod(mode | stat.S_IWUSR)  # moving a folder rewrites its `..`
    source.rename(target)
    if is_locked:
        target.chmod(mode)
