"""Reads the tools' JSON schemas for the text protocols, and converts values to their types."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from redea.inference.schemas import referenced
from redea.nested import parse_loose_json
from redea.session.messages import Json, ToolSpec

Schemas = Mapping[str, Json]
"""By tool name."""

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def schemas_of(tools: Sequence[ToolSpec]) -> Schemas:
    return {tool.name: tool.schema for tool in tools}


def parameters(schema: Json) -> Json:
    """Return each parameter's own schema, required ones first."""
    found, needed = schema.get("properties") or {}, schema.get("required") or ()
    names = sorted(found, key=lambda name: name not in needed)
    return {name: _followed(found[name], schema) for name in names}


def types(schema: Json) -> list[str]:
    """Return the JSON types that a value may have, or none if the schema does not say."""
    if kind := schema.get("type"):
        return [kind] if isinstance(kind, str) else list(kind)
    if values := schema.get("enum"):
        return list(dict.fromkeys(_TYPES[type(value)] for value in values))
    choices = schema.get("anyOf") or schema.get("oneOf") or ()
    # A choice without a type of its own is a reference, nearly always to an object.
    found = [types(each) or ["object"] for each in choices if isinstance(each, dict)]
    return list(dict.fromkeys(kind for kinds in found for kind in kinds))


def coerce(arguments: Json, schema: Json) -> Json:
    """Convert values whose meaning is clear although their type is wrong, such as "10" for 10."""
    known = parameters(schema)
    return {
        name: _coerced(value, types(known[name])) if name in known else value
        for name, value in arguments.items()
    }


def dumps(value: object) -> str:
    """Return readable JSON. A lone surrogate becomes its escape, so the text is valid Unicode."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _coerced(value: Any, wanted: list[str]) -> Any:
    if not wanted or value is None or _fits(value, wanted):
        return value
    if not isinstance(value, str):
        return dumps(value) if "string" in wanted else value
    spelled = value.strip()
    spelled = {"True": "true", "False": "false", "None": "null"}.get(spelled, spelled)
    try:
        parsed = parse_loose_json(spelled, strict=False)
    except ValueError:
        return value  # the tool's own check of its arguments will say what is wrong
    return parsed if _fits(parsed, wanted) else value


def _fits(value: object, wanted: list[str]) -> bool:
    kind = _TYPES[type(value)]
    return kind in wanted or (kind == "integer" and "number" in wanted)


def _followed(schema: object, root: Json) -> Json:
    """Return the schema with its `$ref`, if it has one, resolved within `root`."""
    if not isinstance(schema, dict):  # `true` is a schema too
        return {}
    return referenced(root, str(schema.get("$ref", ""))) | schema
