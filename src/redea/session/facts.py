"""The changes that a call makes to the session's state. They are committed with its result."""

from typing import Any, Literal

from msgspec import Struct


class _Fact(Struct, frozen=True, tag_field="type"):
    pass


class Seen(_Fact, frozen=True, tag="seen"):
    """The model knows this version of a file."""

    path: str
    digest: str


class Shown(_Fact, frozen=True, tag="shown"):
    """These lines of a file are in the model's view, until a compaction takes them out."""

    path: str
    first: int
    last: int
    blob: str


class Changed(_Fact, frozen=True, tag="changed"):
    """A file's digest before and after. None is no file. The model knows the new version."""

    path: str
    before: str | None
    after: str | None


class Moved(_Fact, frozen=True, tag="moved"):
    """The working directory of the next command."""

    cwd: str


class Todo(Struct, frozen=True):
    text: str
    status: Literal["open", "doing", "done"] = "open"


class Planned(_Fact, frozen=True, tag="planned"):
    """The model's to-do list."""

    items: tuple[Todo, ...]


class Backgrounded(_Fact, frozen=True, tag="backgrounded"):
    """The call's command goes on as a job."""

    job: int
    command: str
    key: str  # the call's, which names the spool of its output
    agent: str = ""  # the arguments of a subagent's task, which goes on after a crash


class Stored(_Fact, frozen=True, tag="stored"):
    """A change to the `ctx.state` of one extension."""

    scope: str
    values: dict[str, Any]
    removed: tuple[str, ...] = ()


Fact = Seen | Shown | Changed | Moved | Planned | Backgrounded | Stored
