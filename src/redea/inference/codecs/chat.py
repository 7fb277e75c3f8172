"""OpenAI's Chat Completions API, and the many servers that imitate it.

Their streams differ in nearly every field, so the reader takes each as optional.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from redea.inference.codecs.encoding import (
    BaseEncoder,
    Picture,
    WireMessage,
    call_arguments,
    call_name,
    sorted_keys,
)
from redea.inference.codecs.reading import BaseReader, Tokens, cut_short
from redea.inference.contract import Delta, ProviderError, Reply, ReplyBlock, Request
from redea.inference.schemas import is_strict
from redea.session.messages import Call, Json, Reasoning, Results, Text, ToolSpec, Usage

# Reasons for finishing, by how they begin.
CUT_OFF = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
REFUSALS = (
    *("content_filter", "refusal", "sensitive", "guardrail"),
    *("safety", "image_safety", "prohibited_content", "blocklist", "spii"),  # Gemini's
)
GAVE_UP = ("error", "network_error", "insufficient_system_resource", "abort", "malformed_function")


class Encoder(BaseEncoder):
    id_length = 40

    def system(self, text: str, head: Json) -> Json:
        return {"role": self.profile.system_role, "content": self._content(text, ())}

    def tool(self, tool: ToolSpec, schema: Json) -> Json:
        function = {"name": tool.name, "description": tool.description, "parameters": schema}
        return {"type": "function", "function": function}

    def user(self, text: str, pictures: Sequence[Picture]) -> Json:
        return {"role": "user", "content": self._content(text, pictures)}

    def assistant(self, blocks: Sequence[ReplyBlock]) -> Iterable[Json]:
        text = "\n\n".join(block.text for block in blocks if isinstance(block, Text))
        message: Json = {"role": "assistant", "content": text}
        if self.profile.reasoning_field:
            message[self.profile.reasoning_field] = ""
        for block in blocks:
            if isinstance(block, Reasoning):
                message |= self._reasoning(block, text)
        if calls := [block for block in blocks if isinstance(block, Call)]:
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._call(call, call is calls[0]) for call in calls]
        yield message

    def results(self, message: Results) -> Iterable[WireMessage]:
        shown = []  # a tool's message may hold only text, so pictures follow them all
        for result in message.results:
            text, pictures = self.output(result)
            call_id = self.call_id(result.call)
            answer = {"role": "tool", "tool_call_id": call_id, "content": self._content(text, ())}
            yield WireMessage("tool", answer, message.seq)
            if pictures:
                caption = f"From the result of tool call {call_id}:"
                shown.append(WireMessage("user", self.user(caption, pictures), message.seq))
        yield from shown

    def force_tool(self, tool: str) -> Json:
        return {"tool_choice": {"type": "function", "function": {"name": tool}}}

    def answer_format(self, schema: Json) -> Json:
        form: Json = {"name": "answer", "schema": schema}
        if self.profile.answer_schemas == "strict_flag":
            if schema.get("type") != "object":  # refused even when not strict
                return {}
            form["strict"] = is_strict(schema)
        return {"response_format": {"type": "json_schema", "json_schema": form}}

    def _content(self, text: str, pictures: Sequence[Picture]) -> str | list[Json]:
        """Return a message's content, as a string if possible: some servers take nothing else."""
        if not pictures and not self.profile.cache_marks:
            return text
        images = [{"type": "image_url", "image_url": {"url": p.url}} for p in pictures]
        return [*images, {"type": "text", "text": text}]

    def _reasoning(self, block: Reasoning, text: str) -> Json:
        """Return the fields that send reasoning back in the form in which it arrived."""
        native = self.native(block)
        if self.profile.replay_reasoning == "think_tags" or native.get("inline"):
            return {"content": f"<think>\n{block.text}\n</think>\n\n{text}"}
        if details := native.get("details"):
            return sorted_keys({"reasoning_details": details})
        if native.get("field") == "content":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": block.text}]}
            thought |= {"signature": native["signature"]} if "signature" in native else {}
            return {"content": [thought, {"type": "text", "text": text}] if text else [thought]}
        return {native["field"]: block.text} if "field" in native else {}

    def _call(self, call: Call, first: bool) -> Json:
        function = {"name": call_name(call), "arguments": call_arguments(call)}
        # Gemini wants a signature on a reply's first call, even if another model made that call.
        signature = sorted_keys(self.native(call) or (self.profile.unsigned_call if first else {}))
        return {"id": self.call_id(call.id), "type": "function", "function": function} | signature


