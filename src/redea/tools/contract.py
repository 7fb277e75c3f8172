"""The interface between the engine and a tool.

A call has two steps. The tool's `plan` changes nothing, and returns an `Action` that says what
would happen. The rules judge that action, a person may be asked to approve it, and the log records
it. Only then does the engine call the action's `run`, which returns an `Outcome`.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from redea.redaction.redactor import Redactor
from redea.sandbox.contract import Fingerprint, Sandbox
from redea.session.changes import Fact, Shown
from redea.session.events import EffectClass, Event
from redea.session.messages import Image, Json, ResultStatus, ToolSpec
from redea.settings.declare import Settings
from redea.tools.processes import Jobs, Output

ToolKind = Literal["read", "edit", "execute", "search", "think", "other"]
Quote = Callable[[re.Match[str], str], str]  # returns what to write for a mark, given its value


class Refused(Exception):
    """Raised when a call did nothing. The message tells the model why, and what to do instead."""


class Forbidden(Refused):
    """Raised when a setting or a safeguard refuses a call that has nothing else wrong with it."""


class Postponed(Refused):
    """Raised by the plan of a workflow's step that must be proposed again later."""


class Suspended(Exception):
    """Raised by an action's `run` that must wait. The call is later planned and run again."""

    def __init__(self, until: float | None = None) -> None:
        self.until = until  # the time at which to try again, if it waits for one


class Outcome(Struct, frozen=True):
    """The result of a call."""

    text: str  # what the model is told
    status: ResultStatus = "ok"
    facts: tuple[Fact, ...] = ()  # changes to the session's state, recorded with the result
    images: tuple[Image, ...] = ()
    alerts: tuple[str, ...] = ()  # warnings for the user
    value_length: int | None = None  # where the value ends in `text`, if notes for the model follow
    blocked: bool = False  # the error is a refusal by the sandbox, a setting or a safeguard
    string: bool = False  # for workflows: `text` is the value itself, and not its JSON
    view: Json | None = None  # how clients show it: {"type": "diff" | "markdown" | "table", …}


class Action(Struct, frozen=True):
    """What a planned call would do, and the function that does it."""

    run: Callable[[], Awaitable[Outcome]]
    command: str | None = None  # shell text that will run
    reads: tuple[str, ...] = ()  # paths, with links resolved
    edits: tuple[str, ...] = ()
    preview: Callable[[], str] | None = None  # makes the diff or text that an approver is shown
    intent: Json = field(default_factory=dict)  # recorded before `run`, and given to `reconcile`
    harmless: bool = False  # it touches no file or process, so no mode asks about it
    awaits_job: bool = False  # it waits for a job, so files that change meanwhile are its work
    needs_approval: bool = False  # it is asked about in every mode, unless already granted
    # Unless None, the call is a workflow's request that a person approve the files in `reads`. No
    # grant can answer that. If it names people, only they may.
    approvers: tuple[str, ...] | None = None
    outside: bool = False  # its command runs on the host, which always needs approval
    is_approved: bool = False  # a hook has approved it, so the mode asks nothing. Rules still apply
    caution: str = ""  # a reason why it needs approval, whatever the mode and the grants
    choices: tuple[str, ...] | None = None  # unless None, it asks the user, and offers these
    target: str | None = None  # the name that rules match, if not the tool's own
    contents: dict[str, bytes] = {}  # what its `edits` will hold, where that is known


