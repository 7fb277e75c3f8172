"""Puts back the protected files that a command changed, where no mount could prevent that.

Without mounts, that is every protected file. With them it is the links, and the files that do not
exist yet: a mount needs something to be mounted on, which would litter the user's tree. The host
does this, since a command may have ended the stub.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator

from msgspec import Struct

from redea.sandbox import git
from redea.sandbox.layout import Layout, list_folder

_MAX_FILE_BYTES = 16 << 20
_CLOCK_TICK_NS = 50_000_000  # within which two changes may get the same time
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _FileState(Struct, frozen=True):
    """What is at one protected path."""

    mode: int
    content: bytes  # a file's bytes or a link's target


_Snapshot = dict[str, _FileState]


class ProtectedFiles:
    """Keeps a snapshot of the protected files, and restores it while commands run.

    Each changed version is moved to `changed_folder`.
    """

    def __init__(self, layout: Layout, changed_folder: str) -> None:
        self._layout, self._changed_folder = layout, changed_folder
        self._host_prefix = layout.host_prefix
        self._new = {
            path for path in layout.protected if not os.path.lexists(self._host_prefix + path)
        }
        self._paths = [
            path
            for path in layout.protected
            if not layout.capabilities.can_mount
            or path in self._new
            or os.path.islink(self._host_prefix + path)
        ]
        self._folders = [
            folder
            for folder in layout.pinned
            if any(path.startswith(folder + "/") for path in self._paths)
        ]
        self._running = 0  # commands
        self._stamps: object = None
        self._snapshot: _Snapshot = {}

    def command_started(self) -> None:
        """Count a new command. What changed while none ran was the user's doing, and stays."""
        if not self._running and self._stamp() != self._stamps:
            self._accept()
        self._running += 1

    def check(self, *, command_ended: bool) -> list[str]:
        """Put back what has changed, and return notes that say so."""
        if not self._running:
            return []
        self._running -= command_ended
        if self._stamp() == self._stamps:
            return []
        notes = self._restore_below("")
        self._accept()
        return notes if len(notes) < 10 else [*notes[:9], "Other protected files were put back."]

    def all_commands_ended(self) -> list[str]:
        self._running = min(self._running, 1)
        return self.check(command_ended=True)

    def _accept(self) -> None:
        """Take a new snapshot. That of a missing folder is kept, in case it comes back changed."""
        away = tuple(
            f"{folder}/"
            for folder in self._folders
            if not os.path.lexists(self._host_prefix + folder)
        )
        kept = {path: node for path, node in self._snapshot.items() if path.startswith(away)}
        self._stamps, self._snapshot = self._stamp(), {**kept, **self._read_all()}

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        pending = [*self._paths, *self._folders]
        while pending:
            path = pending.pop()
            try:
                info = os.lstat(self._host_prefix + path)
            except OSError:
                continue
            yield path, info
            if stat.S_ISDIR(info.st_mode) and path not in self._folders:
                inside = (f"{path}/{name}" for name in list_folder(self._host_prefix + path))
                pending += (path for path in inside if self._is_watched(path))

    def _is_watched(self, path: str) -> bool:
        """Leave out git's samples, which never run, and redea's store, which always changes."""
        return not path.endswith(".sample") and path not in self._layout.private

    def _stamp(self) -> object:
        """Return a value that differs whenever a protected file may have changed."""
        recent = time.time_ns() - _CLOCK_TICK_NS
        return [
            (path, info.st_mode)
            if stat.S_ISDIR(info.st_mode)
            else (path, info.st_ino, info.st_ctime_ns if info.st_ctime_ns < recent else object())
            for path, info in self._walk()
        ]

    def _read_all(self) -> _Snapshot:
        return {path: node for path, _ in self._walk() if (node := _read(self._host_prefix + path))}

    def _restore_below(self, folder: str) -> list[str]:
        notes = []
        paths = {path for path, _ in self._walk()} | self._snapshot.keys()
        for path in sorted(path for path in paths if path.startswith(f"{folder}/")):
            try:
                notes += self._restore_if_changed(path)
            except (OSError, NotImplementedError) as error:
                if os.path.isdir(self._host_prefix + os.path.dirname(path)):
                    notes.append(f"{path} is protected, and could not be put back: {error}.")
        return notes

    def _restore_if_changed(self, path: str) -> list[str]:
        old, new = self._snapshot.get(path), _read(self._host_prefix + path)
        if old == new:
            return []
        plain = path in self._folders  # it may come and go, but not become a link or unreadable
        if new and stat.S_ISDIR(new.mode):
            if plain or (stat.S_ISDIR(old.mode) if old else path.endswith("/hooks")):
                return self._make_listable(path, new)
        elif new and stat.S_ISREG(new.mode) and re.search(r"/\.git/(.+/)?config$", path):
            old = (
                self._harmless_config(old, new)
                if path in self._new
                else self._with_upstream_changes(old, new)
            )
        if old == new or (plain and not new):
            return []
        return self._put_back(path, None if plain else old, new)

    def _make_listable(self, path: str, folder: _FileState) -> list[str]:
        """Restore access to a folder, which could otherwise hide changes from us but not git."""
        if folder.mode & 0o700 == 0o700:
            return []
        with _opened_folder(self._host_prefix, os.path.dirname(path)) as above:
            os.chmod(
                os.path.basename(path), folder.mode | 0o700, dir_fd=above, follow_symlinks=False
            )
        return self._restore_below(path)

    def _harmless_config(self, old: _FileState | None, new: _FileState) -> _FileState:
        """Return a new repository's config without the entries that could run anything."""
        environ = self._layout.git_environ
        before = git.parse_config(old.content, environ) if old else []
        entries = git.parse_config(new.content, environ)
        safe = [entry for entry in entries if git.is_harmless(*entry) or entry in before]
        return new if entries and safe == entries else _FileState(new.mode, git.render_config(safe))

    def _with_upstream_changes(self, old: _FileState | None, new: _FileState) -> _FileState | None:
        """Return the new config if only upstreams changed, as by `git push -u`, or the old."""
        if not old:
            return None
        before, after = (
            git.parse_config(node.content, self._layout.git_environ) for node in (old, new)
        )
        same = [entry for entry in before if not git.is_upstream(*entry)] == [
            entry for entry in after if not git.is_upstream(*entry)
        ]
        return new if same and after and before != after else old

    def _put_back(self, path: str, old: _FileState | None, new: _FileState | None) -> list[str]:
        name, where = os.path.basename(path), ""
        with _opened_folder(self._host_prefix, os.path.dirname(path)) as folder:
            if new:
                where = f" The changed version is kept in {self._set_aside(path, folder)}."
            if old:
                _create(name, folder, old)
        done = "was put back as it was" if old else "was removed"
        return [
            f"{path} changed while a command ran and {done}, because it decides what runs "
            f"outside the sandbox. Only the user can change it.{where}"
        ]

    def _set_aside(self, path: str, folder: int) -> str:
        """Move a changed file away and return where to. It may be the user's own edit."""
        os.makedirs(self._changed_folder, mode=0o700, exist_ok=True)
        name = os.path.basename(path)
        target = f"{tempfile.mkdtemp(prefix=time.strftime('%F-'), dir=self._changed_folder)}/{name}"
        try:
            os.rename(name, target, src_dir_fd=folder)
        except OSError:  # another file system, or a folder that was made read-only
            aside = f".redea-{os.urandom(6).hex()}.tmp"
            os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
            beside = f"{self._host_prefix}{os.path.dirname(path)}/{aside}"
            try:
                shutil.move(beside, target)
            except OSError:
                return beside
        return target


