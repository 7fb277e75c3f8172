"""The values that the library's calls return."""

from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["done", "failed", "waiting", "limit", "interrupted"]


@dataclass(frozen=True)
class Usage:
    """The tokens that some requests have used, and what they cost."""

    input: int = 0  # cached tokens included
    output: int = 0  # reasoning included
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = 0.0  # in US dollars; None if a price is unknown


@dataclass(frozen=True)
class Request:
    """An approval or a question that waits for `Session.decide`."""

    id: int
    name: str  # of the tool; "ask" for the model's question
    arguments: dict[str, Any]
    summary: str  # one line
    preview: str  # all that is being approved, or the question
    reason: str  # why a person is asked
    choices: tuple[str, ...]  # the answers that a question offers
    approvers: tuple[str, ...]  # who may approve; empty for anyone


@dataclass(frozen=True)
class Result:
    """How a run or a turn ended."""

    outcome: Outcome
    text: str  # the answer, or why there is none
    session: str
    value: Any = None  # the answer as the type that was asked for
    changed_checks: tuple[str, ...] = ()  # files of a check that passed, which the session changed
    usage: Usage = field(default=Usage(), compare=False)
    requests: list[Request] = field(default_factory=list, hash=False)  # that wait for a decision


@dataclass(frozen=True)
class Rewind:
    """What a rewind has done, or would do."""

    files: list[str]  # put back, or to be
    conflicts: dict[str, str]  # why, by path; any conflict stops a rewind
    irreversible: list[str]
    left: dict[str, str] = field(default_factory=dict)  # why, by path; `include` takes one back
    git: list[str] = field(default_factory=list)  # the changes to git that are undone, or would be
    git_stays: list[str] = field(default_factory=list)  # those that only `git=True` undoes


@dataclass(frozen=True)
class Merge:
    """What a merge has done, or would do."""

    files: list[str]
    conflicts: dict[str, str]  # what happened, by path
    left: dict[str, str]  # why a change stays in the copy, by path; `include` takes it
    commits: list[str]  # what happened to git, in words
    lost: list[str]  # what no merge can bring