class _Cached(Struct):
    cached_tokens: Tokens = None
    cache_write_tokens: Tokens = None


_Dollars = Annotated[float, Meta(ge=0)]


class _CostDetails(Struct):
    upstream_inference_cost: _Dollars | None = None


class _Usage(Struct):
    prompt_tokens: Tokens = None
    completion_tokens: Tokens = None
    total_tokens: Tokens = None
    prompt_tokens_details: _Cached | None = None
    prompt_cache_hit_tokens: Tokens = None
    cached_tokens: Tokens = None
    num_cached_tokens: Tokens = None
    cost: _Dollars | Json | None = None
    is_byok: bool | None = None  # a router used the user's own key, and `cost` is only its fee
    cost_details: _CostDetails | None = None


class _Extras(Struct):
    usage: _Usage | None = None
    error: Any = None


class _Function(Struct):
    name: str | None = None
    arguments: str | Json | None = None


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Piece(Struct):
    text: str | None = None
    thinking: "str | list[_Piece] | None" = None
    signature: str | None = None


class _Delta(Struct):
    content: str | list[_Piece] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_Fragment] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    message: _Delta | None = None  # of a whole reply
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # as a router's own provider gave it
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Struct):
    model: str | None = None
    choices: list[_Choice] | None = None
    feedback: Json | None = msgspec.field(default=None, name="promptFeedback")
    x_groq: _Extras | None = None
    prompt_progress: Any = None  # llama.cpp's, while it reads the prompt
    usage: _Usage | None = None
    error: Any = None


