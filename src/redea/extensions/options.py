"""The values of the settings that extensions declare."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from redea.errors import UsageError
from redea.extensions.declare import OPTIONS, Option
from redea.extensions.shapes import Shape

T = TypeVar("T")
_ABSENT: Any = object()


def checked(option: Option[T]) -> Option[T]:
    name, default = option.name, option.default
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a setting. Use letters, digits, `_`, `-` and `.`.")
    kind = option.type or (Any if default is None else type(default))
    try:
        Shape(kind)
    except TypeError as error:
        raise UsageError(f"The setting `{name}` cannot have that type: {error}.") from None
    return dataclasses.replace(option, name=name.removeprefix("ext."), type=kind)


class Values:
    """`ctx.settings`."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._table = table

    def __getitem__(self, setting: Option[Any] | str) -> Any:
        name = setting.removeprefix("ext.") if isinstance(setting, str) else setting.name
        option = OPTIONS.get(name) if isinstance(setting, str) else setting
        raw: Any = self._table
        for part in name.split("."):
            raw = raw.get(part, _ABSENT) if isinstance(raw, Mapping) else _ABSENT
        if option:
            return copy.deepcopy(option.default) if raw is _ABSENT else _converted(option, raw)
        if raw is _ABSENT:
            raise UsageError(f"`ext.{name}` is not set. Declare its default with redea.setting.")
        return copy.deepcopy(raw)


def _converted(option: Option[Any], raw: Any) -> Any:
    # `--set` cannot know the type, so it reads 42 as a number and a lone item as no list.
    readings = [raw, [raw]]
    if isinstance(raw, int | float):
        readings.insert(1, str(raw).lower())
    shape, problems = Shape(option.type), []
    for reading in readings:
        try:
            return shape.convert(reading, strict=True)
        except ValueError as error:
            problems.append(str(error))
    about = f" {option.description}" if option.description else ""
    raise UsageError(f"Bad value for `ext.{option.name}`: {problems[0]}.{about}")
