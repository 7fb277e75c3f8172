"""Keeps commands from changing protected files, where no mount can do that.

Without mounts, that is every protected file. With them it is the links, and the files that do not
exist yet: a mount needs something to be mounted on, which would litter the user's tree. Commands
are refused those that exist, and what they change all the same is put back. The host does this,
since a command may have ended the stub.
"""

import errno
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator

from redea.sandbox.contract import FileState
from redea.sandbox.git.config import is_harmless, parse_config, render_config
from redea.sandbox.guard.host_files import break_hard_links, create, opened_folder, read_state
from redea.sandbox.layout import Layout
from redea.sandbox.paths import list_folder, within_any
from redea.sandbox.stub.zones import HIDDEN

_GIT_CONFIG = r"/\.git/(.+/)?config(\.worktree)?$"
_SAFEGUARDS = r"\w+\.gpgsign|core\.bare"  # harmless in a new repository, but not to change
_CLOCK_TICK_NS = 50_000_000  # within which two changes may get the same time


_Snapshot = dict[str, FileState]


class ProtectedFiles:
    """Keeps a snapshot of the protected files, and restores those that commands claim.

    Each changed version is moved to `changed_folder`. `is_claimed` tells whether a running command
    has touched a path.
    """

    def __init__(
        self, layout: Layout, changed_folder: str, is_claimed: Callable[[str], bool]
    ) -> None:
        self._layout, self._changed_folder, self._is_claimed = layout, changed_folder, is_claimed
        self._host_prefix = layout.host_prefix
        self._new = {
            path for path in layout.protected if not os.path.lexists(self._host_prefix + path)
        }
        # The protected paths that no mount covers, and the folders above those.
        self._paths = [
            path
            for path in layout.protected
            if not layout.capabilities.can_mount
            or path in self._new
            or os.path.islink(self._host_prefix + path)
        ]
        self.folders = [
            folder
            for folder in layout.pinned
            if any(path.startswith(folder + "/") for path in self._paths)
        ]
        self._pinned = set(filter(os.path.lexists, layout.pinned))
        self._existing = [path for path in layout.protected if path not in self._new]
        # With mounts a command can make a change look like the user's, by racing the stub. These
        # would give it the repository's hooks and config, and no user writes them.
        self.always_claimed = [
            path
            for path in self._paths
            if layout.capabilities.can_mount and path.endswith(("/commondir", "/config.worktree"))
        ]
        self._stamps: object = None
        self._snapshot: _Snapshot = {}

    def refusal(self, path: str) -> int:
        """Return the error that a mount would give a command that changes a path, or else 0.

        With mounts this covers a file that the user has replaced, and whose mount went with it.
        """
        if self._layout.zone(path) == HIDDEN:
            return errno.EACCES
        if path in self._pinned:
            return errno.EBUSY
        if not within_any(path, self._existing):
            return 0
        return errno.EBUSY if re.search(_GIT_CONFIG, path) else errno.EROFS

    def is_config_update(self, source: str, target: str) -> bool:
        """Return whether a move is how git changes a protected config: from its lock file."""
        is_config = target in self._existing and re.search(_GIT_CONFIG, target)
        return bool(is_config) and source == f"{target}.lock"

    def update_config(self, path: str, may_hold: Callable[[FileState, FileState], bool]) -> int:
        """Take a config from its lock file, and return 0 or an error number.

        A change that could run a program is not made, but is offered to `may_hold`.
        """
        real, name = self._host_prefix + path, os.path.basename(path)
        old, draft = read_state(real), read_state(f"{real}.lock")
        if not (old and draft and stat.S_ISREG(old.mode) and stat.S_ISREG(draft.mode)):
            return errno.EBUSY
        is_safe = self._changes_are_harmless(path, old, draft)
        if not (is_safe or may_hold(old, draft)):
            return errno.EBUSY
        try:
            with opened_folder(self._host_prefix, os.path.dirname(path)) as folder:
                if is_safe:  # in place, since a new file would not be under the mount
                    fd = os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=folder)
                    with open(fd, "wb") as file:
                        file.write(draft.content)
                        file.truncate()
                    if path in self._snapshot:
                        self._snapshot[path] = FileState(old.mode, draft.content)
                os.unlink(f"{name}.lock", dir_fd=folder)
        except OSError as error:
            return error.errno or errno.EBUSY
        return 0

    def check(self, *, is_idle: bool = False) -> list[str]:
        """Put back the claimed files that have changed, and return notes that say so.

        With `is_idle`, no command has run since the last check, so all changes are the user's.
        """
        if self._stamp() == self._stamps:
            return []
        before = self._snapshot
        notes = [] if is_idle else self._restore_below("")
        self._accept()
        if self._layout.capabilities.can_mount and not is_idle:
            notes += (
                f"{path} changed while a command ran. No command was seen to change it, so it "
                "counts as the user's own change, and stays."
                for path, node in self._snapshot.items()
                if node != before.get(path) and node.content and not self._is_claimed(path)
            )
        return notes if len(notes) < 10 else [*notes[:9], "Other protected files changed too."]

    def _accept(self) -> None:
        """Take a new snapshot. That of a missing folder is kept, in case it comes back changed."""
        away = tuple(
            f"{folder}/"
            for folder in self.folders
            if not os.path.lexists(self._host_prefix + folder)
        )
        kept = {path: node for path, node in self._snapshot.items() if path.startswith(away)}
        self._stamps, self._snapshot = self._stamp(), {**kept, **self._read_all()}

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the protected paths that exist, all that is in them, and the folders above."""
        pending = [*self._paths, *self.folders]
        while pending:
            path = pending.pop()
            try:
                info = os.lstat(self._host_prefix + path)
            except OSError:
                continue
            yield path, info
            if stat.S_ISDIR(info.st_mode) and path not in self.folders:
                inside = (f"{path}/{name}" for name in list_folder(self._host_prefix + path))
                pending += (path for path in inside if self._is_watched(path))

    def _is_watched(self, path: str) -> bool:
        """Leave out git's samples, which never run, and redea's store, which always changes."""
        return not path.endswith(".sample") and path not in self._layout.private

    def _stamp(self) -> object:
        """Return a value that differs whenever a protected file may have changed."""
        # A file that has only just changed could change again unseen, so its stamp equals no other.
        recent = time.time_ns() - _CLOCK_TICK_NS
        return [
            (path, info.st_mode)
            if stat.S_ISDIR(info.st_mode)
            else (path, info.st_ino, info.st_ctime_ns if info.st_ctime_ns < recent else object())
            for path, info in self._walk()
        ]

    def _read_all(self) -> _Snapshot:
        return {
            path: node for path, _ in self._walk() if (node := read_state(self._host_prefix + path))
        }

    def _restore_below(self, folder: str) -> list[str]:
        notes = []
        paths = {path for path, _ in self._walk()} | self._snapshot.keys()
        for path in sorted(path for path in paths if path.startswith(f"{folder}/")):
            if not self._is_claimed(path):
                continue
            try:
                notes += self._restore_if_changed(path)
            except (OSError, NotImplementedError) as error:
                if os.path.isdir(self._host_prefix + os.path.dirname(path)):
                    notes.append(f"{path} is protected, and could not be put back: {error}.")
        return notes

    def _restore_if_changed(self, path: str) -> list[str]:
        old, new = self._snapshot.get(path), read_state(self._host_prefix + path)
        if old == new:
            break_hard_links(self._host_prefix + path)
            return []
        # A folder above a protected path may come and go, but not become a link or unreadable.
        is_parent = path in self.folders
        if new and stat.S_ISDIR(new.mode):
            if is_parent or (stat.S_ISDIR(old.mode) if old else path.endswith("/hooks")):
                return self._make_listable(path, new)
        elif new and stat.S_ISREG(new.mode) and re.search(_GIT_CONFIG, path):
            if path in self._new:
                old = self._harmless_config(old, new)
            elif old and self._changes_are_harmless(path, old, new):
                old = new
        if old == new or (is_parent and not new):
            return []
        return self._put_back(path, None if is_parent else old, new)

    def _make_listable(self, path: str, folder: FileState) -> list[str]:
        """Restore access to a folder, which could otherwise hide changes from us but not git."""
        if folder.mode & 0o700 == 0o700:
            return []
        with opened_folder(self._host_prefix, os.path.dirname(path)) as above:
            os.chmod(
                os.path.basename(path), folder.mode | 0o700, dir_fd=above, follow_symlinks=False
            )
        return self._restore_below(path)

    def _harmless_config(self, old: FileState | None, new: FileState) -> FileState:
        """Return a new repository's config without the entries that could run anything."""
        environ = self._layout.git_environ
        before = parse_config(old.content, environ) if old else []
        entries = parse_config(new.content, environ)
        safe = [entry for entry in entries if is_harmless(*entry) or entry in before]
        return new if entries and safe == entries else FileState(new.mode, render_config(safe))

    def _is_free(self, path: str, key: str, value: str) -> bool:
        """Return whether a command may change this entry of the config at a path."""
        if key == "core.worktree" and "/modules/" in path:  # which `git submodule` sets
            tree = os.path.realpath(os.path.join(os.path.dirname(path), value))
            return tree.startswith(f"{self._layout.workspace}/") and "/.git/" not in f"{tree}/"
        return is_harmless(key, value) and not re.fullmatch(_SAFEGUARDS, key)

    def _changes_are_harmless(self, path: str, old: FileState, new: FileState) -> bool:
        """Return whether the changes to a config run nothing and drop no safeguard."""
        before, after = (parse_config(x.content, self._layout.git_environ) for x in (old, new))
        fixed = [[x for x in one if not self._is_free(path, *x)] for one in (before, after)]
        return bool(after) and fixed[0] == fixed[1]  # no entries may mean that git cannot read it

    def _put_back(self, path: str, old: FileState | None, new: FileState | None) -> list[str]:
        name, where = os.path.basename(path), ""
        with opened_folder(self._host_prefix, os.path.dirname(path)) as folder:
            if new:
                where = f" The changed version is kept in {self._set_aside(path, folder)}."
            if old:
                create(name, folder, old)
        done = "was put back as it was" if old else "was removed"
        return [
            f"{path} changed while a command ran and {done}, because it decides what runs "
            f"outside the sandbox. Only the user can change it.{where}"
        ]

    def _set_aside(self, path: str, folder: int) -> str:
        """Move a changed file away and return where to. It may be worth having."""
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
