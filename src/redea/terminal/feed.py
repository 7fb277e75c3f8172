"""Events and deltas become blocks, which are printed once, and a live tail."""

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
from redea.terminal.markdown import Markdown
from redea.terminal.rows import ACCENT, TONES, Rows, cut, hung, indented, plain
from redea.text import duration
from redea.tools.catalog import describe
from redea.tools.processes import terminal_text
from redea.views.transcript import Transcript

_KEPT = 1200  # characters of live output or reasoning
_LIVE_LINES = 5
_LIVE_CALLS = 8


class Paper(Protocol):
    @property
    def width(self) -> int: ...

    def print(self, rows: Rows, *, gap: bool = True) -> None: ...


@dataclass
class _Running:
    summary: str
    output: str = ""


class Feed:
    def __init__(self, paper: Paper) -> None:
        self._paper = paper
        self._remarks = Transcript(output_lines=None)
        self._summaries: dict[str, str] = {}
        self._running: dict[str, _Running] = {}
        self._previewed: set[str] = set()
        self._questions: set[int] = set()
        self._reply = Markdown()
        self._streamed: list[str] = []
        self._speaking = False  # some of the reply has been printed
        self._thought: list[str] = []
        self._thought_tail, self._thought_since = "", 0.0
        self._folded: deque[Callable[[], Rows]] = deque(maxlen=50)
        self._failure = ""
        self.status = ""  # what the wait is for
        self.answer = ""
        self.cache_hits: float | None = None

    async def prepare(self, item: e.Event | Delta) -> None:
        if isinstance(item, Delta) and item.kind == "text":
            await self._reply.prepare(item.text)

    def add(self, item: e.Event | Delta) -> None:
        if isinstance(item, Delta):
            self._delta(item)
        else:
            self.status = ""
            self._event(item)

    def rest(self) -> None:
        """Nothing is under way, so a person's own command that is still open was cut short."""
        if "" in self._running:
            self._own_command("Interrupted.")
        self.status = ""

    def unfold(self) -> None:
        """Print the latest thing that was cut short, and next time the one before it."""
        if self._folded:
            self._paper.print(self._folded.pop()())

    def _delta(self, delta: Delta) -> None:
        running = self._running.get(delta.call)
        if delta.kind == "text":
            self._fold_thought()
            self._streamed.append(delta.text)
            self._speak(self._reply.feed(delta.text, self._paper.width - 2))
            self.status = ""
        elif delta.kind == "reasoning":
            self._thought_since = self._thought_since or time.monotonic()
            self._thought.append(delta.text)
            self._thought_tail = (self._thought_tail + delta.text)[-_KEPT:]
            self.status = "Thinking"
        elif delta.kind == "failure":
            self._end_reply()
            self._running.clear()
            self._note(delta.text, "red")
        elif running and (delta.call or delta.kind == "output"):
            text = delta.text if delta.kind == "output" else f"{delta.text}\n"
            running.output = (running.output + text.removeprefix("subagent: "))[-_KEPT:]
        elif delta.kind == "status" and not running:
            self.status = delta.text

    def _event(self, event: e.Event) -> None:
        paper, width = self._paper, self._paper.width
        match event:
            case e.UserMessage():
                paper.print(blocks.said(event, width))
            case e.AssistantMessage():
                self._conclude(event)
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
                self._running[""] = _Running(f"! {event.command}")
            case e.Notice(shown=True) if "" in self._running:
                self._own_command(event.text)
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
        width = self._paper.width
        lines = self._remarks.lines(event)
        self._paper.print([r for x in lines for r in blocks.note(x.text, TONES[x.tone], width)])

    def _note(self, text: str, style: str) -> None:
        self._paper.print(blocks.note(text, style, self._paper.width))

    def _speak(self, rows: Rows) -> None:
        if rows:
            first, self._speaking = not self._speaking, True
            self._paper.print(indented(rows, "● " if first else "  ", "  "), gap=first)

    def _end_reply(self) -> None:
        self._fold_thought()
        self._speak(self._reply.close(self._paper.width - 2))
        self._reply, self._streamed, self._speaking = Markdown(), [], False

    def _fold_thought(self) -> None:
        if not self._thought:
            return
        text, since = "".join(self._thought).strip(), self._thought_since
        self._thought, self._thought_tail, self._thought_since = [], "", 0.0
        if text:
            seconds = time.monotonic() - since
            took = f" for {duration(seconds)}" if since and seconds >= 1 else ""
            self._paper.print([cut(plain(f"✻ Thought{took} (ctrl-o)", "dim"), self._paper.width)])
            self._folded.append(lambda: hung(plain(text, "dim italic"), self._paper.width, "✻ "))

    def _conclude(self, event: e.AssistantMessage) -> None:
        streamed = "".join(self._streamed)
        if not (streamed or self._thought):
            self._thought = [b.text for b in event.blocks if isinstance(b, Reasoning)]
        self._fold_thought()
        if event.text.startswith(streamed):
            self._speak(self._reply.feed(event.text[len(streamed) :], self._paper.width - 2))
        elif "".join(streamed.split()) != "".join(event.text.split()):
            # Deltas can be missed, as by a client that joins midway. The event is the truth.
            if self._speaking:
                self._end_reply()
            self._reply = Markdown()
            self._speak(self._reply.feed(event.text, self._paper.width - 2))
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
        rows, folded = blocks.result(event, summary, self._paper.width, diff=not seen)
        self._paper.print(rows)
        if folded or event.view:
            self._folded.append(lambda: blocks.whole(event, summary, self._paper.width))

    def _request(self, event: e.ApprovalRequested) -> None:
        self._previewed.add(event.call)
        if event.name == "ask":
            self._questions.add(event.seq)
        if event.name == "director" and event.preview.strip() == self.answer.strip():
            event = replace(event, preview="")
        self._paper.print(blocks.request(event, self._paper.width))

    def _decided(self, event: e.ApprovalDecided) -> None:
        verb = "approved" if event.approved else "denied"
        if event.request in self._questions:
            verb = "answered" if event.approved else "declined"
        span = "for good" if event.scope == "always" else "for this session"
        rules = f", allowing {', '.join(event.rules)} {span}" if event.rules else ""
        text = f"{event.actor} {verb}{rules}{event.reason and f': {event.reason}'}"
        rows = hung(plain(text, "green" if event.approved else "yellow"), self._paper.width - 4)
        self._paper.print(blocks.beneath(rows), gap=False)

    def _own_command(self, notice: str) -> None:
        command = self._running.pop("").summary[2:]
        text = notice.removeprefix(f"The user ran `{command}`:\n")
        title = partial(hung, plain(command, "bold"), first=plain("! ", "bold magenta"))
        width = self._paper.width
        self._paper.print(title(width) + blocks.beneath(hung(plain(text), width - 4)))

    def _end_run(self, event: e.RunEnded) -> None:
        self._end_reply()
        self._running.clear()
        if event.outcome == "interrupted":
            self._note("■ Interrupted. Say what to do instead, or how to go on.", "yellow")
        elif event.outcome != "done" and (text := event.text.removeprefix(self._failure).strip()):
            self._note(text, "red" if event.outcome == "failed" else "yellow")

    def tail(self, spinner: str) -> Rows:
        """What may still change."""
        width = self._paper.width
        rows: Rows = []
        if thought := " ".join(self._thought_tail[-4 * width :].split()):
            rows += [Text(), *hung(plain(thought, "dim italic"), width, "  ")[-3:]]
        if reply := self._reply.tail(width - 2):
            first = not self._speaking
            rows += [Text()] * first + indented(reply, "● " if first else "  ", "  ")
        calls = list(self._running.values())
        for call in calls[:_LIVE_CALLS]:
            lines = terminal_text(call.output.encode(errors="replace")).rstrip().splitlines()
            lines = lines[-max(_LIVE_LINES // len(calls), 1) :]
            rows += [Text(), *blocks.heading(call.summary, plain(f"{spinner} ", ACCENT), width, 1)]
            rows += blocks.beneath([cut(plain(line, "dim"), width - 4) for line in lines])
        return rows
