"""Putting one view together.

Where overlays work, a view is a layer for changes over a cached checkout of the recorded tree.
Small unrecorded things are copied into the layer. Large ones are borrowed from the parent, each
folder under a layer of its own. Elsewhere a view is a copy.

A view exists once its description is on disk. Until then, making it starts over.
"""

import itertools
import os
import stat
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from redea.session.files import Change, digest_of
from redea.workspace import copying
from redea.workspace.contract import Blobs
from redea.workspace.mounting import Holder, Refused
from redea.workspace.paths import inside, logged, split, unescaped
from redea.workspace.restore import apply
from redea.workspace.versions import MB
from redea.workspace.writing import in_a_thread, sync_all

DESCRIPTION = "view.json"
_SMALL_NAMES, _SMALL_BYTES = 64, 2 * MB
_MOST_BORROWED = 200


class Description(Struct):
    checkout: str | None = None  # None for a copy
    borrowed: list[str] = []


def described(home: Path) -> Description | None:
    try:
        return msgspec.json.decode((home / DESCRIPTION).read_bytes(), type=Description)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


@dataclass
class Layering:
    home: Path
    place: str  # the real workspace
    source: str  # the parent's files, for the host
    above: int | None  # the namespace of the parent's view
    checkouts: Path
    _holder: Holder | None = None

    @property
    def namespace(self) -> int | None:
        return self._holder.pid if self._holder else None

    def root(self, description: Description) -> str:
        overlaid = f"/proc/{self.namespace}/root{self.place}"
        return overlaid if description.checkout else str(self.home / "files")

    def cache(self, description: Description) -> Path:
        """A checkout's files have the same stamps in every view, so one stat cache serves all."""
        return (
            self.checkouts / description.checkout if description.checkout else self.home
        ) / "cache"

    def start(self) -> Holder:
        self._holder = self._holder or Holder()
        return self._holder

    async def unmount(self) -> None:
        holder, self._holder = self._holder, None
        if holder:
            await holder.close()

    async def probe(self) -> None:
        """Raises `Refused` where overlays do not work, before a checkout is wasted."""
        (self.home / "empty").mkdir()
        try:
            await self.start().mount(None, self.place, self.home / "empty", self.home / "layer")
        finally:
            await self.unmount()

    async def mount(self, description: Description) -> None:
        """A copy that cannot be mounted stays at its own path."""
        try:
            await self._mount_base(description)
            await self._borrow(description.borrowed)
        except Refused:
            await self.unmount()
            if description.checkout:
                raise

    async def overlay(
        self, checkout: str, changes: list[Change], unrecorded: Sequence[str], blobs: Blobs
    ) -> None:
        small, large = await in_a_thread(_by_size, self.source, unrecorded)
        await self._mount_base(description := Description(checkout))
        await apply(self.root(description), changes, blobs)
        refused = await self._borrow(large)
        await _copy(self.source, self.root(description), [*small, *refused], ())
        description.borrowed = [path for path in large if unescaped(path) not in refused]
        await in_a_thread(self._describe, description)

    async def copy(self, private: Collection[str]) -> None:
        (self.home / "files").mkdir()
        await _copy(self.source, str(self.home / "files"), [""], private)
        await in_a_thread(sync_all, str(self.home))
        await in_a_thread(self._describe, Description())

    async def _mount_base(self, description: Description) -> None:
        lower, layer = self.home / "files", None
        if description.checkout:
            lower, layer = self.checkouts / description.checkout / "files", self.home / "layer"
        await self.start().mount(self.above, self.place, lower, layer)

    async def _borrow(self, paths: list[str]) -> list[str]:
        layers = {unescaped(p): f"{self.home}/layer-{digest_of(p.encode())[:16]}" for p in paths}
        return await self.start().borrow(layers)

    def _describe(self, description: Description) -> None:
        with (self.home / DESCRIPTION).open("wb") as file:
            file.write(msgspec.json.encode(description))
            file.flush()
            os.fsync(file.fileno())
        with inside(str(self.home), "") as folder:
            os.fsync(folder)


def _by_size(source: str, unrecorded: Sequence[str]) -> tuple[list[str], list[str]]:
    """What to copy, in the system's spelling, and what to borrow, in the log's."""
    small: list[str] = []
    large: list[str] = []
    for path in map(unescaped, unrecorded):
        if split(path)[1] == "__pycache__":  # void anyway, since a checkout's times are new
            continue
        found = [info for _, info in itertools.islice(copying.walk(source, path, ()), _SMALL_NAMES)]
        size = sum(info.st_size for info in found if stat.S_ISREG(info.st_mode))
        if (len(found) == _SMALL_NAMES or size > _SMALL_BYTES) and len(large) < _MOST_BORROWED:
            large.append(logged(path))
        else:
            small.append(path)
    return small, large


async def _copy(source: str, target: str, tops: list[str], private: Collection[str]) -> None:
    steps = (step for top in tops for step in copying.copy(source, target, top, private))
    try:
        while await in_a_thread(_for_a_while, steps):
            pass
    finally:
        steps.close()


def _for_a_while(steps: Iterator[None]) -> bool:
    deadline = time.monotonic() + 0.05
    return any(time.monotonic() > deadline for _ in steps)
