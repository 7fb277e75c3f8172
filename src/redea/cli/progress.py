"""Shows a run as it happens, on standard error. With `--json`, its events also go to standard
output.
"""

import os
import sys
import time
from typing import TextIO

from redea.cli.command import as_json
from redea.inference.contract import Delta
from redea.session import events as e
from redea.session.messages import Call
from redea.text import one_line, safe
from redea.tools.processes import terminal_text
from redea.views.transcript import Line, Transcript

_COLOURS = {"user": "1", "call": "36", "quiet": "2", "good": "32", "warning": "33", "bad": "31"}
_STATUS_EVERY = 5.0  # seconds between status lines where one cannot replace the last


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(line: Line, stream: TextIO) -> str:
    """A line as safe text, in its tone's colour if the stream is a terminal."""
    text = safe(str(line))
    if line.tone in _COLOURS and is_terminal(stream) and not os.environ.get("NO_COLOR"):
        return f"\x1b[{_COLOURS[line.tone]}m{text}\x1b[0m"
    return text


def _emit(stream: TextIO, text: str) -> OSError | None:
    """Write, and return any error without raising it, since the run must go on.

    A stream that fails is pointed at /dev/null, so that later writes do not fail too.
    """
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


class Progress:
    """Prints the transcript. On a terminal, live text and one status line are shown as well."""

    def __init__(self, session: str, *, json: bool = False, can_save_rules: bool = True) -> None:
        self._json, self._can_save_rules = json, can_save_rules
        self._live = is_terminal(sys.stderr)
        self._transcript = Transcript(output_lines=4)
        self._unfinished = ""  # the kind of delta whose line is unfinished
        self._streamed = False  # the present reply's text has been shown live
        self._status_at = -_STATUS_EVERY
        self._status_subject = ""
        self._session = session
        self._last_failure = ""
        self._unshown_answer: list[Line] = []
        self.last_call = 0  # the `seq` of the latest call that was shown
        self.streamed_answer = False  # the latest finished reply was shown live
        self.print_error: str | None = None  # why events could not be printed

    def add(self, item: e.Event | Delta) -> None:
        if isinstance(item, Delta):
            self._show_delta(item)
            return
        error = _emit(sys.stdout, as_json(item) + "\n") if self._json else None
        if error and not isinstance(error, BrokenPipeError):
            self.print_error = error.strerror
        self.show_event(item)

    def show_event(self, event: e.Event) -> None:
        lines = list(self._transcript.lines(event))
        if isinstance(event, e.AssistantMessage):
            calls = any(isinstance(block, Call) for block in event.blocks)
            is_answer = not (calls or event.interrupted or self._json or self._streamed)
            self._unshown_answer = [line for line in lines if is_answer and line.tone == "plain"]
            if self._streamed or is_answer:
                lines = [line for line in lines if line.tone != "plain"]  # shown, or about to be
            self.streamed_answer, self._streamed = self._streamed, False
        elif isinstance(event, e.ToolStarted):
            self.last_call = event.seq
        elif isinstance(event, e.RunEnded) and event.outcome == "waiting":
            lines = [*self._unshown_answer, *lines]  # standard output gets it only once it is done
        elif isinstance(event, e.RequestFailed):
            self._last_failure, self._streamed = event.text, False
        elif isinstance(event, e.RunStarted):
            where = f" in {event.workspace}" if event.workspace else ""  # a task may have none yet
            lines = [Line("quiet", f"Session {self._session}{where}")]
        elif isinstance(event, e.UserMessage):
            lines = [Line("user", f"> {one_line(event.text, 200)}")]
        elif isinstance(event, e.ApprovalRequested):
            lines += self._how_to_answer(event)
        if lines or self._unfinished:
            self.show(*lines)

    def _how_to_answer(self, request: e.ApprovalRequested) -> list[Line]:
        session = self._session
        approve = f"redea approve {session} --request {request.seq}"
        if request.name == "ask":
            choices = [Line("plain", f"  - {choice}") for choice in request.choices]
            return [*choices, Line("plain", f"  Answer it: {approve} --answer TEXT")]
        only = f" (only {' or '.join(request.approvers)})" if request.approvers else ""
        lines = [f"  Allow it once{only}: {approve}"]
        if request.rules:
            rules = ", ".join(f"`{rule}`" for rule in request.rules)
            lasting = ", or --scope always" if self._can_save_rules else ""
            lines.append(f"  Allow {rules} from now on: add --scope session{lasting}")
        lines.append(f"  Refuse it: redea deny {session} --request {request.seq} --reason TEXT")
        return [Line("plain", line) for line in lines]

    def without_last_failure(self, ending: str) -> str:
        """The text of a run's end, without the failure that was printed just before it."""
        return ending.removeprefix(self._last_failure).strip()

    def show(self, *lines: Line) -> None:
        _emit(sys.stderr, self._end_line() + "".join(f"{paint(x, sys.stderr)}\n" for x in lines))
        self._status_at = -_STATUS_EVERY

    def _show_delta(self, delta: Delta) -> None:
        if delta.kind == "failure":  # `wait` raises it
            return
        if delta.kind == "output":
            if not (self._live and (lines := terminal_text(delta.text.encode()).strip())):
                return
            delta = Delta("status", f"  │ {lines.splitlines()[-1]}")
        if not self._live:
            if delta.kind == "status":
                self._log_status(delta.text)
            return
        start = self._end_line() if self._unfinished != delta.kind or delta.kind == "status" else ""
        text = delta.text
        if delta.kind == "status":
            text = one_line(text, max(os.get_terminal_size(sys.stderr.fileno()).columns, 20) - 1)
        elif self._unfinished != delta.kind and not (text := text.lstrip("\n")):
            _emit(sys.stderr, start)
            return
        self._unfinished = delta.kind
        self._streamed = self._streamed or delta.kind == "text"
        _emit(
            sys.stderr,
            start + paint(Line("plain" if delta.kind == "text" else "quiet", text), sys.stderr),
        )

    def _log_status(self, text: str) -> None:
        """Print a status, unless it only updates one that was printed a moment ago."""
        subject = text.split(" ")[0]
        if subject != self._status_subject or time.monotonic() > self._status_at + _STATUS_EVERY:
            self.show(Line("quiet", text))
            self._status_subject, self._status_at = subject, time.monotonic()

    def _end_line(self) -> str:
        """What to print before a new line: it erases a status, and ends any other live text."""
        was, self._unfinished = self._unfinished, ""
        return "\r\x1b[K" if was == "status" else "\n" if was else ""
