"""The changes that events record: to files, and to the session's state.

A change to the state, such as a new todo list, is committed with the result of the call that made
it.
"""

import hashlib
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from redea.session.fields import Grant, Id, Key, Plain, TextBlob


class Version(Struct, frozen=True, array_like=True, eq=False):
    """What a path holds. Whether git ignores it is no part of a comparison."""

    kind: Plain[Literal["file", "link", "folder", "tracked"]]  # see `workspace/tracked.py`
    digest: Id[str]  # SHA-256 of a file's bytes or of a link's target; empty for a folder
    mode: Plain[int]
    # The store holds the bytes; if not, `digest` only tells versions apart.
    kept: Plain[bool] = True
    ignored: Plain[bool] = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and astuple(self)[:4] == astuple(other)[:4]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.digest)


class Change(Struct, frozen=True):
    """One path before and after. A rename is a removal and a creation with the same digest."""

    path: Plain[str]  # relative, with slashes; a byte that is not UTF-8 is NUL and two hex digits
    before: Version | None
    after: Version | None

    @property
    def is_of_a_file(self) -> bool:
        """Whether a file or a link is on either side."""
        return any(side and side.kind != "folder" for side in (self.before, self.after))

    @property
    def ignored(self) -> bool:
        """Whether git ignores the path. Such a change is rewound, but is in no list or patch."""
        return all(version.ignored for version in (self.before, self.after) if version)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class _Fact(Struct, frozen=True, forbid_unknown_fields=True, tag_field="type"):
    pass


class Seen(_Fact, frozen=True, tag="seen"):
    """The model knows this version of a file."""

    path: Grant[str]
    digest: Id[str]


class Shown(_Fact, frozen=True, tag="shown"):
    """These lines of a file are in the model's view, until a compaction takes them out."""

    path: Grant[str]
    first: Plain[int]
    last: Plain[int]
    blob: TextBlob[str]


class Changed(_Fact, frozen=True, tag="changed"):
    """A file's digest before and after. None is no file. The model knows the new version."""

    path: Grant[str]
    before: Plain[str | None]
    after: Plain[str | None]


class Moved(_Fact, frozen=True, tag="moved"):
    """The working directory of the next command."""

    cwd: Grant[str]


class Exported(_Fact, frozen=True, tag="exported"):
    """All the variables in which the next command's environment differs from the sandbox's.

    None is unset. A secret stands as its mark, and `$PATH` in PATH for the sandbox's own.
    """

    variables: Grant[dict[str, str | None]] = {}


class Delegated(_Fact, frozen=True, tag="delegated"):
    """A message to a subagent. Each is answered in a session of its own."""

    subagent: Plain[str]  # the id that the model knows it by
    call: Id[str]
    agent: Plain[str]
    session: Grant[str] = ""
    task: Plain[str] = ""  # the start of the message


class Todo(Struct, frozen=True):
    text: str
    status: Literal["open", "doing", "done"] = "open"


class Planned(_Fact, frozen=True, tag="planned"):
    """The model's to-do list."""

    items: Plain[tuple[Todo, ...]]


class Backgrounded(_Fact, frozen=True, tag="backgrounded"):
    """The call's command goes on as a job."""

    job: Plain[int]
    command: Plain[str]
    key: Key[str]  # the call's, which names the spool of its output
    agent: Grant[str] = ""  # the arguments of a subagent's task, which goes on after a crash
    # The model meant to wait for it, but it outlasted `shell.patience`.
    foreground: Plain[bool] = False
    takes_input: Plain[bool] = False


class Stored(_Fact, frozen=True, tag="stored"):
    """A change to the `ctx.state` of one extension."""

    scope: Plain[str]
    values: Grant[dict[str, Any]]
    removed: Plain[tuple[str, ...]] = ()


class Labelled(_Fact, frozen=True, tag="labelled"):
    """The mark `[redacted:LABEL]` stands for the secret with this fingerprint."""

    label: Plain[str]
    fingerprint: Plain[str]


class Displaced(_Fact, frozen=True, tag="displaced"):
    """A call has put the secret with this fingerprint where nothing shows that it is one."""

    fingerprint: Plain[str]


class SecretsIn(_Fact, frozen=True, tag="secrets_in"):
    """These files may hold secrets whose marks the model has."""

    paths: Grant[tuple[str, ...]]


SecretFact = Labelled | Displaced | SecretsIn
_FileFact = Seen | Shown | Changed
Fact = _FileFact | Moved | Exported | Delegated | Planned | Backgrounded | Stored | SecretFact
