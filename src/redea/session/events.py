"""Everything that can happen in a session.

Events are stored, and a later release must open them. Adding a field with a default is safe. Any
other change to a tag or a field needs a migration.
"""

from typing import Literal

from msgspec import Struct, field

from redea.session.changes import Change, Fact
from redea.session.messages import (
    Call,
    Image,
    Json,
    Reasoning,
    ResultStatus,
    Stop,
    Text,
    ToolSpec,
    Usage,
)

Hook = Literal["before_request", "on_stop"]


class Frame(Struct, frozen=True, omit_defaults=True):
    """One Director on the stack: its class name and its attributes."""

    name: str
    state: Json
    hooks: tuple[Hook, ...]  # those that it overrides
    read_only: bool = False


class Ruling(Struct, frozen=True, omit_defaults=True):
    """What a Director's hook returned, and the Director's state afterwards."""

    verdict: Literal["pass", "continue", "yield", "push", "done", "fail"]
    state: Json
    text: str = ""  # for the model; or for the user, with "fail"
    answer: str | None = None
    pushed: Frame | None = None
    tool: str | None = None
    schema: Json | None = None
    keeps_answer: bool = False  # the model is sent on by a Director that has not read its answer


# After a crash a "read" or "idempotent" call runs again, a "reconciled" one is checked with its
# tool's `reconcile`, and the outcome of an "opaque" one is unknown.
EffectClass = Literal["read", "idempotent", "reconciled", "opaque"]
Outcome = Literal["done", "failed", "waiting", "limit", "interrupted"]  # of a run
Scope = Literal["once", "session", "always"]

IMPORTED = "imported/"  # prefixes the model of an imported epoch, so that no provider matches


