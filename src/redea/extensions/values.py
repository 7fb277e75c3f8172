"""Converts between JSON and the Python values that a user's function takes, returns and keeps.

msgspec does the work, except for types that involve pydantic, which go to the pydantic that the
user has imported. Neither can serve alone: each rejects the other's models, and ignores the other's
constraints.
"""

import dataclasses
import json
import math
import sys
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from redea.nested import parse_json
from redea.session.messages import Json, valid


def json_schema(kind: Any) -> Json:
    """Return a type's JSON schema. Raises TypeError if JSON cannot represent the type."""
    return JsonType(kind).schema


def from_json(kind: Any, text: str) -> Any:
    """Parse JSON as a type. Raises ValueError if the text is not JSON or does not fit."""
    return JsonType(kind).convert(parse_json(text), strict=True)


def to_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON, or else as its `repr`.

    It never fails: by now the function has had its effect, and an error would invite a retry.
    """
    if isinstance(value, str):
        return valid(value)
    try:
        return msgspec.json.encode(value, enc_hook=_encodable).decode()
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        return valid(repr(value))


def _encodable(value: Any) -> Any:
    if hasattr(value, "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(value, mode="json", by_alias=True)
    return value.tolist() if hasattr(value, "tolist") else str(value)  # `tolist` is numpy's


def copy_as_json(value: Any, label: str, max_bytes: int) -> Json:
    """Return a deep copy of a dict. Raises ValueError unless it is JSON and small enough."""
    if not isinstance(value, dict):
        raise ValueError(f"{label} must be a dict")
    try:
        _require_json(value, label)
    except RecursionError:
        raise ValueError(f"{label} must be JSON, but contains itself") from None
    except ValueError as error:
        raise ValueError(f"{label} must be JSON, but {error}") from None
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if len(text.encode()) > max_bytes:
        raise ValueError(f"{label} must stay within {max_bytes >> 10} KiB")
    return dict(json.loads(text))


def _require_json(value: Any, label: str) -> None:
    """Raise ValueError for anything that would come back from the log as something else."""
    if isinstance(value, dict):
        for key, member in value.items():
            if not isinstance(key, str) or valid(key) != key:
                raise ValueError(f"{label} has the key {key!r}, and keys must be text")
            _require_json(member, f"{label}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            _require_json(member, f"{label}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{label} is {value}")
    elif isinstance(value, str) and valid(value) != value:
        raise ValueError(f"{label} is not valid Unicode")
    elif not isinstance(value, str | int | float | None):
        raise ValueError(f"{label} is of type {type(value).__name__}")


def map_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each path in a value, at any depth. Objects are modified in place."""
    if isinstance(value, PurePath):
        return type(value)(change(str(value)))
    if isinstance(value, dict):
        return {map_paths(k, change): map_paths(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        members = [map_paths(member, change) for member in value]
        return getattr(value, "_make", type(value))(members)  # `_make` is a named tuple's
    if isinstance(value, msgspec.Struct):
        for name in value.__struct_fields__:
            msgspec.structs.force_setattr(value, name, map_paths(getattr(value, name), change))
    elif dataclasses.is_dataclass(value):
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(value, name, map_paths(getattr(value, name), change))
    elif hasattr(value, "__pydantic_validator__"):
        vars(value).update(map_paths(vars(value), change))
    return value


class JsonType:
    """A type's JSON schema, and conversion to that type. Raises TypeError if it has no schema."""

    def __init__(self, kind: Any) -> None:
        self._kind = Any if kind is object else kind
        self._pydantic_adapter: Any = None
        self._union_members: list[JsonType] = []
        try:
            self.schema = _compact(self._msgspec_schema())
        except _NeedsPydantic:
            try:
                self._pydantic_adapter = sys.modules["pydantic"].TypeAdapter(kind)
                self.schema = _compact(self._pydantic_adapter.json_schema())
            except Exception as error:
                raise TypeError(str(error).partition("\n")[0].rstrip(".")) from None
        for note in get_args(kind)[1:] if get_origin(kind) is Annotated else ():
            if isinstance(note, str):
                self.schema["description"] = note

    def _msgspec_schema(self) -> Json:
        if _uses_pydantic(self._kind):
            raise _NeedsPydantic
        try:
            return msgspec.json.schema(self._kind, schema_hook=_schema_hook)
        except TypeError:
            if get_origin(self._kind) not in (Union, types.UnionType):
                raise
        # msgspec rejects a union with, say, two kinds of object. Those are tried one by one.
        self._union_members = [JsonType(member) for member in get_args(self._kind)]
        schemas = [dict(member.schema) for member in self._union_members]
        shared = {k: v for schema in schemas for k, v in schema.pop("$defs", {}).items()}
        return {"anyOf": schemas, "$defs": shared}

    def convert(self, value: Any, *, strict: bool = False) -> Any:
        """Convert parsed JSON to the type. Raises ValueError, which says what does not fit."""
        if self._pydantic_adapter:
            return self._convert_with_pydantic(value)
        if not self._union_members:
            try:
                return msgspec.convert(value, self._kind, strict=strict, dec_hook=_decode_hook)
            except msgspec.ValidationError as error:
                raise ValueError(str(error)) from None
        problems = []
        for member in self._union_members:
            try:
                return member.convert(value, strict=strict)
            except ValueError as error:
                problems.append(str(error))
        raise ValueError("; or ".join(problems))

    def _convert_with_pydantic(self, value: Any) -> Any:
        try:
            return self._pydantic_adapter.validate_json(json.dumps(value))
        except sys.modules["pydantic"].ValidationError as error:
            places = [(".".join(map(str, ("$", *e["loc"]))), e["msg"]) for e in error.errors()]
            raise ValueError("; ".join(f"{what} - at `{at}`" for at, what in places)) from None


class _NeedsPydantic(Exception):
    """Some part of a type is pydantic's, so pydantic must handle all of it."""


def _uses_pydantic(kind: Any) -> bool:
    if "pydantic" not in sys.modules:
        return False
    package = (kind if isinstance(kind, type) else type(kind)).__module__.partition(".")[0]
    found = package in ("pydantic", "annotated_types") or hasattr(kind, "__pydantic_validator__")
    return found or any(map(_uses_pydantic, get_args(kind)))


def _schema_hook(kind: type) -> Json:
    """Return the schema of a type that msgspec does not know."""
    if _uses_pydantic(kind):
        raise _NeedsPydantic
    if kind is object:
        return {}
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"{getattr(kind, '__name__', kind)} has no JSON form")


def _decode_hook(kind: type, value: Any) -> Any:
    """Convert to one of the types that `_schema_hook` accepts."""
    if kind is object:
        return value
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("Expected a path")
    return kind(value)


def _compact(root: Json) -> Json:
    """Drop a schema's titles, which only cost tokens, and inline each `$ref` that can be."""
    definitions, recursive = root.get("$defs", {}), list[str]()

    def expand(node: Any, enclosing: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(member, enclosing) for member in node]
        if not isinstance(node, dict):
            return node
        flat: Json = {}
        for key, value in node.items():
            if key in ("properties", "patternProperties"):  # a property may be called "title"
                flat[key] = {name: expand(child, enclosing) for name, child in value.items()}
            elif key in ("default", "enum", "const", "examples"):  # these hold data, not schemas
                flat[key] = value
            elif key not in ("title", "$defs", "discriminator"):
                flat[key] = expand(value, enclosing)
        name = flat.get("$ref", "").rpartition("/")[2]
        if name in enclosing and name not in recursive:
            recursive.append(name)
        if name in enclosing or name not in definitions:
            return flat
        del flat["$ref"]
        return expand(definitions[name], (*enclosing, name)) | flat

    schema: Json = expand(root, ())
    for name in recursive:  # `expand` may append to this list
        schema.setdefault("$defs", {})[name] = expand(definitions[name], (name,))
    return schema
