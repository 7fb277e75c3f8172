"""A session's state: its conversation, open calls and settings. Only the fold changes it."""

from typing import Literal

from msgspec import Struct, field

from redea.session.answer import Report
from redea.session.cache import Cache
from redea.session.changes import Backgrounded, Delegated, Shown, Todo
from redea.session.events import (
    ApprovalDecided,
    ApprovalRequested,
    AttemptEnded,
    AttemptsStarted,
    Epoch,
    Frame,
    HookRan,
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
    UserMessage,
)
from redea.session.history import History
from redea.session.messages import Call, Json, Message, Result, Stop, User


class CallState(Struct):
    """How far one call of the latest reply has come."""

    call: Call
    proposed: int  # the `seq` of the reply
    index: int  # its place in the reply, or among a workflow's steps
    reason_not_to_run: str | None = None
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
    awaited: bool = False  # the run is not done until it has ended
    reminded: bool = False  # the model has been told so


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
    # The index of the Director to ask next whether the model may stop. It counts down to -1.
    next: int = -1
    rulings: int = 0
    before_request_done: bool = False  # for the coming request
    forced_reply: Ruling | None = None  # a tool or a schema that the next reply must use
    failure: str | None = None
    passed: list[str] = field(default_factory=list)  # the commands of checks
    check_failed: bool = False  # the latest check of the Director that is being asked
    decisions: dict[str, ApprovalDecided] = field(default_factory=dict)  # by digest

    @property
    def read_only(self) -> bool:
        return any(frame.read_only for frame in self.stack)


class Attempts(Struct):
    """The latest round of parallel attempts."""

    started: AttemptsStarted
    ended: dict[str, AttemptEnded] = field(default_factory=dict)  # by session
    retried: set[str] = field(default_factory=set)  # have failed, and are to go on all the same
    chosen: str = ""
    is_current: bool = True  # it is about the user's latest message

    @property
    def is_open(self) -> bool:
        return self.is_current and not self.chosen

    @property
    def unfinished(self) -> list[str]:
        return [x for x in self.started.sessions if x not in self.ended or x in self.retried]

    def ranked(self) -> list[AttemptEnded]:
        """Those that passed, the best first: with the check untouched, and the smallest change."""
        passed = (end for end in self.ended.values() if end.outcome == "done")
        order = self.started.sessions.index
        return sorted(
            passed, key=lambda x: (bool(x.changed_checks), x.added + x.removed, order(x.attempt))
        )


