"""The file operations. The kernel enforces the zones, but checking first gives better errors."""

from __future__ import annotations

import errno
import os
import stat
import sys

from redea.sandbox.stub import zones
from redea.sandbox.stub.wire import Failure

if sys.platform == "darwin":
    from redea.sandbox.stub import darwin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

BLOCK_SIZE = 1 << 20
LARGE_FILE = 4 << 20  # work on a larger file is left to a worker
MAX_NAMES = 1000


def look(zone_map: dict[str, str], path: str, limit: int) -> dict[str, Any]:
    """Return the fields of a `PathInfo`."""
    real = readable(zone_map, path)
    try:
        info = os.stat(real)
    except (FileNotFoundError, NotADirectoryError):
        return {"path": real, "kind": "missing"}
    if stat.S_ISDIR(info.st_mode):
        with os.scandir(real) as entries:
            found = sorted(entries, key=lambda entry: entry.name)[:MAX_NAMES]
        names = [f"{entry.name}/" if os.path.isdir(entry) else entry.name for entry in found]
        return {"path": real, "kind": "folder", "names": names}
    if not stat.S_ISREG(info.st_mode):
        return {"path": real, "kind": "other"}
    with open_file(real) as file:
        if info.st_size <= limit and len(data := file.read(limit + 1)) <= limit:
            return {"path": real, "kind": "file", "size": len(data), "data": data}
        file.seek(0)
        return {"path": real, "kind": "file", "digest": digest(file), "size": file.tell()}


def lines(zone_map: dict[str, str], path: str, first: int, limit: int) -> bytes:
    """Return up to `limit` bytes from the start of line `first`, counting from 1."""
    with open_file(readable(zone_map, path)) as file:
        skip = first - 1
        while skip > 0 and (block := file.read(BLOCK_SIZE)):
            count = block.count(b"\n")
            if count >= skip:
                file.seek(-len(block.split(b"\n", skip)[-1]), os.SEEK_CUR)
            skip -= count
        return file.read(limit)


def write(zone_map: dict[str, str], path: str, data: bytes, expect: str | None) -> None:
    real = writable(zone_map, path)
    old = check_expected(real, expect)
    if old and not os.access(real, os.W_OK):
        raise Failure("file", real, "its permissions do not allow writing")
    if old and old.st_nlink > 1 and is_protected(zone_map, old):
        raise Failure("file", real, "it is another name of a protected file")
    made = make_folders(os.path.dirname(real))
    try:
        # Replacing the file would break its hard links.
        if (old and old.st_nlink > 1) or not replace(real, data, old):
            overwrite(real, data)
    except BaseException:
        for folder in reversed(made):
            os.rmdir(folder)
        raise
    for changed in (*made, real):
        sync_folder(os.path.dirname(changed))


def remove(zone_map: dict[str, str], path: str, expect: str) -> None:
    real = writable(zone_map, path)
    check_expected(real, expect)
    os.unlink(real)
    sync_folder(os.path.dirname(real))


def resolve(path: str) -> str:
    if not path.startswith("/"):
        raise Failure("file", path, "not an absolute path")
    real = os.path.realpath(path)
    if sys.platform == "darwin":  # or `.ENV` would pass the rules for `.env`
        real = darwin.as_on_disk(real)
    if real.encode(errors="replace").decode() != real:
        raise Failure("file", real, "the name is not valid UTF-8; use a shell command for it")
    return real


def readable(zone_map: dict[str, str], path: str) -> str:
    """Return a path's real name, or fail if its zone may not be read."""
    real = resolve(path)
    zone = zones.zone(zone_map, real)
    if zone in (zones.HIDDEN, zones.OUTSIDE) or (zone == zones.HOME and not os.path.exists(real)):
        raise Failure("unreadable", real, "")
    return real


def writable(zone_map: dict[str, str], path: str) -> str:
    """Return a path's real name, or fail if its zone may not be written."""
    real = resolve(path)
    zone, folder = zones.zone(zone_map, real), zones.parent(real)
    while zone == zones.TEMPORARY and not os.path.exists(folder):
        folder = zones.parent(folder)
    if zone != zones.WRITE and not (zone == zones.TEMPORARY and os.access(folder, os.W_OK)):
        raise Failure("unwritable", real, "")
    return real


