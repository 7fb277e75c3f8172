"""Classifies and numbers the lines of a unified diff. Every client reads patches through this."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

# A patch that shows marks in place of secrets says "redacted" here, so that git refuses it.
_HUNK_HEADER = re.compile(
    r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))?(?: redacted)? @@"
)

Span = tuple[str, str]  # a style, which may be empty, and its text
Kind = Literal["added", "removed", "same", "meta"]
_KINDS: dict[str, Kind] = {"+": "added", "-": "removed", " ": "same"}


class DiffLine(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    spans: list[Span]
    old: int | None = None  # its number before
    new: int | None = None

    @property
    def text(self) -> str:
        """The line, without the mark that gives its kind."""
        return "".join(piece for _, piece in self.spans)


def is_hunk_header(line: str) -> bool:
    return bool(_HUNK_HEADER.match(line))


def patch_lines(text: str) -> list[DiffLine]:
    """The lines of a text that may hold unified hunks. Whatever is outside a hunk is "meta"."""
    return list(numbered_lines(text.removesuffix("\n").split("\n")))


def numbered_lines(lines: Sequence[str]) -> Iterator[DiffLine]:
    """As `patch_lines`, for a text that is already split.

    The counts in a hunk's header say where it ends, since a changed line can look like a header.
    """
    old = new = old_end = new_end = 0
    for line in lines:
        kind = _KINDS.get(line[:1]) if old < old_end or new < new_end else None
        if kind is None:
            if header := _HUNK_HEADER.match(line):
                old, old_count, new, new_count = map(int, header.groups("1"))
                old_end, new_end = old + old_count, new + new_count
            yield meta_line(line)
            continue
        in_old, in_new = kind != "added", kind != "removed"
        yield DiffLine(kind, [("", line[1:])], old if in_old else None, new if in_new else None)
        old, new = old + in_old, new + in_new


def meta_line(text: str) -> DiffLine:
    return DiffLine("meta", [("", text)])
