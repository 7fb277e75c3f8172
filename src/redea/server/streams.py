"""Server-sent events. Each client reads at its own pace, and one that stops reading is dropped."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from redea.errors import RedeaError
from redea.inference.contract import Delta
from redea.server.errors import Refusal
from redea.server.tokens import Token, TokenStore
from redea.service.interactive import InteractiveClient
from redea.session.events import Event
from redea.views.items import items
from redea.views.live import ends_live_text
from redea.views.spectating import for_spectator

Form = Literal["events", "items"]

STALL = 30.0  # seconds for which a client may read nothing before it is dropped
_KEEP_ALIVE = 15.0
_SWEEP_EVERY = 0.5
_MAX_PER_TOKEN = 2000
_CACHED_FRAMES = 512
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),  # for nginx
]
_encode = msgspec.json.Encoder().encode


def frame(value: object, *, name: str = "", seq: int | None = None) -> bytes:
    """One server-sent event."""
    head = (f"id: {seq}\n" if seq is not None else "") + (name and f"event: {name}\n")
    data = _encode(value)
    if not data.isascii():
        # JSON may hold these unescaped, but some clients take them for line breaks.
        for mark in "\x85\u2028\u2029":
            data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return b"%sdata: %s\n\n" % (head.encode(), data)


def seen_by(token: Token, event: Event) -> Event:
    """An event as this token's holder may see it."""
    return event if token.role == "driver" else for_spectator(event)


def _shows(token: Token, visible: Callable[[int], bool], item: Event | Delta) -> bool:
    if isinstance(item, Delta):
        return token.role == "driver" or item.kind in ("text", "status", "output")
    return visible(item.seq)


@dataclass(eq=False)
class _Client:
    token: Token
    ended: asyncio.Event
    sending_since: float | None = None  # set while a write waits for the client to read


class Streams:
    """The open event streams."""

    def __init__(self, client: InteractiveClient, tokens: TokenStore) -> None:
        self._client, self._tokens = client, tokens
        self.clients: set[_Client] = set()
        self.dropped = 0
        self._open: Counter[str] = Counter()
        # All watchers get the same object, so each frame is made once. Holding the object keeps
        # its id from being reused.
        self._frames: dict[tuple[int, str, Form], tuple[object, bytes]] = {}

    def open(
        self,
        token: Token,
        session: str,
        after: int,
        form: Form,
        visible: Callable[[int], bool],
        first: bytes = b": open\n\n",
    ) -> Response:
        """A stream of the `visible` events after this `seq`, and of live text."""
        if self._open[token.id] >= _MAX_PER_TOKEN:
            raise Refusal(429, f"This token has {_MAX_PER_TOKEN:,} streams open. Close some.")
        frames = self._follow(token, self._client.watch(session, after), form, visible, first)
        return _Stream(lambda receive, send: self._serve(token, frames, receive, send))

    async def catch_up(
        self, token: Token, session: str, after: int, visible: Callable[[int], bool]
    ) -> bytes:
        """What a stream of items would send at once, for a client that cannot hold one open."""
        events = [event async for event in self._client.all_events(session, after)]
        news: list[Event | Delta] = [*events, *self._client.live_text(session)]
        return b"".join(self._frame(x, token, "items") for x in news if _shows(token, visible, x))

    async def _follow(
        self,
        token: Token,
        watched: AsyncGenerator[Event | Delta],
        form: Form,
        visible: Callable[[int], bool],
        first: bytes,
    ) -> AsyncIterator[bytes]:
        yield first
        async with contextlib.aclosing(watched):
            async for item in watched:
                if _shows(token, visible, item):
                    yield self._frame(item, token, form)
                if not isinstance(item, Delta) and item.seq % 64 == 0:
                    await asyncio.sleep(0)  # catching up must not keep runs waiting

    def _frame(self, item: Event | Delta, token: Token, form: Form) -> bytes:
        key = id(item), token.role, form
        if known := self._frames.get(key):
            return known[1]
        if isinstance(item, Delta):
            made = frame(item, name="delta")
        elif form == "events":
            made = frame(seen_by(token, item), seq=item.seq)
        else:
            entries = list(items(seen_by(token, item)))
            shown = {"kind": item.kind, "items": entries, "ends_live_text": ends_live_text(item)}
            made = frame(shown, name="items", seq=item.seq)
        if len(self._frames) >= _CACHED_FRAMES:
            self._frames.clear()
        self._frames[key] = item, made
        return made

    async def _serve(
        self, token: Token, frames: AsyncIterator[bytes], receive: Receive, send: Send
    ) -> None:
        client = _Client(token, asyncio.Event())

        async def write(data: bytes, *, more: bool = True) -> None:
            client.sending_since = time.monotonic()
            await send({"type": "http.response.body", "body": data, "more_body": more})
            client.sending_since = None

        async def pump() -> None:
            async with contextlib.aclosing(frames):  # type: ignore[type-var]
                with contextlib.suppress(RedeaError):  # the client is told when it reconnects
                    async for data in frames:
                        await write(data)

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_KEEP_ALIVE)
                if client.sending_since is None:
                    await write(b": alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self.clients.add(client)
        self._open[token.id] += 1
        parts = pump(), listen(), keep_alive(), client.ended.wait()
        tasks = [asyncio.ensure_future(part) for part in parts]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.clients.discard(client)
            self._open[token.id] -= 1
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if client.sending_since is None:
            await write(b"", more=False)

    async def sweep(self) -> None:
        """End the streams of expired or revoked tokens, and of clients that do not read."""
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            try:
                valid = {token.id for token in self._tokens.in_force()} if self.clients else set()
            except RedeaError:
                valid = set()
            for client in self.clients:
                since = client.sending_since
                stalled = since is not None and time.monotonic() - since > STALL
                self.dropped += stalled
                if stalled or client.token.id not in valid:
                    client.ended.set()

    def close(self) -> None:
        for client in self.clients:
            client.ended.set()


class _Stream(Response):
    def __init__(self, serve: Callable[[Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(receive, send)
