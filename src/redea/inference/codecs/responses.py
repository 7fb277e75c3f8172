"""OpenAI's Responses API, with nothing stored on the server."""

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
    sorted_keys,
)
from redea.inference.codecs.reading import BaseReader, Tokens, cut_short
from redea.inference.contract import Delta, Reply, ReplyBlock, Request
from redea.inference.schemas import is_strict
from redea.session.messages import Call, Json, Reasoning, Results, Text, ToolSpec, Usage

UNFINISHED = ("incomplete", "failed", "cancelled", "queued", "in_progress")
PROGRESS = (".added", ".done")  # suffixes of the events that begin or finish a part of the reply


class Encoder(BaseEncoder):
    list_field = "input"

    def defaults(self) -> Json:
        return {"store": False}

    def system(self, text: str, head: Json) -> Json:
        # Not `instructions`, which newer models place after the input, where it is never cached.
        return {"role": self.profile.system_role, "content": text}

    def tool(self, tool: ToolSpec, schema: Json) -> Json:
        function = {"type": "function", "name": tool.name, "description": tool.description}
        return {**function, "parameters": schema, "strict": False}

    def grouped(self, tools: list[Json]) -> list[Json]:
        if not (name := self.profile.tool_namespace):
            return tools
        return [{"type": "namespace", "name": name, "description": "Your tools.", "tools": tools}]

    def user(self, text: str, pictures: Sequence[Picture]) -> Json:
        return {"role": "user", "content": _content(text, pictures)}

    def replays(self, block: ReplyBlock) -> bool:
        # Reasoning is refused without the item that followed it, even if that one was blank.
        blank_item = isinstance(block, Text) and "id" in self.native(block)
        return blank_item or super().replays(block)

    def assistant(self, blocks: Sequence[ReplyBlock]) -> Iterable[Json]:
        # An item's id ties it to the reasoning before it, so without that the id must go too.
        tied = any(isinstance(block, Reasoning) for block in blocks)
        for block in blocks:
            native = sorted_keys(self.native(block))
            match block:
                case Reasoning():
                    yield native
                case Text() if tied and "id" in native:
                    part = {"type": "output_text", "text": block.text, "annotations": []}
                    message = {"type": "message", "role": "assistant", "status": "completed"}
                    yield {**message, **native, "content": [part]}
                case Text():
                    phase = {"phase": native["phase"]} if "phase" in native else {}
                    yield {"role": "assistant", "content": block.text, **phase}
                case Call():
                    yield self._call(block) | (native if tied else {})

    def results(self, message: Results) -> Iterable[WireMessage]:
        for result in message.results:
            text, pictures = self.output(result)
            item = {"type": "function_call_output", "call_id": self.call_id(result.call)}
            output = _content(text, pictures) if pictures else text
            yield WireMessage("tool", {**item, "output": output}, message.seq)

    def force_tool(self, tool: str) -> Json:
        return {"tool_choice": {"type": "function", "name": tool}}

    def answer_format(self, schema: Json) -> Json:
        if schema.get("type") != "object":  # refused even when not strict
            return {}
        strict = self.profile.answer_schemas == "strict_flag" and is_strict(schema)
        form = {"type": "json_schema", "name": "answer", "schema": schema, "strict": strict}
        return {"text": {"format": form}}

    def _call(self, call: Call) -> Json:
        item = {"type": "function_call", "call_id": self.call_id(call.id)}
        if self.profile.tool_namespace:
            item["namespace"] = self.profile.tool_namespace
        return {**item, "name": call_name(call), "arguments": call_arguments(call)}


def _content(text: str, pictures: Sequence[Picture]) -> list[Json]:
    images = [{"type": "input_image", "image_url": p.url, "detail": "auto"} for p in pictures]
    return [{"type": "input_text", "text": text}, *images]


class _Cached(Struct):
    cached_tokens: Tokens = None
    cache_write_tokens: Tokens = None


