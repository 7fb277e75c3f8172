"""Front matter as people write it, which is often not quite YAML.

Each key is read by itself, so that one flaw costs one value, and plain values need no YAML parser.
"""

import re

from msgspec import Struct

_BLOCK = r"(?ms)\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$"
_KEY = r"(?m)^([A-Za-z][\w-]*)[ \t]*:(?!//)"
_ITEM = r"[\w*.-]+(?:\([^()]*\))?"
_LONGEST = 8192


class Document(Struct, frozen=True):
    fields: dict[str, str]  # the source of each value, by its key in lower case
    body: str

    def text(self, key: str) -> str:
        source = self.fields.get(key.lower(), "")
        return value.strip() if isinstance(value := _value(source), str) else source.strip()

    def items(self, key: str) -> list[str] | None:
        """A list in YAML or with commas, or None if the key is absent or blank."""
        if not (value := _value(self.fields.get(key.lower(), ""))) and value != []:
            return None
        if isinstance(value, dict):  # `write: false`
            return [name for name, on in value.items() if on not in ("false", "no")]
        if isinstance(value, list):
            value = ", ".join(item for item in value if isinstance(item, str))
        return [item for item in re.findall(_ITEM, re.sub(r"\s#.*", "", str(value))) if item != "-"]


def parse(text: str) -> Document:
    if not (block := re.match(_BLOCK, text)):
        return Document({}, text.strip())
    head = re.sub(r"(?m)^#.*\n", "", block[1])
    indent = len(head.lstrip("\n")) - len(head.lstrip())
    _, *parts = re.split(_KEY, re.sub(rf"(?m)^[ \t]{{0,{indent}}}", "", head) if indent else head)
    fields = {
        key.lower(): value[:_LONGEST] for key, value in zip(parts[::2], parts[1::2], strict=True)
    }
    if not fields and head.strip():  # two horizontal rules
        return Document({}, text.strip())
    return Document(fields, text[block.end() :].strip())


def _value(source: str) -> object:
    plain = source.strip()
    if not plain or (plain[0] not in "\"'|>[{-" and not source.lstrip(" \t").startswith("\n")):
        return plain
    import yaml

    try:
        value = yaml.load(f"key: {source}", yaml.BaseLoader)["key"]
        if isinstance(value, str):
            value.encode()  # an escape may have made half a surrogate pair
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return plain
    return value
