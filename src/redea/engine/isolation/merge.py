"""Merges an isolated session's work into its real folder, or into a branch there."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from redea.config.loading import configure
from redea.engine.held import asking_receiver
from redea.engine.history.changes import in_copy, with_bulk
from redea.engine.idle import open_for_files
from redea.engine.isolation.branches import Branch, make_branch
from redea.engine.isolation.real_folder import merge_at, real_folder
from redea.engine.log import Log, acquire_log
from redea.engine.recording.commits import Place
from redea.engine.runtime import Runtime
from redea.engine.services import Services
from redea.engine.workspaces.copies import Isolated
from redea.engine.workspaces.merging import Receiver, Work, plan_merge
from redea.errors import UsageError
from redea.journal.contract import events
from redea.session import events as e
from redea.session.changes import Change
from redea.session.git import REPOSITORY, GitChange, Kind, id_of
from redea.session.ledger import UNMADE
from redea.text import abridged
from redea.views import git as git_views
from redea.views.merges import MergeReport, MergeRequest, summarise_merge
from redea.workspace.contract import net, topmost
from redea.workspace.merge import has_markers, merge
from redea.workspace.paths import way_to


async def merge_isolated(runtime: Runtime, request: MergeRequest, *, preview: bool) -> MergeReport:
    """Merge what an isolated session's copy has gained, or only say what that would do."""
    log = runtime.log
    if not log.state.copy_of:
        raise UsageError(
            f"Session {log.session} works in {log.state.workspace} itself, so there is nothing to "
            "merge. `--isolate` gives a new session or a fork its own copy."
        )
    await runtime.recording.catch_up()
    await log.commit()
    async with real_folder(runtime.services, log, runtime.settings) as target:
        merger, cut_short = _Merger(runtime, target), log.ledger.unfinished_merge
        wanted = e.MergeStarted(request.actor, request.branch, request.resolve, request.include)
        if not request.branch and await Place(target.sandbox, log.state.copy_of).is_rebasing():
            raise UsageError(  # whose `--abort` would take the merged work with it
                f"{log.state.copy_of} is in the middle of a rebase. Finish or abort that first, "
                "or merge into a new branch."
            )
        if preview:
            return await merger.preview(wanted)
        if cut_short:  # finish that one first, and stop there if it is the same and covers all
            with contextlib.suppress(UsageError):  # it was for a branch that cannot be made
                report = await merger.carry_out(cut_short)
                if replace(cut_short, seq=0, parent=None, time=0.0) == wanted:
                    is_stale = UNMADE in report.left.values()
                    if is_stale or await has_work_after(runtime, cut_short.seq):
                        return report.followed_by(await merger.carry_out(log.record(wanted)))
                    return report
        return await merger.carry_out(log.record(wanted))


async def is_all_merged(services: Services, session: str) -> bool:
    """Whether the real folder or a branch has all the work in an isolated session's copy."""
    async with acquire_log(services, session) as log:
        state, ledger = log.state, log.ledger
        merges = (x for x in (ledger.last_merge, *ledger.branches.values()) if x and x.upto)
        whole = [x.upto for x in merges if not (x.left or x.git_left)]
        if ledger.unfinished_merge or not (whole and state.copy_of):
            return False
        paths, environ = services.paths, services.environ
        settings = configure(paths, environ, state.copy_of, state.settings, ()).settings
        copy = Isolated(services, session, state.copy_of, settings)
        async with open_for_files(services, log, copy, settings) as runtime:
            # A person may have worked in it. What this finds is not committed.
            seen = list[e.Event]()
            log.listeners.append(seen.append)
            await runtime.recording.catch_up()
            return not await has_work_after(runtime, max(whole), seen)


async def has_work_after(runtime: Runtime, seq: int, staged: Sequence[e.Event] = ()) -> bool:
    """Whether the record of a session's copy has any work after this event."""
    log = runtime.log
    happened = await in_copy(runtime.services.store, log.session, log.ledger, seq)
    for event in staged:
        if isinstance(event, e.FilesChanged) and event.bulk:
            event = await with_bulk(runtime.services.store, event)
        happened.add(event)
    assert runtime.files.copies
    changes = runtime.files.copies.own_changes(log.session, happened.net_changes())
    return bool(changes or any(map(_is_worth_keeping, happened.net_git_changes())))


