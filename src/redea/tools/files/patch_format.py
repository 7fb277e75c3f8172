"""Parses the patches that `apply_patch` takes, and applies their hunks to a text. It does no I/O.

`parse` reads a patch into one `Section` for each file. Hunks have no line numbers, so `patched`
finds each by its lines, and refuses one that fits in more than one place.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby

from msgspec import Struct, field

from redea.tools.contract import Refused
from redea.tools.files.text import Document, split_lines

_FILE_HEADER = r"\*\*\* (Add|Update|Delete) File:(.*)"
_WRAPPING = r"\s*(```\w*|(apply_patch\s*)?<<\s*['\"]?\w+['\"]?|[A-Z]+|)\s*"
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014\u2212\xa0", "''\"\"----- "
)
# Ways to compare lines, strictest first, since these models expect a near match to be accepted.
# A context line keeps the form that it has in the file.
_NORMALIZERS: tuple[Callable[[str], str], ...] = (
    str,
    str.rstrip,
    lambda line: line.translate(_TYPOGRAPHY).strip(),
)


class Hunk(Struct):
    anchors: list[str] = field(default_factory=list)  # the lines after `@@`, outermost first
    lines: list[tuple[str, str]] = field(default_factory=list)  # each with " ", "-" or "+"
    at_end: bool = False


class Section(Struct):
    """The part of a patch that is about one file."""

    verb: str  # "Add", "Update" or "Delete"
    path: str
    move_to: str | None = None
    hunks: list[Hunk] = field(default_factory=list)


class HunkNotFound(Exception):
    """The lines of hunk `number` are not in the file, or are only `earlier` than it may apply."""

    def __init__(self, number: int, wanted: Sequence[str], *, earlier: bool = False) -> None:
        self.number, self.wanted, self.earlier = number, "\n".join(wanted), earlier


def parse(patch: str) -> list[Section]:
    """Split a patch into sections. Raises Refused, naming the line, if it is malformed."""
    sections: list[Section] = []
    for number, line in _body(patch):
        try:
            if header := re.fullmatch(_FILE_HEADER, line):
                sections.append(Section(header[1], header[2].strip()))
            elif sections:
                _parse_line(sections[-1], line)
            elif line.strip():
                raise ValueError(
                    "expected `*** Add File:`, `*** Update File:` or `*** Delete File:`"
                )
        except ValueError as error:
            raise Refused(f"Line {number} of the patch, {line[:80]!r}: {error}.") from None
    if not sections:
        raise Refused("The patch names no file.")
    for section in sections:
        _tidy_section(section)
    return sections


def _body(patch: str) -> list[tuple[int, str]]:
    """Return the numbered lines between `*** Begin Patch` and `*** End Patch`."""
    lines = patch.replace("\r\n", "\n").split("\n")
    begin = next((at for at, line in enumerate(lines) if line.strip() == "*** Begin Patch"), None)
    ends = [at for at, line in enumerate(lines) if line.strip() == "*** End Patch"]
    if begin is None or not ends or ends[-1] < begin:
        raise Refused(
            "A patch begins with the line `*** Begin Patch` and ends with `*** End Patch`."
        )
    # Models sometimes wrap a patch as they would in a shell or a reply.
    for line in lines[:begin] + lines[ends[-1] + 1 :]:
        if len(line) > 80 or not re.fullmatch(_WRAPPING, line):
            raise Refused(f"{line[:80]!r} is outside `*** Begin Patch` and `*** End Patch`.")
    return list(enumerate(lines, 1))[begin + 1 : ends[-1]]


def _parse_line(section: Section, line: str) -> None:
    """Add one line of the patch to its section. Raises ValueError if it does not belong there."""
    hunks = section.hunks
    if section.verb == "Delete":
        if line.strip():
            raise ValueError("nothing follows `*** Delete File:`")
    elif section.verb == "Add" and line[:1] not in ("+", ""):
        raise ValueError("each line of a new file begins with +")
    elif line.startswith("*** Move to:") and not hunks and section.move_to is None:
        section.move_to = line.removeprefix("*** Move to:").strip()
    elif line.rstrip() == "*** End of File" and hunks:
        hunks[-1].at_end = True
    elif line.startswith("@@"):
        if not hunks or hunks[-1].lines:
            hunks.append(Hunk())
        # The line numbers of a unified diff mean nothing here.
        if anchor := re.sub(r"^@@( -[\d,]+ \+[\d,]+ @@.*|\s*@@$)?", "", line).strip():
            hunks[-1].anchors.append(anchor)
    elif line[:1] not in (" ", "-", "+", ""):
        raise ValueError("each line of a hunk begins with a space, - or +")
    elif hunks and hunks[-1].at_end:
        if line:
            raise ValueError("the hunk has already reached the end of the file")
    elif hunks or line:
        if not hunks:
            hunks.append(Hunk())
        hunks[-1].lines.append((line[:1], line[1:]))


def _tidy_section(section: Section) -> None:
    """Resolve empty lines that have no sign, and refuse an update that changes nothing.

    Such a line is an empty line of the file, except at the end of a hunk, where it is only spacing.
    """
    bare = "+" if section.verb == "Add" else " "
    for hunk in section.hunks:
        while hunk.lines and not hunk.lines[-1][0]:
            hunk.lines.pop()
        hunk.lines = [(sign or bare, text) for sign, text in hunk.lines]
    section.hunks = [hunk for hunk in section.hunks if hunk.lines]
    changes = any(sign != " " for hunk in section.hunks for sign, _ in hunk.lines)
    if section.verb == "Update" and not changes and section.move_to is None:
        raise Refused(f"The patch changes nothing in {section.path}: it has no - or + line.")


def patched(document: Document, hunks: Sequence[Hunk]) -> bytes:
    """Return the file's bytes with the hunks applied."""
    lacks_newline = bool(document.text) and not document.text.endswith("\n")
    if lacks_newline:
        document = Document(document.raw + document.newline, document.encoding)
    lines = split_lines(document.text)
    offsets = [0, *accumulate(len(line) + 1 for line in lines)]
    changes = [
        (offsets[start], offsets[end], new)
        for hunk, place in zip(hunks, _hunk_positions(_LineFinder(lines), hunks), strict=True)
        for start, end, new in _replacements(hunk, place)
    ]
    raw = document.spliced(changes)
    if lacks_newline:
        raw = raw[:-2] if raw.endswith("\r\n") else raw[:-1]
    return document.encode(raw)


