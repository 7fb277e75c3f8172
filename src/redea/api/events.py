"""The events that a program follows, and how each is made from one of the log."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from redea.api.results import Outcome, Usage
from redea.session import events as e
from redea.session import messages


@dataclass(frozen=True)
class Delta:
    """Something to show while work is under way. It is not stored, and has no `seq`.

    With the kind "retry", `text` is the end of the text so far, which is taken back.
    """

    kind: Literal["text", "retry", "reasoning", "status", "output", "failure"]
    text: str
    call: str = ""  # the id of the call that it is about, if any


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that is in the session's log. The kinds that programs act on have subclasses.

    Any other field that `redea log --json` shows can be read as an attribute too, without a type.
    """

    kind: str
    seq: int
    time: float  # seconds since 1970
    _stored: ClassVar[object] = None  # set on each instance, but no field, so `asdict` omits it

    if not TYPE_CHECKING:  # or a misspelt field would pass a type checker

        def __getattr__(self, name):
            for one in msgspec.structs.fields(self._stored) if self._stored else ():
                if one.encode_name == name:
                    return getattr(self._stored, one.name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


@dataclass(frozen=True)
class ToolCall:
    """A call that the model has asked for."""

    id: str
    name: str
    arguments: dict[str, Any]  # empty if the model wrote anything but a JSON object


@dataclass(frozen=True, kw_only=True)
class UserMessage(Event):
    text: str


@dataclass(frozen=True, kw_only=True)
class AssistantMessage(Event):
    """One reply of the model."""

    text: str
    calls: tuple[ToolCall, ...]
    usage: Usage
    interrupted: bool


@dataclass(frozen=True, kw_only=True)
class RequestFailed(Event):
    """A request to the model has failed. It is tried again, unless the run ends next."""

    text: str


@dataclass(frozen=True, kw_only=True)
class ToolStarted(Event):
    call: str  # the id of a `ToolCall`
    name: str
    summary: str


@dataclass(frozen=True, kw_only=True)
class ToolResult(Event):
    call: str
    name: str
    status: Literal["ok", "error", "denied", "cancelled", "unknown"]
    text: str
    view: dict[str, Any] | None  # what the tool gave to `ctx.view`


@dataclass(frozen=True, kw_only=True)
class ApprovalRequested(Event):
    """A person must decide. Its `seq` is the id of the `Request`."""

    call: str
    name: str
    summary: str
    preview: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ApprovalDecided(Event):
    request: int
    approved: bool
    actor: str  # who decided
    reason: str


@dataclass(frozen=True, kw_only=True)
class RunEnded(Event):
    outcome: Outcome
    text: str


_CLASSES: dict[type[e.Event], type[Event]] = {
    e.UserMessage: UserMessage,
    e.AssistantMessage: AssistantMessage,
    e.RequestFailed: RequestFailed,
    e.ToolStarted: ToolStarted,
    e.ToolResult: ToolResult,
    e.ApprovalRequested: ApprovalRequested,
    e.ApprovalDecided: ApprovalDecided,
    e.RunEnded: RunEnded,
}


def public_event(stored: e.Event) -> Event:
    kind = _CLASSES.get(type(stored), Event)
    values: dict[str, Any] = {}
    if isinstance(stored, e.AssistantMessage):
        calls = (block.understood for block in stored.blocks if isinstance(block, messages.Call))
        values["calls"] = tuple(ToolCall(c.id, c.name, messages.arguments_of(c)) for c in calls)
        values["usage"] = public_usage(stored.usage, stored.cost)
    copied = {x.name: getattr(stored, x.name) for x in fields(kind) if x.name not in values}
    object.__setattr__(event := kind(**values, **copied), "_stored", stored)
    return event


def public_usage(usage: messages.Usage, cost: float | None) -> Usage:
    return Usage(usage.input, usage.output, usage.cache_read, usage.cache_write, cost)
