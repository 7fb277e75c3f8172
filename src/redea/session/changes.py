"""The changes that events record: to files, and to the session's state.

A change to the state, such as a new todo list, is committed with the result of the call that made
it.
"""

import hashlib
from typing import Any, Literal

from msgspec import Struct


class Version(Struct, frozen=True, array_like=True):
    kind: Literal["file", "link", "folder"]
    digest: str  # SHA-256 of a file's bytes or of a link's target; empty for a folder
    mode: int
    kept: bool = True  # the store holds the bytes; if not, `digest` only tells versions apart


class Change(Struct, frozen=True):
    """One path before and after. A rename is a removal and a creation with the same digest."""

    path: str  # relative, with slashes; a byte that is not UTF-8 is NUL and two hex digits
    before: Version | None
    after: Version | None


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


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
    foreground: bool = False  # the model meant to wait for it, but it outlasted `shell.patience`


class Stored(_Fact, frozen=True, tag="stored"):
    """A change to the `ctx.state` of one extension."""

    scope: str
    values: dict[str, Any]
    removed: tuple[str, ...] = ()


class Labelled(_Fact, frozen=True, tag="labelled"):
    """The mark `[redacted:LABEL]` stands for the secret with this fingerprint."""

    label: str
    fingerprint: str


class Displaced(_Fact, frozen=True, tag="displaced"):
    """A call has put the secret with this fingerprint where nothing shows that it is one."""

    fingerprint: str


class SecretsIn(_Fact, frozen=True, tag="secrets_in"):
    """These files may hold secrets whose marks the model has."""

    paths: tuple[str, ...]


SecretFact = Labelled | Displaced | SecretsIn
Fact = Seen | Shown | Changed | Moved | Planned | Backgrounded | Stored | SecretFact
