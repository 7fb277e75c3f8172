"""What a tool is.

A call has two halves. `plan` only looks, and says what would happen; that is what rules judge,
a person approves and the journal records. Only then does the engine call the action's `run`.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from redea.policy.redaction import Redactor
from redea.sandbox.contract import Sandbox
from redea.session.events import EffectClass, Event
from redea.session.facts import Fact, Shown
from redea.session.messages import Image, Json, ResultStatus, ToolSpec
from redea.settings.declare import Settings
from redea.tools.processes import Jobs, Output

ToolKind = Literal["read", "edit", "execute", "search", "think", "other"]


class Refused(Exception):
    """The call did nothing. The message tells the model why, and what to do instead."""


class Suspended(Exception):
    """The call has stopped at a safe place. It is planned and run again when it can go on."""

    def __init__(self, until: float | None = None) -> None:
        self.until = until


class Outcome(Struct, frozen=True):
    text: str
    status: ResultStatus = "ok"
    facts: tuple[Fact, ...] = ()
    images: tuple[Image, ...] = ()
    alerts: tuple[str, ...] = ()  # what the user must be told as well
    notes: str | None = None  # the harness's remarks to the model, which are no part of the value
    string: bool = False  # a function returned this very text, and not a value that it spells
    view: Json | None = None  # for actors: {"type": "diff" | "markdown" | "table" | …, …}


class Action(Struct, frozen=True):
    run: Callable[[], Awaitable[Outcome]]
    command: str | None = None  # shell text that will run
    reads: tuple[str, ...] = ()  # resolved paths
    edits: tuple[str, ...] = ()
    preview: Callable[[], str] | None = None  # the exact diff, made only if someone is asked
    intent: Json = field(default_factory=dict)  # recorded before `run`, and given to `reconcile`
    harmless: bool = False  # it changes only the session, so no mode asks about it
    needs_approval: bool = False  # in every mode, unless a person has granted it
    choices: tuple[str, ...] | None = None  # it is a question, and a person may pick one of these
    target: str | None = None  # the name that rules match, where one tool stands for many


class Context(Protocol):
    """A call's view of its session."""

    @property
    def sandbox(self) -> Sandbox: ...
    @property
    def settings(self) -> Settings: ...
    @property
    def redactor(self) -> Redactor: ...
    @property
    def key(self) -> str:
        """The idempotency key, which every attempt at this call shares."""

    @property
    def call(self) -> str:
        """The call's id. Empty for a look-up, and for work that no model asked for."""

    @property
    def workspace(self) -> str: ...
    @property
    def cwd(self) -> str: ...
    @property
    def budget(self) -> int:
        """Bytes of text that reach the model uncut."""

    @property
    def vision(self) -> bool: ...
    @property
    def seen(self) -> Mapping[str, str]:
        """The digest of the version of each file that the model knows."""

    @property
    def shown(self) -> Mapping[str, Shown]: ...

    @property
    def jobs(self) -> Jobs: ...

    @property
    def session(self) -> str: ...

    def stored(self, scope: str) -> Json:
        """An extension's state, which must not be changed: return a `Stored` fact instead."""

    def on_host(self, path: str) -> str:
        """Where code outside the sandbox finds this path. It differs in a subagent's view."""

    def progress(self, text: str) -> None:
        """Show watchers what the call is doing. It is bounded, redacted and not recorded."""

    def output(self) -> Output:
        """Where the call puts what it prints, so that a crash or an interrupt keeps it."""

    def events(self, after: int) -> AsyncIterator[Event]:
        """The session's log, compacted or not."""

    def readable(self, path: str) -> bool:
        """Whether rules let the model read this resolved path without asking."""

    def keep(self, data: bytes) -> str:
        """Store a blob along with the call's result, and return its digest."""

    async def fetch(self, blob: str) -> bytes | None:
        """A blob's bytes, or None if it is damaged or gone."""

    def service(self, kind: Callable[..., Any]) -> Any:
        """The one `kind(sandbox, settings)` of this session; `close()` is awaited at the end."""


class Tool(Struct, frozen=True):
    spec: ToolSpec
    arguments: type  # a msgspec Struct, into which the engine converts the model's arguments
    plan: Callable[[Context, Any], Awaitable[Action]]
    effect: EffectClass = "opaque"
    # After a crash or a lost reply: the outcome if the call landed, None if running it is safe.
    # Raises if it cannot tell.
    reconcile: Callable[[Context, Json], Awaitable[Outcome | None]] | None = None
    confined: bool = False  # all that it does goes through the sandbox, or stays in the session
    parallel: bool = False  # it may run beside others of its reply, as `read` tools always do
    durable: bool = False  # it keeps its own log, so it goes on after any number of crashes
    kind: ToolKind = "other"  # how an editor shows its calls
    title_from: tuple[str, ...] = ()  # the arguments whose values make the title of a call
