"""Where a session stands: what is pending, waiting or spent. Every screen shows this projection."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from redea.directors.builtin import GOAL, PLAN
from redea.errors import RedeaError
from redea.inference.settings import MODEL
from redea.policy.settings import MODE, default_mode
from redea.sandbox.settings import BACKEND
from redea.session import events as e
from redea.session.changes import Todo
from redea.session.commands import Command, Prompt
from redea.session.events import Outcome
from redea.session.ledger import Ledger, Spent
from redea.session.limits import window
from redea.session.messages import Json
from redea.session.settings import ATTEMPT_COUNT
from redea.session.state import State
from redea.session.summary import Summary
from redea.settings.declare import Settings
from redea.views.attempts import AttemptRow, attempt_rows
from redea.views.live import Activity, activity

# Clients offer planning as a mode, beside the three of the setting.
MODES = {
    "auto": "Work freely inside the sandbox",
    "ask": "Ask before each edit and command",
    "plan": "Change nothing until a plan is approved",
    "read-only": "Change nothing",
}


class JobRow(Struct, frozen=True):
    number: int
    command: str
    ending: str  # empty while it runs
    takes_input: bool = False
    subagent: bool = False


class Subagent(Struct, frozen=True):
    id: str
    steps: int
    cost: float
    name: str = ""  # by which the model knows it, such as s1
    task: str = ""
    # A stopped subagent's work is not merged. A person can resume it, or merge its files.
    state: Literal["working", "stopped", "ended"] = "ended"


class WaitingMessage(Struct, frozen=True):
    """A prompt that is in the inbox, and can still be withdrawn."""

    id: str
    text: str
    queue: bool  # it waits for the run to be done, and not just for the next step
    actor: str
    images: int

    @classmethod
    def of(cls, prompt: Prompt) -> "WaitingMessage":
        return cls(prompt.id, prompt.text, prompt.queue, prompt.actor, len(prompt.images))


class Status(Struct, frozen=True):
    workspace: str
    model: str
    mode: str  # as chosen; plan mode is read-only whatever this says
    planning: bool
    sandbox: str
    window: int
    busy: bool = False  # a run, or a person's own command, is under way or about to be
    running: bool = False  # a run has started and not ended; unless it is busy, it crashed
    waiting: bool = False  # the run has ended for want of an answer, which would resume it
    stalled: bool = False  # it has unfinished work that nothing will do until it is resumed
    outcome: Outcome | None = None  # of the latest run, if that has ended
    # It runs on other machines, a server's or the fleet's, where no rule is saved for good.
    # The HTTP API has published it as "afar".
    remote: bool = field(default=False, name="afar")
    batch: str = ""
    watching: bool = False  # the client that gets this may only watch
    parent: str = ""  # of a subagent or an attempt
    is_attempt: bool = False
    isolated: bool = False  # it works in its own copy of `workspace`
    needs_program: bool = False  # only the program that began it can run it
    compactions: tuple[int, ...] = ()  # the `seq` of each that can be undone
    can_background: bool = False  # the run waits for a command, which could be a job instead
    messages: tuple[WaitingMessage, ...] = ()
    seq: int = 0  # zero until the session has begun
    tokens: int = 0  # in the context window
    cost: float = 0.0  # the same as `spent.cost`
    spent: Spent = field(default_factory=Spent)
    goal: str = ""
    todos: tuple[Todo, ...] = ()
    jobs: tuple[JobRow, ...] = ()
    subagents: tuple[Subagent, ...] = ()
    attempts: tuple[AttemptRow, ...] = ()  # of the latest round
    attempt_count: int = 1  # for the next message
    approvals: tuple[e.ApprovalRequested, ...] = ()
    goes_on: bool = False  # requests wait for a decision, but the run has other work meanwhile
    unknown: dict[int, str] = {}  # calls whose outcome nobody knows, by the `seq` of their start
    name: str = ""  # as a person gave it
    source: str = ""  # the session that this is a fork of
    activity: Activity | None = None
    file_changes: int = 0  # grows whenever files have changed

    @property
    def named_mode(self) -> str:
        """The mode as one of `MODES`."""
        return "plan" if self.planning else self.mode

    @property
    def phase(self) -> str:
        """One word: running, waiting, crashed, idle, or the outcome of the latest run."""
        if self.running and self.busy:
            return "waiting" if self.approvals and not self.goes_on else "running"
        return "crashed" if self.running else self.outcome or "idle"

    def request(self, session: str, seq: int | None) -> e.ApprovalRequested:
        """The waiting request with this number, by default the oldest."""
        waiting = {request.seq: request for request in self.approvals}
        if not waiting:
            raise RedeaError(f"Nothing in session {session} is waiting for a decision.")
        if seq is not None and seq not in waiting:
            listed = ", ".join(map(str, waiting))
            raise RedeaError(f"Request {seq} is not waiting for a decision. These are: {listed}.")
        return waiting[seq or min(waiting)]


def status_of(
    state: State,
    ledger: Ledger,
    settings: Settings | None = None,
    *,
    inbox: Sequence[Command] = (),
    busy: bool = False,
    remote: bool = False,
    endings: Mapping[int, str] = {},
) -> Status:
    """A session's status. `settings` are for a draft, and `endings` for jobs that just ended."""
    settings, epoch = settings or Settings(state.settings or state.requested_settings), state.epoch
    planning = state.directors.read_only if epoch else settings[PLAN]
    backend = epoch.backend if epoch else settings[BACKEND]
    # What a trusted project chose is not among the recorded settings, but the epoch has it.
    mode = settings[MODE] or (epoch.mode if epoch and not planning else default_mode(backend))
    goals = (frame.state.get("goal", "") for frame in state.directors.stack if frame.name == "Goal")
    held_up = state.outcome == "waiting" or any(r.call for r in state.approvals.values())
    steered = any(isinstance(command, Prompt) and not command.queue for command in inbox)
    tried = state.attempts.started.sessions if state.attempts else []
    return Status(
        workspace=state.folder,
        model=epoch.model if epoch else settings[MODEL] or "",
        mode=mode,
        planning=planning,
        sandbox=backend,
        window=window(state, settings),
        busy=busy,
        running=state.running,
        waiting=state.outcome == "waiting",
        stalled=not busy and (steered or (not remote and (state.running or held_up))),
        outcome=state.outcome,
        remote=remote,
        batch=ledger.task.batch if ledger.task else "",
        parent=state.parent_session,
        is_attempt=state.is_attempt,
        isolated=bool(state.copy_of),
        needs_program=bool(state.workflow or (epoch and epoch.functions)),
        compactions=tuple(state.compactions),
        can_background=busy and bool(state.running_command or state.awaited_commands),
        messages=tuple(WaitingMessage.of(one) for one in inbox if isinstance(one, Prompt)),
        seq=ledger.seq,
        tokens=state.history.tokens(),
        cost=ledger.spent.cost,
        spent=replace(ledger.spent),
        goal=next(goals, "") if epoch else settings[GOAL] or "",
        todos=state.todos,
        jobs=tuple(
            JobRow(
                number,
                job.origin.command,
                job.end.ending if job.end else endings.get(number, ""),
                job.origin.takes_input,
                bool(job.origin.agent),
            )
            for number, job in state.jobs.items()
        ),
        subagents=tuple(one for one in _subagents(state, ledger) if one.id not in tried),
        attempts=attempt_rows(state, ledger),
        attempt_count=settings[ATTEMPT_COUNT],
        approvals=tuple(state.approvals.values()),
        goes_on=bool(state.approvals) and not state.is_held_up,
        unknown={seq: started.summary for seq, started in ledger.unknown.items()},
        name=ledger.name,
        source=ledger.source,
        activity=activity(state, ledger) if busy else None,
        file_changes=ledger.file_change_count,
    )


