"""Fills in the fields that events of earlier releases lack, as they are read from a store."""

import re

from msgspec.structs import replace

from redea.session.events import Event, ToolResult, ToolStarted

# Version 0.1.0 kept these two facts only in the texts that it wrote.
_GIT_COMMAND = (
    r"\bgit\b.*\b(add|commit|merge|rebase|reset|stash|checkout|switch|tag|pull|rm|mv|am)\b"
)
_MERGE_NOTES = r"\n\n\[(?:Its changes are merged|Not merged)"


def upgraded(event: Event) -> Event:
    """The event as this release would have recorded it."""
    match event:
        case ToolStarted(git=None):
            git = event.name == "bash" and re.search(_GIT_COMMAND, event.summary)
            return replace(event, git=bool(git))
        case ToolResult(name="task", value_length=None):
            notes = re.search(_MERGE_NOTES, event.text)
            return replace(event, value_length=notes.start()) if notes else event
    return event
