"""All that can affect what a session does next. Only the fold changes it."""

from msgspec import Struct, field

from redea.session.direction import Frame, Ruling
from redea.session.events import (
    ApprovalDecided,
    ApprovalRequested,
    Epoch,
    JobEnded,
    Memory,
    Notice,
    Outcome,
    RequestFailed,
    RunEnded,
    ToolResult,
    ToolStarted,
    ToolSuspended,
)
from redea.session.facts import Backgrounded, Shown, Todo
from redea.session.history import History
from redea.session.messages import Call, Json, Message, Result, User


class CallState(Struct):
    """How far one call of the latest reply has come."""

    call: Call
    proposed: int
    index: int
    obstacle: str | None = None  # why it may not run
    request: ApprovalRequested | None = None
    decision: ApprovalDecided | None = None
    started: ToolStarted | None = None  # the latest attempt
    running: bool = False
    suspended: ToolSuspended | None = None
    result: Result | None = None


class Job(Struct):
    origin: Backgrounded
    seq: int
    end: JobEnded | None = None


class Replaced(Struct):
    """What the last compaction took away, so that it can be undone."""

    messages: list[Message]
    memory: Memory


class Step(Struct):
    """One step of a workflow."""

    call: Call
    time: float
    result: ToolResult | None = None


class Direction(Struct):
    stack: list[Frame] = field(default_factory=list)  # outermost first
    installed: dict[str, str] = field(default_factory=dict)
    # The rest is about the latest reply.
    next: int = -1  # the Director to ask next whether the model may stop
    rulings: int = 0
    consulted: bool = False  # about the coming request
    demand: Ruling | None = None
    failure: str | None = None
    decisions: dict[str, ApprovalDecided] = field(default_factory=dict)  # by digest

    @property
    def read_only(self) -> bool:
        return any(frame.read_only for frame in self.stack)


class State(Struct):
    head: int | None = None
    nonce: str = ""
    parent_session: str = ""
    workspace: str = ""
    cwd: str = ""
    settings: Json = field(default_factory=dict)
    wishes: Json = field(default_factory=dict)
    epoch: Epoch | None = None

    history: History = field(default_factory=History)
    held: list[User] = field(default_factory=list)  # may not come between calls and results
    memory: Memory = field(default_factory=Memory)
    replaced: Replaced | None = None
    told: dict[str, Notice] = field(default_factory=dict)
    alerted: set[str] = field(default_factory=set)

    running: bool = False
    crashed: bool = False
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

    calls: list[CallState] = field(default_factory=list)
    approvals: dict[int, ApprovalRequested] = field(default_factory=dict)  # pending, by `seq`
    grants: list[str] = field(default_factory=list)
    seen: dict[str, str] = field(default_factory=dict)
    shown: dict[str, Shown] = field(default_factory=dict)
    changed: dict[str, None] = field(default_factory=dict)  # paths, the latest last
    todos: tuple[Todo, ...] = ()
    jobs: dict[int, Job] = field(default_factory=dict)

    direction: Direction = field(default_factory=Direction)
    extensions: dict[str, str] = field(default_factory=dict)
    stored: dict[str, Json] = field(default_factory=dict)  # each extension's `ctx.state`
    workflow: str = ""
    steps: dict[int, Step] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome | None:
        """Of the latest run, if that has ended."""
        return self.ended.outcome if self.ended else None

    @property
    def subagents(self) -> dict[int, Job]:
        """Those that work in the background."""
        return {n: job for n, job in self.jobs.items() if job.origin.agent and not job.end}

    @property
    def open_calls(self) -> list[CallState]:
        return [progress for progress in self.calls if progress.result is None]

    def progress(self, call: str) -> CallState | None:
        return next((p for p in self.open_calls if p.call.id == call), None)
