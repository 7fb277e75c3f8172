"""Draws Markdown while it arrives, with highlighted code.

A row is given out as soon as nothing later can change it, so the unfinished rest stays small
however long the reply, the paragraph or the block of code is.
"""

import asyncio
import re
from dataclasses import dataclass
from functools import cache, lru_cache

from markdown_it import MarkdownIt
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound
from rich import box
from rich.table import Table
from rich.text import Text

from redea.terminal.rows import ACCENT, Rows, console, cut, indented, plain, wrapped

_PIECE = 400  # characters of one line that may wait for its end
_TABLE_ROWS = 100
_FENCE = re.compile(r"(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#.-]*)")
_HEADING = re.compile(r" {0,3}(#{1,6})\s+")
_ITEM = re.compile(r"(\s*)([-*+]|\d{1,9}[.)])\s+(\[[ xX]\]\s)?")
_QUOTE = re.compile(r"\s*(> ?)+")
_RULE = re.compile(r"\s*([-*_])( ?\1){2,}\s*")
_DIVIDER = re.compile(r"[\s|:]*-[\s|:-]*")
_EMPHASIS = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}


@cache
def parser() -> MarkdownIt:
    return MarkdownIt("commonmark", {"html": False}).enable("strikethrough")


def inline(source: str, style: str = "") -> Text:
    if not re.search(r"[*_`~\[<&\\]", source):
        return plain(source, style)
    text, styles, target = Text(), [style], ""
    for token in parser().parseInline(source)[0].children or ():
        if token.nesting > 0:
            styles.append(_EMPHASIS.get(token.tag, ""))
            target = str(token.attrs.get("href", target))
        elif token.nesting < 0:
            styles.pop()
            if token.tag == "a" and not text.plain.endswith(target):  # never hide where it leads
                text += plain(f" ({target})", "dim")
        else:
            own = ACCENT if token.type == "code_inline" else ""
            text += plain(token.content, " ".join([*styles, own]).strip())
    return text


@dataclass
class _Line:
    """How the rows of one line of the source begin."""

    first: Text
    rest: Text
    style: str = ""
    carried: Text | None = None  # the last, short row of the part that has been given out


def _open_line(source: str) -> tuple[_Line, str]:
    if found := _HEADING.match(source):
        style = "bold underline" if len(found[1]) == 1 else "bold"
        return _Line(Text(), Text(), style), source[found.end() :]
    if found := _ITEM.match(source):
        tick = {"[ ]": "☐", "[x]": "☑"}.get((found[3] or "").strip().lower())
        mark = f"{' ' * min(len(found[1]), 12)}{tick or (found[2] if found[2][1:] else '•')} "
        return _Line(Text(mark), Text(" " * len(mark))), source[found.end() :]
    if found := _QUOTE.match(source):
        bar = plain("▎ ", "dim")
        return _Line(bar, bar, "italic"), source[found.end() :]
    indent = Text(" " * min(len(source) - len(source.lstrip()), 12))
    return _Line(indent, indent), source.lstrip()


