"""Derives a tool's JSON schema from its Struct of arguments, and parses a call into that Struct."""

from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from redea.nested import parse_json
from redea.session.messages import Call, Json
from redea.tools.contract import Tool

UNLISTED = msgspec.Meta(extra={"unlisted": True})
"""Annotates an argument that only translated calls use, so the schema leaves it out."""
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Malformed(Exception):
    """A call names no tool, or its arguments do not fit. The message is for the model."""


def parse(call: Call, tools: Mapping[str, Tool]) -> tuple[Tool, Any]:
    """Return the tool that a call names, and the call's arguments as that tool's Struct."""
    if (tool := tools.get(call.name)) is None:
        raise Malformed(f"There is no tool `{call.name}`. The tools are: {', '.join(tools)}.")
    schema = tool.spec.schema
    properties, required = schema.get("properties", {}), schema.get("required", ())
    names = ", ".join(name if name in required else f"{name} (optional)" for name in properties)
    usage = f"Nothing ran. `{call.name}` takes: {names or 'no arguments'}."
    try:
        given = parse_json(call.arguments.strip() or "{}")
    except ValueError as error:
        raise Malformed(f"The arguments are not valid JSON: {error}. {usage}") from None
    if isinstance(given, dict):
        # Models send null for an optional argument that they mean to leave out.
        given = {
            name: value for name, value in given.items() if value is not None or name in required
        }
    try:
        return tool, msgspec.convert(given, tool.arguments, strict=False)
    except msgspec.ValidationError as error:
        raise Malformed(f"Bad arguments: {error}. {usage}") from None


def schema_of(annotation: Any) -> Json:
    """Return the JSON schema of a Struct of arguments, or of the type of one of its fields.

    Schemas are sent with every request, and cost tokens. So unlike msgspec's own, this leaves out
    defaults, bounds and nulls. `parse` still enforces them.
    """
    origin, parameters = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner, meta = parameters
        schema = schema_of((meta.extra or {}).get("shown_as", inner))
        return schema | {"description": meta.description} if meta.description else schema
    if origin in (Union, UnionType):
        (optional,) = (member for member in parameters if member is not NoneType)
        return schema_of(optional)
    if origin is Literal:
        return {"type": "string", "enum": list(parameters)}
    if origin in (list, tuple):
        return {"type": "array", "items": schema_of(parameters[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": True}
    if annotation in _JSON_TYPES:
        return {"type": _JSON_TYPES[annotation]}
    fields = [f for f in msgspec.structs.fields(annotation) if UNLISTED not in get_args(f.type)]
    schema = {"type": "object", "properties": {f.name: schema_of(f.type) for f in fields}}
    required = [field.name for field in fields if field.required]
    return schema | {"required": required} if required else schema


def shown_as(simpler: type) -> msgspec.Meta:
    """Annotate a lenient type, so that the schema shows the model this simpler one instead."""
    return msgspec.Meta(extra={"shown_as": simpler})
