"""The transcript as structured entries, for a client that does its own layout, such as the page."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from redea.diff import unified
from redea.session import events as e
from redea.session.changes import Planned, Todo
from redea.session.messages import Call, Reasoning, arguments_of
from redea.text import abridged, one_line
from redea.tools.catalog import describe
from redea.views.transcript import remarks

_DETAIL = 20_000  # characters of a call's input


class Item(Struct, frozen=True, omit_defaults=True):
    """One entry of a transcript. A client joins the entries of one call by `call`."""

    seq: int
    type: Literal[
        "user",
        "reply",
        "reasoning",
        "call",
        "started",
        "result",
        "files",
        "note",
        "port",
        "end",
        "rewound",
        "forked",
    ]
    text: str = ""
    call: str = ""
    name: str = ""  # of the tool, or of the person
    status: str = ""  # a result's status, a run's outcome or a note's tone
    detail: str = ""  # a call's input
    diff: bool = False  # the detail is a diff
    more: bool = False  # the text was cut, and the whole output is kept
    parent: int | None = None  # where to go back to, to take back a message or a rewind
    pictures: int = 0
    todos: tuple[Todo, ...] = ()
    only: tuple[str, ...] = ()  # the files that a rewind took back, if it left the others


def items(event: e.Event) -> Iterator[Item]:
    """An event's entries. They need no other event, so a transcript can be read from its end."""
    seq = event.seq
    match event:
        case e.UserMessage():
            item = Item(seq, "user", event.text, name=event.actor, parent=event.parent)
            yield replace(item, pictures=len(event.images))
        case e.AssistantMessage():
            yield from _reply(event)
        case e.Proposed():
            yield from (_call(seq, call) for call in event.calls.values())
        case e.ToolStarted():
            yield Item(seq, "started", event.summary, event.call, event.name)
        case e.ToolResult():
            item = Item(seq, "result", event.text, event.call, event.name, event.status)
            todos = next((fact.items for fact in event.facts if isinstance(fact, Planned)), ())
            yield replace(item, more=bool(event.output), pictures=len(event.images), todos=todos)
        case e.FilesChanged() if event.ours and event.unignored:
            paths = [change.path for change in event.unignored if change.is_of_a_file]
            paths = paths or [change.path for change in event.unignored]
            names = (path.replace("\n", "\\n") for path in abridged(paths, 20))
            yield Item(seq, "files", "\n".join(names))
        case e.ApprovalRequested():
            if event.relay or not event.call:  # otherwise the call's own entry says it
                yield Item(seq, "note", f"Asked for approval: {event.summary}", status="quiet")
        case e.ApprovalDecided() if event.summary:
            yield Item(seq, "note", _decision(event), status="quiet")
        case e.JobEnded():
            text = f"Job {event.job} {event.ending}."
            yield Item(seq, "note", text, status="quiet", more=event.output is not None)
        case e.Listening():
            yield Item(seq, "port", str(event.port), detail=event.address)
        case e.RunEnded():
            text = "" if event.outcome == "done" else event.text.replace(event.advice, "")
            yield Item(seq, "end", text, status=event.outcome)
        case e.Rewound():
            what = "both" if event.files else "conversation"
            what = what if event.conversation else "files"
            text = next(remarks(event)).text
            yield Item(seq, "rewound", text, status=what, parent=seq - 1, only=event.only)
        case e.Forked(imported=False):
            yield Item(seq, "forked", next(remarks(event)).text, name=event.source)
        case _:
            for line in remarks(event):
                yield Item(seq, "note", line.text, status=line.tone)


def _decision(event: e.ApprovalDecided) -> str:
    summary = one_line(event.summary, 100)
    if not event.approved:
        return f"{event.actor} denied: {summary}{event.reason and f' ({event.reason})'}"
    if event.reason:
        return f"{event.actor} answered: {event.reason}"
    span = "for good" if event.scope == "always" else "in this session"
    grant = f", and allowed {', '.join(event.rules)} {span}" if event.rules else ""
    return f"{event.actor} approved: {summary}{grant}"


def _reply(event: e.AssistantMessage) -> Iterator[Item]:
    if thought := "\n\n".join(b.text for b in event.blocks if isinstance(b, Reasoning)).strip():
        yield Item(event.seq, "reasoning", thought)
    if event.text.strip():
        yield Item(
            event.seq, "reply", event.text, status="interrupted" if event.interrupted else ""
        )
    yield from (
        _call(event.seq, block.understood) for block in event.blocks if isinstance(block, Call)
    )


def _call(seq: int, call: Call) -> Item:
    text = describe(call).removeprefix(f"{call.name} ")
    match call.name, arguments_of(call):
        case "todo", {"items": list(todos)}:
            done = sum(isinstance(todo, dict) and todo.get("status") == "done" for todo in todos)
            text, detail, diff = f"{done} of {len(todos)} done", "", False
        case "edit", {"edits": [_, *_] as edits} if all(isinstance(x, dict) for x in edits):
            hunks = (_diff(str(edit.get("old", "")), str(edit.get("new", ""))) for edit in edits)
            detail, diff = "\n@@\n".join(hunks), True
        case "edit", {"old": str(old), "new": str(new)}:
            detail, diff = _diff(old, new), True
        case "write", {"content": str(new)}:
            detail, diff = _diff("", new), True
        case ("bash", {"command": str(detail)}) | ("task", {"prompt": str(detail)}):
            diff = False
        case _, arguments:
            rows = (f"{name}: {_plain(value)}" for name, value in arguments.items())
            detail, diff = "\n".join(rows) or call.arguments, False
    detail = detail if len(detail) <= _DETAIL else f"{detail[:_DETAIL]}\n…"
    return Item(seq, "call", text, call.id, call.name, detail=detail, diff=diff)


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.encode(value).decode()


def _diff(old: str, new: str) -> str:
    """The two texts as one hunk, without its header."""
    before, after = old.splitlines(), new.splitlines()
    return "\n".join(unified(before, after, context=len(before))[1:])
