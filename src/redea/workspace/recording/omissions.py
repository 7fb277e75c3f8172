"""Decides which ignored names are left out of the record.

Those are what a tool can rebuild, and the folders that have too many names to record quickly.
"""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Collection

from redea.workspace.disk import FOLDER_FLAGS
from redea.workspace.paths import split

_REBUILT_FOLDERS = frozenset({"node_modules", "__pycache__"})
_REBUILT_FILES = (".pyc", ".pyo")
# A conda environment, and a cache (https://bford.info/cachedir).
_MARKERS = frozenset({"conda-meta", "CACHEDIR.TAG"})
_PARTS_OF_A_VENV = frozenset(
    {"bin", "etc", "include", "lib", "lib64", "man", "share"}
    | {"pyvenv.cfg", "CACHEDIR.TAG", ".gitignore", ".lock"}
)
MAX_NAMES = 20_000  # in the ignored folders below one top-level folder
_MAX_TOPS = 4  # the whole workspace may have this many times `MAX_NAMES`
_FEW_NAMES = 64  # a folder with no more is recorded up to twice the limit


class Omissions:
    """Judges each ignored name as it is first met. Folders must be met from the top down."""

    def __init__(self) -> None:
        self.oversized: set[str] = set()  # left out for their size; no tool can rebuild them
        self._closed: set[str] = set()  # the folders in which every ignored name is left out
        self._venvs: set[str] = set()  # those that hold other things too, such as a project
        self._charged: dict[str, int] = {}  # the names in each ignored folder that is recorded
        self._used = Counter[str]()  # by top-level folder, and under "" in all
        self._new_names = 0  # in this scan

    def begin_scan(self) -> None:
        self._new_names = 0

    def is_charged(self, folder: str) -> bool:
        """Return whether a folder's names count against `MAX_NAMES`, and not `max_files`."""
        return folder in self._charged

    def note_names(self, folder: str, names: Collection[str]) -> None:
        """Look for markers in a folder, which may ignore its own contents as `.venv` does."""
        if folder and _can_be_rebuilt(names):
            self._closed.add(folder)
        elif folder and "pyvenv.cfg" in names:
            self._venvs.add(folder)

    def omits(self, path: str, above: int, *, is_folder: bool) -> bool:
        """Return whether to leave out an ignored path. `above` is its open folder."""
        folder, name = split(path)
        if folder in self._closed or (folder in self._venvs and name in _PARTS_OF_A_VENV):
            omitted = True
        elif is_folder:
            omitted = name in _REBUILT_FOLDERS or not self._admit(path, above)
        else:
            self._new_names += 1
            omitted = name.endswith(_REBUILT_FILES)
            if not omitted and self._new_names > 2 * _MAX_TOPS * MAX_NAMES:
                self.oversized.add(path)
                omitted = True
        if omitted and is_folder:  # in case it is entered after all, for a file that is tracked
            self._closed.add(path)
        return omitted

    def forget(self, path: str) -> None:
        self.oversized.discard(path)
        self._closed.discard(path)
        self._venvs.discard(path)
        if path in self._charged:
            self._charge(path, -self._charged.pop(path))

    def _admit(self, path: str, above: int) -> bool:
        """Count a folder's names against the limit, unless they are too many or hold a marker."""
        names: list[str] = []
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(split(path)[1], FOLDER_FLAGS, dir_fd=above)
            stack.callback(os.close, descriptor)
            listing = stack.enter_context(os.scandir(descriptor))
            names = [entry.name for entry in itertools.islice(listing, MAX_NAMES + 1)]
        if _can_be_rebuilt(names):
            return False
        limit = MAX_NAMES * (2 if len(names) <= _FEW_NAMES else 1)
        used = self._used[path.partition("/")[0]], self._used[""]
        if used[0] + len(names) > limit or used[1] + len(names) > limit * _MAX_TOPS:
            self.oversized.add(path)
            return False
        self._charged[path] = len(names)
        self._charge(path, len(names))
        return True

    def _charge(self, path: str, names: int) -> None:
        self._used.update({path.partition("/")[0]: names, "": names})


def _can_be_rebuilt(names: Collection[str]) -> bool:
    """Return whether a folder with these names holds only what a tool has put there."""
    if "pyvenv.cfg" in names:
        return _PARTS_OF_A_VENV.issuperset(names)
    return not _MARKERS.isdisjoint(names)
