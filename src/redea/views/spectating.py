"""Events as a spectator may see them.

Fields are let through by name, so one that is added later stays hidden until it is listed here.
Hidden fields are emptied and not removed, which keeps each event valid.
"""

from typing import Any

import msgspec

from redea.session import events as e
from redea.session.changes import Backgrounded, Planned
from redea.session.messages import Reasoning

_SHOWN = {
    *("kind", "type", "session", "parent_session", "child", "source", "actor", "version", "topic"),
    *("text", "summary", "preview", "choices", "reason", "note", "focus", "ending", "failure"),
    *("id", "call", "name", "arguments", "problem", "command", "items", "output", "host", "was"),
    *("model", "mode", "backend", "workflow", "usage", "rules", "approvers", "relay", "events"),
    *("reused", "repeated", "verified", "unknown", "outcome", "status", "stop", "scope", "effect"),
    *("what", "method", "hook", "verdict", "by", "authorship", "command_output", "changed_checks"),
    *("cause", "size", "branch", "advice"),
}
_SCREENED = {"blocks", "facts", "ruling"}
# Hidden fields that become None. Others become the empty value of their type.
_OPTIONAL = {"native", "memory", "view", "pushed"}


def for_spectator(event: e.Event) -> e.Event:
    if isinstance(event, e.AssistantMessage):
        blocks = tuple(block for block in event.blocks if not isinstance(block, Reasoning))
        event = msgspec.structs.replace(event, blocks=blocks)
    elif isinstance(event, e.ToolResult | e.Learned):
        facts = tuple(fact for fact in event.facts if isinstance(fact, Planned | Backgrounded))
        event = msgspec.structs.replace(event, facts=facts)
    elif isinstance(event, e.Rewound):  # its text may quote the calls that were taken back
        event = msgspec.structs.replace(event, text="")
    shown: e.Event = msgspec.convert(_screened(msgspec.to_builtins(event)), type(event))
    return shown


def _screened(value: Any) -> Any:
    if not isinstance(value, dict):
        return [_screened(item) for item in value]
    return {name: _field(name, item) for name, item in value.items()}


def _field(name: str, value: Any) -> Any:
    if name in _SHOWN or value is None or isinstance(value, int | float):
        return value
    if name in _SCREENED:
        return _screened(value)
    return None if name in _OPTIONAL else type(value)()
