"""Versions of files and changes to them, as events record them."""

import hashlib
from typing import Literal

from msgspec import Struct


class Version(Struct, frozen=True, array_like=True):
    kind: Literal["file", "link", "folder"]
    digest: str  # SHA-256 of a file's bytes or of a link's target; empty for a folder
    mode: int
    kept: bool = True  # the store holds the bytes; if not, `digest` only tells versions apart


class Change(Struct, frozen=True):
    """One path before and after. A rename is a removal and a creation with the same digest."""

    path: str  # relative, with slashes; a byte that is not UTF-8 is NUL and two hex digits
    before: Version | None
    after: Version | None


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
