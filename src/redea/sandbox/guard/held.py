"""Holds back a command's changes to auto-run files until the user has approved them.

The file is put back as it was, and the new version waits in `HeldVersions`. A version that the user
already had passes, so that git can check out, stash and rebase. So does one that can run nothing.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from redea.checkouts import upwards
from redea.diff import unified
from redea.sandbox.auto_run import Match
from redea.sandbox.contract import ChangeGate, FileState, HeldChange
from redea.sandbox.git import history
from redea.sandbox.guard.held_versions import APPROVED, HELD, LOST, Held, HeldVersions, printable
from redea.sandbox.guard.host_files import (
    break_hard_links,
    make_reachable,
    read_state,
    replace_file,
)
from redea.sandbox.guard.runnable import runnable_part, with_hooks_of
from redea.sandbox.layout import Layout
from redea.sandbox.stub.zones import WRITE, within
from redea.session.changes import digest_of
from redea.text import abridged

_SETTLE_SECONDS = 0.5  # a file that changed this recently may be half written


class AutoRunGuard:
    """Compares the auto-run files that commands touch with what they were, and holds changes.

    `is_claimed` tells whether a running command has touched a path.
    """

    def __init__(
        self,
        layout: Layout,
        versions: HeldVersions,
        gate: ChangeGate | None,
        is_claimed: Callable[[str], bool],
    ) -> None:
        self._layout, self._paths = layout, layout.auto_run
        self._versions, self._gate, self._is_claimed = versions, gate, is_claimed
        self._before: dict[str, FileState] = {}
        self._known: set[str] = set()  # the keys of versions that were in place
        self._moved_from: dict[str, str] = {}  # by destination

    def remember(self, top: str) -> None:
        """Note what is at and below a path that a command is about to touch."""
        if self._layout.zone(top) != WRITE:
            return
        for path, match in self._paths.files_at(top):
            if not self._is_claimed(path) and (state := read_state(path)):
                self._before[path] = state
                self._known.add(_key(match, state))

    def remember_move(self, source: str, target: str, since_ns: int) -> None:
        """Note a move, so that holding the change to the target can put the source back.

        A file that the command has written since `since_ns` is only a draft, as of `sed -i`.
        """
        try:
            is_draft = source not in self._before and os.lstat(source).st_mtime_ns >= since_ns
        except OSError:
            return
        if not is_draft or source in self._moved_from:
            self._moved_from[target] = self._moved_from.get(source, source)

    def forget_unclaimed(self) -> None:
        self._before = {p: state for p, state in self._before.items() if self._is_claimed(p)}
        self._moved_from = {p: was for p, was in self._moved_from.items() if self._is_claimed(p)}

    def accept(self, path: str, content: bytes) -> None:
        """Let a version pass that a file tool writes, since its call was approved."""
        if match := self._paths.match(path):
            self._known.add(_key(match, FileState(stat.S_IFREG, content)))

    def needs_approval(
        self, path: str, *, is_link: bool = False, content: bytes | None = None
    ) -> bool:
        """As `Sandbox.needs_approval`."""
        match = self._paths.match(path, is_link=is_link)
        if not match or self._layout.zone(path) != WRITE:
            return False
        if content is not None and _runs_nothing_new(
            match, read_state(path), FileState(stat.S_IFREG, content)
        ):
            return False
        return not (self._gate and self._gate.allows_change(path, match.folder))

    def check(
        self, tops: Iterable[str], is_intended: Callable[[str], bool], *, finished: bool
    ) -> list[str]:
        """Hold the changes at and below these paths, and return notes that say so.

        `is_intended` tells whether a change to a path is the user's own.
        """
        held, notes = list[Held](), []
        for top in sorted(top for top in tops if self._layout.zone(top) == WRITE):
            if (root := self._paths.root_of(top)) is not None:
                make_reachable(top, root)
            for path, match in list(self._paths.files_at(top)):
                try:
                    if finished or time.time() - os.lstat(path).st_ctime > _SETTLE_SECONDS:
                        self._check_file(path, match, held, is_intended(path), finished)
                except OSError as error:
                    if os.path.lexists(path):
                        notes.append(f"{printable(path)} could not be put back: {error.strerror}.")
        return [*notes, *self.ask(held)] if held or finished else notes

    def _check_file(
        self, path: str, match: Match, held: list[Held], is_intended: bool, finished: bool
    ) -> None:
        """Let a file's present version pass, or else put the old one back and add to `held`."""
        if not (new := read_state(path)):
            return
        if is_intended:
            self._known.add(_key(match, new))
        if not (change := self.hold(path, old := self._before.get(path), new)):
            if finished or _key(match, new):  # a file that is being written may only seem inert
                self._before[path] = new
            break_hard_links(path)
            return
        if change.is_hook_keys and (rest := with_hooks_of(change.old, change.new)):
            # The command's other changes to the package.json stay.
            old = old if rest == change.old else FileState(new.mode, rest)
        replace_file(path, old)
        held.append(change)
        if moved := self._source_of(path, new):
            replace_file(*moved)
            held[-1] = change._replace(source=moved[0], source_content=moved[1].content)

    def _source_of(self, path: str, new: FileState) -> tuple[str, FileState] | None:
        """Return the file that was moved to this path, if it is missing and may be put back."""
        target = next((one for one in upwards(path) if one in self._moved_from), None)
        if target is None:
            return None
        source = self._moved_from[target] + path[len(target) :]
        # The stub names the source, so it gets nothing that a command could not have written there.
        state = self._before.get(source) if self._paths.match(source, is_link=True) else new
        may_write = self._paths.root_of(source) is not None and self._layout.zone(source) == WRITE
        return (source, state) if state and may_write and not os.path.lexists(source) else None

    def hold(self, path: str, old: FileState | None, new: FileState) -> Held | None:
        """Return a change for the user to approve, unless it needs no approval."""
        is_link = stat.S_ISLNK(new.mode)
        if not (match := self._paths.match(path, is_link=is_link)):
            return None
        if _runs_nothing_new(match, old, new) or (key := _key(match, new)) in self._known:
            return None
        # Git may have a held version too, if the command that wrote it also committed it.
        verdict = self._versions.verdict(key)
        if (
            verdict == APPROVED
            or not self.needs_approval(path, is_link=is_link)
            or self._is_copy(match, key)
            or (verdict != HELD and self._was_committed(path, new))
        ):
            self._known.add(key)
            return None
        folder = match.folder if os.path.isdir(match.folder) else ""
        return Held(path, key, old.content if old else None, new.mode, new.content, folder)

    def _is_copy(self, match: Match, key: str) -> bool:
        """Return whether a folder further up has this version, which no command has touched."""
        root = self._paths.root_of(match.folder) or match.folder
        above = (one for one in upwards(match.folder) if one != match.folder and within(one, root))
        return any(
            self._layout.zone(path) == WRITE
            and not self._is_claimed(path)
            and os.path.realpath(path) == path
            and (state := read_state(path)) is not None
            and _key(match, state) == key
            for path in (f"{folder}/{match.name}" for folder in above)
        )

    def _was_committed(self, path: str, state: FileState) -> bool:
        """Return whether git had this version when the sandbox started."""
        return any(
            history.has_version(root, tips, path, state.content, self._layout.git_environ)
            for root, tips in self._layout.git_tips.items()
        )

    def ask(self, held: Sequence[Held]) -> list[str]:
        """Put changes to the user as one question, revise the earlier ones, and return notes."""
        new, notes = {self._versions.keep(change): change for change in held}, []
        earlier, paths = {}, {change.path for change in held}
        for name in self._gate.waiting() if self._gate else ():
            if not (change := self._versions.load(name)):
                notes.append(LOST)
            elif change.path in paths and name not in new and not change.is_git_config:
                notes.append(
                    f"The change to {self._name(change.path)} replaces the one held before."
                )
            elif change.folder and not os.path.isdir(change.folder):
                notes.append(f"The held change to {self._name(change.path)} went with its folder.")
            else:
                earlier[name] = change
        if self._gate and (new or earlier or notes):
            self._gate.ask_about(self._described(earlier | new))
        if held:
            names = ", ".join(abridged([self._name(change.path) for change in held], 10))
            note = (
                f"The change to {names} is held back, because it could make something run outside "
                "the sandbox. It is made if the user approves it, which may be only after the "
                "final answer. Work goes on without it: the file is as it was, and another change "
                "to it would replace this one."
            )
            if any(change.is_hook_keys for change in held):
                note += " In a package.json, only the keys for git hooks are held."
            notes.insert(0, note)
        return notes

    def describe(self, changes: Iterable[str]) -> list[HeldChange]:
        """Describe the held changes that have these ids."""
        return self._described({one: held for one in changes if (held := self._versions.load(one))})

    def _described(self, changes: Mapping[str, Held]) -> list[HeldChange]:
        contents = {held.path: held.new for held in changes.values()}
        in_git = history.holders(contents, self._layout.git_environ)
        return [
            HeldChange(
                name,
                printable(held.path),
                self._diff(held),
                in_git=tuple(map(_describe_revision, in_git[held.path])),
                is_staged=history.INDEX in in_git[held.path],
            )
            for name, held in changes.items()
        ]

    def _name(self, path: str) -> str:
        return printable(path.removeprefix(f"{self._layout.workspace}/"))

    def _diff(self, held: Held) -> str:
        def lines(content: bytes | None) -> list[str]:
            text = (content or b"").decode(errors="replace").removesuffix("\n")
            return text.split("\n") if text else []

        name, old, new = self._name(held.path).lstrip("/"), held.old, held.new
        if held.is_hook_keys:
            old = with_hooks_of(old, new) or old
        elif stat.S_ISLNK(held.mode):
            new = b"(a link to %s)" % new
        header = [f"(moved from {self._name(held.source)})"] if held.source else []
        header += ["--- /dev/null" if old is None else f"--- a/{name}", f"+++ b/{name}"]
        return "\n".join([*header, *unified(lines(old), lines(new), 3), ""])


def _describe_revision(revision: str) -> str:
    named = {history.INDEX: "the index", "HEAD": "the commit at HEAD"}
    return named.get(revision) or f"the branch {revision.removeprefix('refs/heads/')}"


def _key(match: Match, state: FileState) -> str:
    """Return a digest of what a version can run, or "" if that is nothing.

    It leaves out the folder, so that a known version may be copied to another.
    """
    part = runnable_part(match.name, state.content) if stat.S_ISREG(state.mode) else state.content
    if part is None:
        return ""
    return digest_of(b"%s\0%o\0%s" % (os.fsencode(match.name), stat.S_IFMT(state.mode), part))


def _runs_nothing_new(match: Match, old: FileState | None, new: FileState) -> bool:
    return _key(match, new) in ("", old and _key(match, old))
