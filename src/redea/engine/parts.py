"""A part of a session's runtime: something that is built from settings, and must follow them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from redea.settings.declare import Setting, Settings


class _Closable(Protocol):
    async def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)


class Part(Generic[T]):
    """Builds its value on first use, and knows when the settings have left it out of date.

    `build` sees only the settings in `reads`, and reading any other is an error. So no setting can
    affect the value without a change to it being noticed.
    """

    def __init__(
        self,
        settings: Callable[[], Settings],
        reads: Sequence[Setting[Any]],
        build: Callable[[Settings], T],
    ) -> None:
        self._settings, self._reads, self._build = settings, reads, build
        self._built_from = Settings()
        self.built: T | None = None

    def get(self) -> T:
        if self.built is None:
            self._built_from = self._settings().only(self._reads)
            self.built = self._build(self._built_from)
        return self.built

    @property
    def is_stale(self) -> bool:
        """Whether a setting that it reads has changed since it was built."""
        wanted = self._settings().only(self._reads)
        return self.built is not None and wanted.values != self._built_from.values

    async def close(self) -> None:
        """Close the value. The next `get` builds another."""
        built, self.built = self.built, None
        if built is not None:
            await built.close()
