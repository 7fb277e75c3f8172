"""The base class of stream readers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from redea.inference.codecs.framing import MAX_EVENT_BYTES, EventSplitter, Splitter, damaged
from redea.inference.contract import Delta, ProviderError, Reply, ReplyBlock, Request, Source
from redea.inference.failures import classify
from redea.session.messages import Call, Json, Stop, valid

Tokens = Annotated[int, msgspec.Meta(ge=0, le=10**12)] | None
Event = TypeVar("Event")

MAX_STREAM_BYTES = 256_000_000
# What gateways send as an event's data to keep a connection open: a comment, or a few plain words.
KEEP_ALIVE = rb'(?s):.*|\{\s*\}|[\w "\[\].!-]{1,60}'


class BaseReader(ABC, Generic[Event]):
    """Reads one reply, streamed or whole. Call `feed` with each chunk, and then `finish`."""

    event_type: type[Event]

    def __init__(self, request: Request, model: str, on_delta: Callable[[Delta], None]) -> None:
        self.model = model
        self.done = False  # the provider has said that nothing more will come
        self.progress = 0  # grows as the reply does, and not with what only keeps the line open
        self.refused = False  # once this is so, no later event or failure changes it
        self.explanation = ""  # the provider's reason for a refusal
        self._sources: list[Source] = []
        self.receipt = request.receipt  # `take` keeps it up to date
        self._request, self._on_delta = request, on_delta
        self.splitter: Splitter = EventSplitter()  # may be replaced before the first chunk
        self._bytes = self._events = 0
        self._start = bytearray()  # the body so far, in case it is not a stream of events
        self._has_split_characters = False

    @abstractmethod
    def take(self, event: Event) -> None:
        """Handle one event of the stream."""

    @abstractmethod
    def as_events(self, whole: Json) -> list[Json]:
        """Return the events that add up to a whole reply, or none if this is not one."""

    @abstractmethod
    def reply(self) -> Reply:
        """Return the reply that the events add up to. Raises if the stream ended early."""

    def feed(self, chunk: bytes) -> None:
        self._bytes += len(chunk)
        if self._bytes > MAX_STREAM_BYTES:
            raise damaged(f"it exceeded {MAX_STREAM_BYTES:,} bytes")
        self._read(self.splitter.feed(chunk))
        if not self._events and len(self._start) <= MAX_EVENT_BYTES:
            self._start += chunk if self._start else chunk.lstrip()
            self.progress += self._start.startswith(b"{") and not chunk.isspace()

    def finish(self) -> Reply:
        self._read(self.splitter.finish())
        if not self._events:
            self._read_whole(bytes(self._start).removeprefix(b"\xef\xbb\xbf"))
        reply = self.reply()
        if not self._has_split_characters:
            return reply
        text = json.dumps(msgspec.to_builtins(reply), ensure_ascii=False)
        return msgspec.json.decode(valid(text), type=Reply)

    def show(self, kind: Literal["text", "reasoning"], text: str) -> None:
        """Pass a piece of the reply on to whoever is watching."""
        if text:
            self.progress += 1
            self._on_delta(Delta(kind, valid(text) if self._has_split_characters else text))

    def note_sources(self, entries: object) -> None:
        """Keep those of a search's results or a text's citations that name a page."""
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and isinstance(url := entry.get("url"), str):
                self._sources.append(Source(url, str(entry.get("title") or "")))

    def error(self, error: object) -> ProviderError:
        """Classify an error that arrived as an event."""
        body = json.dumps({"error": error}).encode()
        return classify(None, body, request=self._request)

    def assemble(self, blocks: Sequence[ReplyBlock], stop: Stop) -> Reply:
        """Build the reply. Each call gets a unique id.

        Empty arguments become "{}", unless the reply was cut off in that call.
        """
        whole: list[ReplyBlock] = []
        ids = {""}
        for place, block in enumerate(blocks):
            if isinstance(block, Call):
                cut = stop != "end" and place == len(blocks) - 1
                arguments = block.arguments if cut or block.arguments.strip() else "{}"
                fresh = f"call_{self._request.digest[:16]}_{place}"
                call_id = fresh if block.id in ids else block.id
                block = msgspec.structs.replace(block, id=call_id, arguments=arguments)
                ids.add(call_id)
            whole.append(block)
        usage, cost = self.receipt.usage, self.receipt.cost
        stop = "refusal" if self.refused else stop
        return Reply((*whole,), stop, usage, self.model, cost, self.explanation, (*self._sources,))

    def _read_whole(self, body: bytes) -> None:
        """Read a body that is no stream: a whole reply, an error, or some other server's page."""
        if body[:1] not in (b"{", b"[", b"<"):
            return
        try:
            whole = json.loads(body) if body[:1] != b"<" else None
        except (ValueError, RecursionError):
            raise cut_short() from None
        events = self.as_events(whole) if isinstance(whole, dict) else []
        if not events and b'"error"' in body:
            raise classify(None, body, request=self._request)
        if not events:
            raise ProviderError(
                "fatal", "The server did not answer as this API does. Check the base URL."
            )
        self._read([*(json.dumps(event).encode() for event in events), b"[DONE]"])

    def _read(self, events: list[bytes]) -> None:
        for data in events:
            if self.done:
                return
            self._events += 1
            if data == b"[DONE]":
                self.done = True
                continue
            if len(data) < 1000 and re.fullmatch(KEEP_ALIVE, data):
                continue
            try:
                self.take(self._decode(data))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise damaged(str(error)) from None

    def _decode(self, data: bytes) -> Event:
        try:
            return msgspec.json.decode(data, type=self.event_type)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
        # Servers that count in UTF-16 can split a character between two events. The lenient
        # parser keeps the halves, and `finish` joins them.
        self._has_split_characters = True
        try:
            text = data.decode(errors="replace")
            plain = json.loads(text, parse_constant=_not_json, parse_float=_finite)
            return msgspec.convert(plain, self.event_type)
        except ValueError as error:
            raise damaged(valid(str(error))) from None


def cut_short() -> ProviderError:
    return ProviderError("transient", "The reply's stream ended before the reply did.")


def _not_json(word: str) -> Any:
    raise ValueError(f"{word} is not JSON")


def _finite(number: str) -> float:
    return msgspec.json.decode(number, type=float)
