"""Finds the workspace's .env files, so that their values can be redacted."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator

from redea.files import read_regular

_MAX_FILE_BYTES = 1 << 20
_MAX_SEARCH_DEPTH = 4
_MAX_NAMES_SEARCHED = 20_000
_SAMPLE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_SKIPPED_FOLDERS = ("node_modules", "__pycache__", "venv", "target", "vendor")


def is_dotenv(name: str) -> bool:
    named = name.startswith((".env.", ".env-")) or name.endswith(".env") or name == ".envrc"
    return named and not name.endswith(_SAMPLE_SUFFIXES)


class Dotenvs:
    """The .env files that are known in one workspace."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._searched = False
        self._stamps: dict[str, object] = dict.fromkeys([f"{workspace}/.env"])

    def changed(self, *, search: bool, also: Iterable[str] = ()) -> Iterator[bytes]:
        """Yield the contents of the files that are new or have changed since the last call.

        With `search`, the workspace is searched, once. `also` are paths that may be .env files.
        """
        if search and not self._searched:
            self._searched = True
            also = [*also, *self._search()]
        for path in also:
            if is_dotenv(os.path.basename(path)):
                self._stamps.setdefault(path)
        for path, known in self._stamps.items():
            with contextlib.suppress(OSError, ValueError):
                status = os.stat(path)
                self._stamps[path] = stamp = (status.st_ctime_ns, status.st_size, status.st_ino)
                if stamp != known and (data := read_regular(path, _MAX_FILE_BYTES)):
                    yield data

    def _search(self) -> Iterator[str]:
        folders, budget = deque([(self._workspace, 0)]), _MAX_NAMES_SEARCHED
        while folders and budget > 0:
            folder, depth = folders.popleft()
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                for entry in listing:
                    budget -= 1
                    if not entry.is_dir(follow_symlinks=False):
                        if "env" in entry.name:
                            yield entry.path
                    elif (
                        depth < _MAX_SEARCH_DEPTH
                        and entry.name[0] != "."
                        and entry.name not in _SKIPPED_FOLDERS
                    ):
                        folders.append((entry.path, depth + 1))
