"""Records the changes to a workspace's files in the log, each with its author.

A `Recorder` scans the disk for what has changed since its last scan, and `Recording` decides who
did that. There is a scan before and after each call that can write, so what changes in between is
that call's work, and the rest is a background job's or someone else's. The first scan records a
baseline of the whole tree.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Literal

from msgspec.structs import replace

from redea.engine.log import Log
from redea.engine.recording.git import CRASH_TIME_MARGIN, Authorship, GitRecording
from redea.engine.recording.threats import caution_about, threats_of
from redea.errors import RedeaError
from redea.journal.contract import Store, StoreError
from redea.redaction.finding import usually_holds_secrets
from redea.session.changes import Change
from redea.session.events import (
    Alert,
    Baseline,
    FilesChanged,
    FilesPlanned,
    RecordingFailed,
    ToolStarted,
)
from redea.session.git import POINTER, REPOSITORY
from redea.text import abridged
from redea.tools.contract import Action
from redea.tools.files.change import intended_digests
from redea.workspace import restore
from redea.workspace.contract import (
    BadRecord,
    RecordingError,
    ScanResult,
    Unrecordable,
    is_folder,
)
from redea.workspace.held import HeldFiles
from redea.workspace.manifests import amend
from redea.workspace.paths import decode_path, encode_path, parents
from redea.workspace.recording.recorder import Recorder

Author = Literal["call", "job", "outside"]
# Returns those paths that no command has written. See `Sandbox.untouched`.
Untouched = Callable[[Sequence[str]], Awaitable[set[str]]]
_MAX_PATHS_ASKED = 20_000
_MAX_IGNORED_IN_EVENT = 100
_QUICK_BASELINE = 0.3  # seconds


class Recording:
    """Watches one folder for a session, and applies its rewinds and merges."""

    def __init__(
        self,
        log: Log,
        store: Store,
        held: HeldFiles,
        root: str,
        open_recorder: Callable[[], Recorder] | None,
        other_author: Callable[[], Author],
        git: GitRecording,
        *,
        sole_writer: bool,
        always_recorded: Collection[str],
    ) -> None:
        """Without `open_recorder`, nothing is recorded.

        `other_author` names the author of changes that no call explains. `sole_writer` means that
        nobody but this session writes to the folder.
        """
        self.log, self._store, self.held, self.root = log, store, held, root
        self._open_recorder, self._other_author = open_recorder, other_author
        self._sole_writer, self._always_recorded = sole_writer, always_recorded
        self.git, self._records_git = git, open_recorder is not None
        self._recorder: Recorder | None = None
        self._has_baseline = False
        self._failure = ""  # why recording last failed
        self._scanning = asyncio.Lock()
        self._latest_call: dict[str, list[str]] = {}  # its id, and the paths that it changed
        self.merging = asyncio.Lock()  # one session's work is merged at a time

    @property
    def enabled(self) -> bool:
        return self._open_recorder is not None

    @property
    def checkouts(self) -> Collection[str]:
        """The folders that hold a `.git`, as of the last scan."""
        return self._recorder.checkouts() if self._recorder else ()

    async def catch_up(self) -> Recorder:
        """Record the files as they are now, for a copy or a merge. Raises if that fails."""
        await self.finish_interrupted()
        await self.scan_before_write()
        if not (self._recorder and self._has_baseline):
            raise RedeaError(
                f"A copy of the files needs recording, which is not on. {self._failure}".strip()
            )
        return self._recorder

    def start(self) -> Recorder | None:
        """Begin the baseline in the background, unless that has begun or recording is off."""
        if self._recorder is None and self._open_recorder:
            self._recorder = self._open_recorder()
        return self._recorder

    async def scan_before_write(self, edits: Sequence[str] = ()) -> None:
        """Scan before something writes. `edits` are paths to record even if they are ignored."""
        running = self.log.state.running_calls
        # If a parallel call that can write anywhere is running, the changes are probably its own.
        writer = next((started.call for started in running if started.edits is None), "")
        await self.scan("call" if writer else self._other_author(), call=writer, also=edits)

    async def protect_from(self, action: Action) -> str:
        """Copy the bulky files that an action threatens. Returns a caution if some cannot be."""
        if not (action.command or action.edits) or (recorder := self.start()) is None:
            return ""
        with contextlib.suppress(RecordingError):  # the scan before the call reports it
            await recorder.baseline()
            async with self._scanning:
                await self.git.begin(recorder.checkouts())
            is_exposed = recorder.has_unprotected_files() or self.git.unrecorded
            if is_exposed and (threats := threats_of(action, self.log.state.cwd)):
                await self.scan_before_write()
                async with self._scanning:
                    at_risk = [*await recorder.protect(threats), *self.git.at_risk(threats)]
                return caution_about(at_risk) if at_risk else ""
        return ""

    async def preserve(self, paths: Sequence[str]) -> None:
        """Copy those of these files that are bulky, since a command is about to change them."""
        if self._recorder and self._has_baseline:
            with contextlib.suppress(RecordingError):  # the next scan reports it
                await self._recorder.preserve(paths)

    async def scan_after(
        self, calls: Sequence[ToolStarted], untouched: Untouched | None = None
    ) -> None:
        """Scan after these calls have run, and give them the changes that they can have made.

        Pass `untouched` if all that they did was to run commands in the sandbox.
        """
        unbounded = [started for started in calls if started.edits is None]
        only = None if unbounded else [path for started in calls for path in started.edits or ()]
        call = next((started.call for started in [*unbounded, *calls]), "")
        await self.scan(
            "call", call=call, only=only, others=self._other_author(), untouched=untouched
        )

    def changed_by(self, call: str) -> list[str]:
        """The paths that this call changed, if it is the latest to have changed any."""
        return self._latest_call.get(call, [])

    async def scan(
        self,
        by: Author,
        *,
        call: str = "",
        only: Collection[str] | None = None,
        others: Author = "outside",
        also: Collection[str] = (),
        untouched: Untouched | None = None,
        begin_git: bool = True,
    ) -> None:
        """Record what has changed since the last scan, as the work of `by`.

        With `only`, those paths are certainly that author's, and the rest are the work of `others`.
        Without `begin_git`, git is left alone unless an earlier scan has looked at it.
        """
        async with self._scanning:
            noticed = await self._notice(also)
            if begin_git and self._records_git:
                await self.git.begin(self.checkouts)
            in_git = await self.git.look(self.checkouts)
            if only is None:
                paths = self._contents_changed(noticed.changes)
                idle = await self._untouched([*paths, *self.git.files_behind(in_git)], untouched)
                # These changed while the command ran, but the sandbox saw no write to them.
                foreign = {change.path: change for path, change in paths.items() if path in idle}
                ours = [change for change in noticed.changes if change.path not in foreign]
                event = FilesChanged("outside", tuple(foreign.values()), "", "inferred")
                await self._log_changes(event)
                await self._record(by, ours, call, "inferred", noticed.ignored)
                await self.git.record(in_git, by, call, idle)
            else:
                ours, rest = self._split(noticed.changes, only)
                await self._record(others, rest, "", "inferred")
                await self._record(by, ours, call, "certain")
                if self.git.files_behind(in_git).isdisjoint(only):
                    await self.git.record(in_git, others)
                else:
                    await self.git.record(in_git, by, call)

    async def scan_git(self) -> None:
        """Record the latest changes to git alone, which needs no baseline of the files."""
        async with self._scanning:
            await self.git.catch_up(self._other_author())

    async def scan_after_commits(self, untouched: Untouched) -> None:
        """Scan after a merge has run git, which changes git's own data and no file."""
        async with self._scanning:
            author, noticed = self._other_author(), await self._notice(())
            await self._record(author, noticed.changes, "", "inferred")
            in_git = await self.git.look(self.checkouts)
            idle = await self._untouched(list(self.git.files_behind(in_git)), untouched)
            await self.git.record(in_git, "call", "", idle)

    async def _notice(self, also: Collection[str]) -> ScanResult:
        """The changes to files since the last scan. There are none if recording them fails."""
        if (recorder := self.start()) is None:
            return ScanResult()
        try:
            if not self._has_baseline:
                await self._record_baseline(recorder)
                also = [*also, *await self._missing_from_baseline(recorder)]
            noticed = await recorder.changes(also)
        except RecordingError as error:
            await self._fail(error)
            return ScanResult()
        await self._store_blobs_and_adoptions(noticed)
        return noticed

    def _contents_changed(self, changes: Sequence[Change]) -> dict[str, Change]:
        """The changes that are not just of a mode, by the path that the sandbox has for each."""
        return {
            os.path.join(self.log.state.workspace, decode_path(c.path)): c
            for c in changes
            if not (c.before and c.after and c.before.digest == c.after.digest)
        }

    async def _untouched(self, paths: Sequence[str], untouched: Untouched | None) -> set[str]:
        """Those paths that changed during a command, but that it did not write."""
        if untouched and not self._sole_writer and 0 < len(paths) <= _MAX_PATHS_ASKED:
            return await untouched(paths)
        return set()

    async def _missing_from_baseline(self, recorder: Recorder) -> list[str]:
        """The paths that must always be recorded, but that the baseline passed over."""
        left = set(map(decode_path, await recorder.unrecorded() if self._always_recorded else ()))
        return [p for p in self._always_recorded if p in left or not left.isdisjoint(parents(p))]

    async def record_baseline_if_quick(self) -> None:
        """Give a run that wrote nothing a baseline too, since a fork of it would need one."""
        if self._has_baseline or self.log.state.crashed or (recorder := self.start()) is None:
            return
        with contextlib.suppress(TimeoutError, RecordingError):
            await asyncio.wait_for(recorder.baseline(), _QUICK_BASELINE)
            await self.scan("outside", begin_git=False)

    async def scan_if_watching(self) -> None:
        """Record the latest changes, unless that would mean waiting for a baseline."""
        author = self._other_author()  # asked either way, since that resets what it remembers
        if self._has_baseline:
            await self.scan(author, begin_git=False)

    async def _store_blobs_and_adoptions(self, noticed: ScanResult) -> None:
        for data in noticed.blobs.values():
            self.log.put_blob(data)
        await self._log_changes(FilesChanged("adopted", noticed.adopted))

    async def _record(
        self,
        by: Author,
        changes: Sequence[Change],
        call: str,
        authorship: Authorship,
        ignored: tuple[str, ...] = (),
    ) -> None:
        """Record changes as the work of `by`. `ignored` are unrecorded paths that changed too."""
        if by == "outside":
            call, authorship, ignored = "", "certain", ()
        if call and changes:
            paths = [change.path for change in changes if not change.ignored]
            self._latest_call = {call: [*self.changed_by(call), *paths]}
        await self._log_changes(FilesChanged(by, tuple(changes), call, authorship, ignored))

    async def _log_changes(self, event: FilesChanged) -> None:
        """Record an event unless it is empty.

        Many changes to ignored files, such as a build's, would bloat the log. They are stored as
        the event's `bulk` instead: the manifests of the tree before and after them.
        """
        ledger = self.log.ledger
        # `SessionSecrets` looks for the files with secrets in the event itself.
        bulk = {c.path: c for c in event.changes if c.ignored and not usually_holds_secrets(c.path)}
        if len(bulk) > _MAX_IGNORED_IN_EVENT and ledger.manifest:
            undone = (Change(path, None, change.before) for path, change in bulk.items())
            with contextlib.suppress(BadRecord):
                old = await amend(
                    self._store, ledger.manifest, [*ledger.amendments.values(), *undone]
                )
                new = await amend(self._store, old, bulk.values())
                rest = tuple(change for change in event.changes if change.path not in bulk)
                event = replace(event, changes=rest, bulk=(old, new))
        if event.changes or event.ignored or event.bulk:
            self.log.record(event)

    def _split(
        self, changes: Sequence[Change], paths: Collection[str]
    ) -> tuple[list[Change], list[Change]]:
        """The changes that writing these paths explains, new folders included, and the rest."""
        base = self.log.state.workspace
        names = [encode_path(os.path.relpath(path, base)) for path in paths]
        explained = {
            c.path for c in changes if any(f"{n}/".startswith(f"{c.path}/") for n in names)
        }
        ours = [change for change in changes if change.path in explained]
        return ours, [change for change in changes if change.path not in explained]

    async def _record_baseline(self, recorder: Recorder) -> None:
        ledger = self.log.ledger
        await recorder.baseline()
        if ledger.manifest:
            try:
                known = await amend(self._store, ledger.manifest, ledger.amendments.values())
                await self._attribute_unwatched(await recorder.since(known))
            except BadRecord as error:
                self.log.record(RecordingFailed(f"Changes since the last run are lost: {error}"))
        self.log.record(Baseline(await recorder.baseline()))
        self._has_baseline = True

    async def _attribute_unwatched(self, noticed: ScanResult) -> None:
        """Record what changed between runs: someone else's work, unless a crash cut ours off."""
        state = self.log.state
        running = [started for started in state.running_calls if started.effect != "read"]
        made = [c for c in noticed.adopted if running and self._was_made_since(c, running[0].time)]
        new = {change.path for change in made}
        adopted = tuple(change for change in noticed.adopted if change.path not in new)
        await self._store_blobs_and_adoptions(replace(noticed, adopted=adopted))
        crashed = state.crashed or state.running
        had_jobs = crashed and any(not job.end for job in state.jobs.values())
        call = running[0].call if running else ""
        rest = [*noticed.changes, *made]
        if running and all(started.edits is not None for started in running):
            ours, rest = self._split(rest, [path for s in running for path in s.edits or ()])
            # It is the call's only if it is what the call meant to write.
            digests = intended_digests(running[0].intent)
            meant = [
                c for c in ours if not c.after or is_folder(c.after) or c.after.digest in digests
            ]
            await self._record("call", meant, call, "certain")
            rest += [change for change in ours if change not in meant]
            running, call = [], ""  # they named their files, so the rest is not their work
        if not (running or had_jobs):
            await self._record("outside", rest, "", "certain")
            return
        authorships = {change.path: self._authorship(change) for change in rest}
        await self._record("outside", [c for c in rest if not authorships[c.path]], "", "certain")
        for authorship in ("inferred", "uncertain"):
            changes = [change for change in rest if authorships[change.path] == authorship]
            await self._record("call" if call else "job", changes, call, authorship)

    def _was_made_since(self, change: Change, moment: float) -> bool:
        """Whether a file that the earlier tree lacks is new, and was not just left out of it."""
        path = os.path.join(self.root, decode_path(change.path))
        with contextlib.suppress(OSError):
            changed = min(os.lstat(path).st_ctime, os.lstat(os.path.dirname(path)).st_mtime)
            return changed >= moment - CRASH_TIME_MARGIN
        return False

    def _authorship(self, change: Change) -> Authorship | None:
        """How sure it is that a crashed run made this change. None if it cannot have.

        Commands die with the harness, so a file that changed after the crash is not their work.
        """
        if self._sole_writer:
            return "inferred"
        if (died := self.log.crashed_at()) is None:
            return "uncertain"
        path = os.path.join(self.root, decode_path(change.path))
        while not os.path.lexists(path):  # a removal shows only in the time of its folder
            path = os.path.dirname(path)
        changed = (info := os.lstat(path)).st_ctime
        if change.after and not change.after.kept:  # holding it by a link has just set that time
            changed = max(info.st_mtime, os.lstat(os.path.dirname(path)).st_mtime)
        if changed <= died + CRASH_TIME_MARGIN:
            return "inferred"
        return None if change.after and change.after.kind != "folder" else "uncertain"

    async def _fail(self, error: RecordingError) -> None:
        if isinstance(error.__cause__, StoreError):  # nothing more may run, or it goes unrecorded
            await self.close()
            raise error.__cause__
        self._failure = self.log.record(RecordingFailed(str(error))).text
        if isinstance(error, Unrecordable):
            self._open_recorder = None
        await self.close()

    async def apply(self, plan: FilesPlanned) -> str:
        """Make the changes of a rewind or merge that is in the log. It is safe to repeat.

        Returns what went wrong, or "" if all are made.
        """
        await self.log.commit()
        # A repository must go before its folder can, and can only come back after its folder.
        going = {c.folder for c in plan.git if c.name in (REPOSITORY, POINTER) and not c.after}
        async with self._scanning:
            problems = await self.git.apply([c for c in plan.git if c.folder in going])
        # After a crash, someone may have changed one of these since. Their work stays.
        blocked = set(restore.conflicts(self.root, plan.changes))
        changes = tuple(change for change in plan.changes if change.path not in blocked)
        if names := ", ".join(abridged(sorted(blocked), 20)):
            problems.append(f"These were left, as someone else has changed them: {names}.")
        async with self._scanning:
            try:
                left = await restore.apply(self.root, changes, self._store, self.held)
                changes = tuple(change for change in changes if change.path not in left)
            except StoreError:
                raise
            except RedeaError as error:
                problems.append(str(error))
                changes = tuple(filter(None, map(self._part_made, changes)))
            problems += await self.git.apply([c for c in plan.git if c.folder not in going])
            self.log.record(FilesChanged(plan.by, changes))
            await self._skip_own_writes({change.path for change in changes})
        return " ".join(problems)

    def _part_made(self, change: Change) -> Change | None:
        """As much of a change as was made before restoring failed."""
        now = restore.current_version(self.root, change.path, change.after)
        # A path that changes its kind is removed first, and may have got no further.
        was_made = now in (change.after, None) and now != change.before
        return Change(change.path, change.before, now) if was_made else None

    async def finish_interrupted(self) -> None:
        """Finish a rewind or merge that a crash has cut short, if there is one."""
        if (plan := self.log.ledger.unfinished_changes) and (problem := await self.apply(plan)):
            self.log.record(Alert(f"The {plan.by} could not be finished. {problem}"))

    async def _skip_own_writes(self, ours: set[str]) -> None:
        """Take the recorder past our own writes, which are already recorded."""
        if not (self._has_baseline and self._recorder):
            await self.close()  # a baseline under way may hold either version
            return
        try:
            noticed = await self._recorder.changes()
        except RecordingError as error:
            await self._fail(error)
            return
        await self._store_blobs_and_adoptions(noticed)
        known = self.log.ledger.amendments
        rest = [c for c in noticed.changes if c.path not in ours or c.after != known[c.path].after]
        await self._record("outside", rest, "", "certain")

    async def close(self) -> None:
        self.git.folders.close()
        recorder, self._recorder, self._has_baseline = self._recorder, None, False
        if recorder:
            await recorder.close()
