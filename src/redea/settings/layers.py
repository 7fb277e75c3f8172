"""Layers of raw values become checked settings that know where each came from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_origin

import msgspec
from msgspec import Struct

from redea.errors import UsageError
from redea.settings import toml
from redea.settings.declare import Setting, Settings

Registry = Mapping[str, Setting[Any]]
# `model = "…"` is what people write, although `model` is also a table.
_ALIASES = {"model": "model.name", "sandbox": "sandbox.backend"}


class Layer(Struct, frozen=True):
    origin: str
    values: Mapping[str, Any]
    trusted: bool = True


class Typed(Struct, frozen=True):
    """A value as typed in a flag or a variable: TOML, or else a bare string."""

    text: str

    def readings(self) -> Iterator[object]:
        if (value := toml.value_of(self.text)) is not None:
            yield value
        yield self.text


def merge(registry: Registry, layers: Iterable[Layer]) -> tuple[Settings, list[str]]:
    """The settings, weakest layer first, and the keys that an untrusted layer may not set."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    withheld = []
    for layer in layers:
        for setting, raw in _entries(registry, layer.values, layer.origin):
            key = setting.key
            current = values.get(key, setting.default)
            value = _checked(setting, _overlaid(current, raw), layer.origin)
            if setting.accumulates:
                value = type(value)(dict.fromkeys([*current, *value]))
            elif not layer.trusted and value != current and not setting.guard(current, value):
                withheld.append(key)
                continue
            values[key], origins[key] = value, layer.origin
    return Settings(values, origins), withheld


def _entries(
    registry: Registry, values: Mapping[str, Any], origin: str, prefix: str = ""
) -> Iterator[tuple[Setting[Any], object]]:
    for name, value in values.items():
        key = prefix + name
        if key not in registry and isinstance(value, Typed):
            value = first if isinstance(first := next(value.readings()), dict) else value
        if not isinstance(value, dict):
            key = _ALIASES.get(key, key)
        if key in registry:
            yield registry[key], value
        elif table := next((k for k in registry if key.startswith(f"{k}.")), None):
            inner = next(value.readings()) if isinstance(value, Typed) else value
            for part in reversed(key.removeprefix(f"{table}.").split(".")):
                inner = {part: inner}
            yield registry[table], inner
        elif isinstance(value, dict) and (value or any(k.startswith(f"{key}.") for k in registry)):
            yield from _entries(registry, value, origin, f"{key}.")
        else:
            raise UsageError(f"{origin}: there is no setting `{key}`. {suggestion(registry, key)}")


def suggestion(registry: Registry, key: str) -> str:
    from difflib import get_close_matches

    names = {known.rpartition(".")[2]: known for known in registry}
    names |= {s.flag[2:].replace("-", "_"): k for k, s in registry.items() if s.flag}
    names |= {known: known for known in registry}
    close = get_close_matches(key, names, n=1) or get_close_matches(key.split(".")[-1], names, n=1)
    return f"Did you mean `{names[close[0]]}`?" if close else "`redea config` lists them all."


def _overlaid(current: object, new: object) -> object:
    """Tables merge key by key, so a layer need not repeat what it leaves alone."""
    if not isinstance(new, dict):
        return new
    old = msgspec.to_builtins(current)
    if not isinstance(old, dict):
        return new
    return old | {key: _overlaid(old.get(key), value) for key, value in new.items()}


def _checked(setting: Setting[Any], raw: object, origin: str) -> Any:
    readings = list(raw.readings()) if isinstance(raw, Typed) else [raw]
    if is_list(setting) and isinstance(readings[0], str):
        readings = [[readings[0]]]
    problems = []
    for reading in readings:
        try:
            value = msgspec.convert(reading, setting.type)
            if setting.check:
                setting.check(value)
        except (msgspec.ValidationError, ValueError) as error:
            problems.append(str(error).rstrip("."))
        else:
            return value
    hint = f" Choose from {', '.join(options)}." if (options := choices(setting)) else ""
    raise UsageError(f"{origin}: bad value for `{setting.key}`: {problems[0]}.{hint}")


def is_list(setting: Setting[Any]) -> bool:
    return get_origin(setting.type) in (list, tuple)


def choices(setting: Setting[Any]) -> list[str]:
    def within(kind: Any) -> Iterator[str]:
        for argument in getattr(kind, "__args__", ()):
            yield from [argument] if isinstance(argument, str) else within(argument)

    return list(within(setting.type))
