"""Turns a session's live text and stored replies into text that a handler can forward.

Live text alone will not do: a watcher may come late, fall behind or be in another process, and a
reply may be cut and asked for again. So live text is corrected against the stored reply.
"""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from typing import Literal, Self, overload

from redea.api.events import AssistantMessage, Delta, Event, public_event
from redea.api.results import Result
from redea.inference import contract
from redea.session import events as e

_BREAK = "\n\n"


class Retry(str):
    """Takes back the end of the text so far, since that reply was cut and its retry differs.

    As a string it is a paragraph break, for a handler that cannot take anything back.
    """

    discard: str  # the text to remove

    def __new__(cls, discard: str) -> Self:
        made = super().__new__(cls, _BREAK)
        made.discard = discard
        return made


class Stream:
    """One turn. Iterating over it gives its text, from the start each time.

    The turn goes on whether or not anyone reads it.
    """

    def __init__(
        self,
        session: str,
        events: Callable[[bool], AsyncGenerator[Event | Delta]],
        wait: Callable[[], Awaitable[Result]],
    ) -> None:
        self.session, self._events, self._wait = session, events, wait

    async def __aiter__(self) -> AsyncIterator[str]:
        has_text, gap = False, ""
        async with contextlib.aclosing(self._events(True)) as items:
            async for item in items:
                if isinstance(item, AssistantMessage):
                    # A reply that has reached the output limit goes on in mid-sentence.
                    if has_text and (item.calls or getattr(item, "stop", "") != "length"):
                        gap = _BREAK
                    has_text = False
                elif isinstance(item, Delta) and item.kind == "retry":
                    has_text = False
                    yield Retry(item.text)
                elif isinstance(item, Delta) and item.kind == "text":
                    yield gap + item.text
                    has_text, gap = True, ""

    @overload
    def events(self, *, deltas: Literal[False] = False) -> AsyncIterator[Event]: ...
    @overload
    def events(self, *, deltas: bool) -> AsyncIterator[Event | Delta]: ...
    def events(self, *, deltas: bool = False) -> AsyncIterator[Event | Delta]:
        """The turn's events, from its message on."""
        return self._events(deltas)

    async def wait(self) -> Result:
        """How the turn ends."""
        return await self._wait()


async def public_items(
    items: AsyncGenerator[e.Event | contract.Delta], after: int, deltas: bool
) -> AsyncGenerator[Event | Delta]:
    """The public form of what a watcher gets after this `seq`."""
    text = _ReplyText(after)
    async with contextlib.aclosing(items):
        async for item in items:
            for delta in text.deltas_for(item) if deltas else ():
                yield delta
            if not isinstance(item, contract.Delta):
                yield public_event(item)


class _ReplyText:
    """Passes on each character of a reply once, and takes back what turns out not to be in it."""

    def __init__(self, after: int) -> None:
        self._seq = after  # of the latest event
        self._settled = 0  # the `seq` of the latest event that ended a request
        self._request = 0  # the `Delta.after` of the request whose live text is arriving
        self._heard = ""  # that live text so far
        self._sent = ""  # what has been passed on of this reply, over all attempts at it

    def deltas_for(self, item: e.Event | contract.Delta) -> Iterator[Delta]:
        if isinstance(item, contract.Delta):
            if item.kind == "text":
                yield from self._hear(item)
            else:
                yield Delta(item.kind, item.text, item.call)
            return
        self._seq = item.seq
        if isinstance(item, e.AssistantMessage | e.RequestFailed | e.RunEnded):
            self._settled = item.seq
        if isinstance(item, e.AssistantMessage) and not item.given:
            yield from self._finish(item.text)
        elif isinstance(item, e.RunEnded):
            yield from self._finish("")

    def _hear(self, piece: contract.Delta) -> Iterator[Delta]:
        if not self._settled <= piece.after <= self._seq:
            return  # its reply is stored already, or it has overtaken an event
        if piece.after != self._request:
            self._request, self._heard = piece.after, ""
        if piece.offset == len(self._heard):  # after a gap, the rest comes with the stored reply
            self._heard += piece.text
            if not self._sent.startswith(self._heard):  # a retry may begin with the same words
                yield from self._change_to(self._heard)

    def _finish(self, text: str) -> Iterator[Delta]:
        # Reading calls out of a reply's text trims the prose around them.
        is_same = "".join(text.split()) == "".join(self._sent.split())
        if text.startswith(self._sent) or not is_same:
            yield from self._change_to(text)
        self._sent = ""

    def _change_to(self, text: str) -> Iterator[Delta]:
        if not text.startswith(self._sent):
            yield Delta("retry", self._sent)
            self._sent = ""
        if rest := text[len(self._sent) :]:
            yield Delta("text", rest)
        self._sent = text
