"""The values that a user's function takes, returns and keeps, on their way to or from the log."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import msgspec

from redea.session.messages import valid


def to_text(value: Any) -> str:
    """Never fails: by now the effect has happened, and an error would invite a second one."""
    if isinstance(value, str):
        return valid(value)
    try:
        return msgspec.json.encode(value, enc_hook=_encodable).decode()
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        return valid(repr(value))


def _encodable(value: Any) -> Any:
    if hasattr(value, "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(value, mode="json", by_alias=True)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def require_json(value: Any, where: str) -> None:
    """Raises ValueError for whatever would come back from the log as something else."""
    if isinstance(value, dict):
        for key, member in value.items():
            if not isinstance(key, str) or valid(key) != key:
                raise ValueError(f"{where} has the key {key!r}, and keys must be text")
            require_json(member, f"{where}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            require_json(member, f"{where}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{where} is {value}")
    elif isinstance(value, str) and valid(value) != value:
        raise ValueError(f"{where} is not valid Unicode")
    elif not isinstance(value, str | int | float | None):
        raise ValueError(f"{where} is of type {type(value).__name__}")


def with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """A newly converted value, with each path in it replaced, however deep."""
    if isinstance(value, PurePath):
        return type(value)(change(str(value)))
    if isinstance(value, dict):
        return {with_paths(k, change): with_paths(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        members = [with_paths(member, change) for member in value]
        return getattr(value, "_make", type(value))(members)
    if isinstance(value, msgspec.Struct):
        for name in value.__struct_fields__:
            msgspec.structs.force_setattr(value, name, with_paths(getattr(value, name), change))
    elif dataclasses.is_dataclass(value):
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(value, name, with_paths(getattr(value, name), change))
    elif hasattr(value, "__pydantic_validator__"):
        vars(value).update(with_paths(vars(value), change))
    return value
