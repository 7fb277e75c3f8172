"""Tells commands' changes to protected and auto-run files from the user's, which always stay.

The stub reports each such path before a command touches it. The command then has a *claim* on that
path and all below it, until it ends. Only what is claimed is ever put back. Where the stub cannot
supervise, each command claims all of them.
"""

import os
import time
from collections.abc import Iterable
from functools import partial

from redea.sandbox.auto_run import PARTS
from redea.sandbox.contract import ChangeGate, FileState
from redea.sandbox.guard.held import AutoRunGuard
from redea.sandbox.guard.held_versions import Held, HeldVersions
from redea.sandbox.guard.protection import ProtectedFiles
from redea.sandbox.layout import Layout
from redea.sandbox.stub import wire
from redea.sandbox.stub.zones import PROTECTED
from redea.session.changes import digest_of

_NO_COMMAND = 0
_LARGE_FILE = 1 << 20  # bytes; the record may have only a link to a larger file, or nothing
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which Linux takes the times of files


def watch_plan(layout: Layout) -> dict[str, object]:
    """Return the part of the stub's plan that says which paths to report."""
    return {
        "trees": tuple(
            f"{path}/"
            for path in (*layout.protected, *layout.nested_hidden, *layout.auto_run.others)
        ),
        "folders": set(layout.pinned),
        "roots": layout.auto_run.roots,
        "parts": PARTS,
        "size": _LARGE_FILE,
    }


class Guard:
    """Keeps the claims of one stub's commands, and checks the files that they cover.

    A command is known by the number of the call that started it. A protected file's changed version
    is moved to the folder `kept`.
    """

    def __init__(
        self, layout: Layout, kept: str, versions: HeldVersions, gate: ChangeGate | None
    ) -> None:
        self._layout, self._can_ask = layout, gate is not None
        self._protected = ProtectedFiles(layout, kept, self._is_claimed)
        self.auto_run = AutoRunGuard(layout, versions, gate, self._is_claimed)
        self._claims: dict[int, set[str]] = {}  # by command
        self._unsupervised: set[int] = set()
        self._started: dict[int, int] = {}  # when, in nanoseconds
        self._intended: dict[int, set[str]] = {}
        self._notes: list[str] = []

    def command_started(self, command: int, intended: Iterable[str], *, supervised: bool) -> None:
        """`intended` are the paths that the user, who typed this command, means it to change."""
        self._intended[command] = set(intended)
        if supervised:
            self._started[command] = time.clock_gettime_ns(_FILE_CLOCK)
            self._claim(command, self._protected.always_claimed)
        else:
            self._claim(command, [*self._layout.protected, *self._protected.folders])
            self._claim(command, self._layout.auto_run.at_top())
            self._unsupervised.add(command)

    def on_touch(self, command: int, paths: list[str]) -> int:
        """Return the error with which to refuse a command these paths, or 0 to let it go on."""
        # Two paths are the source and the target of a rename or a link.
        move = paths if len(paths) == 2 and paths == list(map(os.path.normpath, paths)) else None
        if move and self._protected.is_config_update(*move):
            code = self._protected.update_config(move[1], partial(self._hold_config, move[1]))
            return code or wire.DONE_BY_HOST
        if wire.ANY_PATH in paths:
            paths = [*self._layout.protected, *self._layout.auto_run.roots]
        elif code := max(map(self._protected.refusal, paths), default=0):
            return code
        elif not any(os.path.isdir(self._layout.host_prefix + path) for path in paths):
            # A folder that is moved may hold anything, so it is claimed whatever its name. Files
            # are checked here, since the stub's own test of their names is only rough.
            paths = list(filter(self._is_guarded, paths))
        paths = [path for path in paths if path == os.path.normpath(path)]
        # A process that the stub cannot place may be any command's, or have outlived its own.
        owners = [command] if command in self._claims else list(self._claims)
        for number in owners or [_NO_COMMAND]:
            self._claim(number, paths)
        if move and command in self._started and move[1] in paths:
            self.auto_run.remember_move(move[0], move[1], self._started[command])
        return 0

    def check(self, command: int | None = None, *, ended: bool = False) -> list[str]:
        """Put back what commands have changed, and return notes that say so.

        Name a command whose shell has exited. With `ended`, all its processes have.
        """
        paths = self._layout.auto_run
        for number in self._unsupervised:
            self._claims[number].update(paths.at_top())
        notes, self._notes = self._notes, []
        if self._claims:
            notes += self._protected.check()
        for number, claims in self._claims.items():
            # A moved folder may be large, so it is searched only when its command has exited.
            tops = claims if number == command else filter(paths.may_lead_to_one, claims)
            is_intended = partial(self._is_intended, number)
            notes += self.auto_run.check(tops, is_intended, finished=number == command)
        if ended and command in self._claims:
            del self._claims[command]
            self._unsupervised.discard(command)
            self._started.pop(command, None)
            self._intended.pop(command, None)
            self.auto_run.forget_unclaimed()
        return notes

    def _hold_config(self, path: str, old: FileState, new: FileState) -> bool:
        """Put a change to git's config to the user, if it is the user's own repository."""
        if not (self._can_ask and self._layout.auto_run.roots) or self._layout.host_prefix:
            return False
        key = digest_of(b"config\0" + new.content)
        self._notes += self.auto_run.ask([Held(path, key, old.content, old.mode, new.content)])
        return True

    def all_commands_ended(self) -> list[str]:
        """Make the last check, after the stub has ended."""
        return [note for number in list(self._claims) for note in self.check(number, ended=True)]

    def _claim(self, command: int, paths: Iterable[str]) -> None:
        is_idle = not self._claims
        claims = self._claims.setdefault(command, set())
        if new := [path for path in paths if not _is_covered(path, claims)]:
            # What has changed there until now is not this command's doing.
            self._notes += self._protected.check(is_idle=is_idle)
            for path in new:
                self.auto_run.remember(path)
            claims.update(new)

    def _is_guarded(self, path: str) -> bool:
        layout = self._layout
        protected = layout.zone(path) == PROTECTED or path in layout.pinned
        return protected or layout.auto_run.match(path, is_link=True) is not None

    def _is_intended(self, command: int, path: str) -> bool:
        """Return whether the user meant this command to change a path that no other has touched."""
        others = (claims for number, claims in self._claims.items() if number != command)
        return _is_covered(path, self._intended.get(command, set())) and not any(
            _is_covered(path, claims) for claims in others
        )

    def _is_claimed(self, path: str) -> bool:
        return any(_is_covered(path, claims) for claims in self._claims.values())


def _is_covered(path: str, claims: set[str]) -> bool:
    """Return whether a path, or a folder above it, is among the claims."""
    while path and path not in claims:
        path = path.rpartition("/")[0]
    return bool(path)
