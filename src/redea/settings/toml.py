"""TOML, with its parser loaded only when there is something to parse."""

from typing import Any


def parse(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    if not text:
        return {}
    import tomllib

    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise ValueError(error) from None


def value_of(text: str) -> object | None:
    """None if the text is no single value."""
    if text[:1].isalpha() and not text.startswith(("true", "false", "inf", "nan")):
        return None
    if text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 19:
        return int(text)
    try:
        document = parse(f"value = {text}")
    except ValueError:
        return None
    return document["value"] if len(document) == 1 else None
