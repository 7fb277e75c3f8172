"""Paths below a root: their spelling in the log, and reaching them without following a link."""

import contextlib
import os
import re
from collections.abc import Iterator

from redea.workspace.contract import BadRecord

_INVISIBLE = "[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]"  # to HFS+
_SURROGATE = "[\udc80-\udcff]"
_ESCAPE = b"\0([89a-f][0-9a-f])"


def system_spelling(path: str) -> str:
    """The system's spelling of a path from the sandbox, which uses UTF-8 in any locale."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))
    return path


def encode_path(path: str) -> str:
    """The log's spelling of a path from the system."""
    if path.isascii():
        return path
    text = os.fsencode(system_spelling(path)).decode(errors="surrogateescape")
    return re.sub(_SURROGATE, lambda match: f"\0{ord(match[0]) & 0xFF:02x}", text)


def decode_path(path: str) -> str:
    """The system's spelling of a path that this process logged."""
    if path.isascii() and "\0" not in path:
        return path
    return os.fsdecode(re.sub(_ESCAPE, lambda match: bytes([int(match[1], 16)]), path.encode()))


def checked_path(path: str) -> str:
    """The system's spelling of a logged path, which must stay below the root and out of git."""
    with contextlib.suppress(UnicodeError):
        found = decode_path(path)
        if (
            "\0" not in found
            and encode_path(found) == path
            and all(map(_is_name, found.split("/")))
        ):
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