def is_large(path: str) -> bool:
    try:
        return os.stat(path).st_size > LARGE_FILE
    except (OSError, ValueError):
        return False


def open_file(path: str) -> BinaryIO:
    """Open a regular file for reading. This never waits, as opening a named pipe would."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise Failure("file", path, "not a regular file")
    return open(fd, "rb")


def digest(file: BinaryIO) -> str:
    """Return the SHA-256 of the rest of a file."""
    # `hashlib` is faster, but loads OpenSSL's 4 MB, which only a worker may spend.
    light = "_sha2" if sys.version_info >= (3, 12) else "_sha256"
    try:
        module = __import__("hashlib" if os.fstat(file.fileno()).st_size > LARGE_FILE else light)
    except ImportError:
        module = __import__("hashlib")
    state = module.sha256()
    while block := file.read(BLOCK_SIZE):
        state.update(block)
    return str(state.hexdigest())


def check_expected(path: str, expect: str | None) -> os.stat_result | None:
    """Fail unless the file's digest is `expect`. Returns its status, or None if it is new."""
    try:
        with open_file(path) as file:
            if expect is None:
                raise Failure("changed", path, "it already exists")
            if digest(file) != expect:
                raise Failure("changed", path, "it has changed since it was read")
            return os.fstat(file.fileno())
    except FileNotFoundError:
        if expect is not None:
            raise Failure("changed", path, "it has been deleted since it was read") from None
        return None


def is_protected(zone_map: dict[str, str], info: os.stat_result) -> bool:
    """Return whether a file is a hard link to a protected one."""
    paths = [path for path, zone in zone_map.items() if zone == zones.PROTECTED]
    paths += [
        f"{top}/{name}" for path in paths for top, _, names in os.walk(path) for name in names
    ]
    return any(os.path.samestat(info, os.stat(path)) for path in paths if os.path.exists(path))


def make_folders(folder: str) -> list[str]:
    """Create a folder and its parents, and return those that were missing."""
    if os.path.isdir(folder):
        return []
    made = make_folders(os.path.dirname(folder))
    os.mkdir(folder)
    return [*made, folder]


def replace(path: str, data: bytes, old: os.stat_result | None) -> bool:
    """Swap in a complete copy. Returns False if a copy cannot stand in for the old file."""
    draft = f"{os.path.dirname(path)}/.redea-{os.urandom(6).hex()}.tmp"
    try:
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            if old:
                copy_metadata(fd, path, old)
            os.fsync(fd)
        if version(old) != version(os.stat(path) if os.path.lexists(path) else None):
            raise Failure("changed", path, "it changed while it was being written")
        os.replace(draft, path)
    except OSError as error:
        if old and error.errno in (errno.EPERM, errno.EACCES, errno.EINVAL, errno.EBUSY):
            return False
        raise
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)
    return True


def version(info: os.stat_result | None) -> object:
    """Return a value that changes when a file is replaced or written."""
    return info and (info.st_ino, info.st_size, info.st_mtime_ns)


def copy_metadata(fd: int, path: str, old: os.stat_result) -> None:
    """Give an open file the owner, attributes and mode of the one at `path`."""
    new = os.fstat(fd)
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        os.fchown(fd, old.st_uid, old.st_gid)
    try:
        names = os.listxattr(path) if sys.platform == "linux" else []
    except OSError:
        names = []
    for name in names:
        if not name.startswith("security."):
            os.setxattr(fd, name, os.getxattr(path, name))
    os.fchmod(fd, stat.S_IMODE(old.st_mode))


def overwrite(path: str, data: bytes) -> None:
    """Write in place, the growth first, so that a full disk leaves the old bytes."""
    with open(path, "r+b", buffering=0) as file:
        fd, size = file.fileno(), file.seek(0, os.SEEK_END)
        try:
            write_at(fd, data[size:], size)
        except OSError:
            file.truncate(size)
            raise
        write_at(fd, data[:size], 0)
        file.truncate(len(data))
        os.fsync(fd)


def write_at(fd: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], offset + done)


def sync_folder(folder: str) -> None:
    try:
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError:  # some file systems cannot, and the change has been made
        return
