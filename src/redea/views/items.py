"""Events as the entries of a transcript, for a client that does its own layout.

Each event is projected alone, so a transcript can be read from its end. The entries of one call
share `call`, by which a client joins them.
"""

import difflib
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from redea.session import events as e
from redea.session.messages import Call, Reasoning, arguments_of
from redea.tools.catalog import describe
from redea.views.transcript import Transcript

_DETAIL = 20_000  # characters of a call's input
_COMPARED = 300  # lines, beyond which finding a short diff costs too much


class Item(Struct, frozen=True, omit_defaults=True):
    seq: int
    type: Literal[
        "user", "reply", "reasoning", "call", "started", "result", "files", "note", "end", "rewound"
    ]
    text: str = ""
    call: str = ""
    name: str = ""  # of the tool, or of the person
    status: str = ""  # a result's status, a run's outcome or a note's tone
    detail: str = ""  # a call's input
    diff: bool = False  # the detail is a diff
    more: bool = False  # the text was cut, and the whole output is kept
    parent: int | None = None  # where to go back to, to take back a message


def items(event: e.Event) -> Iterator[Item]:
    seq = event.seq
    match event:
        case e.UserMessage():
            text = event.text + "\n[image]" * len(event.images)
            yield Item(seq, "user", text, name=event.actor, parent=event.parent)
        case e.AssistantMessage():
            yield from _reply(event)
        case e.Proposed():
            yield from (_call(seq, call) for call in event.calls.values())
        case e.ToolStarted():
            yield Item(seq, "started", event.summary, event.call, event.name)
        case e.ToolResult():
            more = event.output is not None
            yield Item(seq, "result", event.text, event.call, event.name, event.status, more=more)
        case e.FilesChanged() if event.ours and event.changes:
            yield Item(seq, "files", "\n".join(change.path for change in event.changes[:200]))
        case e.ApprovalRequested():
            if event.relay or not event.call:  # otherwise the call's own entry says it
                yield Item(seq, "note", f"Request {seq}: {event.summary}", status="quiet")
        case e.JobEnded():
            text = f"Job {event.job} {event.ending}."
            yield Item(seq, "note", text, status="quiet", more=event.output is not None)
        case e.RunEnded():
            text = "" if event.outcome == "done" else event.text
            yield Item(seq, "end", text, status=event.outcome)
        case e.Rewound(conversation=True):
            yield Item(seq, "rewound", f"{event.actor} rewound to event {event.to}.")
        case _:
            for line in Transcript(output_lines=None).lines(event):
                yield Item(seq, "note", line.text.removeprefix("! "), status=line.tone)


def _reply(event: e.AssistantMessage) -> Iterator[Item]:
    if thought := "\n\n".join(b.text for b in event.blocks if isinstance(b, Reasoning)).strip():
        yield Item(event.seq, "reasoning", thought)
    if event.text.strip():
        yield Item(event.seq, "reply", event.text, status="interrupted" * event.interrupted)
    yield from (_call(event.seq, block) for block in event.blocks if isinstance(block, Call))


def _call(seq: int, call: Call) -> Item:
    text = describe(call).removeprefix(f"{call.name} ")
    match call.name, arguments_of(call):
        case "todo", {"items": list(todos)}:
            done = sum(isinstance(todo, dict) and todo.get("status") == "done" for todo in todos)
            text, detail, diff = f"{done} of {len(todos)} done", call.arguments, False
        case "edit", {"old": str(old), "new": str(new)}:
            detail, diff = _diff(old, new), True
        case "write", {"content": str(new)}:
            detail, diff = _diff("", new), True
        case ("bash", {"command": str(detail)}) | ("task", {"prompt": str(detail)}):
            diff = False
        case _:
            detail, diff = call.arguments, False
    detail = detail if len(detail) <= _DETAIL else f"{detail[:_DETAIL]}\n…"
    return Item(seq, "call", text, call.id, call.name, detail=detail, diff=diff)


def _diff(old: str, new: str) -> str:
    before, after = old.splitlines(), new.splitlines()
    if len(before) + len(after) > _COMPARED:
        return "\n".join([*(f"-{line}" for line in before), *(f"+{line}" for line in after)])
    return "\n".join(list(difflib.unified_diff(before, after, n=_COMPARED, lineterm=""))[3:])
