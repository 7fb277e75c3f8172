"""Reads and writes below a root folder without ever following a symbolic link.

A sandboxed command can swap a folder for a link at any moment, to lead the host outside. So each
folder is opened from its parent's descriptor, and a file is named by an open folder and a name.
"""

import asyncio
import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from redea.session.changes import Version, digest_of
from redea.workspace.paths import split

MB = 1 << 20
LINK_MODE = 0o777
FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # a link in the way counts as nothing there
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_FICLONE = 0x40049409
_CLONE_NOOWNERCOPY = 2
_LOCKED = stat.UF_IMMUTABLE | stat.UF_APPEND | stat.SF_IMMUTABLE | stat.SF_APPEND
_SAMPLE_BYTES = 4096

T = TypeVar("T")
_libc = ctypes.CDLL(None, use_errno=True)
_CAN_CLONE_AS = hasattr(_libc, "fclonefileat")


def open_folder(root: str, folder: str, *, create: bool = False) -> int:
    """Return a descriptor for a folder below the root. The caller closes it."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for name in folder.split("/") if folder else ():
        try:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            inner = os.open(name, FOLDER_FLAGS, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


@contextlib.contextmanager
def opened_folder(root: str, folder: str, *, create: bool = False) -> Iterator[int]:
    descriptor = open_folder(root, folder, create=create)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def opened_file(folder: int, name: str) -> Iterator[int]:
    """Open a name for reading. It does not block if that turns out to be a named pipe."""
    descriptor = os.open(name, _FILE_FLAGS, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def unless_missing() -> Iterator[None]:
    """Leave the block quietly if a path that it uses is not there."""
    try:
        yield
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise


def lstat(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def is_recordable(info: os.stat_result) -> bool:
    return stat.S_IFMT(info.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def unkept_version(folder: int, name: str, info: os.stat_result, path: str) -> Version:
    """Return a version for a file that is not read whole.

    Its digest covers the path from the root, the size, the time of the last write, and both ends
    of the content. So a copy that keeps the time has the same version.
    """
    facts = b"unkept %d %d %s\0" % (info.st_size, info.st_mtime_ns, os.fsencode(path))
    if stat.S_ISREG(info.st_mode):
        with contextlib.suppress(OSError), opened_file(folder, name) as descriptor:
            for start in (0, max(0, info.st_size - _SAMPLE_BYTES)):
                facts += os.pread(descriptor, _SAMPLE_BYTES, start)
    return Version("file", digest_of(facts), info.st_mode & 0o777, kept=False)


def read_version(folder: int, path: str, info: os.stat_result, limit: int) -> tuple[Version, bytes]:
    """Return the version and the bytes at a path, whose folder is open.

    A file over `limit` bytes is not kept. A file's set-id bits are left out, so that no record can
    make a set-id program.
    """
    name = split(path)[1]
    if stat.S_ISDIR(info.st_mode):
        return Version("folder", "", stat.S_IMODE(info.st_mode)), b""
    try:
        if stat.S_ISLNK(info.st_mode):
            target = os.fsencode(os.readlink(name, dir_fd=folder))
            return Version("link", digest_of(target), LINK_MODE), target
        data = read_content(folder, name, limit) if stat.S_ISREG(info.st_mode) else None
    except OSError as error:
        # We may not read it, or it was swapped just now, which the next scan will see.
        if error.errno not in (*NOT_THERE, errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENXIO):
            raise
        data = None
    if data is None:
        return unkept_version(folder, name, info, path), b""
    return Version("file", digest_of(data), info.st_mode & 0o777), data


def read_rules(path: str) -> bytes:
    """Return an ignore or attributes file. It is empty if missing, huge or not a regular file."""
    with contextlib.suppress(OSError), opened_folder(os.path.dirname(path), "") as folder:
        return read_content(folder, os.path.basename(path), MB) or b""
    return b""


def read_content(folder: int, name: str, limit: int) -> bytes | None:
    """Return a file's bytes, or None unless it is a regular file within the limit."""
    with opened_file(folder, name) as descriptor:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode) or info.st_size > limit:
            return None
        data = os.read(descriptor, info.st_size + 1)  # one read does, unless the size has changed
        while len(data) != info.st_size and len(data) <= limit:
            if not (more := os.read(descriptor, MB)):
                break
            data += more
        return data if len(data) <= limit else None


def read_path(root: str, path: str, limit: int) -> tuple[Version | None, bytes]:
    """Return the version and the bytes at a path below the root. None means nothing is there.

    With a limit of -1 no file is read whole, and each has its unkept version.
    """
    above, name = split(path)
    with unless_missing(), opened_folder(root, above) as folder:
        if info := lstat(folder, name):
            return read_version(folder, path, info, limit)
    return None, b""


async def run_in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Run `work` in a thread. If cancelled, wait for it, so that nothing goes on writing."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(future)
    finally:
        if not future.done():
            await asyncio.wait([future])