class Context(Protocol):
    """What a call may use of its session."""

    @property
    def sandbox(self) -> Sandbox: ...
    @property
    def host(self) -> Sandbox:
        """Runs commands unconfined. Raises `Refused` if this session may not."""

    @property
    def settings(self) -> Settings: ...
    @property
    def redactor(self) -> Redactor: ...
    @property
    def key(self) -> str:
        """The idempotency key, which every attempt at this call shares."""

    @property
    def call(self) -> str:
        """The call's id. Empty for `reconcile`, and for work that no model asked for."""

    @property
    def workspace(self) -> str: ...
    @property
    def cwd(self) -> str: ...
    @property
    def variables(self) -> Mapping[str, str | None]:
        """What earlier commands have exported or unset, with marks in place of secrets."""

    @property
    def output_budget(self) -> int:
        """How many bytes of a result reach the model before it is truncated."""

    @property
    def vision(self) -> bool:
        """Whether the model can see images."""

    @property
    def seen(self) -> Mapping[str, str]:
        """For each path, the digest of the version that the model last read or wrote."""

    @property
    def revised(self) -> Mapping[str, str]:
        """For each path in `seen` that the session's own commands have changed, its new digest."""

    @property
    def unseen(self) -> Collection[str]:
        """The files that someone else has changed or made since the model last read them."""

    @property
    def shown(self) -> Mapping[str, Shown]:
        """For each path, the last page that `read` sent in full and the model still has."""

    @property
    def jobs(self) -> Jobs: ...

    @property
    def session(self) -> str:
        """The session's id."""

    def stored(self, scope: str) -> Json:
        """Return an extension's state. To change it, return a `Stored` fact; do not mutate it."""

    def restore(self, text: str, quote: Quote | None = None) -> str:
        """Return the text with its secrets in place of their marks.

        Raises `Refused` at a mark that this call may not use.
        """

    def restore_kept(self, text: str) -> str:
        """As `restore`, for text that redea itself redacted and the model did not write."""

    def on_host(self, path: str) -> str:
        """Return the path as seen from outside the sandbox, which differs for a subagent's copy."""

    def host_fingerprints(self, paths: Sequence[str]) -> list[Fingerprint]:
        """As `Sandbox.fingerprints`, but as code outside the sandbox sees the files. It blocks."""

    def progress(self, text: str) -> None:
        """Show watchers what the call is doing. The text is clipped, redacted and not recorded."""

    def output(self) -> Output:
        """Return the buffer for what the call prints, which survives a crash or an interrupt."""

    def events(self, after: int) -> AsyncIterator[Event]:
        """Yield the events that follow `after` on this branch, including compacted ones."""

    def readable(self, path: str) -> bool:
        """Return whether the rules let the model read this resolved path without asking."""

    def put_blob(self, data: bytes) -> str:
        """Store a blob along with the call's result, and return its digest."""

    async def get_blob(self, blob: str) -> bytes | None:
        """Return a blob's bytes, or None if it is damaged or gone."""

    def shared(self, kind: Callable[..., Any]) -> Any:
        """Return the session's one instance of `kind(sandbox, settings)`, made on first use.

        Its `close()` is awaited when the session closes.
        """


class Tool(Struct, frozen=True):
    """A tool's declaration: what the model is told, its code, and how the engine treats it."""

    spec: ToolSpec
    arguments: type  # a msgspec Struct, into which the model's arguments are converted
    plan: Callable[[Context, Any], Awaitable[Action]]
    effect: EffectClass = "opaque"  # decides what recovery does with an unfinished call
    # Called with the recorded intent after a crash or lost contact. Returns the outcome if the call
    # took effect, returns None if it is safe to run, and raises if it cannot tell.
    reconcile: Callable[[Context, Json], Awaitable[Outcome | None]] | None = None
    # All that it does goes through the sandbox, or stays in the session. Such a tool gets redaction
    # marks in its arguments, and calls `Context.restore`. Any other gets the secrets themselves.
    confined: bool = False
    server: Callable[[Any], str] | None = None  # names the third party that gets these arguments
    parallel: bool = False  # it may run beside the reply's other calls, as `read` effects always do
    resumable: bool = False  # it records its own progress, and so outlasts any number of crashes
    kind: ToolKind = "other"  # how an editor shows its calls
    title_from: tuple[str, ...] = ()  # the arguments whose values make the title of a call
