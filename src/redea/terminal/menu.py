"""A menu of options, which the user picks from by key or by searching."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from redea.terminal.rows import ACCENT, Rows, cut, hung, plain
from redea.text import one_line

_SHOWN = 8


class Option(NamedTuple):
    label: str
    detail: str = ""
    key: str = ""


def window(count: int, index: int, size: int) -> range:
    """The range of options to show, so that the chosen one is among them."""
    first = max(min(index - size // 2, count - size), 0)
    return range(first, min(first + size, count))


def columns(options: Sequence[Option], chosen: int, width: int, size: int) -> Rows:
    """One row for each option, with the details in a column of their own."""
    shown = window(len(options), chosen, size)
    labels = [plain(one_line(options[n].label, 200)) for n in shown]
    longest = max((label.cell_len for label in labels), default=0)
    detail = max((len(options[n].detail) for n in shown), default=0)
    room = min(longest, max(width - 4 - detail, width // 2))
    rows = []
    for n, label in zip(shown, labels, strict=True):
        label.truncate(room, overflow="ellipsis", pad=True)
        row = Text.assemble("❯ " if n == chosen else "  ", label)
        row.stylize(f"bold {ACCENT}" if n == chosen else "")
        rows.append(cut(row + plain(f"  {one_line(options[n].detail, 200)}", "dim"), width))
    return rows


class Menu:
    """Numbered options, or with `search` a list that typing filters. `answer` gets the index.

    An `unprompted` menu appears although the user did not ask for it. It takes no keys until the
    screen has set `armed`, so that a key meant for something else cannot answer it. A choice's key
    may also be the first letter of a message, so there it only selects, and Enter answers.
    """

    def __init__(
        self,
        title: str,
        options: Sequence[Option],
        *,
        note: str = "",
        search: bool = False,
        unprompted: bool = False,
        escape: str = "cancel",
    ) -> None:
        self._title, self._options, self._note, self._escape = title, options, note, escape
        self.search, self.unprompted, self.armed = search, unprompted, not unprompted
        self.answer: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._query, self._index = "", 0
        self._pending = ""  # the key that selected a choice, which Enter is yet to confirm
        self._matches = list(range(len(options)))

    def close(self, answer: int | None) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def take_back_key(self) -> str:
        """Undo the selection that a key made, and return that key. Empty if there was none."""
        key, self._pending = self._pending, ""
        self._index = 0 if key else self._index
        return key

    def move(self, step: int) -> None:
        self._pending = ""
        self._index = (self._index + step) % max(len(self._matches), 1)

    def accept(self) -> None:
        if self._matches:
            self.close(self._matches[self._index])

    def type(self, key: str) -> bool:
        """Search for a key, or choose by it. Returns False if it means nothing here."""
        if self.search:
            self._find(self._query + key)
            return True
        keyed = (n for n, option in enumerate(self._options) if key in (str(n + 1), option.key))
        if self._pending or (chosen := next(keyed, None)) is None:
            return False
        if self.unprompted:
            self._index, self._pending = chosen, key
        else:
            self.close(chosen)
        return True

    def erase(self) -> None:
        self.take_back_key()
        self._find(self._query[:-1])

    def _find(self, query: str) -> None:
        words, self._query, self._index = query.lower().split(), query, 0
        texts = enumerate(f"{option.label} {option.detail}".lower() for option in self._options)
        self._matches = [n for n, text in texts if all(word in text for word in words)]

    def rows(self, width: int, height: int) -> Rows:
        head = hung(plain(self._title, "bold") + plain(f"  {self._query}", ACCENT), width, " ")
        if self.search:
            options = [self._options[n] for n in self._matches]
            rows = columns(options, self._index, width, max(min(_SHOWN, height - len(head)), 1))
            return head + (rows or [plain("  Nothing matches.", "dim")])
        options_rows = [self._numbered(n, width) for n in range(len(self._options))]
        note = hung(plain(self._note, "dim"), width, " ") if self._note else []
        rows = [*head, *note, *(row for option in options_rows for row in option)]
        end = len(head) + len(note) + sum(map(len, options_rows[: self._index + 1]))
        return rows[max(end - height, 0) :][:height]

    def _numbered(self, n: int, width: int) -> Rows:
        option, chosen = self._options[n], self.armed and n == self._index
        style = f"bold {ACCENT}" if chosen else "" if self.armed else "dim"
        text = plain(option.label, style) + plain(option.detail and f"  {option.detail}", "dim")
        return hung(text, width, plain(f" {'❯' if chosen else ' '} {n + 1}. ", style))

    @property
    def hint(self) -> str:
        if self._pending:
            return "enter to confirm · or go on typing a message"
        how = "type to search" if self.search else f"1-{len(self._options)} or ↑↓"
        return f"{how} · enter to choose · esc to {self._escape}"
