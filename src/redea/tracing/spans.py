"""Turns a session's events into spans that follow OpenTelemetry's GenAI conventions.

A run, a request to the model and a tool call are each one span, however often a crash interrupted
them. Later runs are children of the first, so that a trace has one root.
"""

import json
from hashlib import sha256
from typing import Literal

from msgspec import Struct, field

from redea.session import events as e
from redea.session.messages import Call, Json, Text
from redea.tracing.settings import CONTENT, ENDPOINT

Attributes = dict[str, str | int | float | list[str]]

_MAX_CHARACTERS = 16_000  # of one text, or of one call's arguments
_MAX_MARKS = 32
_FINISH_REASONS = {"end": "stop", "length": "length", "refusal": "content_filter", "pause": "pause"}
_PROVIDER_NAMES = {
    "openai-chat": "openai",
    "gemini": "gcp.gemini",
    "xai": "x_ai",
    "mistral": "mistral_ai",
    "azure": "azure.ai.openai",
}


class Span(Struct):
    """One span, with its ids in hex and its times in seconds."""

    trace: str
    id: str
    parent: str  # empty for the root
    name: str
    start: float
    end: float
    attributes: Attributes
    kind: Literal["internal", "client"] = "internal"
    marks: list[tuple[float, str]] = field(default_factory=list)  # OpenTelemetry's "events"


class Bookmark(Struct):
    """How far a log was exported, and the spans still open there. It is stored without content."""

    session: str
    trace: str = ""
    seq: int = 0
    time: float = 0.0
    run_parent: str = field(default="", name="above")  # the parent of the next run's span
    subagent: bool = False
    model: str = ""
    private: bool = False  # the user had turned content, or all tracing, off at this point
    run: Span | None = None  # the open run
    outcome: str = ""  # of the latest run, if it has ended
    calls: dict[str, Span] = field(default_factory=dict)  # the open calls, by id
    children: list[str] = field(default_factory=list)  # subagents that may have more to export


