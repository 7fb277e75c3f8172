"""Python types as JSON Schema, and JSON as those types. pydantic serves only its own types."""

import json
import sys
import types
from pathlib import PurePath
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from redea.session.messages import Json

_NAMED = ("properties", "patternProperties")
_LITERAL = ("default", "enum", "const", "examples")


class _NeedsPydantic(Exception):
    pass


class Shape:
    """A type's schema, and conversion to it. Raises TypeError if JSON cannot stand for it."""

    def __init__(self, kind: Any) -> None:
        self._kind = Any if kind is object else kind
        self._adapter: Any = None
        self._members: list[Shape] = []
        try:
            self.schema = _flat(self._native_schema())
        except _NeedsPydantic:
            try:
                self._adapter = sys.modules["pydantic"].TypeAdapter(kind)
                self.schema = _flat(self._adapter.json_schema())
            except Exception as error:
                raise TypeError(str(error).partition("\n")[0].rstrip(".")) from None
        for note in get_args(kind)[1:] if get_origin(kind) is Annotated else ():
            if isinstance(note, str):
                self.schema["description"] = note

    def _native_schema(self) -> Json:
        if _from_pydantic(self._kind):
            raise _NeedsPydantic
        try:
            return msgspec.json.schema(self._kind, schema_hook=_custom_schema)
        except TypeError:
            if get_origin(self._kind) not in (Union, types.UnionType):
                raise
        # msgspec takes only unions whose members it can tell apart at a glance.
        self._members = [Shape(member) for member in get_args(self._kind)]
        schemas = [dict(member.schema) for member in self._members]
        shared = {k: v for schema in schemas for k, v in schema.pop("$defs", {}).items()}
        return {"anyOf": schemas, "$defs": shared}

    def convert(self, value: Any, *, strict: bool = False) -> Any:
        """Raises ValueError, saying what does not fit."""
        if self._adapter:
            return self._validate(value)
        if not self._members:
            try:
                return msgspec.convert(value, self._kind, strict=strict, dec_hook=_custom_value)
            except msgspec.ValidationError as error:
                raise ValueError(str(error)) from None
        problems = []
        for member in self._members:
            try:
                return member.convert(value, strict=strict)
            except ValueError as error:
                problems.append(str(error))
        raise ValueError("; or ".join(problems))

    def _validate(self, value: Any) -> Any:
        try:
            return self._adapter.validate_json(json.dumps(value))
        except sys.modules["pydantic"].ValidationError as error:
            places = [(".".join(map(str, ("$", *e["loc"]))), e["msg"]) for e in error.errors()]
            raise ValueError("; ".join(f"{what} - at `{at}`" for at, what in places)) from None


def _from_pydantic(kind: Any) -> bool:
    if "pydantic" not in sys.modules:
        return False
    home = (kind if isinstance(kind, type) else type(kind)).__module__.partition(".")[0]
    ours = home in ("pydantic", "annotated_types") or hasattr(kind, "__pydantic_validator__")
    return ours or any(map(_from_pydantic, get_args(kind)))


def _custom_schema(kind: type) -> Json:
    if _from_pydantic(kind):
        raise _NeedsPydantic
    if kind is object:
        return {}
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"{getattr(kind, '__name__', kind)} has no JSON form")


def _custom_value(kind: type, value: Any) -> Any:
    if kind is object:
        return value
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("Expected a path")
    return kind(value)


def _flat(root: Json) -> Json:
    """Without titles, which only cost tokens, and with references only where a type recurses."""
    definitions, recursive = root.get("$defs", {}), list[str]()

    def expand(node: Any, trail: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(member, trail) for member in node]
        if not isinstance(node, dict):
            return node
        flat: Json = {}
        for key, value in node.items():
            if key in _NAMED:
                flat[key] = {name: expand(child, trail) for name, child in value.items()}
            elif key not in ("title", "$defs", "discriminator"):
                flat[key] = value if key in _LITERAL else expand(value, trail)
        name = flat.get("$ref", "").rpartition("/")[2]
        if name in trail and name not in recursive:
            recursive.append(name)
        if name in trail or name not in definitions:
            return flat
        del flat["$ref"]
        return expand(definitions[name], (*trail, name)) | flat

    schema: Json = expand(root, ())
    for name in recursive:  # it grows meanwhile
        schema.setdefault("$defs", {})[name] = expand(definitions[name], (name,))
    return schema


def json_schema(kind: Any) -> Json:
    """Raises TypeError for a type that JSON cannot stand for."""
    return Shape(kind).schema


def from_json(kind: Any, text: str) -> Any:
    """Raises ValueError if the text is not JSON that fits the type."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    return Shape(kind).convert(value, strict=True)
