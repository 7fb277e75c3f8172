"""Compose the encoder and the model that a profile calls for.

The text and local packages are imported only when needed, to keep the usual launch quick.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from redea.inference import wire
from redea.inference.contract import Delta, Encoder, Model, Reply, Request, Transport
from redea.inference.local.model import LocalModel
from redea.inference.local.source import parse
from redea.inference.profile import Profile
from redea.inference.text.encoder import TextEncoder
from redea.inference.text.model import TextModel, printed_calls
from redea.session.messages import Call, Reasoning, Text, ToolSpec

_SIGNS_OF_A_CALL = ('"name"', "'name'", '"tool', "<tool", "<function", "<invoke")

OPEN, CLOSE = "<think>", "</think>"


def check_model(profile: Profile, environ: Mapping[str, str]) -> None:
    """Raise UsageError for a missing key or a wrong local name, before anything starts."""
    wire.require_key(profile, environ)
    if profile.embedded:
        parse(profile.model)


def open_encoder(
    profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str
) -> Encoder:
    if profile.tool_protocol == "native" or not tools:
        return wire.encoder(profile, system, tools, cache_key)
    return TextEncoder(profile, system, tools, cache_key)


def open_model(
    profile: Profile,
    transport: Transport,
    environ: Mapping[str, str],
    cache: Path,
) -> Model:
    """Nothing starts until the first `complete`. `cache` is a folder for converted models."""
    model: Model
    if profile.embedded:
        model = LocalModel(profile, transport, environ, cache)
    else:
        model = wire.HttpModel(profile, transport, environ)
    return ThinkingModel(model)


def with_tools(model: Model, profile: Profile, tools: Sequence[ToolSpec]) -> Model:
    """One server can so answer requests with different tools, or with none."""
    if not tools:
        return model
    if profile.tool_protocol == "native":
        return _NativeModel(model, tools)
    return TextModel(model, tools, labelled=profile.examples)


class _NativeModel:
    """Sees to it that a call printed as text is not taken for the answer."""

    def __init__(self, inner: Model, tools: Sequence[ToolSpec]) -> None:
        self._inner, self._tools = inner, tools

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        reply = await self._inner.complete(request, on_delta)
        if any(isinstance(block, Call) for block in reply.blocks):
            return reply
        text = reply.text
        if not any(sign in text for sign in _SIGNS_OF_A_CALL):
            return reply
        # The text stays, since a provider may have signed it.
        calls = printed_calls(text, self._tools, cut=reply.stop == "length")
        return replace(reply, blocks=(*reply.blocks, *calls))

    async def close(self) -> None:
        await self._inner.close()


class ThinkingModel:
    """What a model only thought is neither its answer nor a call to run."""

    def __init__(self, inner: Model) -> None:
        self._inner = inner

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        stream = _Stream(on_delta)
        reply = await self._inner.complete(request, stream.feed)
        stream.flush()
        for at, block in enumerate(reply.blocks):
            if isinstance(block, Text) and block.text.strip():
                if not block.text.lstrip().startswith(OPEN):
                    break
                blocks = (*reply.blocks[:at], *_split(block), *reply.blocks[at + 1 :])
                return replace(reply, blocks=blocks)
        return reply

    async def close(self) -> None:
        await self._inner.close()


def _split(block: Text) -> list[Text | Reasoning | Call]:
    """A block that is never closed is thought to its end."""
    inside, _, said = block.text.lstrip().removeprefix(OPEN).partition(CLOSE)
    thought = Reasoning(inside.strip(), native={"chat": {"inline": True}})
    return [thought, replace(block, text=said.lstrip())] if said.strip() else [thought]


class _Stream:
    """Holds back only what may yet turn out to be a tag."""

    def __init__(self, on_delta: Callable[[Delta], None]) -> None:
        self._on_delta = on_delta
        self._held = ""
        self._take = self._begin

    def feed(self, delta: Delta) -> None:
        if delta.kind == "text":
            self._take(delta.text)
        else:
            self._on_delta(delta)

    def flush(self) -> None:
        if self._held:
            self._on_delta(Delta("reasoning" if self._take == self._think else "text", self._held))

    def _begin(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if text.lstrip().startswith(OPEN):
            self._take = self._think
            self._think(text.lstrip().removeprefix(OPEN))
        elif OPEN.startswith(text.lstrip()):
            self._held = text
        else:
            self._take = self._say
            self._say(text)

    def _think(self, text: str) -> None:
        thought, closed, said = (self._held + text).partition(CLOSE)
        part = next((n for n in range(1, len(CLOSE)) if thought.endswith(CLOSE[:n])), 0)
        end = len(thought) - (0 if closed else part)
        self._held = thought[end:]
        if end:
            self._on_delta(Delta("reasoning", thought[:end]))
        if closed:
            self._take = self._pause
            self._pause(said)

    def _pause(self, text: str) -> None:
        if text.strip():
            self._take = self._say
            self._say(text.lstrip())

    def _say(self, text: str) -> None:
        self._on_delta(Delta("text", text))
