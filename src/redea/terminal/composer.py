"""The text being typed, with its pastes, its completions and its history."""

import contextlib
import heapq
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.history import History

from redea.terminal.menu import Option

_FOLD_LINES, _FOLD_LENGTH = 12, 2000
_MATCHES = 50
_COMMAND = re.compile(r"/([\w:.-]*)")
_ARGUMENT = re.compile(r"/(mode|model|set) +(?:--(?:save|project) +)*((?!-)\S*)")
_MENTION = re.compile(r"(?:^|\s)@(\S*)$")
_PASTED = re.compile(r"\[Paste \d+: [\d,]+ \w+\]")
_LISTS = {"mode": "modes", "model": "models", "set": "settings"}


def ranked(query: str, names: Mapping[str, str]) -> list[str]:
    """The best matches: names that start with the query, and then those that contain it.

    If there are none, names that have its letters in order. Files that git ignores come last.
    """
    query = query.lower()
    found = [name for name in names if query in name.lower()][: 40 * _MATCHES]
    if not found:
        letters = re.compile("".join(f"[^{c}]*+{c}" for c in map(re.escape, query)), re.I)
        found = list(filter(letters.match, names))

    def rank(name: str) -> tuple[bool, ...]:
        last = name.lower().rstrip("/").rpartition("/")[2]
        begins = last.startswith(query) or name.startswith(query)
        return name.lower() != query, names[name] == "ignored", not begins

    return heapq.nsmallest(_MATCHES, found, rank)


class Composer:
    """The input buffer. A long paste is shown as a mark, and `text` puts it back."""

    def __init__(self, history: History) -> None:
        self.buffer = Buffer(history=history, multiline=True, tempfile_suffix=".md")
        self.buffer.on_text_changed += lambda _: self.suggest()
        self.names: Callable[[str], Mapping[str, str]] = lambda kind: {}
        self.options: list[Option] = []
        self.index = 0
        self._kind, self._typed = "", ""
        self._pastes: dict[str, str] = {}

    @property
    def text(self) -> str:
        return _PASTED.sub(lambda found: self._pastes.get(found[0], found[0]), self.buffer.text)

    def put(self, text: str) -> None:
        self.buffer.document = Document(text)
        self.options = []

    def take(self, *, remember: bool = True) -> str:
        """Empty the input and return its text."""
        text, history = self.text, self.buffer.history
        if remember and text.strip() and history.get_strings()[-1:] != [text]:
            history.append_string(text)
        self.buffer.reset()
        self.options = []
        return text

    def paste(self, data: str) -> None:
        text = data.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.count("\n") + 1
        if lines > _FOLD_LINES or len(text) > _FOLD_LENGTH:
            size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
            self._pastes[mark := f"[Paste {len(self._pastes) + 1}: {size}]"] = text
            text = mark
        self.buffer.insert_text(text)
        self.options = []

    def suggest(self) -> None:
        """Work out the completions for the text before the cursor."""
        before = self.buffer.document.text_before_cursor
        self._kind, self._typed, self.index = "", "", 0
        if found := _COMMAND.fullmatch(before):
            self._kind, self._typed = "commands", found[1]
        elif found := _ARGUMENT.fullmatch(before):
            self._kind, self._typed = _LISTS[found[1]], found[2]
        elif found := _MENTION.search(before[-300:]):
            self._kind, self._typed = "files", found[1]
        names = self.names(self._kind) if self._kind else {}
        slash = "/" * (self._kind == "commands")
        self.options = [Option(slash + n, names[n], n) for n in ranked(self._typed, names)]

    def move(self, step: int) -> None:
        self.index = (self.index + step) % len(self.options)

    def complete(self) -> None:
        name, kind = self.options[self.index].key, self._kind
        if kind == "files" and " " in name:
            name = f'"{name}"'
        self.buffer.delete_before_cursor(len(self._typed))
        self.buffer.insert_text(name + ("=" if kind == "settings" else " " * (name[-1] != "/")))

    def accept(self) -> bool:
        """Handle Enter, which may pick a completion. Returns whether the text should be sent."""
        if not self.options or (self.options[self.index].key == self._typed):
            return True
        kind, name = self._kind, self.options[self.index].key
        if kind == "models" and not self.index and not name.startswith(self._typed):
            return True  # any name may be typed, and the list holds only a few
        # A loose match is shown first, since it may not be what was meant.
        ready = kind in ("commands", "modes", "models") and name.startswith(self._typed)
        self.complete()
        return ready


_HISTORY_BYTES = 1 << 19  # bytes from the end of the file
_LONGEST_REMEMBERED = 20_000


class FileHistory(History):
    """What was typed in a workspace, as one JSON string a line so that terminals can share it.

    A failure to read or write it costs only the history.
    """

    def __init__(self, path: Path, redact: Callable[[str], str]) -> None:
        super().__init__()
        self._path, self._redact = path, redact

    def load_history_strings(self) -> Iterator[str]:
        lines = []
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _HISTORY_BYTES, 0))
            lines = file.read().splitlines()
        for line in lines[:-1001:-1]:
            with contextlib.suppress(ValueError):
                if isinstance(entry := json.loads(line), str):
                    yield entry

    def store_string(self, string: str) -> None:
        if len(string) > _LONGEST_REMEMBERED:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with open(os.open(self._path, flags, 0o600), "w") as file:
                file.write(json.dumps(self._redact(string)) + "\n")
