"""Reading what one name in an open folder holds now."""

import errno
import os
import stat
from collections.abc import Iterable

from redea.session.files import Change, Version, digest_of
from redea.workspace.contract import BadRecord, Blobs
from redea.workspace.paths import ABSENT, inside, split

MB = 1 << 20
LINK_MODE = 0o777


def lstat(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def is_recordable(info: os.stat_result) -> bool:
    return stat.S_IFMT(info.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def unkept(info: os.stat_result) -> Version:
    """Stands for bytes that were not read. It survives a rename."""
    digest = digest_of(b"unkept %d %d" % (info.st_size, info.st_mtime_ns))
    return Version("file", digest, info.st_mode & 0o777, kept=False)


def read(folder: int, name: str, info: os.stat_result, limit: int) -> tuple[Version, bytes]:
    """A file's set-id bits are left out, so that no record can make a set-id program."""
    if stat.S_ISDIR(info.st_mode):
        return Version("folder", "", stat.S_IMODE(info.st_mode)), b""
    try:
        if stat.S_ISLNK(info.st_mode):
            target = os.fsencode(os.readlink(name, dir_fd=folder))
            return Version("link", digest_of(target), LINK_MODE), target
        data = content(folder, name, limit) if stat.S_ISREG(info.st_mode) else None
    except OSError as error:
        # It is shut to us, or was swapped just now, which the next look will see.
        if error.errno not in (*ABSENT, errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENXIO):
            raise
        data = None
    if data is None:
        return unkept(info), b""
    return Version("file", digest_of(data), info.st_mode & 0o777), data


def content(folder: int, name: str, limit: int) -> bytes | None:
    """None unless it is a regular file within the limit."""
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
    above, name = split(path)
    try:
        with inside(root, above) as folder:
            info = lstat(folder, name)
            return read(folder, name, info, limit) if info else (None, b"")
    except OSError as error:
        if error.errno not in ABSENT:
            raise
        return None, b""


def has_bytes(version: Version | None) -> bool:
    return version is not None and version.kind != "folder" and version.kept


def is_folder(version: Version | None) -> bool:
    return version is not None and version.kind == "folder"


def restorable(change: Change) -> bool:
    """The store holds both sides, so it can be applied and undone."""
    return all(version is None or version.kept for version in (change.before, change.after))


def net(changes: Iterable[Change]) -> list[Change]:
    """One change a path, from its first `before` to its last `after`, in the order of paths."""
    found: dict[str, Change] = {}
    for change in changes:
        first = found.get(change.path)
        found[change.path] = Change(change.path, first.before, change.after) if first else change
    return [change for _, change in sorted(found.items()) if change.before != change.after]


async def stored(blobs: Blobs, path: str, version: Version) -> bytes:
    data = await blobs.blob(version.digest)
    if data is None:
        raise BadRecord(
            f"The recorded content of {path!r} is missing from the store or damaged. "
            "Run `redea doctor`, or choose another event."
        )
    return data