class _Usage(Struct):
    input_tokens: Tokens = None
    output_tokens: Tokens = None
    input_tokens_details: _Cached | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    model: str | None = None
    output: list[Json] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    item: Json | None = None
    response: _Response | None = None
    summary_index: int | None = None
    error: Any = None
    code: Any = None
    message: Any = None
    param: Any = None


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class _Item(Struct):
    type: str = ""
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    action: Any = None  # of a tool that the provider ran
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class Reader(BaseReader[_Event]):
    """Builds the reply from finished items, which are sent back whole. Deltas are only shown."""

    event_type = _Event

    def __init__(self, request: Request, model: str, on_delta: Callable[[Delta], None]) -> None:
        super().__init__(request, model, on_delta)
        self._items: list[Json] = []
        self._reply: Reply | None = None

    def take(self, event: _Event) -> None:
        if event.response and event.response.usage:
            self.receipt.usage = _counted(event.response.usage)
        self.refused |= event.type.startswith("response.refusal.")
        self.progress += bool(event.delta or event.type.endswith(PROGRESS))
        match event.type.removeprefix("response."), event:
            case "output_text.delta" | "refusal.delta", _Event(delta=str(text)):
                self.show("text", text)
            case "reasoning_summary_text.delta" | "reasoning_text.delta", _Event(delta=str(text)):
                self.show("reasoning", text)
            case "reasoning_summary_part.added", _ if event.summary_index:
                self.show("reasoning", "\n\n")
            case "output_item.done", _Event(item=dict(item)):
                self._items.append(item)
            case "completed" | "incomplete" as ending, _Event(response=_Response() as response):
                self._reply = self._finished(response, complete=ending == "completed")
                self.done = True
            case "failed", _:
                raise self.error(event.response and event.response.error)
            case kind, _ if kind == "error" or event.error:
                flat = {"code": event.code, "message": event.message, "param": event.param}
                raise self.error(event.error or flat)

    def as_events(self, whole: Json) -> list[Json]:
        if not isinstance(whole.get("output"), list):
            return []
        status = whole.get("status")
        ending = status if status in UNFINISHED else "completed"  # which has several spellings
        return [{"type": f"response.{ending}", "response": whole}]

    def reply(self) -> Reply:
        if self._reply is None:
            raise cut_short()
        return self._reply

    def _finished(self, response: _Response, complete: bool) -> Reply:
        self.model = response.model or self.model
        if response.error:
            raise self.error(response.error)
        # The final list is the fuller one where it is given: Azure encrypts reasoning only there.
        final = response.output or []
        raw = final if len(final) >= len(self._items) else self._items
        if len(final) == len(self._items):
            raw = [a | _present(b) for a, b in zip(final, self._items, strict=True)]
        items = msgspec.convert(raw, list[_Item])
        blocks = [block for pair in zip(items, raw, strict=True) if (block := _block(*pair))]
        self.receipt.searches = sum(map(_is_search, items))
        for part in (part for item in items for part in item.content or ()):
            self.note_sources(part.annotations)
        reason = response.incomplete_details and response.incomplete_details.reason
        refused = any(part.refusal for item in items for part in item.content or ())
        self.refused |= refused or reason == "content_filter"
        return self.assemble(blocks, "end" if complete else "length")


def _is_search(item: _Item) -> bool:
    """Whether an item is a search that is charged for, as opening one of its results is not."""
    action = item.action.get("type") if isinstance(item.action, dict) else "search"
    return item.type == "web_search_call" and action == "search"


def _counted(usage: _Usage) -> Usage:
    cache = usage.input_tokens_details or _Cached()
    cached = cache.cached_tokens or 0, cache.cache_write_tokens or 0
    return Usage(usage.input_tokens or 0, usage.output_tokens or 0, *cached)


def _present(item: Json) -> Json:
    return {key: value for key, value in item.items() if value is not None}


def _kept(raw: Json, *keys: str) -> Json | None:
    """Return a block's `native` data: the fields of its item that must be sent back with it."""
    kept = {key: raw[key] for key in keys if raw.get(key)}
    return {"responses": kept} if kept else None


def _block(item: _Item, raw: Json) -> ReplyBlock | None:
    match item.type:
        case "message":
            text = "".join(part.text or part.refusal or "" for part in item.content or ())
            return Text(text, native=_kept(raw, "id", "status", "phase"))
        case "function_call":
            keys = ["id"] if str(raw.get("id")).startswith("fc") else []
            native = _kept(raw, *keys, "status", "namespace")
            given = item.arguments or ""  # some gateways give an object
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return Call(item.call_id or "", item.name or "", text, native=native)
        case "reasoning":
            text = "\n\n".join(part.text or "" for part in item.summary or item.content or ())
            # With only an id it cannot be sent back, since the server stores nothing.
            whole = item.encrypted_content or item.content
            return Reasoning(text, native={"responses": _present(raw)} if whole else None)
    return None
