"""The `apply_patch` tool."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby

from msgspec import Struct, field
from msgspec.structs import replace

from redea.sandbox.contract import PathInfo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Refused, Tool
from redea.tools.files.change import (
    MAX_FILE_BYTES,
    Change,
    FileSecrets,
    check_current,
    look_to_change,
    nearest,
    open_text,
    propose,
    reconcile,
)
from redea.tools.files.paths import absolute, display_path, not_found
from redea.tools.files.text import Document, document_of, normalized, split_lines
from redea.tools.files.write import overwrite

_FILE = r"\*\*\* (Add|Update|Delete) File:(.*)"
_WRAPPING = r"\s*(```\w*|(apply_patch\s*)?<<\s*['\"]?\w+['\"]?|[A-Z]+|)\s*"

_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014\u2212\xa0", "''\"\"----- "
)
# The models expect a near match to do. Lines that they only quote still keep the file's form.
_LENIENCY: tuple[Callable[[str], str], ...] = (
    str,
    str.rstrip,
    lambda line: line.translate(_TYPOGRAPHY).strip(),
)


class PatchArguments(Struct, frozen=True, forbid_unknown_fields=True):
    input: str


class Hunk(Struct):
    anchors: list[str] = field(default_factory=list)  # lines that come earlier, outermost first
    lines: list[tuple[str, str]] = field(default_factory=list)  # each with " ", "-" or "+"
    at_end: bool = False


class Section(Struct):
    verb: str
    path: str
    move_to: str | None = None
    hunks: list[Hunk] = field(default_factory=list)


class Miss(Exception):
    def __init__(self, number: int, wanted: Sequence[str], *, earlier: bool = False) -> None:
        self.number, self.wanted, self.earlier = number, "\n".join(wanted), earlier


async def plan(ctx: Context, arguments: PatchArguments) -> Action:
    sections = parse(normalized(arguments.input))
    added = {section.path for section in sections if section.verb == "Add"}
    # To delete a file and add it again is how these models rewrite one.
    sections = [one for one in sections if not (one.verb == "Delete" and one.path in added)]
    entries = await _look(ctx, sections)

    async def work_out() -> list[Change]:
        changes = [change for one in sections for change in await _changes(ctx, one, entries)]
        # Removals come last, so that a crash on the way loses no content.
        return sorted(changes, key=lambda change: change.data is None)

    return await propose(ctx, list(entries.values()), work_out, reads=True)


PATCH = Tool(
    ToolSpec(
        "apply_patch",
        "Change files. `input` is:\n*** Begin Patch\n*** Update File: path\n@@ enclosing line\n"
        " context\n-old\n+new\n*** Add File: path\n+line\n*** Delete File: path\n*** End Patch",
        schema_of(PatchArguments),
    ),
    PatchArguments,
    plan,
    effect="reconciled",
    reconcile=reconcile,
    kind="edit",
    confined=True,
)


async def _look(ctx: Context, sections: list[Section]) -> dict[str, PathInfo]:
    entries: dict[str, PathInfo] = {}
    for section in sections:
        same = section.move_to in (None, section.path)
        for path in [section.path] if same else [section.path, section.move_to or ""]:
            entry = await look_to_change(ctx, path)
            if any(entry.path == other.path for other in entries.values()):
                raise Refused(f"The patch names {path} twice. Give all its hunks in one section.")
            entries[path] = entry
        if sum(len(entry.data or b"") for entry in entries.values()) > 2 * MAX_FILE_BYTES:
            raise Refused("The files of this patch are too large to change at once. Split it.")
    return entries


async def _changes(ctx: Context, section: Section, entries: dict[str, PathInfo]) -> list[Change]:
    entry = entries[section.path]
    name = display_path(ctx, entry.path)
    if section.verb == "Add":
        content = "".join(f"{text}\n" for hunk in section.hunks for _, text in hunk.lines)
        return [overwrite(ctx, entry, content)]
    check_current(ctx, entry)
    if entry.data is None:
        raise await not_found(ctx, entry.path)
    data, note = await _updated(ctx, entry, section) if section.hunks else (entry.data, "")
    target = entries[section.move_to or section.path]
    if section.verb == "Update" and target is entry:
        return [Change(entry, data, f"Updated {name}. {note}".strip())]
    await _check_no_link(ctx, section.path, entry)
    if section.verb == "Delete":
        return [Change(entry, None, f"Deleted {name}.")]
    if target.kind != "missing":
        raise Refused(f"{name} cannot move to {display_path(ctx, target.path)}, which exists.")
    report = f"Moved {name} to {display_path(ctx, target.path)}. {note}".strip()
    return [Change(target, data, report, origin=entry), Change(entry, None, "")]


async def _updated(ctx: Context, entry: PathInfo, section: Section) -> tuple[bytes, str]:
    document, name = await open_text(ctx, entry), display_path(ctx, entry.path)
    hidden = FileSecrets(ctx.redactor, document.text)
    hunks = [
        replace(
            hunk,
            anchors=list(map(hidden.restore, hunk.anchors)),
            lines=[(sign, hidden.restore(text)) for sign, text in hunk.lines],
        )
        for hunk in section.hunks
    ]
    try:
        data = patched(document, hunks)
    except Miss as miss:
        hint = "Its text is earlier in the file. Hunks go in order and do not overlap."
        if not miss.earlier:
            hint = nearest(ctx.redactor.text(document.text), ctx.redactor.text(miss.wanted))
        raise Refused(f"Nothing changed: hunk {miss.number} does not fit {name}. {hint}") from None
    except Refused as refusal:
        raise Refused(f"Nothing changed. In {name}: {refusal}") from None
    return data, hidden.check(after.text) if (after := document_of(data)) else ""


async def _check_no_link(ctx: Context, path: str, entry: PathInfo) -> None:
    """The sandbox follows links, so it would remove the file that one points to."""
    folder, name = posixpath.split(absolute(ctx, path))
    if posixpath.join(await ctx.sandbox.resolve(folder), name) != entry.path:
        raise Refused(f"{path} is a link. Move or delete it with bash.")


def parse(patch: str) -> list[Section]:
    sections: list[Section] = []
    for number, line in _body(patch):
        try:
            if header := re.fullmatch(_FILE, line):
                sections.append(Section(header[1], header[2].strip()))
            elif sections:
                _extend(sections[-1], line)
            elif line.strip():
                raise ValueError(
                    "expected `*** Add File:`, `*** Update File:` or `*** Delete File:`"
                )
        except ValueError as error:
            raise Refused(f"Line {number} of the patch, {line[:80]!r}: {error}.") from None
    if not sections:
        raise Refused("The patch names no file.")
    for section in sections:
        _finish(section)
    return sections


def _body(patch: str) -> list[tuple[int, str]]:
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


def _extend(section: Section, line: str) -> None:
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


def _finish(section: Section) -> None:
    """A bare empty line is an empty line of the file, or at the end of a hunk mere spacing."""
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
    unfinished = bool(document.text) and not document.text.endswith("\n")
    if unfinished:
        document = Document(document.raw + document.newline, document.encoding)
    lines = split_lines(document.text)
    offsets = [0, *accumulate(len(line) + 1 for line in lines)]
    changes = [
        (offsets[start], offsets[end], new)
        for hunk, place in zip(hunks, _places(_Lines(lines), hunks), strict=True)
        for start, end, new in _replacements(hunk, place)
    ]
    raw = document.spliced(changes)
    if unfinished:
        raw = raw[:-2] if raw.endswith("\r\n") else raw[:-1]
    return document.encode(raw)


class _Lines:
    """A file's lines, in which a run of lines is found in linear time."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self._forms: dict[int, tuple[str, list[int]]] = {}

    def find(self, wanted: Sequence[str], start: int, levels: range = range(3)) -> tuple[int, int]:
        """The first place from `start` on, or -1, and how lenient the match had to be."""
        for level in levels:
            tidy = _LENIENCY[level]
            if level not in self._forms:
                lines = list(map(tidy, self.lines))
                offsets = [0, *accumulate(len(line) + 1 for line in lines)]
                self._forms[level] = "\n".join(["", *lines, ""]), offsets
            text, offsets = self._forms[level]
            found = text.find("\n".join(["", *map(tidy, wanted), ""]), offsets[start])
            if found >= 0:
                return start + text.count("\n", offsets[start], found), level
        return -1, 0

    def anchor(self, wanted: str, start: int) -> int:
        if (found := self.find([wanted], start, range(2, 3))[0]) >= 0:
            return found
        return next((at for at in range(start, len(self.lines)) if wanted in self.lines[at]), -1)