class Markdown:
    """Renders one streamed text, line by line. `feed` gives final rows, and `tail` the rest."""

    def __init__(self) -> None:
        self._pending = ""  # the source after the last line break
        self._line: _Line | None = None  # set if a part of that line has been given out
        self._fence: tuple[str, Highlighter] | None = None  # the marker of an open block of code
        self._table: list[str] = []  # the lines of an open table
        self._begun = False  # some row has been given out
        self._gap = False  # a blank row is due before the next one

    def feed(self, text: str, width: int) -> Rows:
        """Take more text, and return the rows that are now final."""
        *lines, self._pending = (self._pending + text).split("\n")
        rows = [row for line in lines for row in self._finish(line.removesuffix("\r"), width)]
        if len(self._pending) > _PIECE and not self._is_tabular(self._pending):
            rows += self._end_table(width)
            rows += self._flush_long_line(width)
        return rows

    async def prepare(self, text: str) -> None:
        """Load the lexers that this text will need in a thread, so that no key waits for them."""
        for line in (self._pending + text).split("\n")[:-1]:
            if (found := _FENCE.match(line)) and found[3]:
                await asyncio.to_thread(lexer_for, found[3].lower())

    def close(self, width: int) -> Rows:
        rows = self.feed("\n", width) if self._pending or self._line else []
        return rows + self._end_table(width)

    def tail(self, width: int) -> Rows:
        """How the unfinished rest looks for now."""
        rows = [cut(plain(line, "dim"), width) for line in self._table[-6:]]
        if self._is_tabular(self._pending):
            rows.append(cut(plain(self._pending[:width], "dim"), width))
        elif self._line or self._pending.strip("`~ "):
            rows += self._draw(self._pending, width, final=False)
        return [Text(), *rows] if rows and self._gap else rows

    def _is_tabular(self, source: str) -> bool:
        free = not (self._fence or self._line) and len(source) < 10 * _PIECE
        return free and source.lstrip().startswith("|")

    def _finish(self, source: str, width: int) -> Rows:
        if self._is_tabular(source):
            self._table.append(source)
            return self._end_table(width) if len(self._table) >= _TABLE_ROWS else []
        rows = self._end_table(width)
        if self._line is None and self._is_markup(source):
            return rows
        if not (self._line or self._fence) and _RULE.fullmatch(source):
            return rows + self._spaced([plain("─" * min(width, 40), "dim")])
        rows += self._spaced(self._draw(source, width, final=True))
        self._line = None
        return rows

    def _is_markup(self, source: str) -> bool:
        """Whether a line is a fence or a blank, which changes the state and has no row."""
        if self._fence:
            marker = self._fence[0]
            if source.strip().startswith(marker) and not source.strip().strip(marker[0]):
                self._fence = None
            return self._fence is None
        if found := _FENCE.match(source):
            self._fence = found[2], Highlighter(found[3])
        elif not source.strip():
            self._gap = self._begun
        return bool(found) or not source.strip()

    def _spaced(self, rows: Rows) -> Rows:
        if not rows:
            return rows
        gap, self._gap, self._begun = self._gap, False, True
        return [Text(), *rows] if gap else rows

    def _compose(self, source: str, *, final: bool) -> tuple[_Line, Text]:
        if self._fence:
            line = self._line or _Line(Text("  "), Text("  "))
            text = self._fence[1].line(source, final=final)
        else:
            line, source = (self._line, source) if self._line else _open_line(source)
            text = inline(source, line.style)
        return line, text if line.carried is None else line.carried + text

    def _draw(self, source: str, width: int, *, final: bool) -> Rows:
        line, text = self._compose(source, final=final)
        return indented(wrapped(text, width - len(line.first)), line.first, line.rest)

    def _flush_long_line(self, width: int) -> Rows:
        """The finished rows of a line that has no end yet, split where no markup is open."""
        at = self._pending.rfind(" ")
        head = self._pending[: max(at, 0)].rstrip()
        balanced = not (head.count("`") % 2 or head.count("**") % 2)
        if not (head and balanced and head.count("[") <= head.count("]")):
            if len(self._pending) < 3 * _PIECE:
                return []
            head = head or self._pending
        line, text = self._compose(head, final=True)
        *done, carried = wrapped(text, width - len(line.first))
        self._pending = self._pending[len(head) :]
        self._line = _Line(line.rest if done else line.first, line.rest, line.style, carried)
        return self._spaced(indented(done, line.first, line.rest))

    def _end_table(self, width: int) -> Rows:
        lines, self._table = self._table, []
        return self._spaced(_table(lines, width)) if lines else []


def _table(lines: list[str], width: int) -> Rows:
    headed = len(lines) > 1 and bool(_DIVIDER.fullmatch(lines[1]))
    cells = [re.split(r"(?<!\\)\|", line.strip().removesuffix("|"))[1:] for line in lines]
    columns = max(map(len, cells))
    if not 0 < 6 * columns <= width:  # narrower columns would be unreadable
        return [row for line in lines for row in wrapped(inline(line), width)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    table.show_header = headed and any(map(str.strip, cells[0]))
    for n in range(columns):
        title, rule = _cell(cells[0], n), _cell(cells[1], n) if headed else ""
        right = rule.endswith(":") and not rule.startswith(":")
        table.add_column(inline(title), justify="right" if right else "left", overflow="fold")
    for row in cells[2:] if headed else cells:
        table.add_row(*(inline(cell.strip()) for cell in row))
    drawn = console().render_lines(table, console().options.update_width(width), pad=False)
    return [Text.assemble(*((part.text, part.style or "") for part in row)) for row in drawn]


def _cell(row: list[str], n: int) -> str:
    return row[n].strip() if n < len(row) else ""


def render(source: str, width: int) -> Rows:
    markdown = Markdown()
    return markdown.feed(source, width) + markdown.close(width)


_MAX_CARRIED = (
    4000  # characters of an unfinished string or comment that are read again for each line
)
_LONGEST_HIGHLIGHTED = 500  # characters of a line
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
        self._open = ""  # the earlier lines of a string or comment that has not ended

    def line(self, source: str, *, final: bool = True) -> Text:
        text = plain(source)
        if self._lexer is None or len(text) > _LONGEST_HIGHLIGHTED:
            return text
        code, skip, inside = f"{self._open}{text.plain}\n", len(self._open), False
        for at, token, value in self._lexer.get_tokens_unprocessed(code):
            if at + len(value) > skip and (style := _style(token)):
                text.stylize(style, max(at - skip, 0), at + len(value) - skip)
            inside = not {"String", "Multiline"}.isdisjoint(token)
        if final:
            self._open = code if inside and len(code) < _MAX_CARRIED else ""
        return text
