"""Holds files that are too bulky for the store, in a folder that no sandbox sees.

A held file is a reflink where the file system has those, and elsewhere a hard link, which outlives
the file's removal or replacement but shares a change made in place. Its name is the digest of its
unkept version (see `disk.unkept_version`), against which it is checked before each use.

Each recorder has a `Holder`, whose folder has the bulky files that are in the workspace now. Once
one leaves the workspace it moves to `kept/`, until `redea gc` finds that no record needs it. The
others are let go when the recorder closes, so that no link to the user's files stays behind.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

from redea.session.changes import Version
from redea.workspace import disk
from redea.workspace.disk import MB, opened_folder
from redea.workspace.paths import split

LARGEST_COPY = 4096 * MB
_RECENT_SECONDS = 600  # the event that refers to a newer file may not be committed yet


class HeldFiles:
    """All the files that are held on this machine. Paths are decoded, and the methods block."""

    def __init__(self, folder: Path) -> None:
        self.kept, self.holders = folder / "kept", folder / "holders"

    def find(self, path: str, version: Version) -> Path | None:
        """Return the held file with this unkept version of a path, if there is an intact one."""
        folders = (self.kept, *_entries(self.holders))
        files = (folder / version.digest for folder in folders)
        return next((file for file in files if _is_intact(file, path)), None)

    def can_keep(self, root: str, path: str, version: Version) -> bool:
        """Return whether a workspace has this unkept version, and `keep` is likely to work."""
        with contextlib.suppress(OSError):
            self.kept.mkdir(mode=0o700, parents=True, exist_ok=True)
            if disk.read_path(root, path, -1)[0] == version:
                info = os.lstat(file := f"{root}/{path}")
                fits = info.st_dev == self.kept.stat().st_dev or _has_room(self.kept, info.st_size)
                return fits and os.access(file, os.R_OK)
        return False

    def keep(self, root: str, path: str, version: Version) -> bool:
        """Keep a file that is about to be removed or replaced. Returns False if that fails."""
        self.kept.mkdir(mode=0o700, parents=True, exist_ok=True)
        target = self.kept / version.digest
        return _is_intact(target, path) or _hold(root, path, target, link=True, copy=True)

    def place(self, path: str, version: Version, folder: int, name: str) -> None:
        """Create a file, which must not exist yet, with a held version. Raises OSError."""
        if (held := self.find(path, version)) is None:
            raise OSError(errno.ENOENT, "its earlier content is held no longer", path)
        with opened_folder(str(held.parent), "") as source:
            if not disk.duplicate(source, held.name, folder, name, link=True, copy=True):
                raise OSError(errno.EIO, "its earlier content cannot be read", path)
        disk.chmod(folder, name, version.mode)

    def placed(self, version: Version) -> None:
        """Remove a kept file that `place` has hard-linked into a workspace, where it now lives."""
        with contextlib.suppress(FileNotFoundError):
            if (file := self.kept / version.digest).stat().st_nlink > 1:
                file.unlink()

    def close_abandoned(self) -> None:
        """Empty the folders of recorders that were killed, and keep what exists nowhere else."""
        for folder in _entries(self.holders):
            with contextlib.suppress(OSError), opened_folder(str(folder), "") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for file in _entries(folder):
                    if file.stat().st_nlink == 1:
                        file.replace(self.kept / file.name)
                shutil.rmtree(folder)

    def sweep(self, needed: Collection[str], *, dry: bool = False) -> int:
        """Delete the kept files whose digests are not needed, and return their size in bytes.

        Those that were kept a moment ago stay while any recorder is open.
        """
        if not dry:
            self.close_abandoned()
        since = time.time() - (_RECENT_SECONDS if _entries(self.holders) else -1)
        freed = 0
        for file in _entries(self.kept):
            with contextlib.suppress(FileNotFoundError):
                if file.name not in needed and (info := file.stat()).st_ctime < since:
                    freed += info.st_blocks * 512 * (info.st_nlink == 1)
                    if not dry:
                        file.unlink()
        return freed


class Holder:
    """Holds the current version of each bulky file of one workspace."""

    def __init__(self, files: HeldFiles, root: str, *, is_copy: bool) -> None:
        """If the workspace `is_copy`, files that were written in it stay held, for a merge."""
        self._files, self._root, self._is_copy = files, root, is_copy
        self._folder: Path | None = None  # made on first use
        self._lock = contextlib.ExitStack()
        self.digests: dict[str, str] = {}  # of every bulky file, held or not, by path
        self.room = LARGEST_COPY  # the bytes that `rescue` may still copy
        self.unheld: set[str] = set()  # the paths that could not be held at all
        self.linked: set[str] = set()  # held by a hard link, which a write in place would change
        self._written: dict[str, Version] = {}  # what this recorder saw appear, by digest
        self._last_made: dict[str, str] = {}  # by path, the latest ignored one of those in `kept/`

    @property
    def is_open(self) -> bool:
        return self._folder is not None

    def hold(self, path: str, version: Version, *, is_new: bool) -> None:
        """Hold the file at a path. It `is_new` unless the baseline had it."""
        if self.digests.get(path) == version.digest:
            return
        self.release(path)
        self.digests[path] = version.digest
        if is_new:
            self._written[version.digest] = version
        try:
            target = self._open_folder() / version.digest
            if not _hold(self._root, path, target, link=True, copy=is_new and self._is_copy):
                self.unheld.add(path)
            elif target.stat().st_nlink > 1:
                self.linked.add(path)
        except OSError:
            self.unheld.add(path)

    def copy(self, path: str, now_at: str = "") -> bool:
        """Hold a file by a real copy, which a write in place does not change. False if that fails.

        `now_at` is the file's present name, if that is no longer `path`.
        """
        if not self._folder:
            return False
        if not _hold(self._root, path, self._held(path), copy=True, now_at=now_at):
            return False
        self.linked.discard(path)
        self.unheld.discard(path)
        return True

    def rescue(self, name: str) -> str | None:
        """Copy the file that is about to change under this name, unless that would use up `room`.

        Returns the path under which it is held, which differs after a move or a new hard link.
        """
        with contextlib.suppress(OSError):
            info = os.lstat(f"{self._root}/{name}")
            path = name if name in self.linked or name in self.unheld else None
            if not path and info.st_nlink > 1:
                same = (x for x in self.linked if os.path.samestat(info, self._held(x).stat()))
                path = next(same, None)
            if path and info.st_size <= self.room and self.copy(path, now_at=name):
                self.room -= info.st_size
            return path
        return None

    def unlink(self, path: str) -> None:
        """Give up a hard link, for a program that refuses a file with several."""
        if path in self.linked:
            self._held(path).unlink(missing_ok=True)
            self.linked.remove(path)
            self.unheld.add(path)

    def release(self, path: str) -> None:
        """Move the version that has left a path to `kept/`, if it is still intact."""
        if path not in self.digests:
            return
        if self._folder and _is_intact(held := self._held(path), path):
            held.replace(self._files.kept / held.name)
            # Otherwise each build would leave another copy of its output on the disk.
            if (written := self._written.pop(held.name, None)) and written.ignored:
                if (earlier := self._last_made.get(path, held.name)) != held.name:
                    (self._files.kept / earlier).unlink(missing_ok=True)
                self._last_made[path] = held.name
        self._forget(path)

    def close(self) -> None:
        """Let go of the files that are unchanged, and keep the others."""
        with self._lock, contextlib.suppress(OSError):
            for path, digest in list(self.digests.items()):
                now = disk.read_path(self._root, path, -1)[0]
                if now and now.digest == digest and not (self._is_copy and digest in self._written):
                    self._forget(path)
                else:
                    self.release(path)
            if self._folder:
                self._folder.rmdir()
        self._folder = None

    def _forget(self, path: str) -> None:
        if self._folder:
            self._held(path).unlink(missing_ok=True)
        del self.digests[path]
        self.linked.discard(path)
        self.unheld.discard(path)

    def _held(self, path: str) -> Path:
        assert self._folder
        return self._folder / self.digests[path]

    def _open_folder(self) -> Path:
        if self._folder is None:
            files = self._files
            for folder in (files.kept, files.holders):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.close_abandoned()
            # It is locked before it moves to where an unlocked one counts as abandoned.
            draft = Path(tempfile.mkdtemp(dir=files.holders.parent))
            fcntl.flock(self._lock.enter_context(opened_folder(str(draft), "")), fcntl.LOCK_EX)
            self._folder = draft.rename(files.holders / draft.name)
        return self._folder


def _hold(
    root: str, path: str, target: Path, *, copy: bool, link: bool = False, now_at: str = ""
) -> bool:
    """Put a workspace's file at `target`, if it has the version that `target` is named after."""
    above, name = split(now_at or path)
    draft = target.with_suffix(f".{os.getpid()}")
    try:
        with opened_folder(root, above) as source, opened_folder(str(target.parent), "") as folder:
            fits = copy and _has_room(target.parent, os.lstat(name, dir_fd=source).st_size)
            made = disk.duplicate(source, name, folder, draft.name, link=link, copy=fits)
        return made and _is_intact(draft, path) and bool(draft.replace(target))
    except OSError:
        return False
    finally:
        draft.unlink(missing_ok=True)


def _has_room(folder: Path, size: int) -> bool:
    return size <= min(LARGEST_COPY, shutil.disk_usage(folder).free // 2)


def _is_intact(file: Path, path: str) -> bool:
    try:
        with opened_folder(str(file.parent), "") as folder:
            info = os.lstat(file.name, dir_fd=folder)
            digest = disk.unkept_version(folder, file.name, info, path).digest
    except OSError:
        return False
    return stat.S_ISREG(info.st_mode) and digest == file.stem


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []
