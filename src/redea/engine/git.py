"""Records the changes to git's own data in the log, and writes recorded ones back.

`Recording` calls this at each of its scans. A scan that finds git untouched costs a few `stat`
calls. The log's latest `git_changed` event names a blob with every entry, as of that event.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.checkouts import Checkout
from redea.engine.log import Log
from redea.errors import RedeaError
from redea.sandbox.git import is_harmless, parse_config, render_config
from redea.session.changes import Version
from redea.session.events import Alert, GitChanged, RecordingFailed
from redea.session.git import (
    POINTER,
    REPOSITORY,
    Entries,
    GitChange,
    GitState,
    GitValue,
    Kind,
    commit_of,
    differences,
    id_of,
    kind_of,
)
from redea.text import abridged
from redea.workspace.disk import run_in_thread
from redea.workspace.git.reading import Reading, Stamps
from redea.workspace.git.refs import PACKED, STASH_LOG, TABLES
from redea.workspace.git.repositories import Repositories
from redea.workspace.git.writing import Writer
from redea.workspace.paths import decode_path, encode_path, join

Author = Literal["call", "job", "rewind", "outside"]
Authorship = Literal["certain", "inferred", "uncertain"]
_CRASH_TIME_MARGIN = 0.1  # seconds by which a process may have outlived its last heartbeat
# What git writes into `commondir`, and into the `.git` of a submodule or a linked work tree.
_USUAL_POINTER = rb"\.\./\.\.\n|gitdir: .*\.git/(modules|worktrees)/(?!.*\.\.).+\n"


class _Saved(Struct, frozen=True):
    """The blob that an event's `state` names. A folder that is gone is in it, with no entries."""

    state: GitState
    tops: list[str]


class GitScan(Struct, frozen=True):
    """The git folders that were read again, and how they differ from the record."""

    readings: Sequence[Reading] = ()
    changes: Sequence[GitChange] = ()


