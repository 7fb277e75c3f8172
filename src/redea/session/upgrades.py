"""Supplies the facts that events of earlier releases lack."""

import re

from msgspec.structs import replace

from redea.session.events import Event, ToolStarted

# Version 0.1.0 kept these two facts only in the texts that it wrote.
_GIT_COMMAND = (
    r"\bgit\b.*\b(add|commit|merge|rebase|reset|stash|checkout|switch|tag|pull|rm|mv|am)\b"
)
_MERGE_NOTES = r"\n\n\[(?:Its changes are merged|Not merged)"


def upgraded(event: Event) -> Event:
    """The event as this release would have recorded it."""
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
