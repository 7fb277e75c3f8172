"""Finds a text that is to be purged in bytes, files and events, and replaces it with a mark."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_origin
from urllib.parse import quote, quote_plus

import msgspec
from msgspec.structs import replace

from redea.errors import UsageError
from redea.maintenance import held_repositories, sessions
from redea.maintenance.blobs import PieceSearch
from redea.session.fields import Role, fields_of, leaf_types
from redea.workspace.git.program import GitError

T = TypeVar("T")

MARK = "[erased]"
MAX_SECRET_LENGTH = 65_536
_MIN_SECRET_LENGTH = 8
_MIN_LINE_LENGTH = 16  # for a line of a secret to be erased on its own
_READ_BYTES = 1 << 20
# Records find each other by the fields of other roles, so erasing from one would break a log.
_ERASABLE = (Role.PLAIN, Role.GRANT, Role.STRUCTS, Role.UNDECLARED)


class Secret:
    """Finds one secret in its usual spellings and encodings, and replaces it with `MARK`."""

    def __init__(self, text: str) -> None:
        text, low, high = text.strip(), _MIN_SECRET_LENGTH, MAX_SECRET_LENGTH
        if not low <= len(text) <= high or len(set(text)) < 3 or MARK in text:
            raise UsageError(
                f"A secret must have {low} to {high:,} characters, of at least 3 kinds. "
                "Erasing less would wreck unrelated text. Purge the whole session instead."
            )
        # Tools number and quote lines and change their endings, so each line also counts by itself.
        # The BEGIN and END lines of a PEM key are not secret.
        lines = (line.strip() for line in text.splitlines())
        parts = {text, *(x for x in lines if len(x) >= _MIN_LINE_LENGTH and x[:5] != "-----")}
        self._texts = sorted({x for part in parts for x in _spellings(part)}, key=len, reverse=True)
        self._bytes = [spelling.encode() for spelling in self._texts]
        self._bytes += [part.encode("utf-16-le")[:-1] for part in parts]
        self._bytes += [part.encode("utf-16-be")[1:] for part in parts]
        self._bytes += [part.encode("latin-1") for part in parts if max(part) <= "\xff"]

    def is_in(self, data: bytes) -> bool:
        return any(spelling in data for spelling in self._bytes)

    def is_in_folder(self, folder: Path) -> bool:
        """Search names, links and contents. What cannot be read is taken to hold the secret."""
        for path, info in sessions.walk(folder):
            try:
                if self.is_in(os.fsencode(os.path.relpath(path, folder))):
                    return True
                if stat.S_ISLNK(info.st_mode) and self.is_in(os.fsencode(os.readlink(path))):
                    return True
                if stat.S_ISREG(info.st_mode) and self.is_in_file(path):
                    return True
            except OSError:
                return True
        return False

    def is_in_file(self, path: str) -> bool:
        search = self.search()
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            while not search.found and (piece := file.read(_READ_BYTES)):
                search.feed(piece)
        return search.found

    def is_in_repository(self, folder: Path) -> bool:
        """Return whether it is in what is held of a repository, or that cannot be read."""
        search = self.search()
        try:
            for piece in held_repositories.contents(folder):
                search.feed(piece)
                if search.found:
                    break
        except (OSError, GitError):
            return True
        return search.found

    def search(self) -> PieceSearch:
        return PieceSearch(self.is_in, overlap=max(map(len, self._bytes)))

    def erase_bytes(self, data: bytes) -> bytes:
        for spelling in self._bytes:
            data = data.replace(spelling, MARK.encode())
        return data

    def erase(self, value: T) -> T:
        """Erase the secret from a text, an event or a command, at any depth.

        Raises UsageError if it is in a field that a log cannot do without.
        """
        clean: Any = value
        match value:
            case str():
                clean = self._erase_text(value)
            case dict():
                clean = {self.erase(key): self.erase(item) for key, item in value.items()}
            case list() | tuple():
                clean = type(value)(map(self.erase, value))
            case msgspec.Struct():
                clean = replace(value, **dict(self._changed_fields(value)))
        return cast(T, clean)

    def _erase_text(self, text: str) -> str:
        for spelling in self._texts:
            text = text.replace(spelling, MARK)
        if "\\u" in text and text.lstrip()[:1] in ("{", "["):  # JSON may escape any character
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(text)
                if (clean := self.erase(value)) != value:
                    return msgspec.json.encode(clean).decode()
        return text

    def _changed_fields(self, struct: msgspec.Struct) -> Iterator[tuple[str, object]]:
        for name, role, info in fields_of(type(struct)):
            old = getattr(struct, name)
            if (new := self.erase(old)) != old:
                is_choice = any(get_origin(kind) is Literal for kind in leaf_types(info.type))
                if role not in _ERASABLE or is_choice:
                    raise cannot_erase(f"`{name}`")
                yield name, new


def _spellings(text: str) -> set[str]:
    """Return a text as it is, and as JSON and URLs escape it."""
    found = {text}
    for _ in range(2):  # a call's arguments are JSON, and may hold more of it
        found |= {json.dumps(x, ensure_ascii=only)[1:-1] for x in found for only in (True, False)}
        found |= {re.sub(r"(?<!\\)/", r"\\/", x) for x in found}
    return found | {quote(text), quote(text, safe=""), quote_plus(text)}


def cannot_erase(what: str) -> UsageError:
    return UsageError(
        f"Nothing was erased, because the text is part of a session's {what}, without which its "
        "log cannot be read. Give more of the secret, or purge the whole session."
    )