def _subagents(state: State, ledger: Ledger) -> Iterator[Subagent]:
    sent, working = {one.session: one for one in state.delegations}, state.working_subagents
    for session, spent in ledger.children.items():
        if (one := sent.get(session)) is None:  # it is on another branch
            yield Subagent(session, *spent)
        elif session in ledger.stopped:
            yield Subagent(session, *spent, one.subagent, one.task, "stopped")
        else:
            phase: Literal["working", "ended"] = "working" if session in working else "ended"
            yield Subagent(session, *spent, one.subagent, one.task, phase)


def changes_for(mode: str) -> list[Json]:
    """The changes of settings that put a session in one of `MODES`, to be sent in order."""
    if mode == "plan":  # a plan that was approved stays finished for as long as the setting is on
        return [{"plan": False}, {"plan": True}]
    return [{"plan": False, "mode": mode}]


class Row(Struct):
    """A session in one line of a list."""

    id: str
    # How the last run ended; or "queued", "running", "paused", "crashed", "rewound" or "forked".
    status: str
    updated: float
    workspace: str
    prompt: str
    owner: str | None
    parent: str | None  # for a subagent
    repo: str | None = None  # for a task of the fleet
    isolated: bool = False  # it works in its own copy of `workspace`
    batch: str | None = None
    name: str | None = None  # as a person gave it
    source: str | None = None  # the session that this is a fork of
    prompt_rewound: bool = False  # the prompt is not on the present branch


def put_off_status(ended: e.RunEnded) -> str:
    """For a run that the fleet will continue by itself, "paused" or "queued". Otherwise ""."""
    if ended.outcome == "waiting" and ended.cause == "outage":
        return "paused"
    return "queued" if ended.wake_at and ended.wake_at <= ended.time else ""


def _listed_status(summary: Summary) -> str:
    latest = summary.since_run or summary.run  # the latest start or end of a run, rewind or fork
    match latest:
        case None if summary.parent:  # it records the merges of its parent, and never runs
            return "merged"
        case None if summary.repo and not summary.owner:
            return "queued"
        case None | e.RunStarted():
            return "running" if summary.owner else "crashed"
        case e.RunEnded():
            return (summary.repo and put_off_status(latest)) or latest.outcome
        case e.Forked(imported=True):
            return "imported"
    return latest.kind


def row(summary: Summary) -> Row:
    return Row(
        summary.id,
        _listed_status(summary),
        summary.updated,
        summary.workspace,
        summary.title,
        summary.owner,
        summary.parent or None,
        summary.repo or None,
        summary.is_isolated,
        summary.batch or None,
        summary.name or None,
        summary.source or None,
        bool(summary.prompt) and not summary.opening(summary.seq),
    )