class State(Struct):
    head: int | None = None  # the `seq` of the latest event on this branch
    nonce: str = ""  # random, and part of every idempotency key
    parent_session: str = ""
    is_attempt: bool = False  # of its parent
    workspace: str = ""
    copy_of: str = ""  # the real folder, if the session is isolated
    cwd: str = ""
    variables: dict[str, str | None] = field(default_factory=dict)  # as in `Exported`
    settings: Json = field(default_factory=dict)
    requested_settings: Json = field(default_factory=dict)  # by a task of the fleet
    epoch: Epoch | None = None

    history: History = field(default_factory=History)
    cache: Cache = Cache()
    deferred: list[User] = field(default_factory=list)  # until the open calls have their results
    memory: Memory = field(default_factory=Memory)
    compactions: list[int] = field(default_factory=list)  # the `seq` of each that is in effect
    # For the last of those. After an undo it is None, and is read from the log when it is needed.
    before_compaction: Replaced | None = None
    notices: dict[str, Notice] = field(default_factory=dict)  # the latest of each topic
    alerted: set[str] = field(default_factory=set)  # the topics of earlier alerts

    running: bool = False  # a run has started and not ended; its process may have died
    supervised: bool = False  # a server began the latest run
    crashed: bool = False  # this run follows a crash, and has yet to recover from it
    crashed_at: float | None = None
    ended: RunEnded | None = None
    # Why the model last stopped without a call, or None while it owes a reply. It starts as "end",
    # since no reply is owed before the first prompt.
    stop_reason: Stop | Literal["empty", "thought", "interrupted", "resumed"] | None = "end"
    prompt: str = ""  # the user's latest message
    answer: str = ""  # the final answer, as far as it has come
    report: Report | None = None  # an earlier answer to the same message
    served_by: dict[str, str] = field(default_factory=dict)  # the model that last answered, by name
    bad_replies: int = 0  # in a row that were empty, cut off or malformed
    failure: RequestFailed | None = None  # of the latest request
    failures: int = 0  # in a row
    safety_stop: str = ""  # why this run must end
    dropped: dict[str, list[str]] = field(default_factory=dict)  # refused parameters, by model
    set_aside: list[int | str] = field(default_factory=list)  # each `SetAside` since the last reply
    learned_window: int | None = None  # the token limit that an overflow error showed
    futile_compactions: int = 0  # in a row that left the window too full
    just_compacted: bool = False  # no request has been answered since

    unchecked: list[UserMessage] = field(default_factory=list)
    hook_runs: dict[str, HookRan] = field(default_factory=dict)  # since the latest reply, by key
    calls: list[CallState] = field(default_factory=list)  # of the latest reply
    approvals: dict[int, ApprovalRequested] = field(default_factory=dict)  # pending, by `seq`
    # The requests about held changes whose answers are still to be carried out, by `seq`.
    held_answers: dict[int, tuple[ApprovalRequested, ApprovalDecided]] = field(default_factory=dict)
    grants: list[str] = field(default_factory=list)  # rules that approvals have allowed
    seen: dict[str, str] = field(default_factory=dict)  # the digest that the model knows, by path
    revised: dict[str, str] = field(default_factory=dict)  # what its commands have made of that
    unseen: set[str] = field(default_factory=set)  # paths that others changed, and it has not read
    shown: dict[str, Shown] = field(default_factory=dict)  # pages that the model has, by path
    changed: dict[str, None] = field(default_factory=dict)  # paths that it changed, the latest last
    labels: dict[str, str] = field(default_factory=dict)  # of secrets, with their fingerprints
    displaced: set[str] = field(default_factory=set)  # the fingerprints of secrets
    secret_sources: dict[str, None] = field(default_factory=dict)  # paths
    todos: tuple[Todo, ...] = ()
    jobs: dict[int, Job] = field(default_factory=dict)
    delegations: list[Delegated] = field(default_factory=list)
    steered: set[str] = field(default_factory=set)  # subagents' sessions that a person wrote to

    attempts: Attempts | None = None
    directors: DirectorState = field(default_factory=DirectorState)
    extensions: dict[str, str] = field(default_factory=dict)  # each file's digest, by path
    stored: dict[str, Json] = field(default_factory=dict)  # each extension's `ctx.state`
    workflow: str = ""
    exact_answer: str | None = None  # a blob with the workflow's answer, if that had a secret
    workflow_arguments: dict[str, str] | None = None  # a digest of each, by name
    workflow_steps: dict[int, WorkflowStep] = field(default_factory=dict)

    @property
    def folder(self) -> str:
        """The user's folder, whose settings and trust apply even if the session works in a copy."""
        return self.copy_of or self.workspace

    @property
    def outcome(self) -> Outcome | None:
        """How the latest run ended, if it has."""
        return self.ended.outcome if self.ended else None

    @property
    def subagents(self) -> dict[int, Job]:
        """The subagents that are working in the background, by job number."""
        return {n: job for n, job in self.jobs.items() if job.origin.agent and not job.end}

    @property
    def working_subagents(self) -> dict[str, str]:
        """The key of the call that started each subagent that has not reported, by its session."""
        keys = [one.started.key for one in self.open_calls if one.started]
        keys += [job.origin.key for job in self.subagents.values()]
        named = ((one.session, key) for one in self.delegations for key in keys if key)
        return {name: key for name, key in named if name.endswith(f".{key[:8]}")}

    @property
    def running_command(self) -> ToolStarted | None:
        """The start of the model's shell command that runs in the foreground."""
        return next((started for started in self.running_calls if started.name == "bash"), None)

    @property
    def awaited_commands(self) -> dict[int, Job]:
        """The foreground commands that went on as jobs and have not ended, by job number."""
        return {n: job for n, job in self.jobs.items() if job.awaited and not job.end}

    @property
    def open_calls(self) -> list[CallState]:
        """The calls of the latest reply that have no result yet."""
        return [call_state for call_state in self.calls if call_state.result is None]

    @property
    def running_calls(self) -> list[ToolStarted]:
        """The start of each call that was running when the log was last written."""
        return [call.started for call in self.calls if call.running and call.started]

    @property
    def held_requests(self) -> list[ApprovalRequested]:
        """The open requests about this session's own held changes."""
        return [
            request for request in self.approvals.values() if request.held and not request.relay
        ]

    @property
    def is_held_up(self) -> bool:
        """Whether work waits for an approval. A held change holds up only the end of a run."""
        return len(self.approvals) > (0 if self.stop_reason == "end" else len(self.held_requests))

    @property
    def awaits_person(self) -> bool:
        """Whether a request for approval is open, and neither the model nor a call is at work."""
        if not (
            self.approvals and self.is_held_up and (self.open_calls or self.stop_reason == "end")
        ):
            return False
        asking = {request.call for request in self.approvals.values()}
        return all(started.call in asking for started in self.running_calls)

    def open_call(self, call: str) -> CallState | None:
        return next((p for p in self.open_calls if p.call.id == call), None)
