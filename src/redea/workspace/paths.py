"""Paths below a root: their spelling in the log, and reaching them without following a link."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from redea.workspace.contract import BadRecord

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # a link in the way counts as nothing there

_INVISIBLE = "[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]"  # to HFS+
_SURROGATE = "[\udc80-\udcff]"
_ESCAPE = b"\0([89a-f][0-9a-f])"


def spelled(path: str) -> str:
    """The system's spelling of a path from the sandbox, which uses UTF-8 in any locale."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))
    return path


def logged(path: str) -> str:
    """The log's spelling of a path from the system."""
    if path.isascii():
        return path
    text = os.fsencode(spelled(path)).decode(errors="surrogateescape")
    return re.sub(_SURROGATE, lambda match: f"\0{ord(match[0]) & 0xFF:02x}", text)


def unescaped(path: str) -> str:
    """The system's spelling of a path that this process logged."""
    if path.isascii() and "\0" not in path:
        return path
    return os.fsdecode(re.sub(_ESCAPE, lambda match: bytes([int(match[1], 16)]), path.encode()))


def native(path: str) -> str:
    """The system's spelling of a logged path, which must stay below the root and out of git."""
    with contextlib.suppress(UnicodeError):
        found = unescaped(path)
        if "\0" not in found and logged(found) == path and all(map(_is_name, found.split("/"))):
            return found
    raise BadRecord(f"The record names {path[:200]!r}, which is not a path that redea restores.")


def _is_name(name: str) -> bool:
    return name not in ("", ".", "..") and not is_git(name)


def is_git(name: str) -> bool:
    """Also the names that some file systems take for `.git`."""
    return (name if name.isascii() else re.sub(_INVISIBLE, "", name)).lower() == ".git"


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def split(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, name


def parents(path: str) -> Iterator[str]:
    """Innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def open_folder(root: str, folder: str, *, create: bool = False) -> int:
    """Each step starts from the last one's descriptor, so no swap can lead it astray."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for name in folder.split("/") if folder else ():
        try:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            inner = os.open(name, FOLDER, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


@contextlib.contextmanager
def inside(root: str, folder: str, *, create: bool = False) -> Iterator[int]:
    descriptor = open_folder(root, folder, create=create)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
