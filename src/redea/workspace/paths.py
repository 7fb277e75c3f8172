"""Relative paths below a workspace's root, and how the log spells them.

A file name can hold any bytes, but the log holds only valid Unicode. So the log spells each byte
that is not UTF-8 as a NUL and two hex digits, which no real name contains. The root itself is "".
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from redea.workspace.contract import BadRecord

_INVISIBLE = "[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]"  # HFS+ ignores these in names
_SURROGATE = "[\udc80-\udcff]"
_ESCAPE = b"\0([89a-f][0-9a-f])"


def system_spelling(path: str) -> str:
    """Respell a path from the sandbox, which uses UTF-8 in any locale, for this process."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))
    return path


def encode_path(path: str) -> str:
    """Return the log's spelling of a path."""
    if path.isascii():
        return path
    text = os.fsencode(system_spelling(path)).decode(errors="surrogateescape")
    return re.sub(_SURROGATE, lambda match: f"\0{ord(match[0]) & 0xFF:02x}", text)


def decode_path(path: str) -> str:
    """Undo `encode_path`, for a path that this process encoded and so can trust."""
    if path.isascii() and "\0" not in path:
        return path
    return os.fsdecode(re.sub(_ESCAPE, lambda match: bytes([int(match[1], 16)]), path.encode()))


def checked_path(path: str) -> str:
    """Decode a path from a record. Raises BadRecord if it leaves the root or enters .git."""
    with contextlib.suppress(UnicodeError):
        found = decode_path(path)
        if (
            "\0" not in found
            and encode_path(found) == path
            and all(map(_is_allowed_name, found.split("/")))
        ):
            return found
    raise BadRecord(f"The record names {path[:200]!r}, which is not a path that redea restores.")


def _is_allowed_name(name: str) -> bool:
    return name not in ("", ".", "..") and not is_git(name)


def is_git(name: str) -> bool:
    """Return whether a name is `.git`, or one that some file systems take for it."""
    return (name if name.isascii() else re.sub(_INVISIBLE, "", name)).lower() == ".git"


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def split(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, name


def way_to(path: str) -> list[str]:
    """Return the folders above a path, outermost first and without the root, and then the path."""
    return [*reversed([*parents(path)]), path]


def is_within(path: str, tops: Iterable[str]) -> bool:
    """Return whether a path is at or below one of `tops`, in which "." stands for the root."""
    return any(top == "." or f"{path}/".startswith(f"{top.rstrip('/')}/") for top in tops)


def parents(path: str) -> Iterator[str]:
    """Yield the folders above a path, innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path
