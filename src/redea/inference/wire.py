"""A model behind HTTP, which sends a request to the profile's URL and reads the stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any

from redea.inference.auth.key import Key
from redea.inference.auth.keys import Keys
from redea.inference.codecs import anthropic, chat, responses
from redea.inference.codecs.encoding import BaseEncoder
from redea.inference.codecs.framing import splitter_for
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
from redea.inference.endpoint import locate, reply_url
from redea.inference.failures import classify
from redea.inference.profile import Api, Profile
from redea.inference.settings import SILENCE_TIMEOUT
from redea.session.messages import ToolSpec

ENCODER_VERSION = 1
"""Raise this whenever the same profile and history would encode to other bytes."""

MAX_ERROR_BYTES = 64_000
SHORT_BODY_SECONDS = 10
DRAIN_SECONDS = 0.25


_CODECS: dict[Api, tuple[type[BaseEncoder], type[BaseReader[Any]]]] = {
    "anthropic": (anthropic.Encoder, anthropic.Reader),
    "chat": (chat.Encoder, chat.Reader),
    "responses": (responses.Encoder, responses.Reader),
}


def encoder(profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str) -> Encoder:
    """Return the encoder for the profile's API."""
    encoder_class, _ = _CODECS[profile.api]
    return encoder_class(profile, system, tools, cache_key)


class HttpModel:
    """Implements `Model` for a server that speaks one of the APIs in `codecs`."""

    def __init__(
        self,
        profile: Profile,
        transport: Transport,
        keys: Keys,
        stall_seconds: float | None = None,
    ) -> None:
        """A reply fails once it has made no progress for `stall_seconds` seconds."""
        self._profile, self._transport, self._keys = profile, transport, keys
        self._stall_seconds = stall_seconds

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        key = await self._keys.get(self._profile)
        try:
            return await self._send(request, key, on_delta)
        except ProviderError as error:
            # The key may have expired, so try once with a new one. For a login other than AWS's,
            # 403 means a lack of rights. A request that was billed is never sent again here.
            may_have_expired = error.status != 403 or key.aws or key.variable
            if error.failure != "auth" or not may_have_expired or request.receipt != Receipt():
                raise
            renewed = await self._keys.get(self._profile, refused=key)
            if renewed.secrets == key.secrets:
                raise
        return await self._send(request, renewed, on_delta)

    async def close(self) -> None:
        """The transport is shared, so its owner closes it."""

    async def _send(self, request: Request, key: Key, on_delta: Callable[[Delta], None]) -> Reply:
        profile = self._profile
        location = locate(profile, self._keys.environ, key.location)
        url = reply_url(profile, location)
        headers = key.headers(profile, url, request.body, location.get("region", ""))
        _, reader_class = _CODECS[profile.api]
        reader = reader_class(request, profile.model, on_delta)
        try:
            async with self._transport.request("POST", url, headers, request.body) as response:
                if response.status != 200:
                    raise await self._error_of(response, request, key, url)
                reader.splitter = splitter_for(response.header("content-type"))
                return await self._read(response, reader)
        except ProviderError as error:
            if reader.refused and error.failure != "safety":  # however the stream then ended
                raise ProviderError("safety", describe_refusal(reader.explanation)) from None
            raise self._with_remedy(error, key) from None

    async def _read(self, response: Response, reader: BaseReader[Any]) -> Reply:
        chunks, progress, now = response.chunks(), 0, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(self._stall_seconds) as stall:
                async for chunk in chunks:
                    reader.feed(chunk)
                    if reader.done:
                        break
                    if self._stall_seconds and reader.progress != progress:
                        progress = reader.progress
                        stall.reschedule(now() + self._stall_seconds)
        except TimeoutError:
            with suppress(ProviderError):  # it may be whole, with only the stream's end missing
                return reader.finish()
            wait = f"{SILENCE_TIMEOUT.key} = {self._stall_seconds:g} s"
            raise ProviderError(
                "transient", f"The reply made no progress for too long ({wait})."
            ) from None
        await _drain(chunks)
        return reader.finish()

    async def _error_of(
        self, response: Response, request: Request, key: Key, url: str
    ) -> ProviderError:
        body = await read_body(response, MAX_ERROR_BYTES)
        if response.status == 400 and not body and self._profile.silent_overflow:
            return ProviderError("overflow", "HTTP 400 with no reason, as for a prompt too long.")
        body = key.hidden_in(body[:MAX_ERROR_BYTES].decode(errors="replace")).encode()
        error = classify(response.status, body, response.header, request)
        if response.status == 407:
            remedy = "Check the name and the password in HTTP_PROXY."
            return ProviderError("fatal", f"The proxy refused the request. {remedy}")
        if error.failure == "fatal" and response.status in (301, 302, 307, 308, 404, 405):
            return ProviderError("fatal", f"{error} (Check the model's name and {url}.)")
        if error.failure == "model" and self._profile.route:  # the URL has the region and the id
            error.args = (f"{error} (The request went to {url}.)",)
        return error

    def _with_remedy(self, error: ProviderError, key: Key) -> ProviderError:
        message = f"{self._profile.provider}: {key.hidden_in(str(error))}"
        if error.failure == "auth":
            message += f" ({key.remedy})"
        elif error.failure == "quota" and self._profile.quota_remedy:
            message += f"\n{self._profile.quota_remedy}"
        error.args = (message,)
        return error


async def read_body(response: Response, limit: int) -> bytes:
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