class _OpenCall(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []
    native: Json | None = None


class Reader(BaseReader[_Chunk]):
    event_type = _Chunk

    def __init__(self, request: Request, model: str, on_delta: Callable[[Delta], None]) -> None:
        super().__init__(request, model, on_delta)
        self._text: list[str] = []
        self._thought: list[str] = []
        self._native: Json = {}  # how the reasoning arrived, and so how it must go back
        self._calls: list[_OpenCall] = []
        self._by_index: dict[int | None, _OpenCall] = {}
        self._finish = ""
        self._whole: _Delta | None = None

    def take(self, event: _Chunk) -> None:
        choice, extras = event.choices[0] if event.choices else _Choice(), event.x_groq or _Extras()
        if usage := event.usage or choice.usage or extras.usage:
            self.receipt.usage, self.receipt.cost = _counted(usage), _cost(usage)
        reasons = (x.lower() for x in (choice.finish_reason, choice.native_finish_reason) if x)
        self.refused |= any(reason.startswith(REFUSALS) for reason in reasons)
        self.refused |= bool(event.feedback and event.feedback.get("blockReason"))
        if error := event.error or choice.error or extras.error:
            raise self.error(error)
        self.model = event.model or self.model
        self.progress += bool(event.prompt_progress)
        self._finish = (choice.finish_reason or self._finish).lower()
        self._whole = choice.message or self._whole
        if choice.delta:
            self._add_delta(choice.delta)

    def as_events(self, whole: Json) -> list[Json]:
        return [whole] if whole.get("choices") or whole.get("promptFeedback") else []

    def reply(self) -> Reply:
        # Some servers repeat the deltas in a `message`, and others send nothing else.
        if self._whole and not self._blocks():
            for index, call in enumerate(self._whole.tool_calls or ()):
                call.index = index
            self._add_delta(self._whole)
        blocks = self._blocks()
        # Some servers give no reason and others no [DONE], but one of them ends every reply.
        if not self._finish and not (self.done and blocks):
            raise cut_short()
        if self._finish.startswith(GAVE_UP):
            raise ProviderError("transient", f"The provider gave up: {self._finish[:80]!a}.")
        if self._finish == "model_context_window_exceeded" and not blocks:
            raise self.error(self._finish)
        return self.assemble(blocks, "length" if self._finish.startswith(CUT_OFF) else "end")

    def _add_delta(self, delta: _Delta) -> None:
        if delta.reasoning_content:
            self._think("reasoning_content", delta.reasoning_content)
        elif delta.reasoning:
            self._think("reasoning", delta.reasoning)
        for detail in delta.reasoning_details or ():
            _add_detail(self._native.setdefault("details", []), detail)
            self.progress += 1
        content = delta.content
        for piece in content if isinstance(content, list) else [_Piece(content)]:
            inner = piece.thinking if isinstance(piece.thinking, list) else [_Piece(piece.thinking)]
            self._think("content", "".join(part.text or "" for part in inner))
            if piece.signature:
                self._native |= {"field": "content", "signature": piece.signature}
            self._say(piece.text)
        self._say(delta.refusal)
        self.refused |= bool(delta.refusal)
        for fragment in delta.tool_calls or ():
            self._add_call_fragment(fragment)

    def _say(self, text: str | None) -> None:
        if text:
            self._text.append(text)
            self.show("text", text)

    def _think(self, field: str, text: str) -> None:
        if text:
            self._native["field"] = field
            self._thought.append(text)
            self.show("reasoning", text)

    def _add_call_fragment(self, fragment: _Fragment) -> None:
        function = fragment.function or _Function()
        arguments = function.arguments or ""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = self._by_index.get(fragment.index)
        if call is None or (function.name and _begins_another(call, fragment.id, arguments)):
            # A later fragment without an index continues the latest call.
            call = self._by_index[fragment.index] = self._by_index[None] = _OpenCall()
            self._calls.append(call)
        call.id = call.id or fragment.id or ""
        call.name = call.name or function.name or ""
        call.arguments.append(arguments)
        self.progress += bool(arguments or function.name)
        if fragment.extra_content:
            call.native = {"chat": {"extra_content": fragment.extra_content}}

    def _blocks(self) -> list[ReplyBlock]:
        blocks: list[ReplyBlock] = []
        if self._native:
            blocks.append(Reasoning("".join(self._thought), native={"chat": self._native}))
        if self._text:
            blocks.append(Text("".join(self._text)))
        for call in self._calls:
            if (arguments := "".join(call.arguments)) or call.name:
                blocks.append(Call(call.id, call.name, arguments, native=call.native))
        return blocks


def _begins_another(call: _OpenCall, call_id: str | None, arguments: str) -> bool:
    """Return whether a named fragment starts a new call, and does not continue this one.

    Some servers give every call the same index, or none, and perhaps the same id too.
    """
    if not call.name:
        return False
    if call_id and call.id and call_id != call.id:
        return True
    if not arguments.startswith("{"):
        return False
    try:
        return isinstance(json.loads("".join(call.arguments)), dict)
    except ValueError:
        return False


def _add_detail(details: list[Json], detail: Json) -> None:
    """Add a reasoning detail. OpenRouter streams one signed block as many, but wants one back."""
    last = details[-1] if details else {}
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")))
    same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
    if not field or not same or last.get("signature"):
        details.append(dict(detail))
        return
    text = f"{last.get(field) or ''}{detail.get(field) or ''}"
    last |= {key: value for key, value in detail.items() if value} | {field: text}


def _counted(usage: _Usage) -> Usage:
    details = usage.prompt_tokens_details or _Cached()
    prompt = usage.prompt_tokens or 0
    # Some servers leave reasoning out of the completion's count, but not out of the total.
    output = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt)
    others = usage.prompt_cache_hit_tokens or usage.cached_tokens or usage.num_cached_tokens
    read = details.cached_tokens or others or 0
    return Usage(prompt, output, read, details.cache_write_tokens or 0)


def _cost(usage: _Usage) -> float | None:
    """Return all that the request cost, or None if that is not reported."""
    if not isinstance(usage.cost, float):
        return None
    if not usage.is_byok:
        return usage.cost
    upstream = usage.cost_details and usage.cost_details.upstream_inference_cost
    return usage.cost + upstream if upstream else None
