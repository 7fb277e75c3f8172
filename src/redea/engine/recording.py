"""Putting the workspace's changes in the log, each with its author."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from redea.engine.log import Log
from redea.engine.world import Services
from redea.errors import RedeaError
from redea.journal.contract import StoreError
from redea.session.events import Alert, Baseline, FilesChanged, FilesPlanned, RecordingFailed
from redea.session.files import Change
from redea.settings.declare import Settings
from redea.tools.files.change import intended_digests
from redea.workspace.contract import BadRecord, Recorder, RecordingError, ScanResult, Unrecordable
from redea.workspace.paths import decode_path, encode_path, parents
from redea.workspace.settings import ENABLED

Author = Literal["call", "job", "outside"]
Authorship = Literal["certain", "inferred", "uncertain"]
_QUICK = 0.3
_HEARTBEAT = 0.1  # how long a process may have outlived its last sign of life


class Recording:
    def __init__(
        self,
        services: Services,
        log: Log,
        settings: Settings,
        root: str,
        opener: Callable[[], Recorder] | None = None,
    ) -> None:
        self._services, self._log, self.root = services, log, root
        self._open = opener or (lambda: services.recorder(services, root, settings))
        self._is_view = opener is not None
        self.enabled = settings[ENABLED]
        self._recorder: Recorder | None = None
        self._based = False
        self._looking = asyncio.Lock()
        self.latest: dict[str, list[str]] = {}  # the paths that the latest call changed
        self.also: Collection[str] = ()  # paths from the root, to record even if they are ignored
        self.merging = asyncio.Lock()

    def start(self) -> Recorder | None:
        """Begin the baseline in the background."""
        if self._recorder is None and self.enabled:
            self._recorder = self._open()
        return self._recorder

    async def look(
        self,
        by: Author,
        *,
        call: str = "",
        only: Collection[str] | None = None,
        others: Author = "outside",
        also: Collection[str] = (),
    ) -> None:
        """Record what has changed since the last look. With `only`, those paths are certainly the
        author's, and the rest are the work of `others`."""
        async with self._looking:
            if (recorder := self.start()) is None:
                return
            try:
                if not self._based:
                    await self._base(recorder)
                    also = [*also, *await self._passed_over(recorder)]
                noticed = await recorder.changes(also)
            except RecordingError as error:
                await self._fail(error)
                return
            self._keep(noticed)
            if only is None:
                self._record(by, noticed.changes, call, "inferred", noticed.ignored)
            else:
                ours, rest = self._split(noticed.changes, only)
                self._record(others, rest, "", "inferred")
                self._record(by, ours, call, "certain")

    async def _passed_over(self, recorder: Recorder) -> list[str]:
        """`also` may name a whole repository, of which the baseline lacks only a few files."""
        left = set(map(decode_path, await recorder.unrecorded() if self.also else ()))
        return [p for p in self.also if p in left or not left.isdisjoint(parents(p))]

    async def base_if_quick(self) -> None:
        """A run that wrote nothing has no baseline, which a fork of it would need."""
        if self._based or self._log.state.crashed or (recorder := self.start()) is None:
            return
        with contextlib.suppress(TimeoutError, RecordingError):
            await asyncio.wait_for(recorder.baseline(), _QUICK)
            await self.look("outside")

    async def last_look(self, by: Author) -> None:
        if self._based:
            await self.look(by)

    def _keep(self, noticed: ScanResult) -> None:
        for data in noticed.blobs.values():
            self._log.keep(data)
        if noticed.adopted:
            self._log.record(FilesChanged("adopted", noticed.adopted))

    def _record(
        self,
        by: Author,
        changes: Sequence[Change],
        call: str,
        authorship: Authorship,
        ignored: tuple[str, ...] = (),
    ) -> None:
        if by == "outside":
            call, authorship, ignored = "", "certain", ()
        if call and changes:
            self.latest = {call: [*self.latest.get(call, []), *(c.path for c in changes)]}
        if changes or ignored:
            self._log.record(FilesChanged(by, tuple(changes), call, authorship, ignored))

    def _split(
        self, changes: Sequence[Change], paths: Collection[str]
    ) -> tuple[list[Change], list[Change]]:
        """Those that writing these paths explains, new folders above them included."""
        base = self._log.state.workspace
        names = [encode_path(os.path.relpath(path, base)) for path in paths]
        explained = {
            c.path for c in changes if any(f"{n}/".startswith(f"{c.path}/") for n in names)
        }
        ours = [change for change in changes if change.path in explained]
        return ours, [change for change in changes if change.path not in explained]

    async def _base(self, recorder: Recorder) -> None:
        from redea.workspace.manifests import amend

        ledger = self._log.ledger
        manifest = await recorder.baseline()
        if ledger.manifest:
            try:
                known = await amend(
                    self._services.store, ledger.manifest, ledger.amendments.values()
                )
                self._account_for(await recorder.since(known))
            except BadRecord as error:
                self._log.record(RecordingFailed(f"Changes since the last run are lost: {error}"))
        self._log.record(Baseline(manifest))
        self._based = True

    def _account_for(self, noticed: ScanResult) -> None:
        """What changed while nobody watched is someone else's, unless a crash left work running."""
        self._keep(noticed)
        state = self._log.state
        running = [p.started for p in state.calls if p.running and p.started]
        running = [started for started in running if started.effect != "read"]
        jobs = (state.crashed or state.running) and any(not j.end for j in state.jobs.values())
        call = running[0].call if running else ""
        rest = list(noticed.changes)
        if running and all(started.edits is not None for started in running):
            ours, rest = self._split(rest, [path for s in running for path in s.edits or ()])
            # It is the call's only if it is what the call meant to write.
            digests = intended_digests(running[0].intent)
            meant = [c for c in ours if not c.after or c.after.digest in digests]
            self._record("call", meant, call, "certain")
            rest += [change for change in ours if change not in meant]
            running, call = [], ""
        if not (running or jobs):
            self._record("outside", rest, "", "certain")
            return
        timing = {change.path: self._authorship(change) for change in rest}
        self._record("outside", [c for c in rest if not timing[c.path]], "", "certain")
        for authorship in ("inferred", "uncertain"):
            changes = [change for change in rest if timing[change.path] == authorship]
            self._record("call" if call else "job", changes, call, authorship)

    def _authorship(self, change: Change) -> Authorship | None:
        """Commands die with their host, so a file that changed after that is not their work."""
        if self._is_view:  # which nobody else writes to
            return "inferred"
        if (died := self._log.crashed_at()) is None:
            return "uncertain"
        path = os.path.join(self.root, decode_path(change.path))
        while not os.path.lexists(path):  # a removal shows only in the time of its folder
            path = os.path.dirname(path)
        if os.lstat(path).st_ctime <= died + _HEARTBEAT:
            return "inferred"
        return None if change.after and change.after.kind != "folder" else "uncertain"

    async def _fail(self, error: RecordingError) -> None:
        self._log.record(RecordingFailed(str(error)))
        self.enabled = not isinstance(error, Unrecordable)
        await self.close()

    async def carry_out(self, plan: FilesPlanned) -> None:
        """Change files as a reconciled effect. The plan must be in the log."""
        from redea.workspace import restore

        await self._log.commit()
        # After a crash, someone may have changed one of these since. Their work stays.
        blocked = set(restore.conflicts(self.root, plan.changes))
        changes = tuple(change for change in plan.changes if change.path not in blocked)
        async with self._looking:
            try:
                await restore.apply(self.root, changes, self._services.store)
            except RedeaError as error:
                if isinstance(error, StoreError):
                    raise
                self._log.record(Alert(f"The {plan.by} could not be finished: {error}"))
                changes = tuple(
                    c for c in changes if restore.current_version(self.root, c.path) == c.after
                )
            self._log.record(FilesChanged(plan.by, changes))
            await self._absorb({change.path for change in changes})
        if blocked:
            listed = ", ".join(sorted(blocked)[:20])
            self._log.record(Alert(f"The {plan.by} left these as someone changed them: {listed}"))

    async def _absorb(self, ours: set[str]) -> None:
        """The recorder sees our own writes too, and they must not count a second time."""
        if not (self._based and self._recorder):
            await self.close()  # a baseline under way may hold either version
            return
        try:
            noticed = await self._recorder.changes()
        except RecordingError as error:
            await self._fail(error)
            return
        self._keep(noticed)
        known = self._log.ledger.amendments
        rest = [c for c in noticed.changes if c.path not in ours or c.after != known[c.path].after]
        self._record("outside", rest, "", "certain")

    async def close(self) -> None:
        recorder, self._recorder, self._based = self._recorder, None, False
        if recorder:
            await recorder.close()
