"""A session's state: all that can affect what it does next. Only the fold changes it."""

from msgspec import Struct, field

from redea.session.changes import Backgrounded, Shown, Todo
from redea.session.events import (
    ApprovalDecided,
    ApprovalRequested,
    Epoch,
    Frame,
    JobEnded,
    Memory,
    Notice,
    Outcome,
    RequestFailed,
    Ruling,
    RunEnded,
    ToolResult,
    ToolStarted,
    ToolSuspended,
)
from redea.session.history import History
from redea.session.messages import Call, Json, Message, Result, User


class CallState(Struct):
    """How far one call of the latest reply has come."""

    call: Call
    proposed: int  # the `seq` of the reply
    index: int  # its place in the reply, or among a workflow's steps
    obstacle: str | None = None  # why it may not run
    request: ApprovalRequested | None = None
    decision: ApprovalDecided | None = None
    started: ToolStarted | None = None  # the latest attempt
    running: bool = False
    suspended: ToolSuspended | None = None
    result: Result | None = None


class Job(Struct):
    """A command or subagent that goes on in the background."""

    origin: Backgrounded
    seq: int
    end: JobEnded | None = None


class Replaced(Struct):
    """What the last compaction took away, so that it can be undone."""

    messages: list[Message]
    memory: Memory


class WorkflowStep(Struct):
    """One step of a workflow."""

    call: Call
    time: float
    result: ToolResult | None = None


class DirectorState(Struct):
    """The Directors that are installed, and what they have said about the latest reply."""

    stack: list[Frame] = field(default_factory=list)  # outermost first
    installed: dict[str, str] = field(default_factory=dict)  # a digest of each one's first state
    # The rest is about the latest reply.
    next: int = -1  # the Director to ask next whether the model may stop
    rulings: int = 0
    consulted: bool = False  # about the coming request
    demand: Ruling | None = None  # a tool or a schema that the next reply must use
    failure: str | None = None
    decisions: dict[str, ApprovalDecided] = field(default_factory=dict)  # by digest

    @property
    def read_only(self) -> bool:
        return any(frame.read_only for frame in self.stack)


class State(Struct):
    head: int | None = None  # the `seq` of the latest event on this branch
    nonce: str = ""
    parent_session: str = ""
    workspace: str = ""
    cwd: str = ""
    settings: Json = field(default_factory=dict)
    wishes: Json = field(default_factory=dict)  # the settings that a fleet's task asked for
    epoch: Epoch | None = None

    history: History = field(default_factory=History)
    held: list[User] = field(default_factory=list)  # until the open calls have their results
    memory: Memory = field(default_factory=Memory)
    replaced: Replaced | None = None
    told: dict[str, Notice] = field(default_factory=dict)  # the latest notice of each topic
    alerted: set[str] = field(default_factory=set)  # topics

    running: bool = False  # a run has started and not ended; its process may have died
    supervised: bool = False  # a server began the latest run
    crashed: bool = False  # this run follows a crash, and has yet to recover from it
    crashed_at: float | None = None
    ended: RunEnded | None = None
    # Why the model last stopped without a call, or None while it owes a reply.
    stop: str | None = "end"
    prompt: str = ""
    answer: str = ""
    strikes: int = 0  # useless replies in a row
    failure: RequestFailed | None = None
    failures: int = 0  # in a row
    set_aside: list[int | str] = field(default_factory=list)  # since the last reply
    learned_window: int | None = None
    futile: int = 0  # compactions in a row that left the window too full
    just_compacted: bool = False

    calls: list[CallState] = field(default_factory=list)  # of the latest reply
    approvals: dict[int, ApprovalRequested] = field(default_factory=dict)  # pending, by `seq`
    grants: list[str] = field(default_factory=list)  # rules that approvals have allowed
    seen: dict[str, str] = field(default_factory=dict)  # the digest that the model knows, by path
    shown: dict[str, Shown] = field(default_factory=dict)
    changed: dict[str, None] = field(default_factory=dict)  # paths, the latest last
    todos: tuple[Todo, ...] = ()
    jobs: dict[int, Job] = field(default_factory=dict)

    direction: DirectorState = field(default_factory=DirectorState)
    extensions: dict[str, str] = field(default_factory=dict)
    stored: dict[str, Json] = field(default_factory=dict)  # each extension's `ctx.state`
    workflow: str = ""
    steps: dict[int, WorkflowStep] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome | None:
        """How the latest run ended, if it has."""
        return self.ended.outcome if self.ended else None

    @property
    def subagents(self) -> dict[int, Job]:
        """The subagents that are working in the background, by job number."""
        return {n: job for n, job in self.jobs.items() if job.origin.agent and not job.end}

    @property
    def open_calls(self) -> list[CallState]:
        """The calls of the latest reply that have no result yet."""
        return [call_state for call_state in self.calls if call_state.result is None]

    @property
    def running_calls(self) -> list[ToolStarted]:
        """The start of each call that was running when the log was last written."""
        return [call.started for call in self.calls if call.running and call.started]

    def open_call(self, call: str) -> CallState | None:
        return next((p for p in self.open_calls if p.call.id == call), None)
