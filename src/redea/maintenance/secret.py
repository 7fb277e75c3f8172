"""One secret in its usual spellings, and values with a mark in its place."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, TypeVar, get_origin
from urllib.parse import quote, quote_plus

import msgspec
from msgspec.structs import replace

from redea.errors import UsageError

T = TypeVar("T")

MARK = "[erased]"
SHORTEST = 8
LONGEST = 65_536
_SHORTEST_LINE = 16
# Fields by which records find each other, or that only redea writes.
_STRUCTURE = {
    *("session", "parent_session", "child", "source", "workspace", "id", "call", "key", "nonce"),
    *("digest", "manifest", "blob", "output", "request", "profile", "model", "media_type"),
    *("effects", "hooks"),
}


class Secret:
    def __init__(self, text: str) -> None:
        text = text.strip()
        if not SHORTEST <= len(text) <= LONGEST or len(set(text)) < 3 or MARK in text:
            raise UsageError(
                f"A secret must have {SHORTEST} to {LONGEST:,} characters, of at least 3 kinds. "
                "Erasing less would wreck unrelated text. Purge the whole session instead."
            )
        # Tools number, quote and re-end lines, so each line of a longer secret counts by itself.
        lines = (line.strip() for line in text.splitlines())
        parts = {text, *(x for x in lines if len(x) >= _SHORTEST_LINE and x[:5] != "-----")}
        self._forms = sorted({f for part in parts for f in _spellings(part)}, key=len, reverse=True)
        wide = [part.encode("utf-16-le")[:-1] for part in parts]
        wide += [part.encode("utf-16-be")[1:] for part in parts]
        self._bytes = [*(form.encode() for form in self._forms), *wide]
        self._bytes += [part.encode("latin-1") for part in parts if max(part) <= "\xff"]
        self.reach = max(map(len, self._bytes))

    def is_in(self, data: bytes) -> bool:
        return any(form in data for form in self._bytes)

    def out_of_bytes(self, data: bytes) -> bytes:
        for form in self._bytes:
            data = data.replace(form, MARK.encode())
        return data

    def out_of_text(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, MARK)
        if "\\u" in text and text.lstrip()[:1] in ("{", "["):  # JSON may escape any character
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(text)
                if (clean := self._walk(value)) != value:
                    return msgspec.json.encode(clean).decode()
        return text

    def out_of(self, value: T) -> T:
        """For events and commands, and all that is in them."""
        clean: T = self._walk(value)
        return clean

    def _walk(self, value: Any) -> Any:
        match value:
            case str():
                return self.out_of_text(value)
            case dict():
                return {self._walk(key): self._walk(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(self._walk, value))
            case msgspec.Struct():
                return replace(value, **dict(self._changes(value)))
        return value

    def _changes(self, value: msgspec.Struct) -> Iterator[tuple[str, object]]:
        for name in value.__struct_fields__:
            old = getattr(value, name)
            if (new := self._walk(old)) == old:
                continue
            kind = next(f.type for f in msgspec.structs.fields(value) if f.name == name)
            if name in _STRUCTURE or get_origin(kind) is Literal:
                raise structural(f"`{name}`")
            yield name, new


def structural(what: str) -> UsageError:
    return UsageError(
        f"Nothing was erased, because the text is part of a session's {what}, without which its "
        "log cannot be read. Give more of the secret, or purge the whole session."
    )


def _spellings(text: str) -> set[str]:
    found = {text}
    for _ in range(2):  # a call's arguments are JSON, and may hold more of it
        found |= {json.dumps(x, ensure_ascii=wide)[1:-1] for x in found for wide in (True, False)}
        found |= {re.sub(r"(?<!\\)/", r"\\/", x) for x in found}
    return found | {quote(text), quote(text, safe=""), quote_plus(text)}
