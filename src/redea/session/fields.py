"""Declares what each field of an event holds, for `gc`, `purge`, `export` and `import`.

Give every field one of the types below. A field that holds only structs needs none, since their
own fields are declared. A `Version` anywhere is a file's content, and a `Change` has its path
checked on import.

A field that is not declared is treated as the worst case: `gc` keeps every blob that it may name,
and `import` resets it, or refuses the archive if it has no default.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Role(enum.Enum):
    PLAIN = enum.auto()
    ID = enum.auto()
    GRANT = enum.auto()
    FOLDER = enum.auto()
    SESSION = enum.auto()
    KEY = enum.auto()
    TEXT_BLOB = enum.auto()
    DATA_BLOB = enum.auto()
    MANIFEST = enum.auto()
    STRUCTS = enum.auto()
    UNDECLARED = enum.auto()


# It refers to nothing and allows nothing, so it may come from anyone.
Plain = Annotated[T, Role.PLAIN]
# The same, but records find each other by it, so `purge --secret` refuses to change it.
Id = Annotated[T, Role.ID]
# It allows, configures or starts something, or names a thing on this machine. An import resets it.
Grant = Annotated[T, Role.GRANT]
# The workspace's path. An import puts in the new one.
Folder = Annotated[T, Role.FOLDER]
# A session's name. An import puts in the new one.
SessionName = Annotated[T, Role.SESSION]
# An idempotency key, which also names a spool. An import makes a new one.
Key = Annotated[T, Role.KEY]
# The digest of a blob of text, from which a secret can be erased.
TextBlob = Annotated[T, Role.TEXT_BLOB]
# The digest of any other blob. One that holds a secret is dropped whole.
DataBlob = Annotated[T, Role.DATA_BLOB]
# The digest of a recorded tree. It becomes empty when the tree is dropped.
Manifest = Annotated[T, Role.MANIFEST]


class Field(NamedTuple):
    name: str
    role: Role
    info: msgspec.structs.FieldInfo


@functools.cache
def fields_of(kind: type[Struct]) -> tuple[Field, ...]:
    return tuple(Field(x.name, _role(x.type), x) for x in msgspec.structs.fields(kind))


def _role(annotation: Any) -> Role:
    if get_origin(annotation) is Annotated:
        declared = [mark for mark in annotation.__metadata__ if isinstance(mark, Role)]
        return declared[-1] if declared else _role(get_args(annotation)[0])
    is_structs = all(isinstance(x, type) and issubclass(x, Struct) for x in leaf_types(annotation))
    return Role.STRUCTS if is_structs else Role.UNDECLARED


def leaf_types(annotation: Any) -> Iterator[Any]:
    """Yield the types inside an annotation's unions and containers, without None and dict keys."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin in (None, Literal):
        yield from () if annotation in (type(None), ...) else (annotation,)
        return
    for part in inner[1:] if origin is dict else inner[:1] if origin is Annotated else inner:
        yield from leaf_types(part)


def structs_in(value: Any) -> Iterator[Struct]:
    """Yield each struct in a value, at any depth, except inside `Plain` and `Id` fields."""
    if isinstance(value, Struct):
        yield value
        for field in _open_fields(type(value)):
            yield from structs_in(getattr(value, field.name))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from structs_in(item)


def values_in(value: Any, *roles: Role) -> Iterator[Any]:
    """Yield the value of each field, at any depth, that has one of these roles."""
    for struct in structs_in(value):
        yield from (getattr(struct, x.name) for x in fields_of(type(struct)) if x.role in roles)


def map_structs(value: T, change: Callable[[Any], Any]) -> T:
    """Return a value with `change` applied to each of `structs_in`, the innermost first."""
    changed: Any = value
    if isinstance(value, Struct):
        fields = _open_fields(type(value))
        inner = {x.name: map_structs(getattr(value, x.name), change) for x in fields}
        changed = change(msgspec.structs.replace(value, **inner))
    elif isinstance(value, dict):
        changed = {key: map_structs(item, change) for key, item in value.items()}
    elif isinstance(value, tuple | list):
        changed = type(value)(map_structs(item, change) for item in value)
    return changed  # type: ignore[no-any-return]


def map_fields(value: T, change: Callable[[Field, Any], Any]) -> T:
    """Return a value in which each field, at any depth, is what `change` returns for it."""

    def changed(struct: Struct) -> Struct:
        new = {x.name: change(x, getattr(struct, x.name)) for x in fields_of(type(struct))}
        return msgspec.structs.replace(struct, **new)

    return map_structs(value, changed)


@functools.cache
def _open_fields(kind: type[Struct]) -> tuple[Field, ...]:
    return tuple(x for x in fields_of(kind) if x.role not in (Role.PLAIN, Role.ID))
