"""Merges layers of raw values into checked settings, and keeps where each value came from."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Literal, get_origin

import msgspec
from msgspec import Struct

from redea.errors import UsageError
from redea.nested import TooDeep, check_depth, check_key, parse_toml
from redea.settings.declare import Origin, Setting, Settings

Registry = Mapping[str, Setting[Any]]
# `model = "…"` is what people write, although `model` is also a table.
ALIASES = {"model": "model.name", "sandbox": "sandbox.backend"}


class Layer(Struct, frozen=True):
    """Raw values from one source. Keys may be dotted, and tables may be nested."""

    label: str
    values: Mapping[str, Any]
    kind: Literal["caller", "project", "other"] = "caller"  # as in `Origin`
    trusted: bool = True
    adds: bool = False  # its lists extend those of earlier layers, and do not replace them


class Typed(Struct, frozen=True):
    """A value as typed in a flag or a variable: TOML, or else a bare string."""

    text: str

    def readings(self) -> Iterator[object]:
        """What the text can mean, the likeliest first."""
        with contextlib.suppress(ValueError):
            if len(document := parse_toml(f"value = {self.text}")) == 1:
                yield document["value"]
        yield self.text


def parse_settings(text: str) -> dict[str, Any]:
    """Parse a file of settings. Raises ValueError."""
    try:
        return parse_toml(text)
    except ValueError:
        if not (short := next((key for key in ALIASES if _parses_without(key, text)), None)):
            raise
    full = ALIASES[short]
    raise ValueError(
        f"`{short} = …` cannot stand beside other `{short}.` settings. Write `{full} = …`, "
        f"or `{full.partition('.')[2]} = …` if there is a `[{short}]` table"
    )


def _parses_without(key: str, text: str) -> bool:
    try:
        parse_toml(re.sub(rf"(?m)^[ \t]*{key}(?=[ \t]*=)", "renamed", text))
    except ValueError:
        return False
    return True


def merge(registry: Registry, layers: Iterable[Layer]) -> tuple[Settings, list[str]]:
    """Merge layers, weakest first. Also returns the keys that untrusted layers could not set."""
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    refused = []
    for layer in layers:
        try:
            named = list(entries(registry, layer.values, layer.label))
        except TooDeep as error:
            raise UsageError(f"{layer.label}: a setting is refused, since {error}.") from None
        for setting, raw in named:
            current = values.get(setting.key, setting.default)
            wanted = _checked(setting, _overlaid(current, raw), layer.label)
            origin = Origin(layer.label, layer.kind)
            if (layer.adds or setting.adds) and is_list(setting):
                wanted = tuple(dict.fromkeys([*(current or ()), *wanted]))
                if (earlier := origins.get(setting.key, origin)).kind == "project":
                    origin = earlier  # or what its trust allowed would be recorded for good
            if layer.trusted or _stays_within(setting, current, wanted):
                values[setting.key] = _applied(setting, current, wanted)
                origins[setting.key] = origin
            else:
                refused.append(setting.key)
    return Settings(values, origins), refused


def narrow(
    registry: Registry, limit: Settings, wanted: Settings, free: Collection[Setting[Any]] = ()
) -> tuple[Settings, list[str]]:
    """Apply to `limit` each wanted value that gives no more authority, as for an untrusted layer.

    The settings in `free` may take any value. Also returns the keys that were refused.
    """
    values, origins, refused = dict(limit.values), dict(limit.origins), []
    for key, value in wanted.values.items():
        setting = registry[key]
        if setting not in free and not _stays_within(setting, limit[setting], value):
            refused.append(key)
        elif value != limit[setting]:
            values[key] = _applied(setting, limit[setting], value)
            origins[key] = wanted.origin(setting)
    return Settings(values, origins), refused


def _stays_within(setting: Setting[Any], current: Any, wanted: Any) -> bool:
    if setting.accumulates or wanted == current:
        return True
    return wanted is not None and setting.guard(current, wanted)


def _applied(setting: Setting[Any], current: Any, wanted: Any) -> Any:
    return type(wanted)(dict.fromkeys([*current, *wanted])) if setting.accumulates else wanted


def entries(
    registry: Registry, values: Mapping[str, Any], origin: str, prefix: str = ""
) -> Iterator[tuple[Setting[Any], object]]:
    """Each setting that the values name, with its raw value."""
    for name, value in values.items():
        check_key(key := prefix + name)
        check_depth(value)
        if key not in registry and isinstance(value, Typed):
            value = first if isinstance(first := next(value.readings()), dict) else value
        if not isinstance(value, dict):
            key = ALIASES.get(key, key)
        if key in registry:
            yield registry[key], value
        elif table := next((k for k in registry if key.startswith(f"{k}.")), None):
            inner = next(value.readings()) if isinstance(value, Typed) else value
            for part in reversed(key.removeprefix(f"{table}.").split(".")):
                inner = {part: inner}
            yield registry[table], inner
        elif isinstance(value, dict) and (value or any(k.startswith(f"{key}.") for k in registry)):
            yield from entries(registry, value, origin, f"{key}.")
        else:
            raise UsageError(
                f"{origin}: there is no setting `{key[:200]}`. {suggestion(registry, key[:200])}"
            )


def suggestion(registry: Registry, key: str) -> str:
    """A sentence that names the setting that a mistyped key probably meant."""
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
