"""Remembers the sessions that an editor has created and not yet prompted.

Such a session is not stored, so that an unused thread never shows up among the user's sessions.
But the editor has its id, and may load it in a later process.
"""

import contextlib
from pathlib import Path

_MAX_DRAFTS = 200


class Drafts:
    """Keeps a file for each draft, which holds its mode.

    Errors are ignored, since all that they cost is that an empty session cannot be loaded.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, session: str, mode: str) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / session).write_text(mode)
            by_age = sorted(self._folder.iterdir(), key=lambda file: file.stat().st_mtime)
            for file in by_age[:-_MAX_DRAFTS]:
                file.unlink()

    def mode(self, session: str) -> str | None:
        """Return a draft's mode, or None if there is no such draft."""
        try:
            return (self._folder / session).read_text()
        except OSError:
            return None

    def remove(self, session: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / session).unlink()
