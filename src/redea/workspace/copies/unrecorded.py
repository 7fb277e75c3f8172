"""Chooses how an overlay gets each path that the checkout under it lacks."""

import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from redea.workspace.contract import Hides
from redea.workspace.copies.copying import skip_unreachable, walk
from redea.workspace.disk import MB, opened_folder
from redea.workspace.paths import join, split

_MAX_NAMES_COPIED, _MAX_BYTES_COPIED = 64, 2 * MB  # of one path
_MAX_BYTES_LINKED = 512 * MB  # in all
_MAX_BORROWED = 200
_GIT_CONTENT = ("objects", "lfs")  # the folders of git's in which no file ever changes


class Sources(Struct):
    """Decoded paths, by how a copy gets them."""

    copied: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)  # large files, of which copies share one copy
    borrowed: list[str] = field(default_factory=list)  # mounted from the source


def choose_sources(root: str, paths: Iterable[str], hides: Hides, *, is_git: bool) -> Sources:
    """Sort paths by their size. If the root `is_git`, they are the entries of a git folder.

    Of a git folder only the objects are borrowed. Otherwise the source's later commits would move
    the copy's HEAD from under its files.
    """
    sources, files = Sources(), list[tuple[int, str]]()
    for path, may_borrow in (x for top in paths for x in _parts(root, top, is_git)):
        found = [info for _, info in itertools.islice(walk(root, path, hides), _MAX_NAMES_COPIED)]
        size = sum(info.st_size for info in found if stat.S_ISREG(info.st_mode))
        is_large = len(found) == _MAX_NAMES_COPIED or size > _MAX_BYTES_COPIED
        if is_large and stat.S_ISREG(found[0].st_mode):
            files.append((size, path))
        elif is_large and may_borrow and len(sources.borrowed) < _MAX_BORROWED:
            sources.borrowed.append(path)
        else:
            sources.copied.append(path)
    total = 0
    for size, path in sorted(files):
        fits = (total := total + size) <= _MAX_BYTES_LINKED
        is_linked = fits or len(sources.borrowed) >= _MAX_BORROWED
        (sources.linked if is_linked else sources.borrowed).append(path)
    return sources


def _parts(root: str, path: str, in_git: bool) -> Iterator[tuple[str, bool]]:
    """Yield a path, or the parts of a git folder, each with whether it may be borrowed."""
    name = split(path)[1]
    has_parts = name == ".git" or (in_git and "modules" in path.split("/"))
    if has_parts and name not in (*_GIT_CONTENT, "refs", "logs") and (names := _names(root, path)):
        for inner in names:
            yield from _parts(root, join(path, inner), True)
    elif name != "__pycache__":  # stale anyway, since a checkout's times are new
        yield path, not in_git or name in _GIT_CONTENT


def _names(root: str, path: str) -> list[str]:
    with skip_unreachable(), opened_folder(root, path) as folder:
        return os.listdir(folder)
    return []


def is_git_lock(path: str) -> bool:
    """Return whether a path is a lock of git's, which nobody would ever release in a copy."""
    return path.endswith(".lock") and re.search(r"(^|/)\.git/", path) is not None