class Base(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """The fields of every event. `parent` is the event before it on its branch."""

    seq: int = 0
    parent: int | None = None
    time: float = 0.0

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class SessionStarted(Base, frozen=True, tag="session_started"):
    session: str
    workspace: str
    nonce: str  # keeps idempotency keys apart when two stores use one session name
    version: str
    # For a subagent:
    parent_session: str = ""
    parent_call: str = ""  # the idempotency key of the call that made it
    root_nonce: str = ""


class Submitted(Base, frozen=True, tag="submitted"):
    """The session is a task for the fleet, to be run on the files of this commit."""

    repo: str
    commit: str
    actor: str
    arguments: Json = {}  # of its workflow
    ref: str = "HEAD"  # as it was asked for


class Placed(Base, frozen=True, tag="placed"):
    """A worker of the fleet is about to rebuild the session's files, so recording starts afresh."""

    worker: str


class RunStarted(Base, frozen=True, tag="run_started"):
    workspace: str
    crashed_at: float | None = None  # when the run before was last alive, if it never ended
    supervised: bool = False  # a server began it, and the next server goes on with it


class RunEnded(Base, frozen=True, tag="run_ended"):
    session: str
    outcome: Outcome
    text: str
    wake_at: float | None = None  # when a timer that it waits for is due
    shutdown: bool = False  # it was interrupted because its process had to stop, not by a person
    changed_checks: tuple[str, ...] = ()  # files of a check that passed, which the session changed


class Configured(Base, frozen=True, tag="configured"):
    """The session's settings from here on."""

    values: Json
    # What a task of the fleet asked for. Each worker grants what its own settings allow.
    requested_settings: Json = field(default_factory=dict, name="wishes")


class Epoch(Base, frozen=True, tag="epoch"):
    """The fixed start of every later request: the model, the system prompt and the tools.

    It is rendered once and recorded, so that requests keep a cacheable prefix across restarts.
    """

    reason: str  # the change that began it
    model: str
    mode: str
    backend: str
    workspace: str
    profile: Json  # the model's capabilities and quirks
    encoder: int  # the `ENCODER_VERSION` of the release that recorded it
    system: str
    tools: tuple[ToolSpec, ...]
    effects: dict[str, EffectClass]
    instructions: str  # the digest of the project instructions in `system`
    parallel: tuple[str, ...] = ()  # tools that run together, besides those that only read
    functions: tuple[str, ...] = ()  # tools that a program passed to the library
    role: str = ""  # the `prompt.role` setting


class UserMessage(Base, frozen=True, tag="user_message"):
    text: str
    images: tuple[Image, ...] = ()
    actor: str = ""


class Notice(Base, frozen=True, tag="notice"):
    """A message from the harness to the model. The latest of each topic survives compaction."""

    text: str
    topic: str = ""
    version: str = ""
    wakes: bool = False  # the model must reply, even if it had finished
    shown: bool = False  # people should see all of it
    command_output: str = ""  # of the person's own command that this reports
    jobs: tuple[int, ...] = ()  # the unfinished commands that this reminds the model of


class Alert(Base, frozen=True, tag="alert"):
    """A message from the harness to the user.

    To raise one only once, give it a topic, and first check that `state.alerted` lacks that.
    """

    text: str
    topic: str = ""
    command: str = ""  # the person's own shell command that is about to run


class AssistantMessage(Base, frozen=True, tag="assistant_message"):
    text: str
    blocks: tuple[Text | Reasoning | Call, ...]
    request: str  # the digest of the request that this answers
    model: str
    stop: Stop = "end"
    interrupted: bool = False
    usage: Usage = Usage()
    cost: float | None = None
    seconds: float = 0.0


class RequestFailed(Base, frozen=True, tag="request_failed"):
    failure: str  # an `inference.contract.Failure`
    text: str
    request: str  # its digest
    retry_at: float  # the earliest time for another attempt, should there be one
    window: int | None = None  # the model's context size, if an overflow error named it
    blames: int | None = None  # the `seq` of the message that the provider rejected
    seconds: float = 0.0
    usage: Usage = Usage()  # as far as the provider had reported it
    cost: float | None = None


class SetAside(Base, frozen=True, tag="set_aside"):
    """Content that the provider rejects is removed, so that it accepts the rest."""

    what: Literal["reasoning", "images", "message"]
    text: str
    target: int = 0  # the message; or the last one that loses its images


class Relay(Struct, frozen=True):
    """Identifies a subagent's request for approval, which its parent shows in its place."""

    session: str
    request: int


class ApprovalRequested(Base, frozen=True, tag="approval_requested"):
    # The call's id; a background subagent's idempotency key; or empty, if no call asks.
    call: str
    name: str
    summary: str
    reason: str
    digest: str = ""  # of the action and the files that it names
    preview: str = ""
    rules: tuple[str, ...] = ()  # what an approval wider than "once" grants
    approvers: tuple[str, ...] = ()  # empty for anyone
    relay: Relay | None = None  # the subagent's own request, to which the decision goes
    choices: tuple[str, ...] = ()  # for the model's question, whose text is the preview
    snapshot: str = ""  # a blob with the files as they were shown; `gc` may delete it
    held: tuple[str, ...] = ()  # the ids of changes to files that the sandbox holds back

    @property
    def is_for_connection(self) -> bool:
        return not self.call and self.name == "network"

    @property
    def is_from_director(self) -> bool:
        return not (self.call or self.is_for_connection or self.held)


class ApprovalWithdrawn(Base, frozen=True, tag="approval_withdrawn"):
    request: int


class ApprovalDecided(Base, frozen=True, tag="approval_decided"):
    request: int
    approved: bool
    actor: str
    scope: Scope = "once"
    reason: str = ""  # for a denial; or the answer to a question
    rules: tuple[str, ...] = ()


class HeldSettled(Base, frozen=True, tag="held_settled"):
    """The answer to a request about held changes was carried out."""

    request: int
    text: str  # for the model


class ToolStarted(Base, frozen=True, tag="tool_started"):
    """A call is about to run. This is on disk before it does anything."""

    call: str
    name: str
    summary: str
    effect: EffectClass
    key: str  # the idempotency key
    intent: Json = {}  # what the tool's `reconcile` needs after a crash
    attempt: int = 1
    edits: tuple[str, ...] | None = None  # the only files that it can change; None if it is any
    outside: bool = False  # it can act beyond the sandbox, where no rewind reaches
    git: bool | None = None  # it may change git's own data; `upgrades` fills this in for old logs

    @property
    def may_write(self) -> bool:
        return self.edits != ()


class ToolSuspended(Base, frozen=True, tag="tool_suspended"):
    """The call has stopped at a safe place, and will be started again."""

    call: str
    until: float | None = None


class ToolResult(Base, frozen=True, tag="tool_result"):
    call: str
    name: str
    status: ResultStatus
    text: str
    images: tuple[Image, ...] = ()
    facts: tuple[Fact, ...] = ()
    output: str | None = None  # a blob with all of the text, where `text` was cut
    malformed: bool = False
    view: Json | None = None
    # The length of the tool's own result, if notes for the model follow it. A workflow gets that.
    value_length: int | None = None
    exact: str | None = None  # for a workflow: a blob with that result, if it had a secret


class Learned(Base, frozen=True, tag="learned"):
    """Changes to the state that have no tool result to carry them, such as a hook's."""

    facts: tuple[Fact, ...]


class Proposed(Base, frozen=True, tag="proposed"):
    """A workflow's next steps, or its answer. It takes the place of a model's reply."""

    workflow: str
    calls: dict[int, Call] = {}  # by their place among the steps
    dropped: tuple[int, ...] = ()  # places whose results no longer count
    answer: str | None = None
    arguments: dict[str, str] | None = None  # a digest of each of the workflow's, if they are new
    exact: str | None = None  # a blob with the answer, if it had a secret


class Mention(Struct, frozen=True):
    """A call, as a report of recovery lists it."""

    call: str
    summary: str


class Recovered(Base, frozen=True, tag="recovered"):
    """What became of the latest reply's calls, after a crash or a loss of contact with them."""

    reused: tuple[Mention, ...] = ()  # had a result already
    repeated: tuple[Mention, ...] = ()  # will run again
    verified: tuple[Mention, ...] = ()  # were found to have taken effect
    unknown: tuple[Mention, ...] = ()  # may have taken effect
    kept: int = 0  # finished calls in the whole session


class Settled(Base, frozen=True, tag="settled"):
    """An unknown outcome has become known."""

    started: int  # the `seq` of its `tool_started`
    call: str
    happened: bool
    actor: str
    text: str
    note: str = ""  # the receipt, or what the person said
    exact: str | None = None  # for a workflow: a blob with the receipt, if it had a secret


class JobEnded(Base, frozen=True, tag="job_ended"):
    job: int
    ending: str
    text: str  # for the model; empty if a call has told it already
    output: str | None = None


class Connection(Base, frozen=True, tag="connection"):
    """The sandbox's proxy allowed or refused a connection."""

    host: str
    port: int
    allowed: bool
    reason: str


class Memory(Struct, frozen=True):
    """What compactions carry forward from the messages that they replaced."""

    said: tuple[str, ...] = ()  # the user's later messages, whole or as excerpts
    constraints: tuple[str, ...] = ()
    decisions: tuple[str, ...] = ()
    summaries: tuple[str, ...] = ()
    until: int = 0  # events before this are covered
    left_out: int = 0  # the user's messages and constraints for which there was no room


class Compaction(Base, frozen=True, tag="compaction"):
    method: Literal["mask", "summary", "cut"]
    keep_from: int  # messages before this are masked, or replaced by `text`
    trimmed: dict[int, str] = {}  # shorter texts for kept results or the first message, by `seq`
    text: str = ""
    memory: Memory | None = None
    tokens_before: int = 0
    tokens_after: int = 0
    enough: bool = True  # it brought the request back under the threshold
    actor: str = ""  # who asked for it, if anyone did
    focus: str = ""
    usage: Usage = Usage()
    cost: float | None = None
    seconds: float = 0.0


class CompactionUndone(Base, frozen=True, tag="compaction_undone"):
    actor: str


class ExtensionsLoaded(Base, frozen=True, tag="extensions_loaded"):
    digests: dict[str, str]  # by path


class Stacked(Base, frozen=True, tag="stacked"):
    """The stack of Directors changed, because the settings or the program did."""

    frames: tuple[Frame, ...]
    installed: dict[str, str]  # by name, a digest of the state with which each began


class Directed(Base, frozen=True, tag="directed"):
    """A Director's hook returned."""

    name: str
    index: int
    hook: Hook
    ruling: Ruling


class SideRequest(Base, frozen=True, tag="side_request"):
    """A request that added nothing to the conversation: a Director's, or an interrupted one."""

    usage: Usage
    cost: float | None
    seconds: float


class Checked(Base, frozen=True, tag="checked"):
    """A Director ran a check."""

    command: str
    passed: bool
    seconds: float


class ChildSpent(Base, frozen=True, tag="child_spent"):
    """A subagent's totals so far, its own subagents included."""

    child: str
    steps: int
    cost: float


class ChildActed(Base, frozen=True, tag="child_acted"):
    """A subagent made a call that can act beyond the sandbox."""

    child: str
    summary: str


class Baseline(Base, frozen=True, tag="baseline"):
    """A snapshot of the workspace's tree. Later `files_changed` events amend it in `seq` order."""

    manifest: str


class FilesPlanned(Base, frozen=True, tag="files_planned"):
    """The harness is about to change these files, and will finish doing so after a crash."""

    by: Literal["rewind", "merge"]
    changes: tuple[Change, ...]
    source: str = ""  # the subagent whose work this merges


class FilesChanged(Base, frozen=True, tag="files_changed"):
    # "outside" is someone else, which is "inferred" if a command of ours ran meanwhile. "job" is
    # anyone, while only a background job ran. "adopted" is no change: the file is recorded from
    # now on.
    by: Literal["call", "job", "rewind", "merge", "outside", "adopted"]
    changes: tuple[Change, ...]
    call: str = ""
    authorship: Literal["certain", "inferred", "uncertain"] = "certain"
    ignored: tuple[str, ...] = ()  # changed too, but are not kept

    @property
    def ours(self) -> bool:
        return self.by not in ("outside", "adopted")


class RecordingFailed(Base, frozen=True, tag="recording_failed"):
    text: str


class Rewound(Base, frozen=True, tag="rewound"):
    """The session went back to event `to`. With `conversation`, that event is its parent."""

    to: int
    conversation: bool
    files: bool
    workspace: str
    text: str  # for the model: what could not go back
    actor: str
    unseen: tuple[str, ...] = ()  # files that others have changed since `to`, from the workspace


class Forked(Base, frozen=True, tag="forked"):
    """All earlier events were copied from another session."""

    source: str
    workspace: str
    text: str
    imported: bool = False  # from an archive, so `source` names no session of this store
    nonce: str = ""  # a new one, since the source may go on under the same name elsewhere


class Erased(Base, frozen=True, tag="erased"):
    """Text was erased from these earlier events."""

    events: tuple[int, ...]


class Damaged(Base, frozen=True, tag="damaged"):
    """Stands in for a record that fails its hash or is missing. Never stored."""

    was: str


Event = (
    SessionStarted
    | Submitted
    | Placed
    | RunStarted
    | RunEnded
    | Configured
    | Epoch
    | UserMessage
    | Notice
    | Alert
    | AssistantMessage
    | RequestFailed
    | SetAside
    | ApprovalRequested
    | ApprovalDecided
    | ToolStarted
    | ToolResult
    | Recovered
    | Settled
    | JobEnded
    | Connection
    | Compaction
    | CompactionUndone
    | ApprovalWithdrawn
    | HeldSettled
    | ToolSuspended
    | Learned
    | Proposed
    | ExtensionsLoaded
    | Stacked
    | Directed
    | SideRequest
    | Checked
    | ChildSpent
    | ChildActed
    | Baseline
    | FilesPlanned
    | FilesChanged
    | RecordingFailed
    | Rewound
    | Forked
    | Erased
    | Damaged
)
