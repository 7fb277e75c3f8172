"""Reports which paths may have changed, so that a scan need not visit the whole tree."""

import contextlib
import errno
import os
import struct
import sys
from typing import Protocol

from redea.mounts import is_shared
from redea.workspace import disk
from redea.workspace.disk import NOT_THERE
from redea.workspace.paths import join, split
from redea.workspace.recording.fsevents import FSEventsWatcher

# Modify, attrib, close-write, both moves, create, delete, delete-self and move-self. A write
# through a mapping raises nothing itself, but close-write follows when the mapping ends.
_CHANGES = 0xFCE
_MOVED_OR_GONE, _UNMOUNT, _OVERFLOW, _ENDED = 0xC00, 0x2000, 0x4000, 0x8000
_DONT_FOLLOW, _EXCLUDE_UNLINKED = 0x02000000, 0x04000000
_EVENT = struct.Struct("iIII")
_READ_BYTES = 1 << 16


class Watcher(Protocol):
    """Collects the paths that are touched in the folders that it is told to watch."""

    def folder(self, path: str, descriptor: int) -> None:
        """Watch the names in an open folder."""

    def file(self, path: str, folder: int) -> bool:
        """Watch a file that has hard links. Returns True if none of its names was known."""

    def watches(self, path: str, above: int) -> bool:
        """Return whether the folder at a path is the very one that is watched under that name."""

    def forget(self, path: str) -> None: ...

    def drain(self) -> set[str] | None:
        """Return the paths touched since the last call, or None if any may have been."""

    def close(self) -> None: ...


def open_watcher(root: str | None = None) -> Watcher:
    """Return this system's watcher. That of macOS needs a `root` that holds all the folders."""
    if sys.platform == "linux":
        return InotifyWatcher()
    # Network disks are mounted in /Volumes, and raise no events for other machines' changes.
    if sys.platform == "darwin" and root and not os.path.realpath(root).startswith("/Volumes/"):
        return FSEventsWatcher(root)
    return NullWatcher()


class NullWatcher:
    """Watches nothing, so every scan visits the whole tree."""

    def folder(self, path: str, descriptor: int) -> None:
        pass

    def file(self, path: str, folder: int) -> bool:
        return False

    def watches(self, path: str, above: int) -> bool:
        return False

    def forget(self, path: str) -> None:
        pass

    def drain(self) -> None:
        return None

    def close(self) -> None:
        pass


class InotifyWatcher:
    """Uses Linux's inotify.

    Once a watch is refused, it acts as a `NullWatcher`. So it does once it meets a file system that
    other machines share, since this kernel does not see their changes.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._folders: dict[int, str] = {}  # by the number of their watch
        self._numbers: dict[str, int] = {}
        self._files: dict[int, tuple[str, ...]] = {}
        self._devices: set[int] = set()
        with contextlib.suppress(OSError):
            if os.path.isdir("/proc/self/fd"):
                self._descriptor = disk.call_libc("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)

    def folder(self, path: str, descriptor: int) -> None:
        if (device := os.fstat(descriptor).st_dev) not in self._devices:
            self._devices.add(device)
            if is_shared(device):
                self.close()
        number = self._add(f"/proc/self/fd/{descriptor}", 0)
        if number is not None:
            if self._numbers.get(path) != number:
                self.forget(path)
            self._folders[number], self._numbers[path] = path, number

    def file(self, path: str, folder: int) -> bool:
        number = self._add(f"/proc/self/fd/{folder}/{split(path)[1]}", _DONT_FOLLOW)
        if number is None:
            return False
        known = self._files.get(number, ())
        if path not in known:
            self._files[number] = (*known, path)
        return not known

    def watches(self, path: str, above: int) -> bool:
        number = self._add(f"/proc/self/fd/{above}/{split(path)[1]}", _DONT_FOLLOW)
        return (
            number is not None
            and self._numbers.get(path) == number
            and self._folders.get(number) == path
        )

    def forget(self, path: str) -> None:
        number = self._numbers.pop(path, None)
        if number is not None and self._folders.get(number) == path:  # or else it has moved
            del self._folders[number]
            with contextlib.suppress(OSError):
                disk.call_libc("inotify_rm_watch", self._descriptor, number)

    def _add(self, path: str, flags: int) -> int | None:
        if self._descriptor is not None:
            mask = _CHANGES | _EXCLUDE_UNLINKED | flags
            try:
                return disk.call_libc(
                    "inotify_add_watch", self._descriptor, os.fsencode(path), mask
                )
            except OSError as error:
                if error.errno not in (*NOT_THERE, errno.EACCES):
                    self.close()
        return None

    def drain(self) -> set[str] | None:
        if self._descriptor is None:
            return None
        paths: set[str] = set()
        lost = False
        while data := self._read(self._descriptor):
            offset = 0
            while offset < len(data):
                number, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                folder = self._folders.get(number)
                if mask & (_OVERFLOW | _UNMOUNT) or (folder == "" and mask & _MOVED_OR_GONE):
                    lost = True
                elif folder is not None and length:
                    name = data[offset - length : offset].rstrip(b"\0")
                    paths.add(join(folder, os.fsdecode(name)))
                else:
                    paths.update(self._files.get(number, ()))
                if mask & _ENDED:
                    self._files.pop(number, None)
            if len(data) < _READ_BYTES // 2:  # it ran dry, and a busy writer must not keep us here
                break
        return None if lost else paths

    @staticmethod
    def _read(descriptor: int) -> bytes:
        try:
            return os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._folders, self._numbers, self._files = None, {}, {}, {}
