"""Tries one task several times at once, and merges an attempt that passes.

An attempt is a fork of the session with its own copy of the files. It is the session's child, as a
subagent is, so it shares the budget and its questions appear in the session. All attempts begin
with the same request, which the provider can serve from its cache.
"""

import itertools
from collections.abc import Sequence

from msgspec.structs import astuple

from redea.concurrency import task_group
from redea.config.declarations import ATTEMPT_MODELS
from redea.config.loading import attempt_settings
from redea.engine.children.running import Children, ChildReporter, child_copy
from redea.engine.fork import fork_attempt
from redea.engine.held import asking_receiver, holding_receiver
from redea.engine.history.changes import size_of, work_done
from redea.engine.idle import catch_up
from redea.engine.log import Log, load
from redea.engine.recording.commits import can_travel
from redea.engine.runtime import Runtime
from redea.engine.workspaces.merging import Receiver, Work, plan_merge
from redea.engine.workspaces.places import Workspace
from redea.errors import UsageError
from redea.inference.settings import MODEL
from redea.session import events as e
from redea.session.changes import Change
from redea.session.settings import ATTEMPT_COUNT
from redea.settings.declare import Settings
from redea.text import abridged
from redea.views.merges import MergeReport, MergeRequest, merge_for_model
from redea.workspace.contract import net

_LISTED_FILES = 40


class AttemptRunner:
    """Starts, runs and merges the attempts of one session."""

    def __init__(self, runtime: Runtime, children: Children) -> None:
        self._runtime, self._log, self._children = runtime, runtime.log, children

    async def start(self) -> None:
        log, settings = self._log, self._runtime.settings
        await self._runtime.recording.catch_up()
        names = (f"{log.session[:110]}.attempt-{number}" for number in itertools.count(1))
        unused = (name for name in names if name not in log.ledger.children)
        models = itertools.cycle(settings[ATTEMPT_MODELS] or [settings[MODEL] or ""])
        attempts = [e.Attempt(next(unused), next(models)) for _ in range(settings[ATTEMPT_COUNT])]
        log.record(e.AttemptsStarted(tuple(attempts), log.ledger.seq))
        for attempt in attempts:
            log.record(e.ChildSpent(attempt.session, 0, 0.0))

    async def run(self, names: Sequence[str]) -> None:
        """Run these attempts at once, until each has ended or has to wait."""
        runtime, current = self._runtime, self._log.state.attempts
        assert current
        if runtime.settings[ATTEMPT_COUNT] > 1:  # it was meant for this message alone
            runtime.change_settings({ATTEMPT_COUNT.key: 1})
        await self._log.commit()
        attempts = [one for one in current.started.attempts if one.session in names]
        for attempt in attempts:  # before any runs, so that all have the same files
            copy = await child_copy(runtime, attempt.session)
            await fork_attempt(runtime.services, self._log.session, current.started, attempt, copy)
        first: dict[str, ChildReporter] = {}  # by model
        async with task_group() as group:
            for attempt in attempts:
                name = attempt.session
                reporter = ChildReporter(self._log, name, name, name.rpartition(".")[2])
                leader = first.setdefault(attempt.model, reporter)
                group.create_task(self._run(attempt, reporter, leader))

    async def _run(
        self, attempt: e.Attempt, reporter: ChildReporter, leader: ChildReporter
    ) -> None:
        runtime, name = self._runtime, attempt.session
        settings = attempt_settings(runtime.settings, attempt.model)

        async def configure() -> tuple[Settings, Workspace]:
            return settings, await child_copy(runtime, name)

        ended = await self._children.run(reporter, name, None, configure, leader)
        if not await self._will_go_on(ended):
            store = runtime.services.store
            size = astuple(await size_of(store, (await work_done(store, name)).net_changes()))
            event = e.AttemptEnded(name, ended.outcome, ended.text, ended.changed_checks, *size)
            self._log.record(event)
            await self._log.commit()

    async def _will_go_on(self, ended: e.RunEnded) -> bool:
        """Whether it waits for a larger budget, the provider, or an answer that it will get."""
        if ended.outcome != "waiting" or ended.is_put_off:
            return self._children.is_paused(ended)
        is_asking = any(r.call == ended.session for r in self._log.state.approvals.values())
        return is_asking or bool(await self._runtime.services.store.inbox(ended.session))

    async def merge(self, name: str) -> None:
        """Merge the attempt that passed. The session's own checks then run on the merged files."""
        runtime, log = self._runtime, self._log
        receiver = holding_receiver(runtime)
        work = await _work_of(log, name, receiver)
        work.merge = log.ledger.picks[-1][0]
        report, _ = await (await child_copy(runtime, name)).merge(work, receiver)
        # A Director that the attempt has satisfied for good, such as its goal, is not asked again.
        directors = (await load(runtime.services.store, name)).state.directors
        log.record(e.Stacked(tuple(directors.stack), log.state.directors.installed))
        log.record(_chosen_event(name, report))
        for path, why in report.left.items():
            log.record(e.Alert(f"Not merged: {path}. {why}"))
        if report.conflicts:
            text = "The user changed the same files meanwhile. Resolve the conflicts, then answer."
            log.record(e.Notice(text, wakes=True))


