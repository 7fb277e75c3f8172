"""Holds back a command's changes to auto-run files until the user has approved them.

The file is put back as it was, and the new version waits in a folder that no sandbox sees. A
version that the user already had passes, so that git can check out, stash and rebase.
"""

import contextlib
import marshal
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from redea.checkouts import read_text
from redea.diff import unified
from redea.sandbox import git
from redea.sandbox.auto_run import Match
from redea.sandbox.contract import ChangeGate, FileState, HeldChange
from redea.sandbox.host_files import break_hard_links, make_reachable, read_state, replace_file
from redea.sandbox.layout import Layout
from redea.sandbox.stub.zones import WRITE
from redea.session.changes import digest_of
from redea.text import abridged

_SETTLE_SECONDS = 0.5  # a file that changed this recently may be half written
_HELD, _APPROVED = "held", "approved"


class HeldVersions:
    """Keeps held changes on disk, and remembers which versions were held or approved."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def keep(self, path: str, key: str, old: FileState | None, new: FileState) -> str:
        """Store a change, and return its id."""
        before = old.content if old else None
        record = marshal.dumps((path, key, before, new.mode, new.content), 2)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._folder / digest_of(record)).write_bytes(record)
        (self._folder / f"{key}.verdict").write_text(_HELD)
        return digest_of(record)

    def verdict(self, key: str) -> str:
        return read_text(f"{self._folder}/{key}.verdict")

    def release(self, change: str) -> str:
        """Make a held change, and return a sentence that says how that went. Safe to repeat."""
        record = b""
        with contextlib.suppress(OSError):
            record = (self._folder / change).read_bytes() if re.fullmatch(r"\w+", change) else b""
        if digest_of(record) != change:
            return "A held change is no longer in redea's cache. Make it again."
        path, key, old, mode, content = marshal.loads(record)
        now = read_state(path)
        if (now and now.content) not in (old, content):
            return f"{_printable(path)} has changed since, and was left. Make the change again."
        try:
            (self._folder / f"{key}.verdict").write_text(_APPROVED)
            replace_file(path, FileState(mode, content))
        except OSError as error:
            return f"{_printable(path)} could not be written: {error.strerror}."
        return f"{_printable(path)} is now changed."


class AutoRunGuard:
    """Compares the auto-run files that commands touch with what they were, and holds changes."""

    def __init__(self, layout: Layout, versions: HeldVersions, gate: ChangeGate | None) -> None:
        self._layout, self._paths = layout, layout.auto_run
        self._versions, self._gate = versions, gate
        self._before: dict[str, FileState] = {}
        self._known: set[str] = set()  # the keys of versions that were in place

    def remember(self, top: str, is_claimed: Callable[[str], bool]) -> None:
        """Note what is at and below a path that a command is about to touch."""
        if self._layout.zone(top) != WRITE:
            return
        for path, match in self._paths.files_at(top):
            if not is_claimed(path) and (state := read_state(path)):
                self._before[path] = state
                self._known.add(_key(match, state))

    def forget_unclaimed(self, is_claimed: Callable[[str], bool]) -> None:
        self._before = {path: state for path, state in self._before.items() if is_claimed(path)}

    def accept(self, path: str, content: bytes) -> None:
        """Let a version pass that a file tool writes, since its call was approved."""
        if match := self._paths.match(path):
            self._known.add(_key(match, FileState(stat.S_IFREG, content)))

    def needs_approval(self, path: str, *, is_link: bool = False) -> bool:
        match = self._paths.match(path, is_link=is_link)
        if not match or self._layout.zone(path) != WRITE:
            return False
        return not (self._gate and self._gate.allows_change(path, match.folder))

    def check(self, tops: Iterable[str], *, finished: bool) -> list[str]:
        """Hold the changes at and below these paths, and return notes that say so."""
        held, notes = [], []
        for top in sorted(top for top in tops if self._layout.zone(top) == WRITE):
            if (root := self._paths.root_of(top)) is not None:
                make_reachable(top, root)
            for path, _ in list(self._paths.files_at(top)):
                try:
                    if finished or time.time() - os.lstat(path).st_ctime > _SETTLE_SECONDS:
                        held += self._check_file(path)
                except OSError as error:
                    if os.path.lexists(path):
                        notes.append(f"{_printable(path)} could not be put back: {error.strerror}.")
        return [*notes, *self.ask(held)]

    def _check_file(self, path: str) -> list[HeldChange]:
        old, new = self._before.get(path), read_state(path)
        if new and (change := self.hold(path, old, new)):
            replace_file(path, old)
            return [change]
        if new:
            self._before[path] = new
            break_hard_links(path)
        return []

    def hold(self, path: str, old: FileState | None, new: FileState) -> HeldChange | None:
        """Keep a new version for the user to approve, unless it needs no approval."""
        is_link = stat.S_ISLNK(new.mode)
        if not (match := self._paths.match(path, is_link=is_link)):
            return None
        key = _key(match, new)
        if key in self._known or (old and key == _key(match, old)):
            return None
        # Git may have a held version too, if the command that wrote it also committed it.
        verdict = self._versions.verdict(key)
        if (
            verdict == _APPROVED
            or not self.needs_approval(path, is_link=is_link)
            or (verdict != _HELD and self._was_committed(path, new))
        ):
            self._known.add(key)
            return None
        name = _printable(path.removeprefix(f"{self._layout.workspace}/").lstrip("/"))
        change = self._versions.keep(path, key, old, new)
        return HeldChange(change, _printable(path), _diff(name, old, new))

    def _was_committed(self, path: str, state: FileState) -> bool:
        """Return whether git had this version when the sandbox started."""
        return any(
            git.has_version(root, tips, path, state.content, self._layout.git_environ)
            for root, tips in self._layout.git_tips.items()
        )

    def ask(self, held: Sequence[HeldChange]) -> list[str]:
        """Put held changes to the user as one question, and return a note on them."""
        if not held:
            return []
        if self._gate:
            self._gate.ask_about(held)
        names = [change.path.removeprefix(f"{self._layout.workspace}/") for change in held]
        paths = ", ".join(abridged(names, 10))
        return [
            f"The change to {paths} is held back, because it would make something run outside the "
            "sandbox. It is made if the user approves it."
        ]


def _key(match: Match, state: FileState) -> str:
    """Return what identifies a version, in whichever folder it lies."""
    return digest_of(
        b"%s\0%o\0%s" % (os.fsencode(match.name), stat.S_IFMT(state.mode), state.content)
    )


def _printable(path: str) -> str:
    return path if path.isprintable() else ascii(path)


def _diff(name: str, old: FileState | None, new: FileState) -> str:
    def lines(state: FileState | None) -> list[str]:
        text = state.content.decode(errors="replace").removesuffix("\n") if state else ""
        is_link = state and stat.S_ISLNK(state.mode)
        return [f"(a link to {text})"] if is_link else text.split("\n") if text else []

    header = [f"--- a/{name}" if old else "--- /dev/null", f"+++ b/{name}"]
    return "\n".join([*header, *unified(lines(old), lines(new), 3), ""])
