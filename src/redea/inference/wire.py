"""A model behind HTTP, which sends a request to the profile's URL and reads the stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from redea.inference.codecs import anthropic, chat, responses
from redea.inference.codecs.encoding import BaseEncoder
from redea.inference.codecs.reading import BaseReader
from redea.inference.contract import (
    Delta,
    Encoder,
    ProviderError,
    Receipt,
    Reply,
    Request,
    Response,
    Transport,
    describe_refusal,
)
from redea.inference.failures import classify
from redea.inference.keys import Key, Keys
from redea.inference.profile import Api, Profile
from redea.inference.settings import SILENCE_TIMEOUT
from redea.session.messages import ToolSpec

ENCODER_VERSION = 1
"""Raise this whenever the same profile and history would encode to other bytes."""

MAX_ERROR_BYTES = 64_000
MAX_LISTING_BYTES = 16_000_000
SHORT_BODY_SECONDS = 10
DRAIN_SECONDS = 0.25


class _Codec(NamedTuple):
    path: str  # follows the base URL
    models: str  # likewise, for the list of models
    encoder: type[BaseEncoder]
    reader: type[BaseReader[Any]]


_CODECS: dict[Api, _Codec] = {
    "anthropic": _Codec(
        anthropic.PATH, "/v1/models?limit=1000", anthropic.Encoder, anthropic.Reader
    ),
    "chat": _Codec(chat.PATH, "/models", chat.Encoder, chat.Reader),
    "responses": _Codec(responses.PATH, "/models", responses.Encoder, responses.Reader),
}


def encoder(profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str) -> Encoder:
    """Return the encoder for the profile's API."""
    return _CODECS[profile.api].encoder(profile, system, tools, cache_key)


def _url(profile: Profile, path: str) -> str:
    base = profile.base_url.rstrip("/")
    return (base.removesuffix("/v1") if path.startswith("/v1/") else base) + path


def _headers(profile: Profile, key: Key) -> dict[str, str]:
    headers = {"content-type": "application/json", **profile.headers}
    for name in (profile.key_header, profile.second_key_header.get(key.variable)):
        if name and key.value:
            headers[name] = f"Bearer {key.value}" if name.lower() == "authorization" else key.value
    return headers


class HttpModel:
    """Implements `Model` for a server that speaks one of the APIs in `codecs`."""

    def __init__(
        self,
        profile: Profile,
        transport: Transport,
        keys: Keys,
        patience: float | None = None,
    ) -> None:
        """A reply fails once it has made no progress for `patience` seconds."""
        self._profile, self._transport, self._keys = profile, transport, keys
        self._codec, self._patience = _CODECS[profile.api], patience
        self._url = _url(profile, self._codec.path)

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        key = await self._keys.get(self._profile)
        try:
            return await self._send(request, key, on_delta)
        except ProviderError as error:
            # A command's key may have expired. A request that was billed is never sent again here.
            if error.failure != "auth" or request.receipt != Receipt():
                raise
            if (renewed := await self._keys.renew(self._profile, key)) == key:
                raise
        return await self._send(request, renewed, on_delta)

    async def close(self) -> None:
        """The transport is shared, so its owner closes it."""

    async def _send(self, request: Request, key: Key, on_delta: Callable[[Delta], None]) -> Reply:
        reader = self._codec.reader(request, self._profile.model, on_delta)
        headers = _headers(self._profile, key)
        try:
            async with self._transport.post(self._url, headers, request.body) as response:
                if response.status != 200:
                    raise await self._error_of(response, request, key)
                return await self._read(response, reader)
        except ProviderError as error:
            if reader.refused and error.failure != "safety":  # however the stream then ended
                raise ProviderError("safety", describe_refusal(reader.explanation)) from None
            raise self._with_remedy(error, key) from None

    async def _read(self, response: Response, reader: BaseReader[Any]) -> Reply:
        chunks, progress, now = response.chunks(), 0, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(self._patience) as stall:
                async for chunk in chunks:
                    reader.feed(chunk)
                    if reader.done:
                        break
                    if self._patience and reader.progress != progress:
                        progress = reader.progress
                        stall.reschedule(now() + self._patience)
        except TimeoutError:
            with suppress(ProviderError):  # it may be whole, with only the stream's end missing
                return reader.finish()
            wait = f"{SILENCE_TIMEOUT.key} = {self._patience:g} s"
            raise ProviderError(
                "transient", f"The reply made no progress for too long ({wait})."
            ) from None
        await _drain(chunks)
        return reader.finish()

    async def _error_of(self, response: Response, request: Request, key: Key) -> ProviderError:
        body = await _body_of(response, MAX_ERROR_BYTES)
        if response.status == 400 and not body and self._profile.silent_overflow:
            return ProviderError("overflow", "HTTP 400 with no reason, as for a prompt too long.")
        body = key.hidden_in(body[:MAX_ERROR_BYTES].decode(errors="replace")).encode()
        error = classify(response.status, body, response.header, request)
        if response.status == 407:
            remedy = "Check the name and the password in HTTP_PROXY."
            return ProviderError("fatal", f"The proxy refused the request. {remedy}")
        if error.failure == "fatal" and response.status in (301, 302, 307, 308, 404, 405):
            return ProviderError("fatal", f"{error} (Check the model's name and {self._url}.)")
        return error

    def _with_remedy(self, error: ProviderError, key: Key) -> ProviderError:
        message = f"{self._profile.provider}: {key.hidden_in(str(error))}"
        if error.failure == "auth" and key.value:
            message += f" (Check the key {'from' if key.is_from_command else 'in'} {key.source}.)"
        elif error.failure == "auth":
            names = " or ".join(self._profile.key_env) or "key_env in a rule"
            message += f" (No key was sent. Set {names}.)"
        error.args = (message,)
        return error


async def reachable_models(profile: Profile, transport: Transport, keys: Keys) -> list[str]:
    """Ask the provider which models the key can reach. There are none if it does not say."""
    url = _url(profile, _CODECS[profile.api].models)
    with suppress(ProviderError, TimeoutError, msgspec.DecodeError, UnicodeError, RecursionError):
        headers = _headers(profile, await keys.get(profile))
        async with (
            asyncio.timeout(SHORT_BODY_SECONDS),
            transport.request("GET", url, headers, b"") as x,
        ):
            listed = msgspec.json.decode(await _body_of(x, MAX_LISTING_BYTES), type=_ModelList)
            return [model.id.removeprefix("models/") for model in listed.data]
    return []


class _ListedModel(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


async def _body_of(response: Response, limit: int) -> bytes:
    """Read a short body, as far as it comes within the limit and in good time."""
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(SHORT_BODY_SECONDS):
            async for chunk in response.chunks():
                body += chunk
                if len(body) > limit:
                    break
    return bytes(body)


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """Read to the end of a complete reply's stream, so that the connection can be used again."""
    with suppress(TimeoutError, ProviderError):
        async with asyncio.timeout(DRAIN_SECONDS):
            async for _ in chunks:
                pass
