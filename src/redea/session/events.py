"""Everything that can happen in a session.

Events are stored, and a later release must open them. Adding a field with a default is safe. Any
other change to a tag or a field needs a step in `upgrades`. Each field's type says what it holds:
see `fields`.
"""

from operator import attrgetter
from typing import Literal

from msgspec import Struct, field

from redea.errors import Fault
from redea.session.changes import Change, Fact
from redea.session.fields import (
    DataBlob,
    Folder,
    Grant,
    Id,
    Key,
    Manifest,
    Plain,
    SessionName,
    TextBlob,
)
from redea.session.git import GitChange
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

    name: Plain[str]
    state: Grant[Json]
    hooks: Grant[tuple[Hook, ...]]  # those that it overrides
    read_only: Grant[bool] = False


class Ruling(Struct, frozen=True, omit_defaults=True):
    """What a Director's hook returned, and the Director's state afterwards."""

    verdict: Plain[Literal["pass", "continue", "yield", "push", "done", "fail"]]
    state: Grant[Json]
    text: Plain[str] = ""  # for the model; or for the user, with "fail"
    answer: Plain[str | None] = None
    pushed: Frame | None = None
    tool: Plain[str | None] = None
    schema: Plain[Json | None] = None
    # The model is sent on by a Director that has not read its answer.
    keeps_answer: Plain[bool] = False


# After a crash a "read" or "idempotent" call runs again, a "reconciled" one is checked with its
# tool's `reconcile`, and the outcome of an "opaque" one is unknown.
EffectClass = Literal["read", "idempotent", "reconciled", "opaque"]
Outcome = Literal["done", "failed", "waiting", "limit", "interrupted"]  # of a run
# Why a run stopped: the model or its provider refused, replies kept reaching the output limit, its
# batch has cost too much, its parent's settings changed, or something around it failed.
Cause = Literal["refusal", "length", "batch", "settings", Fault]
Scope = Literal["once", "session", "always"]

IMPORTED = "imported/"  # prefixes the model of an imported epoch, so that no provider matches


