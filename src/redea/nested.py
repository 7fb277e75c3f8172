"""Reads the JSON, TOML and YAML that users and models supply, within one limit on nesting.

A parser that only runs into Python's recursion limit still passes values that are too deep for the
code that walks them later. Every function here raises ValueError for input that it refuses.
"""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from typing import Any

import msgspec

MAX_DEPTH = 100
MAX_KEY_PARTS = 32  # of a dotted key, for which `tomllib` takes quadratic time and memory

# A string need not end, so that one that does not is passed over only once.
_JSON_STRING = r'("(?:[^"\\\r\n]|\\.)*+"?)'
_JSON_COMMENT = r"//[^\r\n\u2028\u2029]*|/\*(?s:.*?)(?:\*/|\Z)"
_TOML_STRING_OR_COMMENT = (
    r'(?s)"""(?:[^\\]|\\.?)*?(?:"{3,5}|\Z)|"(?:[^"\\\n]|\\.)*+"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*"
)


class TooDeep(ValueError):
    def __init__(self, limit: str = f"it is nested over {MAX_DEPTH} levels deep") -> None:
        super().__init__(limit)


def check_depth(value: object) -> None:
    """Raise TooDeep if a value's lists and dicts are nested past the limit."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, since a program's value may hold the same part many times.
        nested = {id(x): x for x in level if isinstance(x, dict | list | tuple) and x}.values()
        if not nested:
            return
        level = [child for x in nested for child in (x.values() if isinstance(x, dict) else x)]
    raise TooDeep


def check_key(dotted: str) -> None:
    """Raise TooDeep if a dotted key has too many parts."""
    if dotted.count(".") >= MAX_KEY_PARTS:
        raise TooDeep(f"a key has over {MAX_KEY_PARTS} parts")


def parse_json(text: str, kind: Any = Any) -> Any:
    """Parse strict JSON as a value of this type."""
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise TooDeep from None
    except msgspec.DecodeError:
        parse_loose_json(text, parse_constant=_refuse)  # which says more than a byte's offset
        raise
    check_depth(value)
    return msgspec.convert(value, kind, str_keys=True)


def parse_loose_json(text: str, **options: Any) -> Any:
    """Parse as `json.loads` does, which also takes NaN and half a surrogate pair."""
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise TooDeep from None
    except json.JSONDecodeError as error:
        _name_character(error, text, error.lineno, error.colno)
        raise
    check_depth(value)
    return value


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")


def _name_character(error: ValueError, text: str, line: int, column: int) -> None:
    """Add the name of the offending character to an error, unless it is ASCII.

    A typographic quote or a no-break space is hard to tell from the plain one.
    """
    found = text.split("\n", line)[line - 1][column - 1 : column]
    if not found.isascii():
        name = unicodedata.name(found, "character").lower()
        error.args = (f"{error}, which is a {name} (U+{ord(found):04X})",)


def without_comments(text: str) -> str:
    """Replace JSON's comments and trailing commas with spaces, so that errors keep their places."""

    def blank(found: re.Match[str]) -> str:
        return found[1] or re.sub(r"[^\n]", " ", found[0])

    for extra in (_JSON_COMMENT, r",(?=\s*+[\]}])"):
        text = re.sub(f"{_JSON_STRING}|{extra}", blank, text)
    return text


def parse_toml(text: str) -> dict[str, Any]:
    """Parse a TOML document. Its keys are checked first, since a long one would hang the parser."""
    for part in re.split(r"[=,\n]", re.sub(_TOML_STRING_OR_COMMENT, "", text)):
        check_key(part)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise TooDeep from None
    except tomllib.TOMLDecodeError as error:
        if place := re.search(
            r"line (\d+), column (\d+)\)$", str(error)
        ):  # only the text says where
            _name_character(error, text, int(place[1]), int(place[2]))
        raise
    check_depth(document)
    return document


def yaml_events(text: str) -> Iterator[Any]:
    """Yield a document's events, with its aliases unexpanded. Also raises `yaml.YAMLError`."""
    import yaml  # heavy

    depth = 0
    for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise TooDeep
        yield event
