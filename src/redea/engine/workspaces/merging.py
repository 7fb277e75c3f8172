"""Merges the work that was done in a copy into another session's files: first files, then commits.

Subagents, attempts and isolated sessions all go through `merge_work`. The receiving session's log
holds the plan, so a crash never leaves half a merge, and a rewind of that session undoes it.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence

from msgspec import Struct, field

from redea.engine.history.changes import Since
from redea.engine.recording.commits import GitOutcome, can_travel, has_commits
from redea.engine.recording.files import Recording
from redea.engine.workspaces.set_aside import changes_to_merge
from redea.journal.contract import Store, events
from redea.sandbox.contract import Sandbox
from redea.session.changes import Change
from redea.session.events import FilesPlanned
from redea.session.git import GitChange
from redea.views.git import as_losses, describe
from redea.views.merges import MergeReport
from redea.workspace import restore
from redea.workspace.disk import run_in_thread
from redea.workspace.merge import merge

_CACHE = re.compile(r"__pycache__|\.(pytest|mypy|ruff)_cache")  # nobody misses these


class Screened(Struct):
    """The changes of a merge, sorted by whether the receiving session may make them."""

    allowed: list[Change] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # why, by path
    notes: list[str] = field(default_factory=list)


class Receiver(Struct, frozen=True):
    """The session into whose files a merge goes."""

    store: Store
    recording: Recording
    sandbox: Sandbox
    screen: Callable[[Sequence[Change]], Awaitable[Screened]]


class Work(Struct):
    """What a session has done in its copy."""

    session: str
    changes: list[Change]  # each from the version that the receiver is taken to have had
    git: list[GitChange]
    lost: list[str]  # what was not recorded, and so cannot be merged
    merge: int = 0  # tells this merge from others of the same session
    chosen: Collection[str] = ()  # paths at which its version wins a conflict
    marks: bool = True  # without, a conflict between texts is left for a later merge

    @classmethod
    async def of(cls, session: str, happened: Since, receiver: Receiver) -> "Work":
        cwd = receiver.recording.log.state.workspace
        changes = await changes_to_merge(happened, receiver.sandbox, cwd, receiver.store)
        # What it did outside the sandbox is not lost with its copy.
        lost = [x.text for x in happened.lost if x.kind != "outside" and not _CACHE.search(x.path)]
        return cls(session, changes, happened.net_git_changes(), lost)

    async def prefer(self, others: Iterable[Change], root: str) -> None:
        """Use those of `others` whose `before` is what `root` has now, in place of our own."""

        def fitting() -> dict[str, Change]:
            now = restore.current_version
            return {c.path: c for c in others if now(root, c.path, c.before) == c.before}

        found = {change.path: change for change in self.changes} | await run_in_thread(fitting)
        self.changes = [
            change for _, change in sorted(found.items()) if change.before != change.after
        ]


async def plan_merge(work: Work, receiver: Receiver) -> MergeReport:
    """What merging would do. No file is changed."""
    into, label = receiver.recording, work.session.rpartition(".")[2]
    merged = await merge(
        work.changes, into.root, receiver.store, into.held, label, work.chosen, marks=work.marks
    )
    screened = await receiver.screen(merged.changes)
    left = merged.left | screened.refused
    conflicts = {path: why for path, why in merged.conflicts.items() if path not in left}
    report = MergeReport(into.log.state.workspace, screened.allowed, conflicts, left)
    report.notes, report.lost = screened.notes, list(work.lost)
    report.commits = [f"in the copy, {x}" for x in describe(list(filter(has_commits, work.git)))]
    return _with_completeness(report, work)


async def merge_work(
    work: Work, receiver: Receiver, bring_commits: Callable[[], Awaitable[GitOutcome]]
) -> tuple[MergeReport, list[GitChange]]:
    """Merge three ways. It is safe to repeat. Also returns the changes to git that stay behind."""
    into = receiver.recording
    log, report = into.log, MergeReport(into.log.state.workspace, lost=list(work.lost))
    async with into.merging:
        received = log.ledger.merged.get(work.session)
        if received and received.merge == work.merge:
            report.changes = await _planned_changes(receiver, work)
        elif work.changes:
            await into.scan_before_write([c.path for c in work.changes if not c.ignored])
            report = await plan_merge(work, receiver)
            details = work.merge, report.conflicts, report.left
            plan = FilesPlanned("merge", (*report.changes,), work.session, (), *details)
            report.notes += filter(None, [await into.apply(log.record(plan))])
        if (received := log.ledger.merged.get(work.session)) and received.merge == work.merge:
            report.conflicts, report.left = dict(received.conflicts), dict(received.left)
            report.changes = [c for c in report.changes if c.path not in report.left]
        in_git = GitOutcome([], work.git)
        if any(map(has_commits, work.git)):
            await into.scan_before_write()
            in_git = await bring_commits()
            await into.scan_after_commits(receiver.sandbox.untouched)
        await log.commit()
    report.commits = describe(in_git.made)
    report.notes += in_git.advice()
    report.lost += as_losses(in_git.left)
    report = _with_completeness(report, work)
    report.is_complete &= not any(map(can_travel, in_git.left))
    return report, in_git.left


def _with_completeness(report: MergeReport, work: Work) -> MergeReport:
    """Set `is_complete`. An ignored file that is left, such as a build's output, does not count."""
    ignored = {change.path for change in work.changes if change.ignored}
    report.is_complete = not report.conflicts and report.left.keys() <= ignored
    return report


async def _planned_changes(receiver: Receiver, work: Work) -> list[Change]:
    """The changes of a merge that was planned before a crash."""
    log = receiver.recording.log
    await log.commit()
    plans = (x async for x in events(receiver.store, log.session) if isinstance(x, FilesPlanned))
    found = [x async for x in plans if (x.source, x.merge) == (work.session, work.merge)]
    return list(found[-1].changes) if found else []
