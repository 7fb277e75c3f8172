"""Highlighted code and coloured diffs."""

import re
from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound
from rich.text import Text

from redea.terminal.rows import Rows, hung, plain

_CONTEXT = 4000  # characters of an unfinished string or comment that are read again for each line
_LONGEST = 500
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_BINARY = re.compile(r"(?m)^GIT binary patch\n(?:literal \d+\n(?:\S+\n)*\n?)+")
_FILE = re.compile(r'diff --git .*? ("[^"]*"|\S+)')
_FILE_NOTES = {"new file mode": " (new)", "deleted file mode": " (removed)"}
_STYLES = {
    "Comment": "dim italic",
    "Keyword": "magenta",
    "Keyword.Type": "cyan",
    "Operator.Word": "magenta",
    "Literal.String": "green",
    "Literal.Number": "yellow",
    "Name.Builtin": "cyan",
    "Name.Class": "bold blue",
    "Name.Decorator": "yellow",
    "Name.Function": "blue",
    "Name.Tag": "blue",
    "Generic.Deleted": "red",
    "Generic.Inserted": "green",
}


@lru_cache(32)
def lexer_for(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


@lru_cache(256)
def _style(token: tuple[str, ...]) -> str:
    return _STYLES.get(".".join(token)) or (_style(token[:-1]) if token else "")


class Highlighter:
    """Colours code one line at a time, at a cost that does not depend on how much came before."""

    def __init__(self, language: str) -> None:
        self._lexer = lexer_for(language.lower())
        self._open = ""

    def line(self, source: str, *, final: bool = True) -> Text:
        text = plain(source)
        if self._lexer is None or len(text) > _LONGEST:
            return text
        code, skip, inside = f"{self._open}{text.plain}\n", len(self._open), False
        for at, token, value in self._lexer.get_tokens_unprocessed(code):
            if at + len(value) > skip and (style := _style(token)):
                text.stylize(style, max(at - skip, 0), at + len(value) - skip)
            inside = not {"String", "Multiline"}.isdisjoint(token)
        if final:
            self._open = code if inside and len(code) < _CONTEXT else ""
        return text


def is_diff(text: str) -> bool:
    return text.startswith("--- ") and "\n+++ " in text


def diff_rows(patch: str, width: int, *, names: bool = True) -> Rows:
    """A patch with line numbers. A hunk's counts tell a removed `-- x` from a file's header."""
    rows: Rows = []
    old = new = old_left = new_left = hunks = 0
    before, named = "", False
    lines = _BINARY.sub("Binary contents\n", patch).removesuffix("\n").split("\n")
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        mark = line[:1]
        if (old_left > 0 or new_left > 0) and mark in ("+", "-", " "):
            style = {"+": "green", "-": "red"}.get(mark, "")
            number = (f"{old if mark == '-' else new:>4} ", style or "dim")
            rows += hung(plain(line[1:], style), width, Text.assemble(number, (f"{mark} ", style)))
            old, old_left = old + (mark != "+"), old_left - (mark != "+")
            new, new_left = new + (mark != "-"), new_left - (mark != "-")
        elif found := _HUNK.match(line):
            old, old_left, new, new_left = (int(number or 1) for number in found.groups())
            rows += [plain("   ⋮", "dim")] * bool(hunks)
            hunks += 1
        elif found := _FILE.fullmatch(line):  # the only header of an empty or a binary file
            note, named = _FILE_NOTES.get(following.rpartition(" ")[0], ""), True
            rows += [Text(), *(_title(found[1], note, width) if names else [])]
        elif line.startswith("--- "):
            before, hunks = line[4:], 0
        elif line.startswith("+++ "):
            gone = line == "+++ /dev/null"
            note = " (removed)" if gone else " (new)" if before == "/dev/null" else ""
            rows += _title(before if gone else line[4:], note, width) if names and not named else []
            named = False
        elif not line.startswith(("index ", "diff ", *_FILE_NOTES)):
            rows += hung(plain(line, "dim"), width)
    return rows


def _title(name: str, note: str, width: int) -> Rows:
    if name.startswith('"'):  # git's quoting, with odd bytes in octal
        raw = re.sub(rb"\\([0-3][0-7]{2})", lambda n: bytes([int(n[1], 8)]), name[1:-1].encode())
        name = raw.decode(errors="replace").replace("\n", r"\n")
    return hung(plain(re.sub("^[ab]/", "", name) + note, "bold"), width)
