"""Finds state that a user's function keeps outside `ctx.state`, for `redea.testing.leaks`.

While a `leaks()` block is open, the function's side compares its variables before and after each
call, and the session's side reports the names of those that changed.
"""

import collections
import contextlib
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from redea.extensions.declare import underlying_function
from redea.extensions.identity import closure_of

_MAX_SNAPSHOT_DEPTH = 6

_leak_reports: list[list[str]] = []  # one for each `leaks()` block that is open


@contextlib.contextmanager
def leaks() -> Iterator[list[str]]:
    """List the variables outside `ctx.state` that tools, hooks and commands change in this block.

    Such state would not resume, rewind or fork. Calls in workers are covered too.
    """
    _leak_reports.append(found := list[str]())
    try:
        yield found
    finally:
        _leak_reports[:] = [other for other in _leak_reports if other is not found]


def report_leaks(names: Iterable[str]) -> None:
    for found in _leak_reports:
        found += [name for name in names if name not in found]


def is_looking_for_leaks() -> bool:
    return bool(_leak_reports)


def snapshot_variables(function: Any) -> dict[str, object]:
    """Record the variables of a function's module, closure, defaults and `self`, by name."""
    plain = underlying_function(function)
    variables = getattr(plain, "__globals__", {})
    module = variables.get("__name__", "")
    owners = {
        module.rpartition(".")[2]: variables,
        plain.__name__: _defaults(plain) | closure_of(plain) if inspect.isfunction(plain) else {},
        "self": getattr(getattr(function, "__self__", None), "__dict__", {}),
    }
    return {
        f"{owner}.{name}": _fingerprint(value, module, _MAX_SNAPSHOT_DEPTH)
        for owner, members in owners.items()
        for name, value in list(members.items())
        if not name.startswith("__")
    }


def changed_variables(function: Any, before: Mapping[str, object]) -> tuple[str, ...]:
    """Return the names of the variables that differ from an earlier `snapshot_variables`."""
    after = snapshot_variables(function)
    return tuple(sorted(name for name in {*before, *after} if before.get(name) != after.get(name)))


def _defaults(function: Any) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def _fingerprint(value: Any, module: str, depth: int) -> object:
    """Return something that changes when the value does.

    Objects from outside the user's `module`, such as clients and loggers, count only by identity.
    """
    if isinstance(value, str | bytes | int | float | bytearray | None):
        return repr(value)
    if depth == 0:
        return id(value)
    if isinstance(value, Mapping):
        members: Iterable[Any] = list(value.items())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        members = list(value)
    elif isinstance(value, types.SimpleNamespace) or getattr(value, "__module__", None) == module:
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        attributes = {**getattr(value, "__dict__", {}), **slots}
        members = [pair for pair in attributes.items() if not pair[0].startswith("__")]
    else:
        return repr(value) if type(value).__module__ == "itertools" else id(value)
    return [_fingerprint(member, module, depth - 1) for member in members]
