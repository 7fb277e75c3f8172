"""Decides which files are bulky, and so are held on this machine instead of being stored.

A file is bulky if it is over the size limit, or if the store's budget has no room for it. Small
things get room first at every level, so that one bulky folder costs the others nothing. Ignored and
large files have a smaller budget of their own, since a first command waits while they are copied.
"""

from collections.abc import Iterable, Iterator, Mapping

from redea.settings.declare import Settings
from redea.workspace import settings
from redea.workspace.disk import MB
from redea.workspace.paths import parents, split

_LARGEST_SOURCE = 8 * MB
_TINY = 64 << 10  # a new file up to this size is always stored
_SMALL_SHARE = 16  # the divisor that gives a small part of a budget, or of a folder


class StoreBudget:
    """How many more bytes one baseline or scan may store."""

    def __init__(self, limits: Settings) -> None:
        self.largest = limits[settings.MAX_FILE_MB] * MB
        total = limits[settings.MAX_TOTAL_MB] * MB
        self._for_data = min(total, max(total // _SMALL_SHARE, 2 * self.largest))
        self._for_source = total
        self.renew()

    def renew(self) -> None:
        self._room = {False: self._for_source, True: self._for_data}  # by `_is_data`

    def take(self, size: int, *, ignored: bool) -> bool:
        """Count a new file against the budget. Returns False if there is no room for it."""
        is_data = _is_data(size, ignored)
        if size > max(self._room[is_data], _TINY):
            return False
        self._room[is_data] -= size
        return True

    def choose_bulky(self, files: Iterable[tuple[str, int, bool]]) -> set[str]:
        """Return those that get no room, given each file's path, size and whether it is ignored."""
        sizes: dict[bool, dict[str, int]] = {False: {}, True: {}}
        for path, size, ignored in files:
            sizes[_is_data(size, ignored)][path] = size
        return {path for pool in sizes for path in _over_budget(sizes[pool], self._room[pool])}


def _is_data(size: int, ignored: bool) -> bool:
    """Return whether a file counts against the smaller budget, as it is unlikely to be source."""
    return ignored or size > _LARGEST_SOURCE


def _over_budget(sizes: Mapping[str, int], budget: int) -> Iterator[str]:
    """Yield files without which the rest fit in the budget."""
    if sum(sizes.values()) <= budget:
        return
    totals, children = dict(sizes), dict[str, list[str]]()
    for path, size in sizes.items():
        for folder in (*parents(path), ""):
            totals[folder] = totals.get(folder, 0) + size
    for path in sorted(totals.keys() - {""}, key=lambda path: (totals[path], path)):
        children.setdefault(split(path)[0], []).append(path)
    pending = [("", budget)]
    while pending:
        folder, room = pending.pop()
        # A folder of many like things is bulky as a whole, and copying some of them is little use.
        if folder and totals[children[folder][-1]] < totals[folder] // _SMALL_SHARE:
            room //= _SMALL_SHARE
        too_large = []
        for path in children[folder]:
            if totals[path] <= room:
                room -= totals[path]
            elif path in children:
                too_large.append(path)
            else:
                yield path
        pending += ((path, room // len(too_large)) for path in too_large)