class _LineFinder:
    """Finds a run of lines in a file in linear time."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self._forms: dict[int, tuple[str, list[int]]] = {}

    def find(self, wanted: Sequence[str], start: int, levels: range = range(3)) -> tuple[int, int]:
        """Return the first matching line from `start` on, or -1, and the normalizer's index."""
        for level in levels:
            normalize = _NORMALIZERS[level]
            if level not in self._forms:
                lines = list(map(normalize, self.lines))
                offsets = [0, *accumulate(len(line) + 1 for line in lines)]
                self._forms[level] = "\n".join(["", *lines, ""]), offsets
            text, offsets = self._forms[level]
            found = text.find("\n".join(["", *map(normalize, wanted), ""]), offsets[start])
            if found >= 0:
                return start + text.count("\n", offsets[start], found), level
        return -1, 0

    def anchor(self, wanted: str, start: int) -> int:
        """Return the first line from `start` on that is `wanted`, or else contains it, or -1."""
        if (found := self.find([wanted], start, range(2, 3))[0]) >= 0:
            return found
        return next((at for at in range(start, len(self.lines)) if wanted in self.lines[at]), -1)


def _hunk_positions(file: _LineFinder, hunks: Sequence[Hunk]) -> list[int]:
    """Return the line at which each hunk applies.

    A hunk that has a second match is ambiguous, unless the next hunk's position rules that match
    out.
    """
    places: list[int] = []
    cursor = 0
    rival_end: int | None = None  # where the previous hunk's second match ends, if it has one
    for number, hunk in enumerate(hunks, 1):
        old = [text for sign, text in hunk.lines if sign != "+"]
        start = _after_anchors(file, hunk, cursor, number)
        if hunk.at_end or not (old or hunk.anchors):
            start = max(start, len(file.lines) - len(old))
        place, level = file.find(old, start) if old else (start, 0)
        if place < 0 and hunk.anchors and start > cursor:  # the anchor may be quoted again
            place, level = file.find(old, start - 1)
        if place < 0:
            raise HunkNotFound(number, old, earlier=file.find(old, 0)[0] >= 0)
        if rival_end is not None and rival_end <= place:
            raise _ambiguous(number - 1)
        rival_end = None
        if old and not hunk.anchors and any(sign != " " for sign, _ in hunk.lines):
            other = file.find(old, place + 1, range(level, level + 1))[0]
            rival_end = other + len(old) if other >= 0 else None
        places.append(place)
        cursor = place + len(old)
    if rival_end is not None:
        raise _ambiguous(len(hunks))
    return places


def _after_anchors(file: _LineFinder, hunk: Hunk, cursor: int, number: int) -> int:
    """Return the line after the hunk's last anchor, searching from `cursor`."""
    for anchor in hunk.anchors:
        if (found := file.anchor(anchor, cursor)) >= 0:
            cursor = found + 1
        elif file.anchor(anchor, 0) < 0 or all(sign == "+" for sign, _ in hunk.lines):
            # An anchor that an earlier hunk has passed, such as a class's name, is accepted.
            raise HunkNotFound(number, [anchor], earlier=file.anchor(anchor, 0) >= 0)
    return cursor


def _ambiguous(number: int) -> Refused:
    return Refused(
        f"Hunk {number} fits in more than one place. Give more lines around it, "
        "or name its function or class after `@@`."
    )


def _replacements(hunk: Hunk, place: int) -> Iterator[tuple[int, int, str]]:
    """Yield (first line, end line, new text) for each run of changed lines in a hunk."""
    for quoted, group in groupby(hunk.lines, lambda line: line[0] == " "):
        lines = list(group)
        end = place + sum(sign != "+" for sign, _ in lines)
        if not quoted:
            yield place, end, "".join(f"{text}\n" for sign, text in lines if sign == "+")
        place = end
