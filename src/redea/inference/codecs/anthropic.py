"""Anthropic's Messages API."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from redea.inference.codecs.encoding import (
    BaseEncoder,
    Picture,
    WireMessage,
    call_arguments,
    call_name,
)
from redea.inference.codecs.framing import damaged
from redea.inference.codecs.reading import BaseReader, Tokens, cut_short
from redea.inference.contract import Delta, ProviderError, Reply, ReplyBlock, Request
from redea.inference.schemas import closed_schema
from redea.session.messages import Call, Json, Reasoning, Results, Stop, Text, ToolSpec, Usage

DEFAULT_MAX_OUTPUT = 8192  # the API insists on a number, even for a model that no table knows
STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "pause",
}


class Encoder(BaseEncoder):
    def required(self) -> Json:
        return {"max_tokens": DEFAULT_MAX_OUTPUT}

    def system(self, text: str, head: Json) -> None:
        mark = {"cache_control": self.cache_mark} if self.profile.cache_marks else {}
        head["system"] = [_text(text) | mark]

    def tool(self, tool: ToolSpec, schema: Json) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": schema}

    def user(self, text: str, pictures: Sequence[Picture]) -> Json:
        return {"role": "user", "content": [*map(_image, pictures), _text(text)]}

    def assistant(self, blocks: Sequence[ReplyBlock]) -> Iterable[Json]:
        yield {"role": "assistant", "content": [self._block(block) for block in blocks]}

    def results(self, message: Results) -> Iterable[WireMessage]:
        answers: list[Json] = []
        after: list[Json] = []
        for result in message.results:
            text, pictures = self.output(result)
            answer: Json = {"type": "tool_result", "tool_use_id": self.call_id(result.call)}
            if result.status == "ok":
                answers.append(answer | {"content": [_text(text), *map(_image, pictures)]})
            else:  # an error may hold only text
                answers.append(answer | {"is_error": True, "content": [_text(text)]})
                after += map(_image, pictures)
        if answers:
            yield WireMessage("tool", {"role": "user", "content": answers + after}, message.seq)

    def force_tool(self, tool: str) -> Json:
        return {"tool_choice": {"type": "tool", "name": tool}}

    def answer_format(self, schema: Json) -> Json:
        fitted = closed_schema(schema) if self.profile.answer_schemas == "closed" else schema
        if fitted is None:
            return {}
        return {"output_config": {"format": {"type": "json_schema", "schema": fitted}}}

    def _block(self, block: ReplyBlock) -> Json:
        match block:
            case Text():
                return _text(block.text)
            case Reasoning():
                native = self.native(block)
                if "data" in native:
                    return {"type": "redacted_thinking", "data": native["data"]}
                signature = native.get("signature", "")
                return {"type": "thinking", "thinking": block.text, "signature": signature}
            case Call():
                use = {"type": "tool_use", "id": self.call_id(block.id), "name": call_name(block)}
                return {**use, "input": msgspec.Raw(call_arguments(block))}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(picture: Picture) -> Json:
    source = {"type": "base64", "media_type": picture.media_type, "data": picture.data}
    return {"type": "image", "source": source}


class _ServerToolUse(Struct):
    web_search_requests: Tokens = None


class _Usage(Struct):
    server_tool_use: _ServerToolUse | None = None
    input_tokens: Tokens = None
    output_tokens: Tokens = None
    cache_read_input_tokens: Tokens = None
    cache_creation_input_tokens: Tokens = None


class _StopDetails(Struct):
    explanation: str | None = None


class _Part(Struct):
    """The start of a content block, a delta to one, or a delta to the message."""

    type: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None
    content: Any = None  # the results of a tool that the provider ran
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    data: str | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Message(Struct):
    """The start of a stream, or a whole reply."""

    model: str | None = None
    usage: _Usage | None = None
    content: list[_Part] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Event(Struct):
    type: str = ""
    index: int = 0
    message: _Message | None = None
    content_block: _Part | None = None
    delta: _Part | None = None
    usage: _Usage | None = None
    error: Any = None


class _OpenBlock(Struct):
    """A content block that is still arriving."""

    start: _Part
    pieces: list[str] = []
    signature: str = ""


class Reader(BaseReader[_Event]):
    event_type = _Event

    def __init__(self, request: Request, model: str, on_delta: Callable[[Delta], None]) -> None:
        super().__init__(request, model, on_delta)
        self._blocks: dict[int, _OpenBlock] = {}
        self._counts: dict[str, int] = {}
        self._stop: str | None = None

    def take(self, event: _Event) -> None:
        match event:
            case _Event(type="content_block_delta", delta=_Part() as delta):
                self._add_delta(event.index, delta)
            case _Event(type="content_block_start", content_block=_Part() as start):
                if event.index in self._blocks:
                    raise damaged("a block began twice")
                self._blocks[event.index] = _OpenBlock(start)
                self._add_delta(event.index, start)
            case _Event(type="message_start", message=_Message() as message):
                self.model = message.model or self.model
                self._count(message.usage)
                self._note_stop(message)
                # Their indices are negative, as blocks that are streamed after them start at 0.
                for index, start in enumerate(message.content or (), -len(message.content or ())):
                    self._blocks[index] = _OpenBlock(start)
                    self._add_delta(index, start)
            case _Event(type="message_delta", delta=_Part() as delta):
                self._note_stop(delta)
                self._count(event.usage)
            case _Event(type="message_stop"):
                self.done = True
            case _ if event.type == "error" or event.error:
                raise self.error(event.error)

    def as_events(self, whole: Json) -> list[Json]:
        if not isinstance(whole.get("content"), list):
            return []
        return [{"type": "message_start", "message": whole}, {"type": "message_stop"}]

    def reply(self) -> Reply:
        if not self.done or not (self._stop or self._blocks):
            raise cut_short()
        if self._stop in ("schema_enforcement_failed", "server_timeout"):
            raise ProviderError("transient", f"The provider gave up on its reply: {self._stop}.")
        blocks = [block for opened in self._blocks.values() if (block := _closed(opened))]
        if self._stop == "model_context_window_exceeded" and not blocks:
            raise self.error(self._stop)
        return self.assemble(blocks, STOPS.get(self._stop or "", "end"))

    def _note_stop(self, part: _Part | _Message) -> None:
        self._stop = part.stop_reason or self._stop
        self.refused |= self._stop == "refusal"
        self.explanation = (part.stop_details and part.stop_details.explanation) or self.explanation

    def _add_delta(self, index: int, part: _Part) -> None:
        if (opened := self._blocks.get(index)) is None:
            raise damaged("a block grew before it began")
        opened.pieces.append(part.text or part.thinking or part.partial_json or "")
        opened.signature += part.signature or ""
        self.progress += bool(part is opened.start or opened.pieces[-1] or part.signature)
        self.note_sources(part.content)
        self.show("text", part.text or "")
        self.show("reasoning", part.thinking or "")

    def _count(self, usage: _Usage | None) -> None:
        counts = msgspec.structs.asdict(usage) if usage else {}
        if used := counts.pop("server_tool_use", None):
            self.receipt.searches = used.web_search_requests or 0
        self._counts |= {name: count for name, count in counts.items() if count}
        read = self._counts.get("cache_read_input_tokens", 0)
        written = self._counts.get("cache_creation_input_tokens", 0)
        prompt = self._counts.get("input_tokens", 0) + read + written
        self.receipt.usage = Usage(prompt, self._counts.get("output_tokens", 0), read, written)


def _closed(opened: _OpenBlock) -> ReplyBlock | None:
    start, text = opened.start, "".join(opened.pieces)
    match start.type:
        case "text" if text:
            return Text(text)
        case "thinking":
            return Reasoning(text, native={"anthropic": {"signature": opened.signature}})
        case "redacted_thinking":
            return Reasoning("", native={"anthropic": {"data": start.data or ""}})
        case "tool_use":  # some gateways give the arguments whole, at the start
            given = json.dumps(start.input, ensure_ascii=False) if start.input else ""
            return Call(start.id or "", start.name or "", text or given)
    return None
