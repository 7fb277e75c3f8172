"""Reads and writes the files of one git folder, with git's locks and without following links."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator

from redea.session.changes import Version, digest_of
from redea.workspace import disk
from redea.workspace.disk import MB, lstat, opened_folder, unless_missing
from redea.workspace.paths import decode_path, join, parents, split

LARGEST_FILE = 1024 * MB
_PLAIN_FILE = Version("file", "", 0o666)
_NEEDED = ("refs", "refs/heads", "refs/tags", "objects")
_LOCK_SECONDS = 1  # an editor's `git status` holds the index's lock for a moment


class GitFolder:
    """A git folder, which need not exist. Its methods take decoded names."""

    def __init__(self, workspace: str, name: str) -> None:
        """`name` is the folder's path from the workspace, as the log spells it."""
        self.name = name
        self.path = os.path.normpath(os.path.join(workspace, decode_path(name)))
        # A command can put a link anywhere below `root`, so none is followed from there on.
        self.root = os.path.commonpath([workspace, self.path])
        self.below = self.path[len(self.root) :].lstrip("/")

    def opened(self, name: str, *, create: bool = False) -> contextlib.AbstractContextManager[int]:
        return opened_folder(self.root, join(self.below, name).rstrip("/"), create=create)

    def read(self, name: str) -> bytes:
        """Return a regular file's bytes, or none if there is no such file."""
        version, data = disk.read_path(self.root, join(self.below, name), LARGEST_FILE)
        return data if version and version.kind == "file" else b""

    def is_locked(self, name: str) -> bool:
        """Return whether a git process holds a file's lock, even after a short wait."""
        above, last = split(name)
        deadline = time.monotonic() + _LOCK_SECONDS
        with unless_missing(), self.opened(above) as folder:
            while lstat(folder, f"{last}.lock") and not _is_our_lock(folder, last):
                if time.monotonic() > deadline:
                    return True
                time.sleep(0.02)
        return False

    def replace(
        self, name: str, old: bytes | None, new: bytes | None, version: Version = _PLAIN_FILE
    ) -> None:
        """Write a file under git's lock, or remove it if `new` is None.

        Raises OSError if it is locked, or if `old` is given and is not what `read` returns.
        """
        above, last = split(name)
        with unless_missing() if new is None else contextlib.nullcontext():
            self.is_locked(name)  # only to wait; `_locked` fails if git still has the lock
            if new is not None:
                self.make(above)
            with self.opened(above) as folder, self._locked(folder, name, new or b"", version):
                if old is not None and self.read(name) != old:
                    raise OSError(errno.EBUSY, "someone else has just changed it", name)
                if (there := lstat(folder, last)) and stat.S_ISDIR(there.st_mode):
                    self._remove_empty(name)  # git leaves these where a branch has been
                if new is None:
                    os.unlink(last, dir_fd=folder)
                else:
                    os.replace(f"{last}.lock", last, src_dir_fd=folder, dst_dir_fd=folder)
        if new is None:
            self.prune(above)

    def make(self, name: str) -> None:
        """Create a folder and those above it."""
        path = join(self.below, name).rstrip("/")
        for step in reversed([path, *parents(path)] if path else []):
            above, last = split(step)
            with opened_folder(self.root, above) as folder, contextlib.suppress(FileExistsError):
                os.mkdir(last, dir_fd=folder)
                disk.set_owner(folder, last, os.fstat(folder))

    def prune(self, name: str) -> None:
        """Remove a folder and those above it while they are empty, and are git's to remove."""
        path = join(self.below, name).rstrip("/")
        with contextlib.suppress(OSError):
            for step in (path, *parents(path)):
                is_gits = len(step) > len(self.below) or ".git" in step.split("/")
                if not is_gits or step.removeprefix(join(self.below, "")) in _NEEDED:
                    return
                with opened_folder(self.root, split(step)[0]) as folder:
                    os.rmdir(split(step)[1], dir_fd=folder)

    def remove(self, name: str) -> None:
        """Remove a file, or a folder with all that it holds."""
        above, last = split(name)
        with unless_missing(), self.opened(above) as folder:
            if stat.S_ISDIR(os.lstat(last, dir_fd=folder).st_mode):
                for inner in self.names(name):
                    self.remove(join(name, inner))
                os.rmdir(last, dir_fd=folder)
            else:
                os.unlink(last, dir_fd=folder)

    def names(self, name: str) -> list[str]:
        with unless_missing(), self.opened(name) as folder:
            return os.listdir(folder)
        return []

    def _remove_empty(self, name: str) -> None:
        for inner in self.names(name):
            self._remove_empty(join(name, inner))
        with self.opened(split(name)[0]) as folder:
            os.rmdir(split(name)[1], dir_fd=folder)

    @contextlib.contextmanager
    def _locked(self, folder: int, name: str, data: bytes, version: Version) -> Iterator[None]:
        """Hold a lock file with this content.

        It is a hard link to a draft, so that a lock which a kill left is known to be ours.
        """
        last = split(name)[1]
        draft, lock = _draft_name(last), f"{last}.lock"
        _unlock(folder, last)
        try:
            # Others get no more rights to the file than they have to its folder.
            mode = version.mode & os.fstat(folder).st_mode | version.mode & 0o700
            disk.write(folder, draft, Version(version.kind, "", mode), data, sync=True)
            disk.set_owner(folder, draft, os.fstat(folder))
            try:
                os.link(draft, lock, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
            except OSError:  # it is taken, or the file system has no hard links
                if lstat(folder, lock):
                    raise OSError(errno.EBUSY, "git is at work", f"{name}.lock") from None
                os.rename(draft, lock, src_dir_fd=folder, dst_dir_fd=folder)
            ours = os.lstat(lock, dir_fd=folder)
            try:
                yield
            finally:
                if (left := lstat(folder, lock)) and os.path.samestat(left, ours):
                    os.unlink(lock, dir_fd=folder)
        finally:
            _unlock(folder, last)
            os.fsync(folder)


def _draft_name(name: str) -> str:
    return f".redea-{digest_of(os.fsencode(name))[:24]}.lock"  # git passes over such a name


def _is_our_lock(folder: int, name: str) -> bool:
    lock, draft = lstat(folder, f"{name}.lock"), lstat(folder, _draft_name(name))
    return bool(lock and draft and os.path.samestat(lock, draft))


def _unlock(folder: int, name: str) -> None:
    if _is_our_lock(folder, name):
        os.unlink(f"{name}.lock", dir_fd=folder)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_draft_name(name), dir_fd=folder)
