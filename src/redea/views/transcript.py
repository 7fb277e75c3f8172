"""The transcript: events as people read them.

`Transcript` gives lines of text, for a log that is printed in order. `items` gives the same content
as entries, for a client that does its own layout. Each client decides what a tone looks like.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from redea.diff import unified
from redea.session import events as e
from redea.session.changes import Planned, Todo
from redea.session.events import ToolResult
from redea.session.messages import Call, Reasoning, arguments_of
from redea.text import abridged, count, duration, one_line
from redea.tools.catalog import describe
from redea.views.attempts import result_of, size_of

Tone = Literal["plain", "user", "call", "quiet", "good", "warning", "bad"]
_MARKS = {"open": "☐", "doing": "◐", "done": "☑"}
_CONTROLS = {
    "background": "sent {} to the background",
    "write": "wrote to {}",
    "stop": "stopped {}",
    "steer": "sent {} a message",
    "resume": "had {} go on",
    "merge": "merged the files of {}",
}


class Line(Struct, frozen=True):
    tone: Tone
    text: str
    mark: str = ""  # a sign to put before the text, where the tone alone might not stand out

    def __str__(self) -> str:
        return f"{self.mark} {self.text}" if self.mark else self.text


class Transcript:
    """Turns each event into lines. Tool output is cut to `output_lines`, unless that is None."""

    def __init__(self, *, output_lines: int | None) -> None:
        self._output_lines = output_lines
        self._proposed: dict[str, Call] = {}
        self._last_call = ""

    def lines(self, event: e.Event) -> Iterator[Line]:
        match event:
            case e.UserMessage():
                pictures = f" [{count(len(event.images), 'image')}]" if event.images else ""
                yield Line("user", f"> {event.text}{pictures}".replace("\n", "\n> "))
            case e.AssistantMessage():
                self._proposed = {b.id: b for b in event.blocks if isinstance(b, Call)}
                if event.text.strip():
                    yield Line("plain", event.text.strip())
                if event.interrupted:
                    yield Line("warning", "[interrupted]")
            case e.Proposed():
                self._proposed = {call.id: call for call in event.calls.values()}
            case e.ToolStarted():
                self._last_call = event.call
                yield self._heading(event.name, event.summary)
            case e.ToolResult():
                yield from self._result(event)
            case e.ApprovalRequested():
                yield Line("warning", f"? Request {event.seq} needs approval: {event.summary}")
                yield Line("quiet", f"  {event.reason}")
                yield from _preview(event)
            case _:
                yield from remarks(event)

    def retold(self, event: e.Event) -> list[Line]:
        """The lines for a reader who did not watch, and so is also told how each run ended."""
        if not isinstance(event, e.RunEnded):
            return list(self.lines(event))
        detail = "" if event.outcome == "done" else f": {event.text}"
        return [Line("quiet", f"[{event.outcome}{detail}]")]

    def _heading(self, name: str, summary: str) -> Line:
        return Line("call", f"● {name if name == 'todo' else summary}")

    def _result(self, event: e.ToolResult) -> Iterator[Line]:
        if event.call != self._last_call:  # it never started, or others have started since
            call = self._proposed.get(event.call)
            yield self._heading(event.name, describe(call) if call else event.name)
        self._last_call = ""
        for fact in event.facts:
            if isinstance(fact, Planned):
                yield from (Line("quiet", f"  {_MARKS[t.status]} {t.text}") for t in fact.items)
                return
        lines, most = event.text.rstrip().split("\n"), self._output_lines
        if most and event.name == "read" and event.status == "ok" and len(lines) > 1:
            lines = [count(len(lines), "line")]
        elif most and len(lines) > most + 1:
            lines[1 : 1 - most] = [f"… {len(lines) - most} more lines"]
        for line in lines:
            yield Line("quiet", f"  │ {line[:199] + '…' if most and len(line) > 200 else line}")
        if event.status != "ok":
            yield Line("bad" if event.status == "error" else "warning", f"  ✗ {event.status}")


def how_to_settle(session: str, seq: int, summary: str) -> str:
    """A reminder of a call whose outcome is unknown."""
    settle = f"redea settle {session} --call {seq} happened|not-happened"
    return f"Still unknown: {summary}\n  Once you know: {settle}"


def changed_checks_warning(ended: e.RunEnded) -> str:
    """Why a check that passed may prove less than it seems to. Empty if there is no such reason."""
    listed = ", ".join(abridged(ended.changed_checks, 20))
    return listed and f"The check passed, but this session changed files that it ran: {listed}."


def _preview(request: e.ApprovalRequested) -> Iterator[Line]:
    if request.summary.endswith(request.preview):
        return
    for line in request.preview.rstrip("\n").split("\n"):
        tones: dict[str, Tone] = {"+": "good", "-": "bad"}
        yield Line(tones.get(line[:1], "plain"), f"  │ {line}")


def _recovered(event: e.Recovered) -> Iterator[Line]:
    yield Line("warning", f"Recovered, with {count(event.kept, 'finished call')} kept.")
    for label, calls in (
        ("reused", event.reused),
        ("repeated", event.repeated),
        ("verified", event.verified),
        ("unknown, and not run again", event.unknown),
    ):
        yield from (Line("warning", f"  {label}: {call.summary}") for call in calls)


def remarks(event: e.Event) -> Iterator[Line]:
    """The lines for an event that is not a message or a part of a call."""
    match event:
        case e.Recovered():
            yield from _recovered(event)
        case e.Epoch() if event.reason == "start":
            yield Line("quiet", f"{event.model} · {event.mode} mode · sandbox {event.backend}")
        case e.Epoch():
            now = f"{event.model} · {event.mode} mode"
            now += f" · sandbox {event.backend}" * ("sandbox" in event.reason)
            yield Line("quiet", f"Changed {event.reason}: {now}")
        case e.Submitted():
            yield Line("quiet", f"{event.actor} submitted {event.repo} at {event.commit[:12]}.")
        case e.Placed():
            yield Line("quiet", f"Taken by {event.worker}.")
        case e.HandedBack():
            yield Line("warning", f"Handed back by {event.worker}. {event.text}", "!")
        case e.RunEnded(outcome="waiting", cause="outage", wake_at=float(wake_at)):
            pause = duration(wake_at - event.time)
            yield Line("warning", f"Paused for the provider. The next try is in {pause}.")
        case e.SetupStarted():
            yield Line("call", f"Setting up: {event.command}")
        case e.SetupEnded() if event.passed:
            yield Line("quiet", f"Set up in {duration(event.seconds)}.")
        case e.SetupEnded() if event.is_left_to_model:
            yield Line("warning", "The set-up fails with the changes, and the model is told.", "!")
        case e.Pushed():
            yield Line("good" if event.commit else "quiet", _pushed(event))
        case e.Alert() | e.SetAside() | e.RequestFailed():
            yield Line("warning", event.text, "!")
        case e.Notice(shown=True) | e.HeldSettled():
            yield Line("quiet", event.text)
        case e.Directed() if event.ruling.text and event.ruling.verdict != "fail":
            yield Line("quiet", f"{event.name}: {one_line(event.ruling.text, 300)}")
        case e.RecordingFailed():
            yield Line("warning", f"Some changes are not being recorded: {event.text}", "!")
        case e.Merged() if event.text:
            yield Line("quiet", event.text)
        case e.AttemptsStarted():
            models = ", ".join(dict.fromkeys(attempt.model for attempt in event.attempts))
            yield Line("quiet", f"Trying {len(event.attempts)} times at once, with {models}.")
        case e.AttemptEnded():
            tone: Tone = "good" if event.outcome == "done" else "warning"
            yield Line(tone, f"{event.attempt}: {result_of(event)}, {size_of(event)}.")
        case e.AttemptChosen():
            yield Line(
                "good",
                f"{event.actor} picked {event.attempt}."
                if event.actor
                else f"Merged {event.attempt}.",
            )
        case e.SessionStarted() if event.copy_of:
            yield Line("quiet", f"This session works in its own copy of {event.copy_of}.")
        case e.FilesChanged(by="rewind" | "merge"):
            yield Line("quiet", f"The {event.by} changed {count(len(event.changes), 'path')}.")
        case e.Rewound() if event.only:
            yield Line("warning", f"{event.actor} took back {', '.join(event.only)}.")
        case e.Rewound():
            what = "" if event.conversation else " the files"
            yield Line("warning", f"{event.actor} rewound{what} to event {event.to}.")
        case e.Forked():
            verb = "Imported" if event.imported else "Forked"
            where = ", into its own copy of the files" * bool(event.copy_of or event.is_attempt)
            yield Line("warning", f"{verb} from session {event.source}{where}.")
        case e.Notice() if not event.topic:
            yield Line("quiet", f"Told the model: {one_line(event.text, 160)}")
        case e.ApprovalDecided():
            verb = "approved" if event.approved else "denied"
            width = f", allowing {', '.join(event.rules)} ({event.scope})" if event.rules else ""
            yield Line("quiet", f"{event.actor} {verb} request {event.request}{width}.")
        case e.Settled():
            yield Line("quiet", event.text)
        case e.JobEnded():
            yield Line("quiet", f"Job {event.job} {event.ending}.")
        case e.Controlled():
            target = f"subagent {event.name}" if event.child else f"job {event.job}"
            what = _CONTROLS[event.what].format(
                target if event.child or event.job else "the command"
            )
            yield Line("quiet", f"{event.actor} {what}.")
        case e.SubagentStopped():
            yield Line(
                "warning", f"Subagent {event.name} was stopped, and nothing of it is merged."
            )
        case e.MessageWithdrawn():
            yield Line("quiet", f"{event.actor} took back a waiting message.")
        case e.Revoked():
            yield Line("quiet", f"{event.actor} took back the grant of {', '.join(event.rules)}.")
        case e.Connection() if not event.allowed:
            yield Line("warning", event.reason, "!")
        case e.CallRewritten():
            yield Line("quiet", f"A hook changed the call to {one_line(event.arguments, 200)}")
        case e.Listening():
            yield Line("good", _listening(event))
        case e.Compaction():
            sizes = f"{event.tokens_before:,} → {event.tokens_after:,} tokens"
            what = (
                "Hid old output to lower the cost" if event.early else f"Compacted ({event.method})"
            )
            yield Line("quiet", f"{what}: {sizes}.")
        case e.CompactionUndone():
            yield Line("quiet", "Restored the history that the last compaction replaced.")
        case e.Erased():
            yield Line("quiet", f"Erased a text from {count(len(event.events), 'event')}.")
        case e.Damaged():
            yield Line("bad", f"Event {event.seq} ({event.was}) is damaged.", "!")


def _pushed(event: e.Pushed) -> str:
    if not event.commit:
        return "Nothing has changed, so there is no branch."
    others = " It also has someone else's commits, which no check has seen."
    return (
        f"The branch {event.branch} is at {event.tip[:12]}.{others * (event.tip != event.commit)}"
    )


def _listening(event: e.Listening) -> str:
    if event.address:
        return f"Port {event.port} of the sandbox is open at {event.address}"
    return f"A command listens on port {event.port} of the sandbox. To open it: {event.remedy}"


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


def diff_of(result: ToolResult) -> str:
    """The patch that a file tool attached to its result, if any."""
    view = result.view or {}
    patch = view.get("patch") if view.get("type") == "diff" else None
    return patch if isinstance(patch, str) else ""
