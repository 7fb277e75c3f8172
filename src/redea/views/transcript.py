"""The transcript as lines of text, for a log that is printed in order.

Each line has a tone, and each client decides what a tone looks like.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from redea.session import events as e
from redea.session.changes import Planned
from redea.session.events import ToolResult
from redea.session.messages import Call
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
            lines[1 : 1 - most] = [f"… {len(lines) - most} more lines"]  # keeps the first and last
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
        case e.Notice(shown=True) | e.HeldSettled() | e.Settled():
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
            verb = f"{event.actor} picked" if event.actor else "Merged"
            yield Line("good", f"{verb} {event.attempt}.")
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
        case e.JobEnded():
            yield Line("quiet", f"Job {event.job} {event.ending}.")
        case e.Controlled():
            job = f"job {event.job}" if event.job else "the command"
            target = f"subagent {event.name}" if event.child else job
            yield Line("quiet", f"{event.actor} {_CONTROLS[event.what].format(target)}.")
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


def diff_of(result: ToolResult) -> str:
    """The patch that a file tool attached to its result, if any."""
    view = result.view or {}
    patch = view.get("patch") if view.get("type") == "diff" else None
    return patch if isinstance(patch, str) else ""
