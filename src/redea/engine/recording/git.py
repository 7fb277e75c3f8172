"""Records the changes to git's own data in the log, and writes recorded ones back.

`Recording` calls this at each of its scans. A scan that finds git untouched costs some `stat`
calls. The log's latest `git_changed` event names a blob with every entry, as of that event.
"""

import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.checkouts import Checkout
from redea.engine.log import Log
from redea.errors import RedeaError
from redea.sandbox.git.config import is_harmless, parse_config, render_config
from redea.session.changes import Version
from redea.session.events import Alert, GitChanged, RecordingFailed
from redea.session.git import (
    REPOSITORY,
    GitChange,
    GitState,
    GitValue,
    Kind,
    commit_of,
    differences,
    kind_of,
)
from redea.workspace.contract import Threat
from redea.workspace.disk import run_in_thread
from redea.workspace.git.reading import Reading
from redea.workspace.git.refs import PACKED, STASH_LOG, TABLES
from redea.workspace.git.repositories import Repositories
from redea.workspace.git.writing import fits, write_changes
from redea.workspace.git_folders import GitFolders
from redea.workspace.paths import decode_path, encode_path

Author = Literal["call", "job", "rewind", "outside"]
Authorship = Literal["certain", "inferred", "uncertain"]
OnRefsChanged = Callable[[], Awaitable[None]]
CRASH_TIME_MARGIN = 0.1  # seconds by which a process may have outlived its last heartbeat
# What git writes into `commondir`, and into the `.git` of a submodule or a linked work tree.
_USUAL_POINTER = rb"\.\./\.\.\n|gitdir: .*\.git/(modules|worktrees)/(?!.*\.\.).+\n"


class _Origin(NamedTuple):
    """Who made a change, as its event says it."""

    by: Author = "outside"
    call: str = ""
    authorship: Authorship = "certain"


class _Saved(Struct, frozen=True):
    """The blob that an event's `state` names. A folder that is gone is in it, with no entries."""

    state: GitState
    tops: list[str]


def saved_state(blob: bytes) -> GitState:
    """The entries in the blob that an event's `state` names."""
    return msgspec.msgpack.decode(blob, type=_Saved).state


class GitScan(Struct, frozen=True):
    """The git folders that were read again, and how they differ from the record."""

    readings: Sequence[Reading] = ()
    changes: Sequence[GitChange] = ()


