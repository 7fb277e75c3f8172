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
from redea.inference.thinking import ThinkingModel
from redea.session.messages import Call, ToolSpec, valid

_SIGNS_OF_A_CALL = ('"name"', "'name'", '"tool', "<tool", "<function", "<invoke")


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
    stall_seconds: float | None = None,
) -> Model:
    """Return the model, which starts nothing until its first request.

    `cache` is a folder for converted weights. A reply fails after `stall_seconds` without progress.
    """
    model: Model
    if profile.embedded:
        model = LocalModel(profile, transport, keys.environ, cache)
    else:
        model = wire.HttpModel(profile, transport, keys, stall_seconds)
    return ThinkingModel(model)


def with_tools(model: Model, profile: Profile, tools: Sequence[ToolSpec]) -> Model:
    """Wrap a model so that calls of these tools are read from the text of its replies.

    This is a separate step so that one embedded server can answer requests with different tools.
    """
    if not tools:
        return model
    if profile.tool_protocol == "native":
        return _NativeCallsModel(model, profile, tools)
    return TextModel(model, tools, profile.tool_protocol, labelled=profile.examples)


def prints_a_call(reply: Reply, profile: Profile, tools: Sequence[ToolSpec]) -> bool:
    """Whether a model with native tools seems to have written a call as text instead."""
    return profile.tool_protocol == "native" and bool(tools and _printed(reply, tools))


def _printed(reply: Reply, tools: Sequence[ToolSpec]) -> list[Call]:
    """The calls in the text of a reply that has no real one."""
    if any(isinstance(block, Call) for block in reply.blocks):
        return []
    text = reply.text
    if not any(sign in text for sign in _SIGNS_OF_A_CALL):
        return []
    return printed_calls(text, tools, cut=reply.stop == "length")


class _NativeCallsModel:
    """Wraps a model with native tools, and recovers the calls that did not arrive as calls.

    One that the provider refused becomes a malformed call, so that the model is told why. One that
    was written as text is read, if the profile says that the model does that.
    """

    def __init__(self, inner: Model, profile: Profile, tools: Sequence[ToolSpec]) -> None:
        self._inner, self._profile, self._tools = inner, profile, tools

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        try:
            reply = await self._inner.complete(request, on_delta)
        except ProviderError as error:
            if error.failure != "call":
                raise
            call, receipt = _refused_call(error), request.receipt
            return Reply((call,), "end", receipt.usage, self._profile.model, receipt.cost)
        if not self._profile.calls_in_text:
            return reply
        # The text stays, since a provider may have signed it.
        return replace(reply, blocks=(*reply.blocks, *_printed(reply, self._tools)))

    async def close(self) -> None:
        await self._inner.close()


def _refused_call(error: ProviderError) -> Call:
    name, arguments = UNNAMED, error.generation
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        written = json.loads(arguments)
        name, arguments = str(written["name"]), json.dumps(written["arguments"])
    return malformed_call(valid(name), valid(arguments), f"The call was refused. {error}")