class Base(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    """The fields of every event. `parent` is the event before it on its branch."""

    seq: Plain[int] = 0
    parent: Plain[int | None] = None
    time: Plain[float] = 0.0

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class SessionStarted(Base, frozen=True, tag="session_started"):
    session: SessionName[str]
    workspace: Folder[str]
    nonce: Id[str]  # keeps idempotency keys apart when two stores use one session name
    version: Plain[str]
    # For a subagent:
    parent_session: SessionName[str] = ""
    parent_call: Grant[str] = ""  # the idempotency key of the call that made it
    root_nonce: Grant[str] = ""
    copy_of: Grant[str] = ""  # the real folder, if the session is isolated


class Submitted(Base, frozen=True, tag="submitted"):
    """The session is a task for the fleet, to be run on the files of this commit."""

    repo: Grant[str]
    commit: Grant[str]
    actor: Plain[str]
    arguments: Grant[Json] = {}  # of its workflow
    ref: Grant[str] = "HEAD"  # as it was asked for
    branch: Grant[str] = ""  # to which its work is pushed
    batch: Grant[str] = ""


class Placed(Base, frozen=True, tag="placed"):
    """A worker of the fleet is about to rebuild the session's files, so recording starts afresh."""

    worker: Plain[str]
    has_files: Plain[bool] = False  # it has kept them since its last turn, and need not rebuild


class HandedBack(Base, frozen=True, tag="handed_back"):
    """A worker lacks something that the task needs, and leaves it to the others."""

    worker: Plain[str]
    text: Plain[str]


class SetupStarted(Base, frozen=True, tag="setup_started"):
    command: Plain[str]


class SetupEnded(Base, frozen=True, tag="setup_ended"):
    command: Grant[str]
    passed: Plain[bool]
    text: Plain[str]  # its output
    seconds: Plain[float]
    is_left_to_model: Plain[bool] = False  # it failed on files that the model had changed


class CommitsSaved(Base, frozen=True, tag="commits_saved"):
    """The refs of a task's checkout as they are now, so that another worker can restore them."""

    head: Grant[str]  # a ref's name, or a commit if it is detached
    refs: Grant[dict[str, str]]
    stashes: Grant[tuple[str, ...]]  # the newest first
    pack: DataBlob[str]  # the objects that the task's commit lacks; empty if they are too large


class PushStarted(Base, frozen=True, tag="push_started"):
    branch: Plain[str]
    commit: Grant[str]


class Pushed(Base, frozen=True, tag="pushed"):
    """The task's branch has its work. With no `commit`, there is no change and so no branch."""

    branch: Plain[str]
    commit: Grant[str]
    tip: Plain[str]  # of the branch, which is another commit if someone else has added to it


class Size(Struct, frozen=True):
    """How many files a change touches, and how many lines it adds and removes."""

    files: Plain[int]
    added: Plain[int]
    removed: Plain[int]


class RunStarted(Base, frozen=True, tag="run_started"):
    workspace: Folder[str]
    crashed_at: Plain[float | None] = None  # when the run before was last alive, if it never ended
    supervised: Grant[bool] = False  # a server began it, and the next server goes on with it


class RunEnded(Base, frozen=True, tag="run_ended"):
    session: SessionName[str]
    outcome: Plain[Outcome]
    text: Plain[str]
    wake_at: Grant[float | None] = None  # when a timer that it waits for is due
    # It was interrupted because its process had to stop, not by a person.
    shutdown: Grant[bool] = False
    # Files of a check that passed, which the session changed.
    changed_checks: Plain[tuple[str, ...]] = ()
    cause: Plain[Cause | None] = None
    size: Plain[Size | None] = None  # of a task's whole change so far
    advice: Plain[str] = ""  # the part of `text` that only helps on a command line

    @property
    def is_put_off(self) -> bool:
        """Whether it waits because of a fault around it, and not for a person or a timer."""
        return self.outcome == "waiting" and self.cause is not None


class Configured(Base, frozen=True, tag="configured"):
    """The session's settings from here on."""

    values: Grant[Json]
    # What a task of the fleet asked for. Each worker grants what its own settings allow.
    requested_settings: Grant[Json] = field(default_factory=dict, name="wishes")


class Epoch(Base, frozen=True, tag="epoch"):
    """The fixed start of every later request: the model, the system prompt and the tools.

    It is rendered once and recorded, so that requests keep a cacheable prefix across restarts.
    """

    reason: Plain[str]  # the change that began it
    model: Id[str]
    mode: Plain[str]
    backend: Plain[str]
    workspace: Id[str]
    profile: Id[Json]  # the model's capabilities and quirks
    encoder: Plain[int]  # the `ENCODER_VERSION` of the release that recorded it
    system: Plain[str]
    tools: Plain[tuple[ToolSpec, ...]]
    effects: Id[dict[str, EffectClass]]
    instructions: Plain[str]  # the digest of the project instructions in `system`
    parallel: Plain[tuple[str, ...]] = ()  # tools that run together, besides those that only read
    functions: Plain[tuple[str, ...]] = ()  # tools that a program passed to the library
    role: Plain[str] = ""  # the `prompt.role` setting

    def has_same_prompt(self, other: "Epoch") -> bool:
        """Whether a request is the same under both, as it is when only the mode differs."""
        sent = attrgetter("model", "profile", "encoder", "system", "tools")
        return bool(sent(self) == sent(other))


class UserMessage(Base, frozen=True, tag="user_message"):
    text: Plain[str]
    images: tuple[Image, ...] = ()
    actor: Plain[str] = ""
    references: Plain[tuple[str, ...]] = ()  # such as "!git diff", "@a.py" or an MCP prompt's name
    needs_check: Plain[bool] = False  # no request is made before its `MessageChecked`
    id: Id[str] = ""  # of the command that sent it


class MessageChecked(Base, frozen=True, tag="message_checked"):
    """The hooks have seen a user's message. One that they refuse never reaches the model."""

    message: Id[int]
    refusal: Plain[str] = ""


class HookRan(Base, frozen=True, tag="hook_ran"):
    key: Grant[str]  # names the event, the occasion and the hook
    command: Plain[str]
    status: Plain[int]
    output: Plain[str]
    errors: Plain[str]
    seconds: Plain[float]


class CallRewritten(Base, frozen=True, tag="call_rewritten"):
    """A hook has given an open call other arguments, which are judged and run in their place."""

    call: Id[str]
    arguments: Plain[str]


class RunStopped(Base, frozen=True, tag="run_stopped"):
    """The run must fail once its open calls have their results."""

    text: Plain[str]


class Notice(Base, frozen=True, tag="notice"):
    """A message from the harness to the model. The latest of each topic survives compaction."""

    text: Plain[str]
    topic: Plain[str] = ""
    version: Plain[str] = ""
    wakes: Plain[bool] = False  # the model must reply, even if it had finished
    shown: Plain[bool] = False  # people should see all of it
    command_output: Plain[str] = ""  # of the person's own command that this reports
    jobs: Plain[tuple[int, ...]] = ()  # the unfinished commands that this reminds the model of


class Alert(Base, frozen=True, tag="alert"):
    """A message from the harness to the user.

    To raise one only once, give it a topic, and first check that `state.alerted` lacks that.
    """

    text: Plain[str]
    topic: Grant[str] = ""
    command: Plain[str] = ""  # the person's own shell command that is about to run


class AssistantMessage(Base, frozen=True, tag="assistant_message"):
    text: Plain[str]
    blocks: tuple[Text | Reasoning | Call, ...]
    request: Id[str]  # the digest of the request that this answers
    model: Id[str]
    stop: Plain[Stop] = "end"
    interrupted: Plain[bool] = False
    usage: Plain[Usage] = Usage()
    cost: Plain[float | None] = None
    seconds: Plain[float] = 0.0
    given: Plain[bool] = False  # a program gave it as history, so no request was made


class RequestFailed(Base, frozen=True, tag="request_failed"):
    failure: Plain[str]  # an `inference.contract.Failure`
    text: Plain[str]
    request: Id[str]  # its digest
    retry_at: Plain[float]  # the earliest time for another attempt, should there be one
    window: Plain[int | None] = None  # the model's context size, if an overflow error named it
    blames: Plain[int | None] = None  # the `seq` of the message that the provider rejected
    seconds: Plain[float] = 0.0
    usage: Plain[Usage] = Usage()  # as far as the provider had reported it
    cost: Plain[float | None] = None


class ParameterDropped(Base, frozen=True, tag="parameter_dropped"):
    """A model's server refused an optional parameter, so later requests go without it."""

    model: Id[str]
    name: Id[str]


class SafetyStop(Base, frozen=True, tag="safety_stop"):
    """A model or its provider refused to go on, here or in a subagent. The run must end."""

    text: Plain[str]


class SetAside(Base, frozen=True, tag="set_aside"):
    """Content that the provider rejects is removed, so that it accepts the rest."""

    what: Plain[Literal["reasoning", "images", "message"]]
    text: Plain[str]
    target: Plain[int] = 0  # the message; or the last one that loses its images


class Relay(Struct, frozen=True):
    """Identifies a subagent's request for approval, which its parent shows in its place."""

    session: SessionName[str]
    request: Id[int]


class ApprovalRequested(Base, frozen=True, tag="approval_requested"):
    # The call's id; a background subagent's idempotency key; or empty, if no call asks.
    call: Id[str]
    name: Plain[str]
    summary: Plain[str]
    reason: Plain[str]
    digest: Grant[str] = ""  # of the action and the files that it names
    preview: Plain[str] = ""
    rules: Grant[tuple[str, ...]] = ()  # what an approval wider than "once" grants
    approvers: Plain[tuple[str, ...]] = ()  # empty for anyone
    relay: Grant[Relay | None] = None  # the subagent's own request, to which the decision goes
    choices: Plain[tuple[str, ...]] = ()  # for the model's question, whose text is the preview
    snapshot: Grant[str] = ""  # a blob with the files as they were shown; `gc` may delete it
    held: Grant[tuple[str, ...]] = ()  # the ids of changes to files that the sandbox holds back
    # The setting that lends the user's own rights for this. A server without it cannot approve.
    needs: Plain[str] = ""

    @property
    def is_for_running_command(self) -> bool:
        """Whether a running command waits for it, so that it lapses when the run ends."""
        return not self.call and self.name in ("network", "access")

    @property
    def is_from_director(self) -> bool:
        return not (self.call or self.is_for_running_command or self.held)


class ApprovalWithdrawn(Base, frozen=True, tag="approval_withdrawn"):
    request: Id[int]


class ApprovalDecided(Base, frozen=True, tag="approval_decided"):
    request: Id[int]
    approved: Plain[bool]
    actor: Plain[str]
    scope: Grant[Scope] = "once"
    reason: Plain[str] = ""  # for a denial; or the answer to a question
    rules: Grant[tuple[str, ...]] = ()
    summary: Plain[str] = ""  # the request's


class HeldSettled(Base, frozen=True, tag="held_settled"):
    """The answer to a request about held changes was carried out."""

    request: Id[int]
    text: Plain[str]  # for the model
    needs_reply: Plain[bool] = False  # even if the model has given its answer


class ToolStarted(Base, frozen=True, tag="tool_started"):
    """A call is about to run. This is on disk before it does anything."""

    call: Id[str]
    name: Plain[str]
    summary: Plain[str]
    effect: Plain[EffectClass]
    key: Key[str]  # the idempotency key
    intent: Grant[Json] = {}  # what the tool's `reconcile` needs after a crash
    attempt: Plain[int] = 1
    # The only files that it can change; None if it is any.
    edits: Plain[tuple[str, ...] | None] = None
    outside: Plain[bool] = False  # it can act beyond the sandbox, where no rewind reaches
    # It may have changed git's own data, in a log from before that was recorded. See `upgrades`.
    git: Plain[bool | None] = None

    @property
    def may_write(self) -> bool:
        return self.edits != ()


class ToolSuspended(Base, frozen=True, tag="tool_suspended"):
    """The call has stopped at a safe place, and will be started again."""

    call: Id[str]
    until: Plain[float | None] = None


class ToolResult(Base, frozen=True, tag="tool_result"):
    call: Id[str]
    name: Plain[str]
    status: Plain[ResultStatus]
    text: Plain[str]
    images: tuple[Image, ...] = ()
    facts: tuple[Fact, ...] = ()
    output: TextBlob[str | None] = None  # a blob with all of the text, where `text` was cut
    malformed: Plain[bool] = False
    view: Plain[Json | None] = None
    # The length of the tool's own result, if notes for the model follow it. A workflow gets that.
    value_length: Plain[int | None] = None
    # For a workflow: a blob with that result, if it had a secret.
    exact: TextBlob[str | None] = None
    blocked: Plain[bool] = False  # the error is a refusal by the sandbox, a setting or a safeguard


class Learned(Base, frozen=True, tag="learned"):
    """Changes to the state that have no tool result to carry them, such as a hook's."""

    facts: tuple[Fact, ...]


class Proposed(Base, frozen=True, tag="proposed"):
    """A workflow's next steps, or its answer. It takes the place of a model's reply."""

    workflow: Plain[str]
    calls: dict[int, Call] = {}  # by their place among the steps
    dropped: Plain[tuple[int, ...]] = ()  # places whose results no longer count
    answer: Plain[str | None] = None
    # A digest of each of the workflow's, if they are new.
    arguments: Plain[dict[str, str] | None] = None
    exact: TextBlob[str | None] = None  # a blob with the answer, if it had a secret


class Mention(Struct, frozen=True):
    """A call, as a report of recovery lists it."""

    call: Id[str]
    summary: Plain[str]


class Recovered(Base, frozen=True, tag="recovered"):
    """What became of the latest reply's calls, after a crash or a loss of contact with them."""

    reused: Plain[tuple[Mention, ...]] = ()  # had a result already
    repeated: Plain[tuple[Mention, ...]] = ()  # will run again
    verified: Plain[tuple[Mention, ...]] = ()  # were found to have taken effect
    unknown: Plain[tuple[Mention, ...]] = ()  # may have taken effect
    kept: Plain[int] = 0  # finished calls in the whole session


class Settled(Base, frozen=True, tag="settled"):
    """An unknown outcome has become known."""

    started: Plain[int]  # the `seq` of its `tool_started`
    call: Id[str]
    happened: Plain[bool]
    actor: Plain[str]
    text: Plain[str]
    note: Plain[str] = ""  # the receipt, or what the person said
    # For a workflow: a blob with the receipt, if it had a secret.
    exact: TextBlob[str | None] = None


class JobEnded(Base, frozen=True, tag="job_ended"):
    job: Plain[int]
    ending: Plain[str]
    text: Plain[str]  # for the model; empty if a call has told it already
    output: TextBlob[str | None] = None


class Controlled(Base, frozen=True, tag="controlled"):
    """A person acted on a job, on a subagent, or else on the running command."""

    what: Plain[Literal["background", "write", "stop", "steer", "resume", "merge"]]
    actor: Plain[str]
    job: Plain[int] = 0
    child: SessionName[str] = ""
    name: Plain[str] = ""  # the subagent's id


class SubagentStopped(Base, frozen=True, tag="subagent_stopped"):
    """A person stopped a subagent. Its work stays in its copy, until it is resumed or merged."""

    child: SessionName[str]
    name: Plain[str]  # its id
    key: Key[str]  # of the call that started it
    actor: Plain[str] = ""  # empty if the whole run was interrupted


class MessageWithdrawn(Base, frozen=True, tag="message_withdrawn"):
    """A prompt left the inbox, and never reaches the model."""

    id: Id[str]
    actor: Plain[str]


class Revoked(Base, frozen=True, tag="revoked"):
    """Rules that approvals allowed no longer hold, even after a rewind."""

    rules: Plain[tuple[str, ...]]
    actor: Plain[str]


class Connection(Base, frozen=True, tag="connection"):
    """The sandbox's proxy allowed or refused a connection."""

    host: Plain[str]
    port: Plain[int]
    allowed: Plain[bool]
    reason: Plain[str]


class Listening(Base, frozen=True, tag="listening"):
    """A command listens on a port of the sandbox."""

    port: Plain[int]
    address: Grant[str] = ""  # where the user can open it, if it is published
    remedy: Grant[str] = ""  # or else, what they type to publish it


class Memory(Struct, frozen=True):
    """What compactions carry forward from the messages that they replaced."""

    said: Plain[tuple[str, ...]] = ()  # the user's later messages, whole or as excerpts
    constraints: Plain[tuple[str, ...]] = ()
    decisions: Plain[tuple[str, ...]] = ()
    summaries: Plain[tuple[str, ...]] = ()
    until: Plain[int] = 0  # events before this are covered
    left_out: Plain[int] = 0  # the user's messages and constraints for which there was no room


class InputPrice(Struct, frozen=True):
    """USD for a million tokens of a prompt: if the cache has them, and if it does not."""

    read: Plain[float]
    write: Plain[float]


class Compaction(Base, frozen=True, tag="compaction"):
    method: Plain[Literal["mask", "summary", "cut"]]
    # Messages before this are replaced by `text`. Version 0.1.0 had their output masked if there
    # was none, and recorded no stubs.
    keep_from: Plain[int]
    # Shorter texts for kept results or the first message, by `seq`.
    trimmed: Plain[dict[int, str]] = {}
    text: Plain[str] = ""
    memory: Plain[Memory | None] = None
    tokens_before: Plain[int] = 0
    tokens_after: Plain[int] = 0
    enough: Plain[bool] = True  # it brought the request back under the threshold
    actor: Plain[str] = ""  # who asked for it, if anyone did
    focus: Plain[str] = ""
    usage: Plain[Usage] = Usage()
    cost: Plain[float | None] = None
    seconds: Plain[float] = 0.0
    stubs: Plain[dict[int, str]] = {}  # what stands for each masked call, by its result's `seq`
    early: Plain[Literal["rent", "cold"] | None] = None  # why, if it was made to save money
    price: Plain[InputPrice | None] = None  # the model's at the time


class CompactionUndone(Base, frozen=True, tag="compaction_undone"):
    """The latest compaction that was still in effect is undone."""

    actor: Plain[str]


class CacheLifetime(Base, frozen=True, tag="cache_lifetime"):
    """Whether later requests ask for the provider's longer lifetime, which costs more to write."""

    is_long: Plain[bool]


class ExtensionsLoaded(Base, frozen=True, tag="extensions_loaded"):
    digests: Grant[dict[str, str]]  # by path


class Stacked(Base, frozen=True, tag="stacked"):
    """The stack of Directors changed, because the settings or the program did."""

    frames: tuple[Frame, ...]
    installed: Grant[dict[str, str]]  # by name, a digest of the state with which each began


class Directed(Base, frozen=True, tag="directed"):
    """A Director's hook returned."""

    name: Plain[str]
    index: Plain[int]
    hook: Plain[Hook]
    ruling: Ruling


class SideRequest(Base, frozen=True, tag="side_request"):
    """A request that added nothing to the conversation: a Director's, or an interrupted one."""

    usage: Plain[Usage]
    cost: Plain[float | None]
    seconds: Plain[float]


class Checked(Base, frozen=True, tag="checked"):
    """A Director ran a check."""

    command: Plain[str]
    passed: Plain[bool]
    seconds: Plain[float]


class ChildSpent(Base, frozen=True, tag="child_spent"):
    """A subagent's totals so far, its own subagents included."""

    child: SessionName[str]
    steps: Plain[int]
    cost: Plain[float]


class ChildActed(Base, frozen=True, tag="child_acted"):
    """A subagent made a call that can act beyond the sandbox."""

    child: SessionName[str]
    summary: Plain[str]


class Baseline(Base, frozen=True, tag="baseline"):
    """A snapshot of the workspace's tree. Later `files_changed` events amend it in `seq` order."""

    manifest: Manifest[str]


class FilesPlanned(Base, frozen=True, tag="files_planned"):
    """The harness is about to change these files, and will finish doing so after a crash."""

    by: Plain[Literal["rewind", "merge"]]
    changes: Grant[tuple[Change, ...]]
    source: SessionName[str] = ""  # the session whose work this merges
    git: Grant[tuple[GitChange, ...]] = ()
    # Of a merge:
    merge: Plain[int] = 0  # tells it from other merges of the same source
    conflicts: Plain[dict[str, str]] = {}  # what happened, by path
    left: Plain[dict[str, str]] = {}  # why a change is not among `changes`, by path


class MergeStarted(Base, frozen=True, tag="merge_started"):
    """This isolated session's work is about to be merged. After a crash, a merge finishes that."""

    actor: Plain[str]
    branch: Grant[str] = ""  # it goes to this branch, and not into the real folder
    resolve: Grant[bool] = False  # conflicts are marked in the copy, for the agent to resolve
    include: Grant[tuple[str, ...]] = ()  # paths that the actor has approved


class Merged(Base, frozen=True, tag="merged"):
    """A merge has ended; or a rewind has put the real folder back to where this one left it."""

    upto: Plain[int]  # the `seq` of its start; the changes since are not merged
    text: Plain[str]
    left: Grant[tuple[Change, ...]] = ()  # earlier changes that are still to be merged
    git_left: Grant[tuple[GitChange, ...]] = ()
    receiver_seq: Plain[int] = 1  # the end of this merge in the log of the real folder's changes
    branch: Grant[str] = ""
    commit: Grant[str] = ""  # of the branch


class Attempt(Struct, frozen=True):
    session: SessionName[str]
    model: Plain[str]


class AttemptsStarted(Base, frozen=True, tag="attempts_started"):
    """Forks of this session are to answer the latest message, each in its own copy of the files."""

    attempts: tuple[Attempt, ...]
    fork_at: Plain[int]  # the last event that they inherit

    @property
    def sessions(self) -> list[str]:
        return [attempt.session for attempt in self.attempts]


class AttemptEnded(Base, frozen=True, tag="attempt_ended"):
    attempt: SessionName[str]
    outcome: Plain[Outcome]
    text: Plain[str]
    changed_checks: Plain[tuple[str, ...]] = ()
    files: Plain[int] = 0  # that it changed
    added: Plain[int] = 0  # lines
    removed: Plain[int] = 0


class AttemptChosen(Base, frozen=True, tag="attempt_chosen"):
    """An attempt's work was merged, in place of that of any attempt that was chosen before."""

    attempt: SessionName[str]
    text: Plain[str]  # for the model
    actor: Plain[str] = ""  # who picked it, if anyone did


class FilesChanged(Base, frozen=True, tag="files_changed"):
    # "outside" is someone else, which is "inferred" if a command of ours ran meanwhile. "job" is
    # anyone, while only a background job ran. "adopted" is no change: the file is recorded from
    # now on.
    by: Plain[Literal["call", "job", "rewind", "merge", "outside", "adopted"]]
    changes: tuple[Change, ...]
    call: Id[str] = ""
    authorship: Plain[Literal["certain", "inferred", "uncertain"]] = "certain"
    ignored: Plain[tuple[str, ...]] = ()  # changed too, but are not recorded
    # For many changes to ignored files, as by a build: the whole tree before them and after them.
    # They come ahead of `changes`.
    bulk: Manifest[tuple[str, ...]] = ()

    @property
    def unignored(self) -> list[Change]:
        return [change for change in self.changes if not change.ignored]

    @property
    def ours(self) -> bool:
        return self.by not in ("outside", "adopted")


class GitChanged(Base, frozen=True, tag="git_changed"):
    """Git's own data has changed, or was first seen. Authors are as in `FilesChanged`."""

    by: Plain[Literal["call", "job", "rewind", "outside"]] = "outside"
    changes: tuple[GitChange, ...] = ()
    call: Id[str] = ""
    authorship: Plain[Literal["certain", "inferred", "uncertain"]] = "certain"
    state: DataBlob[str] = ""  # every entry as it is now
    contents: DataBlob[tuple[str, ...]] = ()  # the blobs that are new in it
    root: Grant[str] = ""  # the folder that was watched
    held: Grant[tuple[str, ...]] = ()  # the folders that hold its repositories' objects

    @property
    def ours(self) -> bool:
        return self.by != "outside"


class RecordingFailed(Base, frozen=True, tag="recording_failed"):
    text: Plain[str]


class Rewound(Base, frozen=True, tag="rewound"):
    """The session went back to event `to`. With `conversation`, that event is its parent."""

    to: Plain[int]
    conversation: Plain[bool]
    files: Plain[bool]
    workspace: Folder[str]
    text: Plain[str]  # for the model: what could not go back
    actor: Plain[str]
    # Files that others have changed since `to`, from the workspace.
    unseen: Plain[tuple[str, ...]] = ()
    copy_of: Grant[str] = ""  # which, like the workspace, a rewind does not change
    only: Plain[tuple[str, ...]] = ()  # if any, no other file went back


class Renamed(Base, frozen=True, tag="renamed"):
    """The session has this name in lists from now on, whatever is rewound."""

    name: Plain[str]
    actor: Plain[str]


class Forked(Base, frozen=True, tag="forked"):
    """All earlier events were copied from another session."""

    source: Id[str]
    workspace: Folder[str]
    text: Plain[str]
    imported: Plain[bool] = False  # from an archive, so `source` names no session of this store
    nonce: Id[str] = ""  # a new one, since the source may go on under the same name elsewhere
    copy_of: Grant[str] = ""  # the real folder, if the fork is isolated
    is_attempt: Grant[bool] = False  # the source is its parent, and runs it
    parent_session: Grant[str] = ""  # of a subagent that goes on with a further message


class Erased(Base, frozen=True, tag="erased"):
    """Text was erased from these earlier events."""

    events: Plain[tuple[int, ...]]


class Damaged(Base, frozen=True, tag="damaged"):
    """Stands in for a record that fails its hash or is missing."""

    was: Plain[str]
    # The record was given up, and this is stored in its place. Until then, `gc` deletes nothing.
    accepted: Plain[bool] = False


Event = (
    SessionStarted
    | Submitted
    | Placed
    | HandedBack
    | SetupStarted
    | SetupEnded
    | CommitsSaved
    | PushStarted
    | Pushed
    | RunStarted
    | RunEnded
    | Configured
    | Epoch
    | UserMessage
    | Notice
    | Alert
    | AssistantMessage
    | RequestFailed
    | ParameterDropped
    | SafetyStop
    | SetAside
    | ApprovalRequested
    | ApprovalDecided
    | ToolStarted
    | ToolResult
    | Recovered
    | Settled
    | JobEnded
    | Controlled
    | SubagentStopped
    | MessageWithdrawn
    | Revoked
    | Connection
    | Listening
    | MessageChecked
    | HookRan
    | CallRewritten
    | RunStopped
    | Compaction
    | CompactionUndone
    | CacheLifetime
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
    | MergeStarted
    | Merged
    | AttemptsStarted
    | AttemptEnded
    | AttemptChosen
    | FilesChanged
    | GitChanged
    | RecordingFailed
    | Rewound
    | Renamed
    | Forked
    | Erased
    | Damaged
)