class GitRecording:
    """Watches the repositories of one workspace for a session."""

    def __init__(
        self,
        log: Log,
        repositories: Repositories,
        checkout: Checkout | None,
        on_refs: OnRefsChanged | None,
    ) -> None:
        """`checkout` holds the workspace. Those inside the workspace are named at each scan.

        `on_refs` is awaited whenever the refs of the repository at the top have changed.
        """
        self._on_refs = on_refs
        self.log, self.repositories, self._checkout = log, repositories, checkout
        self.state: GitState = {}
        self.folders = GitFolders()
        self.unrecorded: set[str] = set()  # the git folders whose latest reading failed
        self._has_begun = False
        self._failures: set[str] = set()

    async def begin(self, tops: Collection[str] = ()) -> None:
        """Start to watch, and record what has changed since the last run, if there was one."""
        if self._has_begun:
            return
        root, last = self.repositories.root, self.log.ledger.git
        stored = None
        if last and last[0] == self.repositories.identity:  # or else it was of other folders
            stored = await self.log.get_blob(last[1])
        saved = msgspec.msgpack.decode(stored, type=_Saved) if stored else _Saved({}, [])
        self.state = saved.state
        self.folders.add(saved.state, tops=[*saved.tops, *tops])
        if self._checkout:
            top, _, common = (encode_path(os.path.relpath(path, root)) for path in self._checkout)
            self.folders.add([common], tops=["" if top == "." else top])
        scan = await self._read()
        if stored:
            await self._record(scan, self._unwatched_origin(scan), ())
        else:
            await self._record(GitScan(scan.readings), _Origin(), ())
        self._has_begun = True

    def _unwatched_origin(self, scan: GitScan) -> _Origin:
        """Who changed git between runs: someone else, unless a crash cut our commands off."""
        state = self.log.state
        call = next((started.call for started in state.running_calls if started.edits is None), "")
        has_jobs = (state.crashed or state.running) and any(not j.end for j in state.jobs.values())
        if not call:
            return _Origin("job", "", "inferred") if has_jobs else _Origin()
        newest = max((reading.stamps.newest for reading in scan.readings), default=0) / 1e9
        is_earlier = newest <= (self.log.crashed_at() or 0) + CRASH_TIME_MARGIN
        return _Origin("call", call, "inferred" if is_earlier else "uncertain")

    async def look(self, tops: Collection[str] = ()) -> GitScan:
        """Read what may have changed. `tops` are the folders that are known to hold a `.git`."""
        if not self._has_begun:
            return GitScan()
        self.folders.add(tops=tops)
        return await self._read()

    async def _read(self) -> GitScan:
        if not (stale := self.folders.stale()):
            return GitScan()
        readings = await run_in_thread(self.repositories.read, stale, self.folders.tops)
        # A folder that could not be read before has no earlier state to compare with.
        unknown = {name for name in self.unrecorded if name not in self.state}
        changes = [
            change
            for x in readings
            if not (x.failure or x.folder.name in unknown)
            for change in differences(x.folder.name, self.state.get(x.folder.name, {}), x.entries)
        ]
        return GitScan(readings, changes)

    def at_risk(self, threats: Collection[Threat]) -> list[str]:
        """The git folders that could not be recorded, and that a call may remove, or part of."""
        removed = [threat.path for threat in threats if threat.kind == "removes"]

        def is_reached(name: str) -> bool:
            folder = os.path.normpath(os.path.join(self.log.state.workspace, decode_path(name)))
            return any(
                fnmatchcase(f"{folder}/", f"{path}/*") or path.startswith(f"{folder}/")
                for path in removed
            )

        return sorted(filter(is_reached, self.unrecorded))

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
        self, scan: GitScan, by: Author, call: str = "", untouched: Collection[str] = ()
    ) -> None:
        """Record a scan as the work of `by`, except where no command wrote the files behind it."""
        origin = _Origin() if by == "outside" else _Origin(by, call, "inferred")
        await self._record(scan, origin, untouched)

    async def _record(self, scan: GitScan, origin: _Origin, untouched: Collection[str]) -> None:
        if not scan.readings:
            return
        state, contents = await run_in_thread(self._state_after, scan, origin.by)
        repaired = await run_in_thread(self._repair, scan, state) if origin.by != "outside" else []
        if state != self.state:
            event = await self._event(state, contents)
            # The first state has no changes, but needs an event too.
            groups = self._by_origin(scan, origin, untouched) or {_Origin(): []}
            for found, changes in groups.items():
                settled = (replace(c, after=state[c.folder].get(c.name)) for c in changes)
                self.log.record(replace(event, changes=tuple(settled), **found._asdict()))
        self.state = state
        self.folders.stamps.update((x.folder.name, x.stamps) for x in scan.readings)
        self.unrecorded -= {x.folder.name for x in scan.readings}
        self.unrecorded |= {x.folder.name for x in scan.readings if x.failure}
        for failure in {x.failure for x in scan.readings if x.failure} - self._failures:
            self._failures.add(failure)
            self.log.record(RecordingFailed(failure))
        for folder in repaired:
            self.log.record(Alert(f"A command destroyed history in {folder}. It was put back."))
        if self._on_refs and any(change.is_of_top_refs for change in scan.changes):
            await self._on_refs()

    def _by_origin(
        self, scan: GitScan, usual: _Origin, untouched: Collection[str]
    ) -> dict[_Origin, list[GitChange]]:
        """Group a scan's changes by who made them, which by default is `usual`."""
        # What a rewind is writing, or was when a crash cut it short.
        plan = self.log.ledger.unfinished_changes
        planned = {change.path: change for change in plan.git} if plan else {}
        # A repository that comes or goes takes all its entries with it.
        whole = {change.folder: change for change in scan.changes if change.name == REPOSITORY}
        groups: dict[_Origin, list[GitChange]] = {}
        for change in scan.changes:
            origin = usual
            if change.path in planned and fits(planned[change.path], change.after):
                origin = _Origin("rewind")
            elif all(x in untouched for x in self._files_behind(whole.get(change.folder, change))):
                origin = _Origin("outside", "", "inferred")
            groups.setdefault(origin, []).append(change)
        return groups

    async def _event(self, state: GitState, contents: Collection[bytes]) -> GitChanged:
        repositories, saved = self.repositories, _Saved(state, sorted(self.folders.tops))
        held = {repositories.objects(name).folder.name for name in state if repositories.held}
        return GitChanged(
            state=self.log.put_blob(msgspec.msgpack.encode(saved, order="sorted")),
            contents=tuple([await self.log.put_blob_if_new(data) for data in contents]),
            root=repositories.identity,
            held=tuple(sorted(held)),
        )

    def _state_after(self, scan: GitScan, by: Author) -> tuple[GitState, list[bytes]]:
        """Return the state after a scan, and the new bytes that the store must keep for it."""
        state, contents, repositories = dict(self.state), [], self.repositories
        for reading in (reading for reading in scan.readings if not reading.failure):
            old, new = state.get(reading.folder.name, {}), dict(reading.entries)
            for name, (_, data) in reading.contents.items():
                kind, earlier = kind_of(name), old.get(name)
                if earlier and earlier.id == new[name].id and kind is not Kind.REFLOG:
                    new[name] = earlier
                elif not (repositories.held if kind is Kind.SETUP else repositories.can_restore):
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
        """Put back the objects that repositories still need but have lost. Returns the folders."""
        repaired = []
        for reading in scan.readings if self.repositories.held else ():
            name, old = reading.folder.name, self.folders.stamps.get(reading.folder.name)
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
        """Scan, and record what has changed as the work of `by`."""
        await self.begin()
        await self.record(await self.look(), by)

    async def contents(self, changes: Iterable[GitChange]) -> dict[str, bytes]:
        """By digest, the bytes that these changes write, without those that the store has lost."""
        digests = {change.after.blob for change in changes if change.after} - {""}
        found = {digest: await self.log.get_blob(digest) for digest in digests}
        return {digest: data for digest, data in found.items() if data is not None}

    async def apply(self, changes: Sequence[GitChange]) -> list[str]:
        """Make planned changes and record them. Safe to repeat. Returns what went wrong."""
        if not changes:
            return []
        blobs = await self.contents(changes)
        await self.catch_up("outside")
        problems = await run_in_thread(write_changes, self.repositories, self.state, changes, blobs)
        await self.catch_up("outside")
        return problems
