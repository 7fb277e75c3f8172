"""A setting's one declaration. Flags, validation and the reference page derive from it."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from msgspec import Struct

T = TypeVar("T")

Guard = Callable[[Any, Any], bool]
"""Given the value so far and an untrusted project's value, says whether the latter may apply."""


def never(current: object, wanted: object) -> bool:
    return False


def always(current: object, wanted: object) -> bool:
    return True


def lower(current: Any, wanted: Any) -> bool:
    """For a limit, where None is no limit."""
    return wanted is not None and (current is None or wanted <= current)


class Setting(Struct, Generic[T], frozen=True, eq=False):
    key: str
    type: Any  # whatever msgspec can convert TOML to, constraints included
    default: T
    description: str
    flag: str | None = None  # a flag for a list repeats
    metavar: str | None = None
    env: str | None = None
    check: Callable[[T], object] | None = None  # raises ValueError, saying what would be right
    guard: Guard = never
    accumulates: bool = False  # a list of restrictions: each layer adds to it and none removes
    recorded: bool = True  # kept in the session, so that resuming needs no flags
    inherited: bool = True  # subagents start from their parent's value


class Settings(Struct, frozen=True):
    """Checked values by key. A key that is absent has its default."""

    values: Mapping[str, Any] = {}
    origins: Mapping[str, str] = {}
    wishes: Mapping[str, Any] = {}  # under a ceiling, what was asked for

    def __getitem__(self, setting: Setting[T]) -> T:
        return cast(T, self.values.get(setting.key, setting.default))

    def origin(self, setting: Setting[Any]) -> str:
        return self.origins.get(setting.key, "default")
