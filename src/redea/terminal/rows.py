"""Rows of styled text, which are all that the terminal draws.

Only the sixteen named colours are used, so the user's own theme, light or dark, decides the look.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples, to_formatted_text
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style
from rich.text import Text

from redea.text import safe

Rows = list[Text]
ACCENT = "cyan"
TONES = {
    "user": "bold",
    "call": ACCENT,
    "quiet": "dim",
    "good": "green",
    "warning": "yellow",
    "bad": "red",
}


@cache
def console() -> Console:
    """A console that only measures and wraps text, and never prints."""
    return Console(color_system="standard", markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    """Text that others wrote, made safe: no escape code or markup in it has any effect."""
    return Text.assemble((safe(text).expandtabs(4), style))


def wrapped(text: Text, width: int) -> Rows:
    if "\n" not in text.plain and text.cell_len <= width:
        return [text]
    rows = list(text.wrap(console(), max(width, 4), overflow="fold"))
    for row in rows:
        row.rstrip()
    return rows


def hung(text: Text, width: int, first: Text | str = "", rest: Text | str | None = None) -> Rows:
    """Text wrapped with a hanging indent, after the mark `first`."""
    indent = len(first)
    later = " " * indent if rest is None else rest
    rows = wrapped(text, width - indent)
    return [Text.assemble(later if n else first, row) for n, row in enumerate(rows)]


def cut(text: Text, width: int) -> Text:
    """The first line, shortened to fit."""
    row = text.split("\n")[0] if "\n" in text.plain else text.copy()
    row.truncate(max(width, 1), overflow="ellipsis")
    return row


def indented(rows: Iterable[Text], first: Text | str, rest: Text | str) -> Rows:
    return [Text.assemble(rest if n else first, row) for n, row in enumerate(rows)]


def spread(left: Text, right: Text, width: int) -> Text:
    """One row with text at both ends. If they do not both fit, the right one is dropped."""
    room = width - left.cell_len - right.cell_len
    return Text.assemble(left, " " * room, right) if room >= 2 else cut(left, width)


@lru_cache(512)
def _codes(style: Style | None, colour: bool) -> tuple[str, str]:
    """A style as an escape sequence, and as prompt_toolkit names it."""
    chosen = Style() if style is None else style if colour else style.without_color
    sample = chosen.render("x", color_system=ColorSystem.STANDARD)
    return sample.partition("x")[0], to_formatted_text(ANSI(sample))[0][0]


def as_ansi(rows: Sequence[Text], *, colour: bool) -> str:
    parts = []
    for row in rows:
        for text, style, _ in row.render(console()):
            start = _codes(style, colour)[0]
            parts.append(f"{start}{text}\x1b[0m" if start else text)
        parts.append("\r\n")
    return "".join(parts)


def as_fragments(row: Text, *, colour: bool) -> StyleAndTextTuples:
    return [(_codes(style, colour)[1], text) for text, style, _ in row.render(console())]