def _read(path: str) -> _FileState | None:
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if stat.S_ISLNK(mode):
            return _FileState(mode, os.fsencode(os.readlink(path)))
        if stat.S_ISREG(mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return _FileState(mode, file.read(_MAX_FILE_BYTES) or b"")
    return _FileState(mode, b"")


@contextlib.contextmanager
def _opened_folder(top: str, path: str) -> Iterator[int]:
    """Open a folder for writing, following no link: one could lead the host to write outside."""
    folder = os.open(f"{top}/.", _FOLDER_FLAGS)
    try:
        for name in filter(None, path.split("/")):
            inner = os.open(name, _FOLDER_FLAGS | getattr(os, "O_PATH", 0), dir_fd=folder)
            os.close(folder)
            folder = inner
        if not os.access(".", os.W_OK, dir_fd=folder):
            os.chmod(".", os.fstat(folder).st_mode | 0o700, dir_fd=folder)
        yield folder
    finally:
        os.close(folder)


def _create(name: str, folder: int, node: _FileState) -> None:
    if stat.S_ISDIR(node.mode):
        os.mkdir(name, stat.S_IMODE(node.mode), dir_fd=folder)
    elif stat.S_ISLNK(node.mode):
        os.symlink(node.content, name, dir_fd=folder)
    elif len(node.content) >= _MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, "it was too large to keep a copy of")
    else:
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
            file.write(node.content)
            os.fchmod(file.fileno(), stat.S_IMODE(node.mode))
