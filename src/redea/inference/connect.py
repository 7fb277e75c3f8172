"""Compose the encoder and the model that a profile calls for.

The text and local packages are imported only when needed, to keep the usual launch quick.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from redea.inference import wire
from redea.inference.contract import Delta, Encoder, Model, Reply, Request, Transport
from redea.inference.profile import Profile
from redea.inference.thinking import ThinkingModel
from redea.session.messages import Call, ToolSpec

_SIGNS_OF_A_CALL = ('"name"', "'name'", '"tool', "<tool", "<function", "<invoke")


def check_model(profile: Profile, environ: Mapping[str, str]) -> None:
    """Raise UsageError for a missing key or a wrong local name, before anything starts."""
    wire.require_key(profile, environ)
    if profile.embedded:
        from redea.inference.local.source import parse

        parse(profile.model)


def open_encoder(
    profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str
) -> Encoder:
    if profile.tool_protocol == "native" or not tools:
        return wire.encoder(profile, system, tools, cache_key)
    from redea.inference.text.encoder import TextEncoder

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
        from redea.inference.local.model import LocalModel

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
    from redea.inference.text.model import TextModel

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
        from redea.inference.text.printed import printed_calls

        # The text stays, since a provider may have signed it.
        calls = printed_calls(text, self._tools, cut=reply.stop == "length")
        return replace(reply, blocks=(*reply.blocks, *calls))

    async def close(self) -> None:
        await self._inner.close()
