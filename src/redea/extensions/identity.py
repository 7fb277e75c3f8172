"""Flattens any Python value into plain values that identify it, and are the same in every process.

A resumed workflow compares its arguments by these, and a step's arguments are searched for paths.

- Data, such as a list, a dataclass or a date, contributes all that it holds.
- Any other object, such as a client or a closure, contributes its type and the values that it was
  built with. Its lists, sets and dicts are left out, since they probably hold state that changes.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import os
import re
import types
from collections.abc import Hashable, Iterator, Mapping, Set
from typing import Any

_MAX_OBJECT_DEPTH = 4
_NAMESPACES = ("SimpleNamespace", "Namespace")


def plain_values(value: Any, enclosing: tuple[int, ...] = (), depth: int = 0) -> Iterator[Any]:
    """Yield a value's strings, paths, bytes, numbers and Nones.

    A tuple of one label marks where a container begins or ends. `enclosing` has the ids of the
    containers around the value, to stop at a cycle.
    """
    if isinstance(value, enum.Enum):
        yield from ((type(value).__qualname__,), value.name, str(value.value))
    elif isinstance(value, str | bytes | int | float | os.PathLike | None):
        yield value
    elif id(value) in enclosing or depth > _MAX_OBJECT_DEPTH:
        yield ("…",)
    else:
        label, members, is_data = _parts(value)
        if not is_data:
            members = [one for one in members if not isinstance(one, list | set | dict | bytearray)]
        inner = [
            [*plain_values(m, (*enclosing, id(value)), depth + (not is_data))] for m in members
        ]
        yield (label,)
        for values in sorted(inner, key=repr) if isinstance(value, Mapping | Set) else inner:
            yield from values
        yield ("end",)


def values_in_function(function: Any) -> Iterator[Any]:
    """Yield the plain values that a function holds or names: its closure, constants and globals."""
    yield from plain_values(function)
    function = inspect.unwrap(getattr(function, "func", function))
    if code := getattr(function, "__code__", None):
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        named = (function.__globals__.get(name) for name in code.co_names)
        values = [*code.co_consts, *defaults, *named]
        yield from (value for value in values if isinstance(value, str | os.PathLike))


def closure_of(function: Any) -> dict[str, Any]:
    """Return the variables of enclosing functions that a function uses, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    return variables


def _parts(value: Any) -> tuple[str, list[Any], bool]:
    """A value's label and members, and whether it is data."""
    kind = type(value)
    if isinstance(value, Mapping):
        return "mapping", list(value.items()), True
    if isinstance(value, list | tuple | Set):
        return "collection", list(value), True
    if isinstance(value, functools.partial):
        return "partial", [value.func, *value.args, *sorted(value.keywords.items())], False
    if inspect.ismethod(value):
        return value.__name__, [value.__self__], False
    if inspect.isfunction(value):
        code = value.__code__  # which alone tells one lambda from another
        body = [*code.co_names, *code.co_consts] if value.__name__ == "<lambda>" else []
        return value.__qualname__, [*closure_of(value).values(), *body], False
    if isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
        return getattr(value, "__qualname__", "") or getattr(value, "__name__", ""), [], False
    if (fields := _fields(value)) is not None:
        return kind.__qualname__, [getattr(value, name, None) for name in fields], True
    # Asked of the class, since a proxy such as an RPC client has every method.
    if hasattr(kind, "tolist"):  # an array
        return kind.__qualname__, [value.tolist()], True
    if hasattr(kind, "get_secret_value"):
        return kind.__qualname__, [value.get_secret_value()], True
    has_equality = any("__eq__" in vars(base) for base in kind.__mro__[:-1])
    if has_equality and isinstance(value, Hashable) and not inspect.iscode(value):
        # A date, a decimal, a UUID or a URL.
        return kind.__qualname__, [re.sub(r" at 0x\w+", "", repr(value))], True
    return kind.__qualname__, _constructor_arguments(value), False


def _fields(value: Any) -> list[str] | None:
    """The names of a record's fields, or None if the value is no record."""
    kind = type(value)
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if field.compare and field.init]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__ if field.eq and field.init]
    if hasattr(kind, "__pydantic_validator__") or kind.__name__ in _NAMESPACES:
        return sorted(vars(value))
    return getattr(kind, "__struct_fields__", None)


def _constructor_arguments(value: Any) -> list[Any]:
    """The attributes that are named like a parameter of `__init__`.

    Others, such as a connection, a counter or a random id, differ from one process to the next.
    """
    names: set[str] = set()
    for kind in type(value).__mro__:
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            names.update(inspect.signature(constructor).parameters)
    found = []
    for name in sorted({*names, *(f"_{name}" for name in names)}):
        with contextlib.suppress(AttributeError):
            member = inspect.getattr_static(value, name)  # a property could do anything
            is_slot = isinstance(member, types.MemberDescriptorType)
            found.append(getattr(value, name) if is_slot else member)
    return found