def each_in_folder(root: str, paths: Iterable[str]) -> Iterator[tuple[str, int, str]]:
    """Yield each path with its open folder and its name. Skip those whose folder is gone."""
    for path in paths:
        above, name = split(path)
        with unless_missing(), opened_folder(root, above) as folder:
            yield path, folder, name


def write(folder: int, name: str, version: Version, data: bytes, *, sync: bool) -> None:
    """Create a file, link or folder, which must not exist yet. A folder's mode is set later."""
    if version.kind == "folder":
        os.mkdir(name, 0o700, dir_fd=folder)
    elif version.kind == "link":
        os.symlink(data, name, dir_fd=folder)
    else:
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            os.fchmod(descriptor, version.mode)
            if sync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def duplicate(source: int, name: str, target: int, new: str, *, link: bool, copy: bool) -> bool:
    """Give a file's content and times to a new private file, in the cheapest way that works.

    It tries a reflink, then a hard link if `link`, then a copy if `copy`. Returns False, leaving
    nothing behind, if there is no way.
    """
    if copy_file(source, name, target, new, 0o600, only_clone=True):
        return True
    if link:
        with contextlib.suppress(OSError):  # another file system, or another user's file
            os.link(name, new, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
            return True
    return copy and copy_file(source, name, target, new, 0o600, sync=True)


def copy_file(
    source: int,
    name: str,
    target: int,
    new: str,
    mode: int | None = None,
    *,
    only_clone: bool = False,
    sync: bool = False,
) -> bool:
    """Copy a file and its times between open folders, as a reflink (a clone) where there are those.

    The new file must not exist, and by default gets the old one's mode. Returns False, leaving
    nothing behind, if the old one is not a regular file, or with `only_clone` cannot be cloned.
    """
    with opened_file(source, name) as old:
        if not stat.S_ISREG((info := os.fstat(old)).st_mode):
            return False
        mode = info.st_mode & 0o777 if mode is None else mode
        if _clone_as(old, target, new, mode):
            return True
        is_whole = False
        made = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target)
        try:
            if not _clone(old, made):
                if only_clone:
                    return False
                with open(old, "rb", closefd=False) as one, open(made, "wb", closefd=False) as two:
                    shutil.copyfileobj(one, two)
            os.fchmod(made, mode)
            os.utime(made, ns=(info.st_atime_ns, info.st_mtime_ns))
            if sync:
                os.fsync(made)
            is_whole = True
        finally:
            os.close(made)
            if not is_whole:
                os.unlink(new, dir_fd=target)
    return True


def _clone(source: int, target: int) -> bool:
    """Make an open file share another's blocks. Returns False if the file system cannot."""
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and fcntl.ioctl(target, _FICLONE, source) == 0
    return False


def _clone_as(source: int, folder: int, name: str, mode: int) -> bool:
    """Create a file with an open one's blocks and times, as macOS does. False if it cannot."""
    # A clone of a locked file would be locked too, and so could not be removed.
    if not _CAN_CLONE_AS or getattr(os.fstat(source), "st_flags", 0) & _LOCKED:
        return False
    try:
        call_libc("fclonefileat", source, folder, os.fsencode(name), _CLONE_NOOWNERCOPY)
    except OSError:
        return False
    chmod(folder, name, mode)
    return True


def set_owner(folder: int, name: str, owner: os.stat_result) -> None:
    """As root, set a file's owner, so as not to leave files that the user cannot edit."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


def chmod(folder: int, name: str, mode: int) -> None:
    """Set the mode of a file or a folder. Raises OSError for a link."""
    try:
        os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    except (NotImplementedError, ValueError):  # a link, or a C library without this option
        with opened_file(folder, name) as descriptor:
            os.fchmod(descriptor, mode)


def empty_folder(root: str) -> None:
    """Remove everything below a folder of our own, whatever its permissions or depth."""
    pending = [""]
    while pending:
        with opened_folder(root, pending[-1]) as folder, os.scandir(folder) as listing:
            inner = []
            for entry in list(listing):
                if not entry.is_dir(follow_symlinks=False):
                    os.unlink(entry.name, dir_fd=folder)
                    continue
                try:
                    os.rmdir(entry.name, dir_fd=folder)
                except OSError as error:
                    if error.errno != errno.ENOTEMPTY:
                        raise
                    chmod(folder, entry.name, 0o700)
                    inner.append(os.path.join(pending[-1], entry.name))
        if inner:
            pending += inner
        else:
            pending.pop()


def sync_all(root: str) -> None:
    """Flush the file system that holds the root to disk."""
    if sys.platform != "linux":
        os.sync()
        return
    with opened_folder(root, "") as folder:
        call_libc("syncfs", folder)


def remove_folder(folder: Path) -> None:
    if folder.exists():
        empty_folder(str(folder))
        folder.rmdir()


def call_libc(name: str, *arguments: object) -> int:
    """Call a C function that Python does not wrap. Raises OSError if it fails."""
    result: int = getattr(_libc, name)(*arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