class GitRecording:
    """Watches the repositories of one workspace for a session."""

    def __init__(self, log: Log, repositories: Repositories, checkout: Checkout | None) -> None:
        """`checkout` holds the workspace. Those inside the workspace are named at each scan."""
        self.log, self.repositories, self._checkout = log, repositories, checkout
        self.state: GitState = {}
        self._stamps: dict[str, Stamps | None] = {}  # by folder; None if it is yet to be read
        self._pointers: set[str] = set()  # the folders that are a checkout's top
        self.subagents = 0  # that can write, and are at work
        self._has_begun = False
        self._failures: set[str] = set()

    async def begin(self, tops: Collection[str] = ()) -> None:
        """Start to watch, and record what has changed since the last run, if there was one."""
        if self._has_begun:
            return
        root, last = self.repositories.root, self.log.ledger.git
        stored = await self.log.get_blob(last[1]) if last and last[0] == root else None
        saved = msgspec.msgpack.decode(stored, type=_Saved) if stored else _Saved({}, [])
        self.state, self._stamps = saved.state, dict.fromkeys(saved.state)
        self._watch(saved.tops)
        if self._checkout:
            top, _, common = (encode_path(os.path.relpath(path, root)) for path in self._checkout)
            self._stamps[common] = None
            self._watch(["" if top == "." else top])
        self._watch(tops)
        scan = await self._read()
        by, call, authorship = self._unwatched_author(scan)
        if not stored:
            scan, by, call, authorship = replace(scan, changes=()), "outside", "", "certain"
        await self.record(scan, by, call, authorship=authorship)
        self._has_begun = True

    def _unwatched_author(self, scan: GitScan) -> tuple[Author, str, Authorship]:
        """Who changed git between runs: someone else, unless a crash cut our commands off."""
        state = self.log.state
        call = next((started.call for started in state.running_calls if started.edits is None), "")
        has_jobs = (state.crashed or state.running) and any(not j.end for j in state.jobs.values())
        if not call:
            return ("job", "", "inferred") if has_jobs else ("outside", "", "certain")
        newest = max((reading.stamps.newest for reading in scan.readings), default=0) / 1e9
        is_earlier = newest <= (self.log.crashed_at() or 0) + _CRASH_TIME_MARGIN
        return "call", call, "inferred" if is_earlier else "uncertain"

    async def look(self, tops: Collection[str] = ()) -> GitScan:
        """Read what may have changed. `tops` are the folders that are known to hold a `.git`."""
        if not self._has_begun:
            return GitScan()
        self._watch(tops)
        return await self._read()

    def _watch(self, tops: Iterable[str]) -> None:
        for top in tops:
            self._pointers.add(top)
            self._stamps.setdefault(top, None)
            self._stamps.setdefault(join(top, POINTER), None)

    async def _read(self) -> GitScan:
        stale = [name for name, old in self._stamps.items() if not (old and old.are_current())]
        if not stale:
            return GitScan()
        readings = await run_in_thread(self.repositories.read, stale, self._pointers)
        changes = [
            change
            for x in readings
            if not x.failure
            for change in differences(x.folder.name, self.state.get(x.folder.name, {}), x.entries)
        ]
        return GitScan(readings, changes)

    def files_behind(self, scan: GitScan) -> set[str]:
        """The files that were written to make these changes, as the sandbox names them."""
        return {path for change in scan.changes for path in self._files_behind(change)}

    def _files_behind(self, change: GitChange) -> list[str]:
        names = {
            Kind.REPOSITORY: ["HEAD", "objects", "refs", "config"],
            Kind.REF: [change.name, PACKED, TABLES],
            Kind.STASH: [change.name, PACKED, TABLES, STASH_LOG],
        }.get(change.kind or Kind.FILE, [change.name])
        folder = os.path.join(self.log.state.workspace, decode_path(change.folder))
        return [os.path.normpath(f"{folder}/{decode_path(name)}") for name in names]

    async def record(
        self,
        scan: GitScan,
        by: Author,
        call: str = "",
        untouched: Collection[str] = (),
        authorship: Authorship = "inferred",
    ) -> None:
        """Record a scan as the work of `by`, except where no command wrote the files behind it."""
        if not scan.readings:
            return
        state, contents = await run_in_thread(self._settle, scan, by)
        repaired = await run_in_thread(self._repair, scan, state) if by != "outside" else []
        # A repository that comes or goes takes all its entries with it.
        whole = {change.folder: change for change in scan.changes if change.name == REPOSITORY}
        planned = self._planned()
        groups: dict[tuple[Author, str, Authorship], list[GitChange]] = {}
        for change in scan.changes:
            settled = replace(change, after=state.get(change.folder, {}).get(change.name))
            files = self._files_behind(whole.get(change.folder, change))
            author: tuple[Author, str, Authorship] = by, call, authorship
            if (plan := planned.get(change.path)) and _fits(plan, change.after):
                author = "rewind", "", "certain"
            elif by == "outside" and self.subagents and change.folder.startswith("../"):
                author = "job", "", "inferred"
            elif by == "outside":
                author = by, "", "certain"
            elif all(path in untouched for path in files):
                author = "outside", "", "inferred"
            groups.setdefault(author, []).append(settled)
        if state != self.state:
            event = self._event(state, contents)
            for (who, id, how), changes in groups.items():
                self.log.record(
                    replace(event, by=who, changes=(*changes,), call=id, authorship=how)
                )
            if not groups:
                self.log.record(event)
        self.state = state
        self._stamps.update((reading.folder.name, reading.stamps) for reading in scan.readings)
        for failure in {x.failure for x in scan.readings if x.failure} - self._failures:
            self._failures.add(failure)
            self.log.record(RecordingFailed(failure))
        for folder in repaired:
            self.log.record(Alert(f"A command destroyed history in {folder}. It was put back."))

    def _planned(self) -> dict[str, GitChange]:
        """By path, what a rewind is writing, or was when a crash cut it short."""
        plan = self.log.ledger.unfinished_changes
        return {change.path: change for change in plan.git} if plan else {}

    def _event(self, state: GitState, contents: Collection[bytes]) -> GitChanged:
        repositories = self.repositories
        saved, folders = _Saved(state, sorted(self._pointers)), state if repositories.held else {}
        return GitChanged(
            state=self.log.put_blob(msgspec.msgpack.encode(saved, order="sorted")),
            contents=tuple(map(self.log.put_blob, contents)),
            root=repositories.root,
            held=tuple(sorted({repositories.objects(name).folder.name for name in folders})),
        )

    def _settle(self, scan: GitScan, by: Author) -> tuple[GitState, list[bytes]]:
        """Return the state after a scan, and the bytes that are new in it."""
        state, contents = dict(self.state), []
        for reading in (reading for reading in scan.readings if not reading.failure):
            old, new = state.get(reading.folder.name, {}), dict(reading.entries)
            for name, (_, data) in reading.contents.items():
                kind, earlier = kind_of(name), old.get(name)
                if earlier and earlier.id == new[name].id and kind is not Kind.REFLOG:
                    new[name] = earlier
                elif not self.repositories.held:
                    new[name] = GitValue(new[name].id)
                elif kind is Kind.SETUP:
                    new[name] = GitValue(new[name].id, held=self._hold(reading, name, earlier, by))
                elif new[name] != earlier:
                    contents.append(data)
            if new or old:
                state[reading.folder.name] = new
        return state, contents

    def _hold(self, reading: Reading, name: str, earlier: GitValue | None, by: Author) -> str:
        """Hold a config, a hook or a pointer, without anything that a command made git run.

        A rewind writes these files on the host, where the sandbox's protection does not reach.
        """
        folder, (version, data) = reading.folder.name, reading.contents[name]
        if by in ("call", "job") and not re.fullmatch(_USUAL_POINTER, data):
            if not name.startswith("config"):
                return earlier.held if earlier else ""
            trusted = earlier and self.repositories.held_setup(folder, earlier.held)
            environ = {"PATH": self.repositories.git.path}
            known = parse_config(trusted[1], environ) if trusted else []
            found = parse_config(data, environ)
            safe = [entry for entry in found if entry in known or is_harmless(*entry)]
            if not found or safe != found or version.kind != "file":
                version, data = Version("file", "", 0o644), render_config(safe)
        try:
            return self.repositories.hold_setup(folder, version, data)
        except RedeaError as error:
            reading.failure = f"Git's {name} was not recorded. {error}"
            return ""

    def _repair(self, scan: GitScan, state: GitState) -> list[str]:
        """Put back the objects that a repository still needs but has lost. Returns its folder."""
        repaired = []
        for reading in scan.readings if self.repositories.held else ():
            name, old = reading.folder.name, self._stamps.get(reading.folder.name)
            entries = state.get(name, {})
            if all(REPOSITORY in x for x in (entries, self.state.get(name, {}))):
                refs = (x for x in entries if x == "HEAD" or x.startswith("refs/"))
                tips = {commit_of(state, name, ref) for ref in refs} - {""}
                try:
                    if self.repositories.repair(name, tips, old.object_sizes() if old else None):
                        repaired.append(reading.folder.path)
                except OSError as error:
                    reading.failure = f"Objects in {name} were not put back: {error.strerror}"
        return repaired

    async def catch_up(self, by: Author) -> None:
        await self.begin()
        await self.record(await self.look(), by)

    async def apply(self, changes: Sequence[GitChange]) -> list[str]:
        """Make planned changes and record them. Safe to repeat. Returns what went wrong."""
        if not changes:
            return []
        await self.begin()
        blobs = {}
        for digest in {change.after.blob for change in changes if change.after} - {""}:
            blobs[digest] = await self.log.get_blob(digest) or b""
        await self.catch_up("outside")
        problems = await run_in_thread(self._write, changes, blobs)
        await self.catch_up("outside")
        return problems

    def _write(self, changes: Sequence[GitChange], blobs: Mapping[str, bytes]) -> list[str]:
        problems = []
        for folder in sorted({change.folder for change in changes}):
            present = self.state.get(folder, {})
            todo = [c for c in changes if c.folder == folder and not _is_made(c, present)]
            if blocked := [c.path for c in todo if not _fits(c, present.get(c.name))]:
                names = ", ".join(abridged(blocked, 20))
                problems.append(f"{folder} was left, as someone else has changed {names}.")
                continue
            try:
                Writer(self.repositories, folder, present, blobs).write(todo)
            except (OSError, RedeaError) as error:
                cause = (
                    f"{error.strerror} ({error.filename})" if isinstance(error, OSError) else error
                )
                problems.append(
                    f"Putting {folder} back stopped part of the way: {cause}. "
                    "Put that right and try again, which finishes the job."
                )
        return problems


def _is_made(change: GitChange, present: Entries) -> bool:
    is_removal = change.name == REPOSITORY and not change.after  # its objects may still be there
    return id_of(present.get(change.name)) == id_of(change.after) and not is_removal


def _fits(change: GitChange, value: GitValue | None) -> bool:
    """Whether an entry is as the plan found it, or as an interrupted attempt left it."""
    now, ends = id_of(value), (id_of(change.before), id_of(change.after))
    if change.kind is Kind.STASH:  # its ref and its log are written one after the other
        return set(now.split()) <= set(" ".join(ends).split())
    # A reflog is merged, and of a config only the safe part is written.
    return not now or now in ends or change.kind in (Kind.REFLOG, Kind.SETUP)
