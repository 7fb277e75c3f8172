"""The declaration of a setting, from which its flag, checks and reference entry all derive."""

from collections.abc import Callable, Collection, Iterable, Mapping
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar, cast

from msgspec import Struct

T = TypeVar("T")

Guard = Callable[[Any, Any], bool]
"""Says whether the second value gives a session no more authority than the first."""


def never(current: object, wanted: object) -> bool:
    return False


def always(current: object, wanted: object) -> bool:
    return True


def lower(current: Any, wanted: Any) -> bool:
    """The guard of a limit, where None is no limit."""
    return wanted is not None and (current is None or wanted <= current)


def subset(current: Collection[str], wanted: Collection[str]) -> bool:
    """The guard of a list of permissions."""
    return set(wanted) <= set(current)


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
    adds: bool = False  # each layer adds to this list too, but needs trust for that
    recorded: bool = True  # kept in the session, so that resuming needs no flags
    inherited: bool = True  # subagents start from their parent's value


class Origin(Struct, frozen=True):
    """Where a value came from."""

    label: str  # for people, such as a file's path or a flag
    # "caller" is a flag or an argument given for this very run. "other" is any other source.
    kind: Literal["caller", "project", "other"] = "other"


_DEFAULT = Origin("default")


class Settings(Struct, frozen=True):
    """Checked values by key. A key that is absent has its default."""

    values: Mapping[str, Any] = {}
    origins: Mapping[str, Origin] = {}
    scope: frozenset[str] | None = None  # the keys that may be read, if not all

    def __getitem__(self, setting: Setting[T]) -> T:
        assert self.scope is None or setting.key in self.scope, f"undeclared read of {setting.key}"
        return cast(T, self.values.get(setting.key, setting.default))

    def origin(self, setting: Setting[Any]) -> Origin:
        return self.origins.get(setting.key, _DEFAULT)

    def replaced(self, values: Mapping[str, Any]) -> "Settings":
        """A copy with these values, which are not checked."""
        return Settings({**self.values, **values}, self.origins, self.scope)

    def only(self, wanted: Iterable[Setting[Any]]) -> "Settings":
        """A copy on which reading any other setting is an error."""
        values = {setting.key: self[setting] for setting in wanted}
        return Settings(values, self.origins, frozenset(values))


def declared_in(*modules: ModuleType) -> list[Setting[Any]]:
    """The settings that these modules declare."""
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, Setting)]