async def pick_attempt(
    runtime: Runtime, name: str, request: MergeRequest, *, preview: bool
) -> MergeReport:
    """Merge one of a session's attempts into its files, in place of any that was merged before."""
    log, attempts = runtime.log, runtime.log.state.attempts
    if not (attempts and name in attempts.started.sessions):
        raise UsageError(
            f"{name} is not among the latest attempts of {log.session}. To merge it all the same: "
            f"redea fork {name} --isolate"
        )
    if request.branch or request.resolve:
        raise UsageError(
            f"For that, give the attempt a session of its own: redea fork {name} --isolate"
        )
    copy = await child_copy(runtime, name)
    if copy.exists:  # the user may have worked in it
        await catch_up(runtime.services, name, copy, runtime.settings)
    await runtime.recording.finish_interrupted()
    receiver = asking_receiver(runtime, request.include)
    work = await _work_of(log, name, receiver)
    work.chosen = request.include
    if attempts.is_open and name not in attempts.ended and not (work.changes or work.git):
        raise UsageError(
            f"{name} has not ended, and has changed nothing. To let the attempts go on: "
            f"redea resume {log.session}"
        )
    notes = ["The unfinished attempts go no further."] * bool(
        attempts.is_open and attempts.unfinished
    )
    if preview:
        report = await plan_merge(work, receiver)
    else:
        await runtime.recording.catch_up()
        # The same number until the choice is recorded, so that a crash does not merge it twice.
        work.merge, before = log.ledger.picks[-1][0], log.ledger.seq
        report, _ = await copy.merge(work, receiver)
        log.record(_chosen_event(name, report, request.actor))
        await log.commit()
        report.undo = log.session, before
    if log.state.copy_of:
        report.into = f"the copy of session {log.session}"
        notes.append(f"To bring that into the real folder: redea merge {log.session}")
    report.notes += notes
    return report


async def _work_of(log: Log, name: str, receiver: Receiver) -> Work:
    """The changes that lead to an attempt's files, from those of any that was merged before."""
    work = await Work.of(name, await work_done(receiver.store, name), receiver)
    if not (earlier := log.ledger.picked()):
        return work
    old = await Work.of(earlier, await work_done(receiver.store, earlier), receiver)
    left = log.ledger.merged[earlier].left if earlier in log.ledger.merged else {}
    undone = (Change(c.path, c.after, c.before) for c in old.changes if c.path not in left)
    own, work.changes = work.changes, net([*undone, *work.changes])
    await work.prefer(own, receiver.recording.root)
    if earlier != name and any(map(can_travel, old.git)):
        work.lost.append(f"the removal of the commits of {earlier}, which stay where they are")
    return work


def _chosen_event(name: str, report: MergeReport, actor: str = "") -> e.AttemptChosen:
    paths = ", ".join(abridged([c.path for c in report.files if not c.ignored], _LISTED_FILES))
    how = "The user picked another attempt's work" if actor else "That answer is from an attempt"
    changed = f"Read these again before you change them: {paths}." if paths else ""
    text = "\n".join(
        [f"{how} at this task, in a copy of the files. {changed}", *merge_for_model(report)]
    )
    return e.AttemptChosen(name, text, actor)
