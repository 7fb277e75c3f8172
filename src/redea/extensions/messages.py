"""What passes between a session and a user's function, in this process or in a worker."""

from typing import Any, Literal

from msgspec import Struct

from redea.session.events import Frame, Hook, Ruling
from redea.session.messages import Json, ToolSpec

Role = Literal["plan", "run", "reconcile", "before_call", "after_call", "command"]
Failure = Literal["error", "timeout", "connection"]
LIMIT = 32 << 20  # bytes in one message


class Message(Struct, tag=True, omit_defaults=True):
    pass


class Description(Struct):
    """All that the session needs to know of a tool."""

    spec: ToolSpec
    effect: Literal["read", "idempotent", "reconciled", "opaque"]
    deadline: float | None
    reconcile_takes: tuple[str, ...]
    scope: str


class Invoke(Message):
    role: Role
    name: str
    arguments: Json
    key: str
    session: str
    workspace: str
    cwd: str
    state: Json
    settings: Json
    paths: dict[str, str] = {}  # each path among the arguments, as the plan resolved it
    watch: bool = False  # for changes to module-level state


class Finished(Message):
    text: str | None = None  # None if a look-up, hook or command returned nothing
    failure: Failure | None = None
    values: Json = {}  # the changes to `ctx.state`
    removed: tuple[str, ...] = ()
    view: Json | None = None
    leaks: tuple[str, ...] = ()
    string: bool = False
    paths: dict[str, str] = {}  # these three answer a plan
    key: str | None = None
    approval: bool = False


class Progress(Message):
    text: str


class Detach(Message):
    """The call's result, from a function that goes on as a job."""

    result: Finished


class Remote(Message):
    """Run this in the sandbox."""

    program: str


class Answer(Message):
    value: Any = None
    lost: str | None = None  # why the sandbox gave none


class Source(Struct):
    path: str
    scope: str
    code: bytes


class Load(Message):
    files: list[Source]
    neighbours: dict[str, bytes]  # modules beside the files, as the first worker read them
    settings: Json


class Catalog(Message):
    tools: list[Description]
    hooks: dict[str, list[tuple[str, str]]]  # for each kind, the name and scope of each in order
    commands: dict[str, tuple[str, str]]  # the description and scope of each
    directors: list[Frame]
    classes: list[str]
    options: list[str]
    neighbours: dict[str, bytes]


class Consult(Message):
    frame: Frame
    hook: Hook


class AskTurn(Message):
    member: str
    arguments: list[str]


class Ruled(Message):
    ruling: Ruling


Request = Load | Invoke | Consult
Reply = Catalog | Finished | Ruled
Aside = Progress | Detach | Remote | AskTurn
