"""Formats text and numbers for people to read."""

import re
from collections.abc import Iterable, Sequence

_WIDEST_COLUMN = 80
_MANY_FILES = 10  # in one folder, from which on they are counted and not named
# Controls, and the marks that reorder text or hide it, which could disguise a command.
_UNSAFE = (
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069\ud800-\udfff\U000e0000-\U000e007f]"
)


def safe(text: str) -> str:
    """Escape the characters that would control a terminal, or reorder or hide text."""
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(_UNSAFE, lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    """Join a text's lines into one of at most `width` characters."""
    line = " ⏎ ".join(filter(None, map(str.strip, text[: width * 4].split("\n"))))
    return line if len(line) <= width else f"{line[: width - 1]}…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(items: Sequence[str], most: int) -> list[str]:
    """Return up to `most` items, followed by one such as "and 3 more" if there are others."""
    return [*items[:most], *([f"and {len(items) - most:,} more"] if len(items) > most else [])]


def by_folder(paths: Iterable[str]) -> list[str]:
    """The paths, with one item such as `dist/ (28 files)` for any folder that has many of them."""
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(path.rpartition("/")[0], []).append(path)
    items = []
    for folder, files in folders.items():
        is_crowded = folder and len(files) >= _MANY_FILES
        items += [f"{folder}/ ({count(len(files), 'file')})"] if is_crowded else files
    return items


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 1 if seconds < 10 else 0):g} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}"


def table(rows: list[list[str]]) -> str:
    """Align the columns. A very long cell pushes on only its own row."""
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def fenced(text: str, language: str = "") -> str:
    """Return a Markdown code block, with a fence that nothing in the text can close."""
    fence = "`" * (max(map(len, re.findall("``+", text)), default=2) + 1)
    return f"{fence}{language}\n{text}\n{fence}"
