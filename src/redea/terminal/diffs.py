"""Draws a patch as coloured rows with line numbers."""

import re

from rich.text import Text

from redea.terminal.rows import Rows, hung, plain
from redea.views.patches import is_hunk_header, patch_lines

_BINARY = re.compile(r"(?m)^GIT binary patch\n(?:literal \d+\n(?:\S+\n)*\n?)+")
_FILE = re.compile(r'diff --git .*? ("[^"]*"|\S+)')
_MARKS = {"added": ("+", "green"), "removed": ("-", "red"), "same": (" ", "")}
_FILE_NOTES = {"new file mode": " (new)", "deleted file mode": " (removed)"}


def is_diff(text: str) -> bool:
    return text.startswith("--- ") and "\n+++ " in text


def diff_rows(patch: str, width: int, *, names: bool = True) -> Rows:
    """A patch with line numbers. With `names`, each file has a title."""
    rows: Rows = []
    hunks, before, named = 0, "", False
    lines = patch_lines(_BINARY.sub("Binary contents\n", patch))
    for entry, following in zip(lines, [*(x.text for x in lines[1:]), ""], strict=True):
        line = entry.text
        if entry.kind != "meta":
            mark, style = _MARKS[entry.kind]
            number = (f"{entry.old if entry.new is None else entry.new:>4} ", style or "dim")
            rows += hung(plain(line, style), width, Text.assemble(number, (f"{mark} ", style)))
        elif is_hunk_header(line):
            rows += [plain("   ⋮", "dim")] if hunks else []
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
