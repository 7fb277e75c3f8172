"""Changes as a reviewer reads them: files with their counts, and numbered, highlighted lines."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from redea.diff import hunks, is_text
from redea.files import encoding_of
from redea.tools.images import is_image
from redea.views.patches import DiffLine, Span, meta_line, numbered_lines

_CONTEXT = 3  # lines
_LARGE = 400  # changed lines
_MAX_LINES = 20_000  # of one file's diff
_LONG_LINE = 2000  # characters
_MAX_HIGHLIGHTED = 100_000  # characters of one version of a file
_GENERATED_NAMES = (
    *("*.lock", "*.lockb", "*-lock.json", "*-lock.yaml", "npm-shrinkwrap.json", "go.sum"),
    *("*.min.js", "*.min.css", "*.map", "*.snap", "*_pb2.py", "*.pb.go"),
)
_GENERATED_MARK = re.compile(rb"@generated|DO NOT EDIT")
# The styles that a client must know, by the prefix of Pygments's token type.
_STYLES = {
    "Token.Comment": "comment",
    "Token.Keyword": "keyword",
    "Token.Operator.Word": "keyword",
    "Token.Literal.String": "string",
    "Token.Literal.Number": "number",
    **{f"Token.Name.{kind}": "name" for kind in ("Function", "Class", "Tag", "Decorator")},
    "Token.Generic.Heading": "name",
}


class FileDiff(Struct, omit_defaults=True):
    path: str
    action: Literal["added", "removed", "changed", "renamed"]
    form: Literal["text", "picture", "binary", "unrecorded"]
    added: int
    removed: int
    sizes: tuple[int, int] = (0, 0)  # bytes, before and after
    renamed_from: str = ""
    note: str = ""  # what else there is to know, such as a change of mode
    folded: Literal["", "large", "generated", "removed"] = ""  # why it starts closed
    lines: list[DiffLine] | None = None  # none if they must be asked for


class Review(Struct):
    """A session's own changes."""

    files: list[FileDiff]
    warnings: list[str]  # about what is missing
    is_merged: bool = False  # they were made in a copy, and the real folder has them all


def compare(path: str, old: bytes | None, new: bytes | None, room: int | None) -> FileDiff:
    """One file's diff. None is a file that does not exist.

    Given `room`, the lines are left out if the file is folded or there are more than that.
    """
    before, after = old or b"", new or b""
    found = FileDiff(path, "changed", "text", 0, 0, (len(before), len(after)))
    found.action = "added" if old is None else "removed" if new is None else "changed"
    if not (is_text(before) and is_text(after)):
        found.form = "picture" if is_image(after or before) else "binary"
        return found
    left, right = _split(before), _split(after)
    lines = [
        line
        for hunk in hunks(left, right, _CONTEXT)
        for line in numbered_lines([hunk.header, *(mark + text for mark, text in hunk.lines)])
    ]
    was, now = _line_endings(left), _line_endings(right)
    if was and now and was != now:  # the lines look the same either way
        found.note = f"Its line endings change from {was} to {now}."
    found.added = sum(line.kind == "added" for line in lines)
    found.removed = sum(line.kind == "removed" for line in lines)
    if _is_generated(path, after or before):
        found.folded = "generated"
    elif found.added + found.removed > _LARGE or _has_long_line(lines):
        found.folded = "large"
    elif new is None:
        found.folded = "removed"
    if room is None or not (found.folded or len(lines) > room):
        found.lines = list(_highlighted(path, lines[:_MAX_LINES], left, right))
        if (rest := len(lines) - _MAX_LINES) > 0:
            found.lines.append(meta_line(f"{rest:,} more lines are only in the patch."))
    return found


def _split(data: bytes) -> list[str]:
    """Lines with their endings. Only a line feed ends one, as in git."""
    text = data.decode(encoding_of(data) or "utf-8", errors="backslashreplace")
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _line_endings(lines: Sequence[str]) -> str:
    kinds = {"CRLF" if line.endswith("\r\n") else "LF" for line in lines if line.endswith("\n")}
    return "a mix of LF and CRLF" if len(kinds) > 1 else "".join(kinds)


def _has_long_line(lines: Sequence[DiffLine]) -> bool:
    return any(len(line.text) > _LONG_LINE for line in lines)


def _is_generated(path: str, data: bytes) -> bool:
    name = path.rpartition("/")[2]
    is_known = any(fnmatchcase(name, pattern) for pattern in _GENERATED_NAMES)
    return is_known or bool(_GENERATED_MARK.search(data[:300]))


def _highlighted(
    path: str, lines: Sequence[DiffLine], old: list[str], new: list[str]
) -> Iterator[DiffLine]:
    """Each version is read from its start, so that a hunk inside a long string looks right."""
    styled_old = _styled(path, old) if any(line.kind == "removed" for line in lines) else []
    styled_new = _styled(path, new)
    for line in lines:
        if line.kind == "meta":
            yield line
            continue
        text = line.text
        styled, number = (styled_new, line.new) if line.new else (styled_old, line.old or 0)
        spans = styled[number - 1] if number <= len(styled) else []
        plain = text.removesuffix("\n")
        is_faithful = "".join(piece for _, piece in spans) == plain
        yield DiffLine(line.kind, spans if is_faithful else [("", plain)], line.old, line.new)
        if plain == text:
            yield meta_line("\\ No newline at end of file")


def _styled(path: str, lines: list[str]) -> list[list[Span]]:
    """The spans of each line, or none if the language is unknown or the text too long."""
    from pygments.lexers import find_lexer_class_for_filename  # few requests need it

    text = "".join(lines)
    if not 0 < len(text) <= _MAX_HIGHLIGHTED or max(map(len, lines)) > _LONG_LINE:
        return []
    if (lexer := find_lexer_class_for_filename(path)) is None:
        return []
    found: list[list[Span]] = [[]]
    for _, token, value in lexer().get_tokens_unprocessed(text + "\n"):
        name = str(token)
        style = next((style for kind, style in _STYLES.items() if name.startswith(kind)), "")
        for place, piece in enumerate(value.split("\n")):
            if place:
                found.append([])
            if found[-1] and found[-1][-1][0] == style:
                found[-1][-1] = style, found[-1][-1][1] + piece
            elif piece:
                found[-1].append((style, piece))
    return found
