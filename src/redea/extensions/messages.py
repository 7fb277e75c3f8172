"""The messages between a session and a user's code. To and from a worker they are lines of JSON.

The session sends a `Request`. The other side sends any number of `Interim` messages, some of which
wait for an `Answer`, and then one `Reply`.
"""

from typing import Any, Literal

from msgspec import Struct

from redea.session.events import EffectClass, Frame, Hook, Ruling
from redea.session.messages import Json, ToolSpec

MAX_MESSAGE_BYTES = 32 << 20

FunctionKind = Literal["tool", "command", "before_call", "after_call"]
Stage = Literal["plan", "run", "reconcile"]  # only a tool has stages other than "run"
Failure = Literal["error", "timeout", "connection"]


class FunctionInfo(Struct):
    """What the session knows about a tool, a slash command or a hook."""

    kind: FunctionKind
    spec: ToolSpec
    scope: str  # names the `ctx.state` that it shares with other functions
    effect: EffectClass
    deadline: float | None
    reconcile_parameters: tuple[str, ...]


class ExtensionFile(Struct):
    path: str
    scope: str
    code: bytes


class Message(Struct, tag=True, omit_defaults=True):
    """The base of all messages, which are tagged with their class's name."""


class Load(Message):
    """Asks a new worker to run the extension files. The reply is a `Catalog`."""

    files: list[ExtensionFile]
    siblings: dict[str, bytes]  # the modules beside them, by path, as the first worker read them
    settings: Json  # the `ext` table


class Catalog(Message):
    """What the extension files declare."""

    functions: list[FunctionInfo] = []
    directors: list[Frame] = []
    director_classes: list[str] = []
    settings: list[str] = []
    siblings: dict[str, bytes] = {}


class Invoke(Message):
    """Asks for a call of a function. The reply is `Finished`."""

    kind: FunctionKind
    name: str
    stage: Stage
    arguments: Json
    key: str
    session: str
    workspace: str
    cwd: str
    state: Json
    settings: Json
    paths: dict[str, str]  # each path among the arguments, as the plan resolved it
    find_leaks: bool


class Finished(Message):
    """The result of an `Invoke`, or the failure of any request."""

    text: str | None = None  # None if a `reconcile`, hook or command returned None
    failure: Failure | None = None
    values: Json = {}  # the keys of `ctx.state` that were set
    removed: tuple[str, ...] = ()  # and those that were deleted
    view: Json | None = None
    leaks: tuple[str, ...] = ()  # the variables outside `ctx.state` that changed
    is_string: bool = False  # `text` was returned as a string, and is not JSON for a value
    # The stage "plan" gives these.
    paths: dict[str, str] = {}
    key: str | None = None
    needs_approval: bool = False


class Consult(Message):
    """Asks for a call of a Director's hook. The reply is `Ruled`."""

    frame: Frame
    hook: Hook


class Ruled(Message):
    ruling: Ruling


class ShowProgress(Message):
    text: str


class BecomeJob(Message):
    """Gives a call its result early. The function continues as a background job."""

    result: Finished


class RunRemote(Message):
    """Asks the session to run a `redea.remote` function in its sandbox."""

    program: str


class AskTurn(Message):
    """Asks the session to read or call a member of a Director's `Turn`."""

    member: str
    arguments: list[str]


class Answer(Message):
    """The session's answer to `RunRemote` or `AskTurn`."""

    value: Any = None
    error: str | None = None  # why the sandbox gave no value


Request = Load | Invoke | Consult
Interim = ShowProgress | BecomeJob | RunRemote | AskTurn
Reply = Catalog | Finished | Ruled
