"""Turns what earlier releases stored into today's shapes, so that no other code knows the old ones.

Every event that is read from a store or an archive passes through `decode_event`.
"""

import functools
import re

import msgspec
from msgspec.structs import replace

from redea.session.events import Configured, Event, ToolStarted
from redea.session.messages import Json

# What a release recorded under a name that is gone: its new name, or None if nothing replaces it.
# Any other unknown name is an error, since it must come from a newer release.
RENAMED_FIELDS: dict[str, dict[str, str | None]] = {}  # by the kind of event
RENAMED_SETTINGS: dict[str, str | None] = {}

# Version 0.1.0 kept these two facts only in the texts that it wrote.
_GIT_COMMAND = (
    r"\bgit\b.*\b(add|commit|merge|rebase|reset|stash|checkout|switch|tag|pull|rm|mv|am)\b"
)
_MERGE_NOTES = r"\n\n\[(?:Its changes are merged|Not merged)"


@functools.cache
def _decoder() -> msgspec.json.Decoder[Event]:
    """Return the decoder for events, which takes about 3 ms to build and so is built on use."""
    return msgspec.json.Decoder(Event)


def decode_event(data: bytes) -> Event:
    """Return an event as this release would have recorded it. Raises msgspec.DecodeError."""
    try:
        event = _decoder().decode(data)
    except msgspec.ValidationError:
        fields = msgspec.json.decode(data, type=Json)
        fields = _renamed(fields, RENAMED_FIELDS.get(str(fields.get("kind")), {}))
        event = _decoder().decode(msgspec.json.encode(fields))
    return _upgraded(event)


def _renamed(values: Json, names: dict[str, str | None]) -> Json:
    renamed = ((names.get(name, name), value) for name, value in values.items())
    return {name: value for name, value in renamed if name is not None}


def _upgraded(event: Event) -> Event:
    if isinstance(event, Configured):
        values = _renamed(event.values, RENAMED_SETTINGS)
        requested = _renamed(event.requested_settings, RENAMED_SETTINGS)
        return replace(event, values=values, requested_settings=requested)
    if isinstance(event, ToolStarted) and event.git is None:
        git = event.name == "bash" and re.search(_GIT_COMMAND, event.summary)
        return replace(event, git=bool(git))
    return event


def explicit_grant(rule: str, asked_about: str) -> str:
    """A granted rule with its kind, which version 0.1.0 left out. It was offered for this tool."""
    if re.match(r"\w+\(", rule):
        return rule
    is_command = asked_about in ("bash", "job") and rule != asked_about
    return f"bash({rule})" if is_command else f"tool({rule})"


def answer_length(text: str) -> int:
    """Where a subagent's answer ends, in the whole text of a result that has no `value_length`."""
    notes = re.search(_MERGE_NOTES, text)
    return notes.start() if notes else len(text)