class SpanBuilder:
    """Folds events into spans, and advances the bookmark that it is given."""

    def __init__(self, bookmark: Bookmark, *, content: bool = False) -> None:
        self.at = bookmark
        self._wants_content = content
        self._new_messages: list[Json] = []  # since the model's latest reply
        self._prompts: list[Json] = []  # since the latest end of a run
        self._arguments: dict[str, str] = {}  # of the latest reply's calls

    @property
    def _content(self) -> bool:
        return self._wants_content and not self.at.private

    def add(self, event: e.Event) -> Span | None:
        """Take the next event in `seq` order, and return the span that it ends, if any."""
        at = self.at
        at.seq, at.time = event.seq, event.time or at.time
        if not at.trace and not isinstance(event, e.SessionStarted):  # the first was damaged
            at.trace = _id(32, at.session, at.time)
        match event:
            case e.SessionStarted():
                self._start_session(event)
            case e.Configured(values=values):
                at.private = values.get(CONTENT.key) is False or values.get(ENDPOINT.key) == ""
            case e.Epoch():
                at.model = event.model
            case e.ChildSpent() if event.child not in at.children:
                at.children.append(event.child)
            case e.UserMessage() if self._content:
                self._new_messages.append(message := _message("user", _text(event.text)))
                self._prompts.append(message)
            case e.RunStarted():
                self._start_run()
            case e.ToolStarted():
                self._start_call(event)
            case e.ApprovalRequested() | e.ApprovalDecided() | e.Rewound() | e.Compaction():
                self._mark(event.kind)
        return self._span_ended_by(event)

    def _span_ended_by(self, event: e.Event) -> Span | None:
        match event:
            case e.RunEnded():
                return self._end_run(event)
            case e.ToolResult():
                return self._end_call(event)
            case e.AssistantMessage(given=False):
                return self._reply_span(event)
            case e.RequestFailed():
                spent = _usage(event) if event.usage.input else {}
                return self._chat_span(event.seconds, spent | {"error.type": event.failure})
            case e.Checked():
                result: Attributes = {"redea.status": "ok" if event.passed else "error"}
                result |= {"redea.command": _truncated(event.command)} if self._content else {}
                return self._new_span("check", event.seconds, result)
            case e.Compaction() | e.SideRequest() if event.usage.input:
                purpose: Attributes = {"redea.purpose": event.kind}
                if isinstance(event, e.Compaction):  # a cheaper model writes it, and is not named
                    return self._new_span("compact", event.seconds, _usage(event) | purpose)
                return self._chat_span(event.seconds, _usage(event) | purpose)
        return None

    def _start_session(self, event: e.SessionStarted) -> None:
        at = self.at
        copy = () if event.session == at.session else (at.session,)  # a fork has its own trace
        at.trace = at.trace or _id(32, event.root_nonce or event.nonce, *copy)
        if event.parent_call:
            at.subagent, at.run_parent = True, _id(16, at.trace, event.parent_call)

    def _new_span(self, name: str, seconds: float, attributes: Attributes) -> Span:
        """Return a span that lasted for `seconds` and ends with the current event."""
        at = self.at
        own, parent = _id(16, at.trace, at.session, at.seq), at.run.id if at.run else at.run_parent
        attributes = {"gen_ai.conversation.id": at.session, "redea.seq": at.seq, **attributes}
        return Span(at.trace, own, parent, name, at.time - seconds, at.time, attributes)

    def _mark(self, name: str) -> None:
        if (run := self.at.run) and len(run.marks) < _MAX_MARKS:
            run.marks.append((self.at.time, f"redea.{name}"))

    def _start_run(self) -> None:
        at = self.at
        if at.run:
            self._mark("resumed")
            return
        agent = "subagent" if at.subagent else "redea"
        names: Attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
        at.run, at.outcome = self._new_span(f"invoke_agent {agent}", 0, names), ""
        at.run_parent = at.run_parent or at.run.id

    def _end_run(self, event: e.RunEnded) -> Span | None:
        at = self.at
        run, at.run, at.outcome = at.run, None, event.outcome
        if run is None:
            return None
        run.end = max(run.start, at.time)
        run.attributes |= self._model_attributes() | {"redea.outcome": event.outcome}
        if event.outcome == "failed":
            run.attributes["error.type"] = "failed"
        if self._content:
            finish = "stop" if event.outcome == "done" else event.outcome
            answer = _message("assistant", _text(event.text)) | {"finish_reason": finish}
            run.attributes |= _take_messages(self._prompts, answer)
        return run

    def _model_attributes(self) -> Attributes:
        provider, _, model = self.at.model.partition("/")
        provider = _PROVIDER_NAMES.get(provider, provider)
        return {"gen_ai.provider.name": provider, "gen_ai.request.model": model} if model else {}

    def _chat_span(self, seconds: float, attributes: Attributes) -> Span:
        name = f"chat {self.at.model.partition('/')[2]}".strip()
        attributes = {"gen_ai.operation.name": "chat", **self._model_attributes(), **attributes}
        span = self._new_span(name, seconds, attributes)
        span.kind = "client"
        return span

    def _reply_span(self, event: e.AssistantMessage) -> Span:
        calls = [block for block in event.blocks if isinstance(block, Call)]
        finish = "tool_call" if calls and event.stop == "end" else _FINISH_REASONS[event.stop]
        finish = "interrupted" if event.interrupted else finish
        span = self._chat_span(event.seconds, _usage(event))
        span.attributes["gen_ai.response.model"] = event.model
        span.attributes["gen_ai.response.finish_reasons"] = [finish]
        if self._content:
            self._arguments = {call.id: _truncated(call.arguments) for call in calls}
            parts = [_part(block) for block in event.blocks if isinstance(block, Text | Call)]
            reply = _message("assistant", *parts) | {"finish_reason": finish}
            span.attributes |= _take_messages(self._new_messages, reply)
        return span

    def _call_span(self, call: str, name: str) -> Span:
        names: Attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call}
        return self._new_span(
            f"execute_tool {name}", 0, {"gen_ai.operation.name": "execute_tool", **names}
        )

    def _start_call(self, event: e.ToolStarted) -> None:
        if (span := self.at.calls.get(event.call)) is None:
            name = str(event.intent.get("tool", "mcp")) if event.name == "mcp" else event.name
            span = self.at.calls[event.call] = self._call_span(event.call, name)
            # A subagent knows only the key of the `task` call, and derives its parent from that.
            if event.effect == "idempotent":
                span.id = _id(16, self.at.trace, event.key)
        span.attributes |= {"redea.effect": event.effect, "redea.attempts": event.attempt}

    def _end_call(self, event: e.ToolResult) -> Span:
        # The name in a malformed call is whatever the model wrote, so it counts as content.
        name = "malformed" if event.malformed else event.name
        span = self.at.calls.pop(event.call, None) or self._call_span(event.call, name)
        span.end = max(span.start, self.at.time)
        span.attributes["redea.status"] = event.status
        if event.status != "ok":
            span.attributes["error.type"] = event.status
        if self._content:
            response = {
                "type": "tool_call_response",
                "id": event.call,
                "response": _truncated(event.text),
            }
            self._new_messages.append(_message("tool", response))
            span.attributes["gen_ai.tool.call.result"] = _truncated(event.text)
            if event.call in self._arguments:
                span.attributes["gen_ai.tool.call.arguments"] = self._arguments[event.call]
        return span


def _id(digits: int, *parts: object) -> str:
    return sha256(json.dumps(["span", *parts]).encode()).hexdigest()[:digits]


def _usage(
    event: e.AssistantMessage | e.RequestFailed | e.Compaction | e.SideRequest,
) -> Attributes:
    usage = event.usage
    return {
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
        **({} if event.cost is None else {"redea.cost": event.cost}),
    }


def _take_messages(inputs: list[Json], output: Json) -> Attributes:
    """Return a span's messages, and empty `inputs` so that the next span has only newer ones."""
    sent = json.dumps(inputs[-64:], ensure_ascii=False)
    inputs.clear()
    received = json.dumps([output], ensure_ascii=False)
    return {"gen_ai.input.messages": sent, "gen_ai.output.messages": received}


def _message(role: str, *parts: Json) -> Json:
    return {"role": role, "parts": parts}


def _part(block: Text | Call) -> Json:
    if isinstance(block, Text):
        return _text(block.text)
    arguments = _truncated(block.arguments)
    return {"type": "tool_call", "id": block.id, "name": block.name, "arguments": arguments}


def _text(text: str) -> Json:
    return {"type": "text", "content": _truncated(text)}


def _truncated(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
