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
        with contextlib.suppress(OSError), _opened_file(folder, name) as descriptor:
            for start in (0, max(0, info.st_size - _SAMPLE_BYTES)):
                facts += os.pread(descriptor, _SAMPLE_BYTES, start)
    return Version("file", digest_of(facts), info.st_mode & 0o777, kept=False)


@contextlib.contextmanager
def _opened_file(folder: int, name: str) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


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
    """Return a file of git's rules, such as attributes, or nothing if it is no such file."""
    with contextlib.suppress(OSError), opened_folder(os.path.dirname(path), "") as folder:
        return read_content(folder, os.path.basename(path), MB) or b""
    return b""


def read_content(folder: int, name: str, limit: int) -> bytes | None:
    """Return a file's bytes, or None unless it is a regular file within the limit."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode) or info.st_size > limit:
            return None
        data = os.read(descriptor, info.st_size + 1)
        while len(data) != info.st_size and len(data) <= limit:
            if not (more := os.read(descriptor, MB)):
                break
            data += more
        return data if len(data) <= limit else None
    finally:
        os.close(descriptor)


def read_path(root: str, path: str, limit: int) -> tuple[Version | None, bytes]:
    """Return the version and the bytes at a path below the root. None means nothing is there."""
    above, name = split(path)
    try:
        with opened_folder(root, above) as folder:
            info = lstat(folder, name)
            return read_version(folder, path, info, limit) if info else (None, b"")
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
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
        try:
            folder = open_folder(root, above)
        except OSError as error:
            if error.errno not in NOT_THERE:
                raise
            continue
        try:
            yield path, folder, name
        finally:
            os.close(folder)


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
    """Give a file's content and times to a new file, between open folders.

    That is done by a reflink, or else as far as is allowed by a hard link or a copy. Returns False,
    leaving nothing behind, if there is no way.
    """
    if _copy_file(source, name, target, new, clone):
        return True
    if link:
        with contextlib.suppress(OSError):  # another file system, or another user's file
            os.link(name, new, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
            return True
    return copy and _copy_file(source, name, target, new, _copy_bytes)


def clone(source: int, target: int) -> bool:
    """Make an open file share another's blocks. Returns False if the file system cannot."""
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and fcntl.ioctl(target, _FICLONE, source) == 0
    return False


def clone_as(source: int, folder: int, name: str, mode: int) -> bool:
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


def _copy_bytes(source: int, target: int) -> bool:
    with open(source, "rb", closefd=False) as old, open(target, "wb", closefd=False) as new:
        shutil.copyfileobj(old, new, MB)
    os.fsync(target)
    return True


def _copy_file(
    source: int, name: str, target: int, new: str, fill: Callable[[int, int], bool]
) -> bool:
    with _opened_file(source, name) as old:
        if not stat.S_ISREG((info := os.fstat(old)).st_mode):
            return False
        if clone_as(old, target, new, 0o600):
            return True
        filled = False
        made = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target)
        try:
            if filled := fill(old, made):
                os.utime(made, ns=(info.st_atime_ns, info.st_mtime_ns))
            return filled
        finally:
            os.close(made)
            if not filled:
                os.unlink(new, dir_fd=target)


def set_owner(folder: int, name: str, owner: os.stat_result) -> None:
    """As root, set a file's owner, so as not to leave files that the user cannot edit."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


def chmod(folder: int, name: str, mode: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    except (NotImplementedError, ValueError):  # a link, or a C library without this option
        descriptor = os.open(name, FOLDER_FLAGS, dir_fd=folder)
        try:
            os.fchmod(descriptor, mode)
        finally:
            os.close(descriptor)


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
