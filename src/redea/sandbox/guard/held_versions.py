"""Keeps held changes in a folder that no sandbox sees, and makes them once they are approved."""

import contextlib
import marshal
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from redea.checkouts import read_text
from redea.sandbox.contract import FileState
from redea.sandbox.git.config import parse_config, with_changes
from redea.sandbox.guard.host_files import read_state, replace_file
from redea.sandbox.guard.runnable import PACKAGE, runnable_part, with_hooks_of
from redea.session.changes import digest_of

HELD, APPROVED = "held", "approved"
LOST = "A held change is no longer in redea's cache. Make it again."


class Held(NamedTuple):
    """A change to one file."""

    path: str
    key: str  # identifies what the new version runs
    old: bytes | None
    mode: int
    new: bytes
    folder: str = ""  # where the file has its effect, if that existed
    source: str = ""  # the file that was moved here, which stays until the change is made
    source_content: bytes = b""

    @property
    def is_hook_keys(self) -> bool:
        """Whether only the hooks of a package.json are held, while the rest of it may change."""
        return os.path.basename(self.path) == PACKAGE and stat.S_ISREG(self.mode)

    @property
    def is_git_config(self) -> bool:
        """Whether it changes some settings of a repository, whose others may change meanwhile."""
        return bool(re.search(r"/\.git/(.+/)?config$", self.path)) and self.old is not None


class HeldVersions:
    """Stores held changes, and remembers which versions were held or approved."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def keep(self, held: Held) -> str:
        """Store a change, and return its id."""
        record = marshal.dumps(tuple(held), 2)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._folder / digest_of(record)).write_bytes(record)
        (self._folder / f"{held.key}.verdict").write_text(HELD)
        return digest_of(record)

    def load(self, change: str) -> Held | None:
        """Return the change with this id, or None if it is missing or damaged."""
        record = b""
        with contextlib.suppress(OSError):
            record = (self._folder / change).read_bytes() if re.fullmatch(r"\w+", change) else b""
        return Held(*marshal.loads(record)) if digest_of(record) == change else None

    def verdict(self, key: str) -> str:
        """Return HELD or APPROVED for a version that was ever held, and else ""."""
        return read_text(f"{self._folder}/{key}.verdict")

    def release(self, change: str) -> tuple[bool, str]:
        """Make a held change. Returns whether it was made, and a sentence. Safe to repeat."""
        if not (held := self.load(change)):
            return False, LOST
        path = printable(held.path)
        if (content := _applied(held, _content(held.path))) is None:
            return False, f"{path} has changed since, and was left. Make the change again."
        try:
            (self._folder / f"{held.key}.verdict").write_text(APPROVED)
            replace_file(held.path, FileState(held.mode, content))
            if held.source and _content(held.source) == held.source_content:
                replace_file(held.source, None)
        except OSError as error:
            return False, f"{path} could not be written: {error.strerror}."
        return True, f"{path} is now changed."


def _applied(held: Held, now: bytes | None) -> bytes | None:
    """Return a file's content with the change made, or None if that would undo a later one."""
    if now in (held.old, held.new):
        return held.new
    if now is not None and held.is_git_config:
        environ = {"PATH": os.defpath}
        old, new = (parse_config(content or b"", environ) for content in (held.old, held.new))
        return with_changes(now, old, new, environ) if new else None
    if now is None or not held.is_hook_keys:
        return None
    if now == with_hooks_of(held.old, held.new):
        return held.new
    expected = (runnable_part(PACKAGE, content or b"") for content in (held.old, held.new))
    return with_hooks_of(held.new, now) if runnable_part(PACKAGE, now) in expected else None


def _content(path: str) -> bytes | None:
    return state.content if (state := read_state(path)) else None


def printable(path: str) -> str:
    return path if path.isprintable() else ascii(path)