def _places(file: _Lines, hunks: Sequence[Hunk]) -> list[int]:
    places: list[int] = []
    cursor, rival = 0, None  # where the previous hunk would end, were it put at its next match
    for number, hunk in enumerate(hunks, 1):
        old = [text for sign, text in hunk.lines if sign != "+"]
        start = _after_anchors(file, hunk, cursor, number)
        if hunk.at_end or not (old or hunk.anchors):
            start = max(start, len(file.lines) - len(old))
        place, level = file.find(old, start) if old else (start, 0)
        if place < 0 and hunk.anchors and start > cursor:  # the anchor may be quoted again
            place, level = file.find(old, start - 1)
        if place < 0:
            raise Miss(number, old, earlier=file.find(old, 0)[0] >= 0)
        if rival is not None and rival <= place:
            raise _ambiguous(number - 1)
        rival = None
        if old and not hunk.anchors and any(sign != " " for sign, _ in hunk.lines):
            other = file.find(old, place + 1, range(level, level + 1))[0]
            rival = other + len(old) if other >= 0 else None
        places.append(place)
        cursor = place + len(old)
    if rival is not None:
        raise _ambiguous(len(hunks))
    return places


def _after_anchors(file: _Lines, hunk: Hunk, cursor: int, number: int) -> int:
    for anchor in hunk.anchors:
        if (found := file.anchor(anchor, cursor)) >= 0:
            cursor = found + 1
        elif file.anchor(anchor, 0) < 0 or all(sign == "+" for sign, _ in hunk.lines):
            # One that an earlier hunk has passed, such as the name of a class, is no mistake.
            raise Miss(number, [anchor], earlier=file.anchor(anchor, 0) >= 0)
    return cursor


def _ambiguous(number: int) -> Refused:
    return Refused(
        f"Hunk {number} fits in more than one place. Give more lines around it, "
        "or name its function or class after `@@`."
    )


def _replacements(hunk: Hunk, place: int) -> Iterator[tuple[int, int, str]]:
    for quoted, group in groupby(hunk.lines, lambda line: line[0] == " "):
        lines = list(group)
        end = place + sum(sign != "+" for sign, _ in lines)
        if not quoted:
            yield place, end, "".join(f"{text}\n" for sign, text in lines if sign == "+")
        place = end
