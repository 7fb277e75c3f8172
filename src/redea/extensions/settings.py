"""The setting that names extension files, and the settings that extensions declare under `ext`."""

import copy
import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar, overload

from msgspec import Struct

from redea.errors import UsageError
from redea.extensions.values import JsonType
from redea.session.messages import Json
from redea.settings.declare import Setting

T = TypeVar("T")
_ABSENT: Any = object()

EXTENSIONS: Setting[tuple[str, ...]] = Setting(
    "extensions",
    tuple[str, ...],
    (),
    "Python files that add tools, commands, hooks and Directors. They run outside the sandbox.",
    flag="--extension",
    metavar="FILE",
)
EXT: Setting[dict[str, Any]] = Setting(
    "ext",
    dict[str, Any],
    {},
    'The settings that extensions declare, such as `ext.greeting = "hello"`.',
)


class ExtensionSetting(Struct, Generic[T], frozen=True):
    """A setting under `ext`, as `redea.setting` declares it."""

    name: str
    default: T
    description: str
    type: Any


DECLARED_SETTINGS: dict[str, ExtensionSetting[Any]] = {}  # in this process, by name


def setting(
    name: str, default: T, description: str = "", *, type: Any = None
) -> ExtensionSetting[T]:
    """Declare `ext.NAME`, which `ctx.settings` reads. Its type is the default's unless given."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a setting. Use letters, digits, `_`, `-` and `.`.")
    kind = type or (Any if default is None else default.__class__)
    try:
        JsonType(kind)
    except TypeError as error:
        raise UsageError(f"The setting `{name}` cannot have that type: {error}.") from None
    declared = ExtensionSetting(name.removeprefix("ext."), default, description, kind)
    DECLARED_SETTINGS[declared.name] = declared
    return declared


class SettingValues:
    """`ctx.settings`: reads the `ext` table, and converts each value to its declared type."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._table = table

    @overload
    def __getitem__(self, key: ExtensionSetting[T]) -> T: ...
    @overload
    def __getitem__(self, key: str) -> Any: ...
    def __getitem__(self, key: ExtensionSetting[Any] | str) -> Any:
        name = key.removeprefix("ext.") if isinstance(key, str) else key.name
        declared = DECLARED_SETTINGS.get(name) if isinstance(key, str) else key
        raw: Any = self._table
        for part in name.split("."):
            raw = raw.get(part, _ABSENT) if isinstance(raw, Mapping) else _ABSENT
        if declared:
            return copy.deepcopy(declared.default) if raw is _ABSENT else _convert(declared, raw)
        if raw is _ABSENT:
            raise UsageError(f"`ext.{name}` is not set. Declare its default with redea.setting.")
        return copy.deepcopy(raw)


def _convert(declared: ExtensionSetting[Any], raw: Any) -> Any:
    # `--set` cannot know the type, so it gives a number for "42" and no list for a single item.
    readings = [raw, str(raw).lower(), [raw]] if isinstance(raw, int | float) else [raw, [raw]]
    kind, problems = JsonType(declared.type), []
    for reading in readings:
        try:
            return kind.convert(reading, strict=True)
        except ValueError as error:
            problems.append(str(error))
    about = f" {declared.description}" if declared.description else ""
    raise UsageError(f"Bad value for `ext.{declared.name}`: {problems[0]}.{about}")


def check_keys(table: Json, declared: set[str]) -> list[str]:
    """Return a warning for each key of `ext` that is not declared. Raise for a likely typo.

    The others are no error, since they may belong to an extension that is not loaded now.
    """
    warnings = []
    for name in _undeclared(table, declared):
        problem = f"No loaded extension declares the setting `ext.{name}`."
        if close := difflib.get_close_matches(name, declared, n=1, cutoff=0.8):
            raise UsageError(f"{problem} Did you mean `ext.{close[0]}`?")
        known = ", ".join(f"ext.{one}" for one in sorted(declared)) or "none"
        warnings.append(f"{problem} They declare: {known}.")
    return warnings


def _undeclared(table: Json, declared: set[str], prefix: str = "") -> Iterator[str]:
    for part, value in table.items():
        if (name := prefix + part) not in declared:
            is_table = isinstance(value, dict)
            yield from _undeclared(value, declared, f"{name}.") if is_table else [name]