def _is_worth_keeping(change: GitChange) -> bool:
    """Whether a change to git holds work that the files may not: commits or a stash."""
    is_own = change.name == "HEAD" or change.name.startswith(("refs/heads/", "refs/tags/"))
    is_new = change.kind is Kind.STASH or (change.name == REPOSITORY and not change.before)
    return bool(change.after and (is_new or (is_own and change.after.id.isalnum())))


class _Merger:
    """Merges from an isolated session (`source`) into the session of its real folder."""

    def __init__(self, source: Runtime, target: Runtime) -> None:
        self._source, self._target, self._log = source, target, source.log
        self._store = source.services.store

    async def preview(self, wanted: e.MergeStarted) -> MergeReport:
        if wanted.branch:
            return (await self._to_branch(wanted, preview=True))[0]
        receiver = asking_receiver(self._target, wanted.include)
        work = await self._work(wanted, receiver)
        report = await plan_merge(work, receiver)
        if wanted.resolve:
            _note_returned(report, await self._marked(work, report))
        return report

    async def carry_out(self, started: e.MergeStarted) -> MergeReport:
        """Make a merge that is in the log. It is safe to repeat."""
        await self._log.commit()
        if started.branch:
            report, merged = await self._to_branch(started, preview=False)
        else:
            report, merged = await self._to_folder(started)
        self._log.record(merged)
        await self._log.commit()
        return report

    async def _work(self, started: e.MergeStarted, receiver: Receiver) -> Work:
        """The work since the last merge, together with what that merge left."""
        log, last, after = self._log, self._log.ledger.last_merge, self._log.ledger.merged_upto
        happened = await in_copy(self._store, log.session, log.ledger, after, until=started.seq)
        work = await Work.of(log.session, happened, receiver)
        assert self._source.files.copies
        work.changes = self._source.files.copies.own_changes(log.session, work.changes)
        if last:
            work.changes = net([*last.left, *work.changes])
            work.git = git_views.net([*last.git_left, *work.git])
        if log.ledger.copied_at and log.ledger.copied_at == log.ledger.merged_upto:
            await self._add_inherited(work, receiver)
        work.merge, work.chosen, work.marks = started.seq, started.include, not started.resolve
        return work

    async def _add_inherited(self, work: Work, receiver: Receiver) -> None:
        """A fork also has its source's work, which the real folder may have or lack."""
        log, fork = self._log, self._log.ledger.copied_at
        earlier = await merge_at(self._source.services, log, fork - 1, of_sources=True)
        was_isolated, start = await _copy_before(self._source.services, log, fork)
        ledger = replace(log.ledger, copied_at=start if was_isolated else fork)
        after = earlier.upto if earlier else start
        happened = await in_copy(self._store, log.session, ledger, after, until=fork)
        inherited = await Work.of(log.session, happened, receiver)
        whole = net([*(earlier.left if earlier else ()), *inherited.changes, *work.changes])
        if was_isolated:  # the real folder lacks it, unless the source was merged since
            own, work.changes = work.changes, whole
            work.git = git_views.net([*inherited.git, *work.git])
            await work.prefer(own, receiver.recording.root)
        else:
            await work.prefer(whole, receiver.recording.root)

    async def _to_folder(self, started: e.MergeStarted) -> tuple[MergeReport, e.Merged]:
        source, target, log = self._source, self._target, self._log
        receiver = asking_receiver(target, started.include)
        await target.recording.finish_interrupted()
        work = await self._work(started, receiver)
        changes, before = work.changes, log.ledger.last_merge
        copy = Isolated(source.services, log.session, log.state.copy_of, source.settings)
        report, git_left = await copy.merge(work, receiver)
        left = {change.path: change for change in changes if change.path in report.left}
        if started.resolve and (marked := await self._marked(work, report)):
            marking = tuple(Change(c.path, left[c.path].after, c.after) for c in marked)
            plan = log.record(e.FilesPlanned("merge", marking))
            if problem := await source.recording.apply(plan):
                report.notes.append(f"Not all conflicts could be marked in the copy. {problem}")
                marked = [c for c in marked if c.path not in log.ledger.merged[""].left]
            left |= {c.path: Change(c.path, c.before, left[c.path].after) for c in marked}
            _note_returned(report, marked)
        await self._note_unresolved(report, {c.path for c in before.left} if before else set())
        report.undo = log.session, started.seq - 1
        kept = tuple(filter(_is_worth_keeping, git_left))
        text, position = summarise_merge(report), target.log.ledger.seq
        return report, e.Merged(started.seq, text, (*left.values(),), kept, position)

    async def _marked(self, work: Work, report: MergeReport) -> list[Change]:
        """For each text that is in conflict, the change from the real file to one with markers."""
        into, left = self._target.recording, (c for c in work.changes if c.path in report.left)
        merged = await merge(left, into.root, self._store, into.held, "the agent's")
        return [change for change in merged.changes if change.path in merged.conflicts]

    async def _note_unresolved(self, report: MergeReport, returned: set[str]) -> None:
        """Report as a conflict each file that went back to the agent, and still has markers."""
        for change in (change for change in report.changes if change.path in returned):
            if change.after and has_markers(await self._store.blob(change.after.digest) or b""):
                report.conflicts.setdefault(change.path, "The agent has left markers in it.")
                report.is_complete = False

    async def _to_branch(
        self, started: e.MergeStarted, *, preview: bool
    ) -> tuple[MergeReport, e.Merged]:
        source, log = self._source, self._log
        happened = await in_copy(self._store, log.session, log.ledger, 0, until=started.seq)
        touched = list(happened.own.values())
        nested = set(source.recording.checkouts) - {""}
        inside = {c.path for c in touched if not nested.isdisjoint(way_to(c.path))}
        report = MergeReport(log.state.copy_of, branch=started.branch)
        report.changes = [c for c in happened.net_changes() if not (c.ignored or c.path in inside)]
        left = [c for c in happened.net_changes() if c.ignored or c.path in inside]
        if names := ", ".join(abridged(topmost(change.path for change in left), 20)):
            report.notes.append(
                f"Not on it, as they are ignored or in another repository: {names}."
            )
        earlier = log.ledger.branches.get(started.branch)
        branch = Branch(
            started.branch, earlier.commit if earlier else "", log.state.prompt, started.time
        )
        changes = [c for c in touched if c.path not in inside]
        target = Place(self._target.sandbox, log.state.copy_of)
        try:
            async with source.files.place(source.services, source.settings, writable=True) as copy:
                commit, added = await make_branch(branch, changes, copy, target, preview=preview)
        except UsageError as error:
            if not preview:  # or every later merge would try to finish this one
                log.record(e.Merged(0, str(error), branch=started.branch, commit=branch.earlier))
                await log.commit()
            raise
        report.commits = [f"{id} {subject}" for id, subject in added.items()]
        in_git = filter(_is_worth_keeping, happened.net_git_changes())
        git_left = tuple(c for c in in_git if not id_of(c.after).startswith(tuple(added)))
        text = summarise_merge(report)
        merged = e.Merged(started.seq, text, (*left,), git_left, branch=branch.name, commit=commit)
        return report, merged


def _note_returned(report: MergeReport, marked: list[Change]) -> None:
    """Report these conflicts as handed back to the agent to resolve, and not as left."""
    report.returned = [change.path for change in marked]
    report.left = {path: why for path, why in report.left.items() if path not in report.returned}


async def _copy_before(services: Services, log: Log, fork: int) -> tuple[bool, int]:
    """Whether a fork's source was isolated, and the event from which its work is unmerged."""
    is_isolated, start = False, 0
    async for event in events(services.store, log.session):
        if event.seq >= fork:
            break
        if isinstance(event, e.SessionStarted | e.Forked):
            # A fork of an isolated session goes on with the same unmerged work.
            start = start if is_isolated or not event.copy_of else event.seq
            is_isolated = bool(event.copy_of)
    return is_isolated, start if is_isolated else 0
