"""Builds the encoder and the model that a profile calls for.

A model is a stack of wrappers. At the bottom is an HTTP or an embedded model, `ThinkingModel` goes
around that, and `with_tools` adds the reading of tool calls.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from redea.inference import wire
from redea.inference.auth.keys import Keys
from redea.inference.contract import Delta, Encoder, Model, ProviderError, Reply, Request, Transport
from redea.inference.local.model import LocalModel
from redea.inference.local.source import parse
from redea.inference.profile import Profile
from redea.inference.text.encoder import TextEncoder
from redea.inference.text.parser import TextModel, printed_calls
from redea.inference.text.syntax import UNNAMED, malformed_call
from redea.session.messages import Call, Reasoning, Text, ToolSpec, valid

_SIGNS_OF_A_CALL = ('"name"', "'name'", '"tool', "<tool", "<function", "<invoke")

_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"


def check_model(profile: Profile, keys: Keys) -> None:
    """Raise UsageError for a missing key or a wrong local name, before anything starts."""
    keys.check(profile)
    if profile.embedded:
        parse(profile.model)


def open_encoder(
    profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str
) -> Encoder:
    """Return an encoder for one epoch, with tools in the provider's format or as text."""
    if profile.tool_protocol == "native" or not tools:
        return wire.encoder(profile, system, tools, cache_key)
    return TextEncoder(profile, system, tools, cache_key)


def open_model(
    profile: Profile,
    transport: Transport,
    keys: Keys,
    cache: Path,
    patience: float | None = None,
) -> Model:
    """Return the model, which starts nothing until its first request.

    `cache` is a folder for converted weights. `patience` is how long a server may stall.
    """
    model: Model
    if profile.embedded:
        model = LocalModel(profile, transport, keys.environ, cache)
    else:
        model = wire.HttpModel(profile, transport, keys, patience)
    return ThinkingModel(model)


def with_tools(model: Model, profile: Profile, tools: Sequence[ToolSpec]) -> Model:
    """Wrap a model so that calls of these tools are read from the text of its replies.

    This is a separate step so that one embedded server can answer requests with different tools.
    """
    if not tools:
        return model
    if profile.tool_protocol == "native":
        model = _CheckedCallsModel(model, profile.model)
        return _CallsInTextModel(model, tools) if profile.calls_in_text else model
    return TextModel(model, tools, profile.tool_protocol, labelled=profile.examples)


def prints_a_call(reply: Reply, profile: Profile, tools: Sequence[ToolSpec]) -> bool:
    """Whether a model whose text is never run seems to have meant some of it as a call."""
    return profile.tool_protocol == "native" and bool(tools and _printed(reply, tools))


def _printed(reply: Reply, tools: Sequence[ToolSpec]) -> list[Call]:
    """The calls in the text of a reply that has no real one."""
    if any(isinstance(block, Call) for block in reply.blocks):
        return []
    text = reply.text
    if not any(sign in text for sign in _SIGNS_OF_A_CALL):
        return []
    return printed_calls(text, tools, cut=reply.stop == "length")


class _CheckedCallsModel:
    """Turns a call that the provider itself refused into a malformed one, so the model is told."""

    def __init__(self, inner: Model, name: str) -> None:
        self._inner, self._name = inner, name

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        try:
            return await self._inner.complete(request, on_delta)
        except ProviderError as error:
            if error.failure != "call":
                raise
            name, arguments = UNNAMED, error.generation
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                written = json.loads(arguments)
                name, arguments = str(written["name"]), json.dumps(written["arguments"])
            call = malformed_call(valid(name), valid(arguments), f"The call was refused. {error}")
            return Reply((call,), "end", request.receipt.usage, self._name, request.receipt.cost)

    async def close(self) -> None:
        await self._inner.close()


class _CallsInTextModel:
    """Wraps a model that has native tools, but is known to print some of its calls as text."""

    def __init__(self, inner: Model, tools: Sequence[ToolSpec]) -> None:
        self._inner, self._tools = inner, tools

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        reply = await self._inner.complete(request, on_delta)
        # The text stays, since a provider may have signed it.
        return replace(reply, blocks=(*reply.blocks, *_printed(reply, self._tools)))

    async def close(self) -> None:
        await self._inner.close()


class ThinkingModel:
    """Turns a <think> block at the start of a reply's text into reasoning.

    Some servers leave it in the text, where it would be taken for the answer, or for calls to run.
    """

    def __init__(self, inner: Model) -> None:
        self._inner = inner

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        stream = _ThinkingStream(on_delta)
        reply = await self._inner.complete(request, stream.feed)
        stream.flush()
        for at, block in enumerate(reply.blocks):
            if isinstance(block, Text) and block.text.strip():
                if not block.text.lstrip().startswith(_THINK_OPEN):
                    break
                blocks = (*reply.blocks[:at], *_split_thinking(block), *reply.blocks[at + 1 :])
                return replace(reply, blocks=blocks)
        return reply

    async def close(self) -> None:
        await self._inner.close()


def _split_thinking(block: Text) -> list[Text | Reasoning | Call]:
    """Split text into reasoning and answer. If the tag is never closed, all is reasoning."""
    inside, _, answer = block.text.lstrip().removeprefix(_THINK_OPEN).partition(_THINK_CLOSE)
    thought = Reasoning(inside.strip(), native={"chat": {"inline": True}})
    return [thought, replace(block, text=answer.lstrip())] if answer.strip() else [thought]


class _ThinkingStream:
    """Does the same to deltas as they arrive, holding back only what may be part of a tag.

    `_state` is the method that takes the next text.
    """

    def __init__(self, on_delta: Callable[[Delta], None]) -> None:
        self._on_delta = on_delta
        self._held = ""
        self._state = self._at_start

    def feed(self, delta: Delta) -> None:
        if delta.kind == "text":
            self._state(delta.text)
        else:
            self._on_delta(delta)

    def flush(self) -> None:
        if self._held:
            self._on_delta(
                Delta("reasoning" if self._state == self._in_thinking else "text", self._held)
            )

    def _at_start(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if text.lstrip().startswith(_THINK_OPEN):
            self._state = self._in_thinking
            self._in_thinking(text.lstrip().removeprefix(_THINK_OPEN))
        elif _THINK_OPEN.startswith(text.lstrip()):
            self._held = text
        else:
            self._state = self._in_answer
            self._in_answer(text)

    def _in_thinking(self, text: str) -> None:
        thought, closed, answer = (self._held + text).partition(_THINK_CLOSE)
        part = next(
            (n for n in range(1, len(_THINK_CLOSE)) if thought.endswith(_THINK_CLOSE[:n])), 0
        )
        end = len(thought) - (0 if closed else part)
        self._held = thought[end:]
        if end:
            self._on_delta(Delta("reasoning", thought[:end]))
        if closed:
            self._state = self._after_thinking
            self._after_thinking(answer)

    def _after_thinking(self, text: str) -> None:
        if text.strip():
            self._state = self._in_answer
            self._in_answer(text.lstrip())

    def _in_answer(self, text: str) -> None:
        self._on_delta(Delta("text", text))
