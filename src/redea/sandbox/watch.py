"""Checking protected files after each command, where no mount can keep them from changing.

That is all of them under Landlock. With namespaces it is links, and the files that do not exist
yet: a mount needs something to be mounted on, and that would be litter in the user's tree.
The host does this, since a command may have ended the stub.
"""

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Iterator

from msgspec import Struct

from redea.sandbox import git
from redea.sandbox.layout import Layout
from redea.sandbox.survey import listing

LARGEST = 16 << 20
TICK = 50_000_000  # nanoseconds within which two changes may get the same time
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Node(Struct, frozen=True):
    mode: int
    content: bytes  # a file's bytes or a link's target


Image = dict[str, Node]


class Watch:
    def __init__(self, layout: Layout, kept: str) -> None:
        self._layout, self._kept, self._top = layout, kept, layout.top
        self._new = {path for path in layout.protected if not os.path.lexists(self._top + path)}
        self._paths = [
            path
            for path in layout.protected
            if layout.tier != "namespaces" or path in self._new or os.path.islink(self._top + path)
        ]
        self._folders = [
            folder
            for folder in layout.pinned
            if any(path.startswith(folder + "/") for path in self._paths)
        ]
        self._running = 0
        self._stamps: object = None
        self._image: Image = {}

    def enter(self) -> None:
        """A command starts. What changed while none ran was the user's doing, and stands."""
        if not self._running and self._stamp() != self._stamps:
            self._accept()
        self._running += 1

    def check(self, *, leaving: bool) -> list[str]:
        """Put back what changed, and say so. `leaving` tells that a command's tree has ended."""
        if not self._running:
            return []
        self._running -= leaving
        if self._stamp() == self._stamps:
            return []
        notes = self._mend_below("")
        self._accept()
        return notes if len(notes) < 10 else [*notes[:9], "Other protected files were put back."]

    def leave_all(self) -> list[str]:
        self._running = min(self._running, 1)
        return self.check(leaving=True)

    def _accept(self) -> None:
        """What a folder held is remembered while it is away, in case it comes back changed."""
        away = tuple(
            f"{folder}/" for folder in self._folders if not os.path.lexists(self._top + folder)
        )
        kept = {path: node for path, node in self._image.items() if path.startswith(away)}
        self._stamps, self._image = self._stamp(), {**kept, **self._take()}

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        pending = [*self._paths, *self._folders]
        while pending:
            path = pending.pop()
            try:
                info = os.lstat(self._top + path)
            except OSError:
                continue
            yield path, info
            if stat.S_ISDIR(info.st_mode) and path not in self._folders:
                inside = (f"{path}/{name}" for name in listing(self._top + path))
                pending += (path for path in inside if self._matters(path))

    def _matters(self, path: str) -> bool:
        """Git never runs its samples, and redea's store may be here and changes all the time."""
        return not path.endswith(".sample") and path not in self._layout.private

    def _stamp(self) -> object:
        recent = time.time_ns() - TICK
        return [
            (path, info.st_mode)
            if stat.S_ISDIR(info.st_mode)
            else (path, info.st_ino, info.st_ctime_ns if info.st_ctime_ns < recent else object())
            for path, info in self._walk()
        ]

    def _take(self) -> Image:
        return {path: node for path, _ in self._walk() if (node := read(self._top + path))}

    def _mend_below(self, folder: str) -> list[str]:
        notes = []
        paths = {path for path, _ in self._walk()} | self._image.keys()
        for path in sorted(path for path in paths if path.startswith(f"{folder}/")):
            try:
                notes += self._mend(path)
            except (OSError, NotImplementedError) as error:
                if os.path.isdir(self._top + os.path.dirname(path)):
                    notes.append(f"{path} is protected, and could not be put back: {error}.")
        return notes

    def _mend(self, path: str) -> list[str]:
        old, new = self._image.get(path), read(self._top + path)
        if old == new:
            return []
        plain = path in self._folders  # it may come and go, but not lead elsewhere or be shut
        if new and stat.S_ISDIR(new.mode):
            if plain or (stat.S_ISDIR(old.mode) if old else path.endswith("/hooks")):
                return self._reopen(path, new)
        elif new and stat.S_ISREG(new.mode) and re.search(r"/\.git/(.+/)?config$", path):
            old = self._vetted(old, new) if path in self._new else self._tracked(old, new)
        if old == new or (plain and not new):
            return []
        return self._restore(path, None if plain else old, new)

    def _reopen(self, path: str, folder: Node) -> list[str]:
        """A folder that cannot be listed would keep its changes from us, and not from git."""
        if folder.mode & 0o700 == 0o700:
            return []
        with opened(self._top, os.path.dirname(path)) as above:
            os.chmod(
                os.path.basename(path), folder.mode | 0o700, dir_fd=above, follow_symlinks=False
            )
        return self._mend_below(path)

    def _vetted(self, old: Node | None, new: Node) -> Node:
        """A repository that a command made keeps the settings that cannot run anything."""
        environ = self._layout.git_environ
        before = git.parse(old.content, environ) if old else []
        entries = git.parse(new.content, environ)
        safe = [entry for entry in entries if git.harmless(*entry) or entry in before]
        return new if entries and safe == entries else Node(new.mode, git.render(safe))

    def _tracked(self, old: Node | None, new: Node) -> Node | None:
        """Which branch follows which may change, as with the user's `git push -u` during a job."""
        if not old:
            return None
        before, after = (git.parse(node.content, self._layout.git_environ) for node in (old, new))
        same = [entry for entry in before if not git.tracking(*entry)] == [
            entry for entry in after if not git.tracking(*entry)
        ]
        return new if same and after and before != after else old

    def _restore(self, path: str, old: Node | None, new: Node | None) -> list[str]:
        name, where = os.path.basename(path), ""
        with opened(self._top, os.path.dirname(path)) as folder:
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
        """It may be the user's own edit, made at the wrong moment, so it is never just deleted."""
        import shutil
        import tempfile

        os.makedirs(self._kept, mode=0o700, exist_ok=True)
        name = os.path.basename(path)
        target = f"{tempfile.mkdtemp(prefix=time.strftime('%F-'), dir=self._kept)}/{name}"
        try:
            os.rename(name, target, src_dir_fd=folder)
        except OSError:  # another file system, or a folder that was made read-only
            aside = f".redea-{os.urandom(6).hex()}.tmp"
            os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
            beside = f"{self._top}{os.path.dirname(path)}/{aside}"
            try:
                shutil.move(beside, target)
            except OSError:
                return beside
        return target


