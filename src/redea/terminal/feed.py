"""Turns a session's events and live text into blocks that are printed once, and a live tail."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec.structs import replace
from rich.text import Text

from redea.inference.contract import Delta
from redea.session import events as e
from redea.session.messages import Call, Reasoning
from redea.terminal import blocks
from redea.terminal.markup import Markdown
from redea.terminal.rows import ACCENT, TONES, Rows, cut, hung, indented, plain
from redea.text import duration
from redea.tools.catalog import describe
from redea.tools.processes import terminal_text
from redea.views.transcript import remarks

_LIVE_CHARACTERS = 1200  # characters of live output or reasoning
_LIVE_LINES = 5
_LIVE_CALLS = 8


class Printer(Protocol):
    @property
    def width(self) -> int: ...

    def print(self, rows: Rows, *, gap: bool = True) -> None: ...


@dataclass
class _Running:
    summary: str
    output: str = ""
    command: str = ""  # set for a `!` command, which is filed under the call id ""


class Feed:
    """Prints what is finished, and keeps what is still under way for `tail`."""

    def __init__(self, printer: Printer) -> None:
        self._printer = printer
        self._summaries: dict[str, str] = {}  # of open calls, by id
        self._running: dict[str, _Running] = {}
        self._previewed: set[str] = set()  # calls whose diff an approval request has shown
        self._questions: set[int] = set()  # the requests that are the model's questions
        self._reply = Markdown()
        self._streamed: list[str] = []
        self._reply_begun = False  # some of the reply has been printed
        self._thought: list[str] = []
        self._thought_tail, self._thought_since = "", 0.0
        self._folded: deque[Callable[[], Rows] | e.ToolResult] = deque(maxlen=50)
        self._failure = ""  # of the latest request, which a run's end must not repeat
        self.status = ""  # what the wait is for
        self.answer = ""  # the text of the latest reply that had any
        self.cache_hits: float | None = None

    async def prepare(self, item: e.Event | Delta) -> None:
        """Load, off the event loop, whatever drawing this item will need."""
        if isinstance(item, Delta) and item.kind == "text":
            await self._reply.prepare(item.text)

    def add(self, item: e.Event | Delta) -> None:
        if isinstance(item, Delta):
            self._delta(item)
        else:
            self.status = ""
            self._event(item)

    def on_idle(self) -> None:
        """Close a `!` command that is still shown as running, since it must have been cut short."""
        if "" in self._running:
            self._own_command("Interrupted.")
        self.status = ""

    def unfold(self) -> e.ToolResult | None:
        """Print the latest thing that was cut short, and next time the one before it.

        A result that was cut for the model too is returned instead, since only the store has it.
        """
        latest = self._folded.pop() if self._folded else None
        if latest is None or isinstance(latest, e.ToolResult):
            return latest
        self._printer.print(latest())
        return None

    def _delta(self, delta: Delta) -> None:
        running = self._running.get(delta.call)
        if delta.kind == "text":
            self._fold_thought()
            self._streamed.append(delta.text)
            self._print_reply(self._reply.feed(delta.text, self._printer.width - 2))
            self.status = ""
        elif delta.kind == "reasoning":
            self._thought_since = self._thought_since or time.monotonic()
            self._thought.append(delta.text)
            self._thought_tail = (self._thought_tail + delta.text)[-_LIVE_CHARACTERS:]
            self.status = "Thinking"
        elif delta.kind == "failure":
            self._end_reply()
            self._running.clear()
            self._note(delta.text, "red")
        elif running and (delta.call or delta.kind == "output"):
            text = delta.text if delta.kind == "output" else f"{delta.text}\n"
            running.output = (running.output + text.removeprefix("subagent: "))[-_LIVE_CHARACTERS:]
        elif delta.kind == "status" and not running:
            self.status = delta.text

    def _event(self, event: e.Event) -> None:
        printer, width = self._printer, self._printer.width
        match event:
            case e.UserMessage():
                printer.print(blocks.user_message(event, width))
            case e.AssistantMessage():
                self._finish_reply(event)
            case e.ToolStarted():
                self._running[event.call] = _Running(event.summary)
                self._summaries[event.call] = event.summary
            case e.ToolResult():
                self._result(event)
            case e.ApprovalRequested():
                self._request(event)
            case e.ApprovalDecided():
                self._decided(event)
            case e.Alert() if event.command:
                self._running[""] = _Running(f"! {event.command}", command=event.command)
            case e.Notice(shown=True) if "" in self._running:
                self._own_command(event.command_output or event.text)
            case e.RequestFailed():
                self._end_reply()
                self._failure = event.text
                self._note(event.text, "yellow")
            case e.RunEnded():
                self._end_run(event)
            case e.Epoch() | e.Notice(shown=False) | e.Directed(name="Plan"):
                pass  # the status line has the first, and the others are for the model
            case _:
                self._remark(event)

    def _remark(self, event: e.Event) -> None:
        width = self._printer.width
        lines = remarks(event)
        self._printer.print([r for x in lines for r in blocks.note(str(x), TONES[x.tone], width)])

    def _note(self, text: str, style: str) -> None:
        self._printer.print(blocks.note(text, style, self._printer.width))

    def _print_reply(self, rows: Rows) -> None:
        if rows:
            first, self._reply_begun = not self._reply_begun, True
            self._printer.print(indented(rows, "● " if first else "  ", "  "), gap=first)

    def _end_reply(self) -> None:
        self._fold_thought()
        self._print_reply(self._reply.close(self._printer.width - 2))
        self._reply, self._streamed, self._reply_begun = Markdown(), [], False

    def _fold_thought(self) -> None:
        if not self._thought:
            return
        text, since = "".join(self._thought).strip(), self._thought_since
        self._thought, self._thought_tail, self._thought_since = [], "", 0.0
        if text:
            seconds = time.monotonic() - since
            took = f" for {duration(seconds)}" if since and seconds >= 1 else ""
            self._printer.print(
                [cut(plain(f"✻ Thought{took} (ctrl-o)", "dim"), self._printer.width)]
            )
            self._folded.append(lambda: hung(plain(text, "dim italic"), self._printer.width, "✻ "))

    def _finish_reply(self, event: e.AssistantMessage) -> None:
        streamed = "".join(self._streamed)
        if not (streamed or self._thought):
            self._thought = [b.text for b in event.blocks if isinstance(b, Reasoning)]
        self._fold_thought()
        if event.text.startswith(streamed):
            self._print_reply(
                self._reply.feed(event.text[len(streamed) :], self._printer.width - 2)
            )
        elif "".join(streamed.split()) != "".join(event.text.split()):
            # Deltas can be missed, as by a client that joins midway. The event is the truth.
            if self._reply_begun:
                self._end_reply()
            self._reply = Markdown()
            self._print_reply(self._reply.feed(event.text, self._printer.width - 2))
        self._end_reply()
        self.answer = event.text if event.text.strip() else self.answer
        self._summaries |= {b.id: describe(b) for b in event.blocks if isinstance(b, Call)}
        if event.usage.input:
            self.cache_hits = event.usage.cache_read / event.usage.input

    def _result(self, event: e.ToolResult) -> None:
        self._running.pop(event.call, None)
        summary = self._summaries.pop(event.call, event.name)
        seen = event.call in self._previewed
        self._previewed.discard(event.call)
        if event.name == "ask" and seen:
            return
        rows, folded = blocks.result(event, summary, self._printer.width, diff=not seen)
        self._printer.print(rows)
        if event.output and not event.view:
            self._folded.append(event)
        elif folded or event.view:
            self._folded.append(lambda: blocks.full_result(event, summary, self._printer.width))

    def _request(self, event: e.ApprovalRequested) -> None:
        self._previewed.add(event.call)
        if event.name == "ask":
            self._questions.add(event.seq)
        if event.name == "director" and event.preview.strip() == self.answer.strip():
            event = replace(event, preview="")
        self._printer.print(blocks.request(event, self._printer.width))

    def _decided(self, event: e.ApprovalDecided) -> None:
        verb = "approved" if event.approved else "denied"
        if event.request in self._questions:
            verb = "answered" if event.approved else "declined"
        span = "for good" if event.scope == "always" else "for this session"
        rules = f", allowing {', '.join(event.rules)} {span}" if event.rules else ""
        text = f"{event.actor} {verb}{rules}{event.reason and f': {event.reason}'}"
        rows = hung(plain(text, "green" if event.approved else "yellow"), self._printer.width - 4)
        self._printer.print(blocks.beneath(rows), gap=False)

    def _own_command(self, text: str) -> None:
        command = self._running.pop("").command
        title = partial(hung, plain(command, "bold"), first=plain("! ", "bold magenta"))
        width = self._printer.width
        self._printer.print(title(width) + blocks.beneath(hung(plain(text), width - 4)))

    def _end_run(self, event: e.RunEnded) -> None:
        self._end_reply()
        self._running.clear()
        if event.outcome == "interrupted":
            self._note("■ Interrupted. Say what to do instead, or how to go on.", "yellow")
        elif event.outcome != "done" and (text := event.text.removeprefix(self._failure).strip()):
            self._note(text, "red" if event.outcome == "failed" else "yellow")

    def tail(self, spinner: str) -> Rows:
        """The rows that may still change: reasoning, the reply's end and the running calls."""
        width = self._printer.width
        rows: Rows = []
        if thought := " ".join(self._thought_tail[-4 * width :].split()):
            rows += [Text(), *hung(plain(thought, "dim italic"), width, "  ")[-3:]]
        if reply := self._reply.tail(width - 2):
            first = not self._reply_begun
            rows += ([Text()] if first else []) + indented(reply, "● " if first else "  ", "  ")
        calls = list(self._running.values())
        for call in calls[:_LIVE_CALLS]:
            lines = terminal_text(call.output.encode(errors="replace")).rstrip().splitlines()
            lines = lines[-max(_LIVE_LINES // len(calls), 1) :]
            rows += [Text(), *blocks.heading(call.summary, plain(f"{spinner} ", ACCENT), width, 1)]
            rows += blocks.beneath([cut(plain(line, "dim"), width - 4) for line in lines])
        return rows
