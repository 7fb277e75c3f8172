"""A batch of the fleet's tasks, as the table that a reviewer reads."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from redea.session.commands import Command
from redea.session.events import Size
from redea.session.ledger import Ledger
from redea.session.schedule import should_run
from redea.session.state import State
from redea.text import abridged, count, dollars, one_line, table
from redea.views.attempts import size_of
from redea.views.status import put_off_status

UNDER_WAY = ("queued", "running", "paused")
STOPPED = ("failed", "limit", "interrupted")
STATUSES = (*UNDER_WAY, "waiting", "done", *STOPPED)
# An "edited" check has passed, but the task changed files that it ran.
Check = Literal["passed", "edited", "failed"]


class TaskRow(Struct, frozen=True):
    id: str
    prompt: str
    repo: str
    base: str  # the commit that it began with
    status: str  # one of `STATUSES`
    check: Check | None  # none if no check has run
    change: Size | None  # as of the end of its latest run
    steps: int
    cost: float
    branch: str | None  # once it has been pushed
    commit: str | None  # the branch's
    note: str  # its answer, or why it has none


class Batch(Struct, frozen=True):
    name: str
    tasks: list[TaskRow]
    statuses: dict[str, int]  # how many tasks have each
    steps: int
    cost: float


def task_row(
    session: str, state: State, ledger: Ledger, inbox: Sequence[Command], *, is_owned: bool
) -> TaskRow:
    assert ledger.task
    ended, check, pushed = state.ended, ledger.check, ledger.pushed
    is_due = should_run(state, inbox, 0.0, supervised=True)
    # A worker also owns a task for the moment that it takes to hand it back untried.
    is_running = is_owned and (state.running or bool(ledger.placement_times))
    note = ledger.handed_back[-1].text if ledger.handed_back and not is_running else ""
    if ended and not is_due:
        status, note = put_off_status(ended) or ended.outcome, ended.text
        status = "paused" if status == "waiting" and not state.approvals else status
    elif is_due:
        status = "running" if is_running else "queued"
    else:  # it was rewound
        status = "interrupted"
    passed: Check = "edited" if ended and ended.changed_checks else "passed"
    return TaskRow(
        session,
        one_line(state.prompt or f"{state.workflow}()", 200),
        ledger.task.repo,
        ledger.task.commit,
        status,
        None if check is None else passed if check.passed else "failed",
        ledger.size,
        ledger.spent.steps,
        ledger.spent.cost,
        pushed.branch if pushed and pushed.commit else None,
        pushed.tip if pushed and pushed.commit else None,
        one_line(note, 600),
    )


def batch_of(name: str, tasks: list[TaskRow]) -> Batch:
    found = Counter(task.status for task in tasks)
    statuses = {status: found[status] for status in STATUSES if found[status]}
    return Batch(name, tasks, statuses, sum(x.steps for x in tasks), sum(x.cost for x in tasks))


def tasks_table(tasks: Sequence[TaskRow]) -> str:
    rows = [["TASK", "REPOSITORY", "OUTCOME", "CHECK", "CHANGE", "COST", "BRANCH"]]
    for task in tasks:
        change, cost = size_of(task.change) if task.change else "-", dollars(task.cost)
        rows.append(
            [task.id, task.repo, task.status, task.check or "-", change, cost, task.branch or "-"]
        )
    return table(rows)


def batch_summary(batch: Batch) -> str:
    statuses = ", ".join(f"{number} {status}" for status, number in batch.statuses.items())
    tasks, steps = count(len(batch.tasks), "task"), count(batch.steps, "step")
    return f"Batch {batch.name}: {tasks} ({statuses}) · {steps} · {dollars(batch.cost)}"


def batch_report(batch: Batch, tasks: Sequence[TaskRow]) -> str:
    """The table of these tasks, the reasons why some are not done, and the whole batch's totals."""
    by_reason: dict[str, list[str]] = {}
    for task in tasks:
        if task.note and task.status not in ("done", "interrupted"):
            by_reason.setdefault(task.note, []).append(task.id)
    reasons = "\n".join(f"{', '.join(abridged(ids, 5))}: {why}" for why, ids in by_reason.items())
    return "\n\n".join(
        filter(None, [tasks_table(tasks) if tasks else "", reasons, batch_summary(batch)])
    )
