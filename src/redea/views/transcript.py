"""Events as lines for people. Each actor decides what a tone looks like."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from redea.session import events as e
from redea.session.facts import Planned
from redea.session.messages import Call
from redea.text import count, one_line
from redea.tools.catalog import describe

Tone = Literal["plain", "user", "call", "quiet", "good", "warning", "bad"]
_MARKS = {"open": "☐", "doing": "◐", "done": "☑"}


class Line(Struct, frozen=True):
    tone: Tone
    text: str


class Transcript:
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
            case e.Recovered():
                yield from _recovered(event)
            case _:
                yield from _remark(event)

    def retold(self, event: e.Event) -> list[Line]:
        """For a reader who was not there, and so is also told how each run ended."""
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


def _remark(event: e.Event) -> Iterator[Line]:
    match event:
        case e.Epoch() if event.reason == "start":
            yield Line("quiet", f"{event.model} · {event.mode} mode · sandbox {event.backend}")
        case e.Epoch():
            yield Line("quiet", f"Changed {event.reason}: {event.model} · {event.mode} mode")
        case e.Submitted():
            yield Line("quiet", f"{event.actor} submitted {event.repo} at {event.commit[:12]}.")
        case e.Placed():
            yield Line("quiet", f"Taken by {event.worker}.")
        case e.Alert() | e.SetAside() | e.RequestFailed():
            yield Line("warning", f"! {event.text}")
        case e.Notice() if event.shown:
            yield Line("quiet", event.text)
        case e.Directed() if event.ruling.text and event.ruling.verdict != "fail":
            yield Line("quiet", f"{event.name}: {one_line(event.ruling.text, 300)}")
        case e.RecordingFailed():
            yield Line("warning", f"! Changes to files are not being recorded: {event.text}")
        case e.FilesChanged(by="rewind" | "merge"):
            yield Line("quiet", f"The {event.by} changed {count(len(event.changes), 'path')}.")
        case e.Rewound():
            what = "" if event.conversation else " the files"
            yield Line("warning", f"{event.actor} rewound{what} to event {event.to}.")
        case e.Forked():
            verb = "Imported" if event.imported else "Forked"
            yield Line("warning", f"{verb} from session {event.source}.")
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
        case e.Connection() if not event.allowed:
            yield Line("warning", f"! {event.reason}")
        case e.Compaction():
            sizes = f"{event.tokens_before:,} → {event.tokens_after:,} tokens"
            yield Line("quiet", f"Compacted ({event.method}): {sizes}.")
        case e.CompactionUndone():
            yield Line("quiet", "Restored the history that the last compaction replaced.")
        case e.Erased():
            yield Line("quiet", f"Erased a text from {count(len(event.events), 'event')}.")
        case e.Damaged():
            yield Line("bad", f"! Event {event.seq} ({event.was}) is damaged.")