def read(path: str) -> Node | None:
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if stat.S_ISLNK(mode):
            return Node(mode, os.fsencode(os.readlink(path)))
        if stat.S_ISREG(mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return Node(mode, file.read(LARGEST) or b"")
    return Node(mode, b"")


@contextlib.contextmanager
def opened(top: str, path: str) -> Iterator[int]:
    """Follows no link, since a command could lead the host to write outside through one."""
    folder = os.open(f"{top}/.", FOLDER)
    try:
        for name in filter(None, path.split("/")):
            inner = os.open(name, FOLDER | getattr(os, "O_PATH", 0), dir_fd=folder)
            os.close(folder)
            folder = inner
        if not os.access(".", os.W_OK, dir_fd=folder):
            os.chmod(".", os.fstat(folder).st_mode | 0o700, dir_fd=folder)
        yield folder
    finally:
        os.close(folder)


def create(name: str, folder: int, node: Node) -> None:
    if stat.S_ISDIR(node.mode):
        os.mkdir(name, stat.S_IMODE(node.mode), dir_fd=folder)
    elif stat.S_ISLNK(node.mode):
        os.symlink(node.content, name, dir_fd=folder)
    elif len(node.content) >= LARGEST:
        raise OSError(errno.EFBIG, "it was too large to keep a copy of")
    else:
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
            file.write(node.content)
            os.fchmod(file.fileno(), stat.S_IMODE(node.mode))
