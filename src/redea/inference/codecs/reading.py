"""What every stream reader shares. Whatever arrives, the outcome is a Reply or a ProviderError."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from redea.inference.codecs import Block
from redea.inference.contract import Delta, ProviderError, Reply, Request
from redea.inference.failures import classify
from redea.inference.sse import EventSplitter
from redea.session.messages import Call, Stop, Usage, valid

Tokens = Annotated[int, msgspec.Meta(ge=0, le=10**12)] | None
Event = TypeVar("Event")

MAX_STREAM_BYTES = 256_000_000


class BaseReader(ABC, Generic[Event]):
    event_type: type[Event]

    def __init__(self, request: Request, model: str, on_delta: Callable[[Delta], None]) -> None:
        self.model = model
        self.done = False  # the provider has said that nothing more will come
        self.events = 0
        self._request, self._on_delta = request, on_delta
        self._splitter = EventSplitter()
        self._bytes = 0
        self._needs_mending = False

    @abstractmethod
    def take(self, event: Event) -> None: ...

    @abstractmethod
    def reply(self) -> Reply:
        """Raises if the stream was cut."""

    def feed(self, chunk: bytes) -> None:
        self._bytes += len(chunk)
        if self._bytes > MAX_STREAM_BYTES:
            raise damaged(f"it exceeded {MAX_STREAM_BYTES:,} bytes")
        self._read(self._splitter.feed(chunk))

    def finish(self) -> Reply:
        self._read(self._splitter.finish())
        reply = self.reply()
        if not self._needs_mending:
            return reply
        text = json.dumps(msgspec.to_builtins(reply), ensure_ascii=False)
        return msgspec.json.decode(valid(text), type=Reply)

    def show(self, kind: Literal["text", "reasoning"], text: str) -> None:
        if text:
            self._on_delta(Delta(kind, valid(text) if self._needs_mending else text))

    def error(self, error: object) -> ProviderError:
        body = json.dumps({"error": error}).encode()
        return classify(None, body, seq_at=self._request.seq_at)

    def assemble(
        self, blocks: Sequence[Block], stop: Stop, usage: Usage, cost: float | None = None
    ) -> Reply:
        """Gives each call an id of its own, and arguments if it was complete without any."""
        whole: list[Block] = []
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
        return Reply(tuple(whole), stop, usage, self.model, cost)

    def _read(self, events: list[bytes]) -> None:
        for data in events:
            if self.done:
                return
            self.events += 1
            if data == b"[DONE]":
                self.done = True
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
        self._needs_mending = True
        try:
            text = data.decode(errors="replace")
            plain = json.loads(text, parse_constant=_not_json, parse_float=_finite)
            return msgspec.convert(plain, self.event_type)
        except ValueError as error:
            raise damaged(valid(str(error))) from None


def damaged(why: str) -> ProviderError:
    return ProviderError("transient", f"The reply's stream was damaged: {why}.")


def cut_short() -> ProviderError:
    return ProviderError("transient", "The reply's stream ended before the reply did.")


def _not_json(word: str) -> Any:
    raise ValueError(f"{word} is not JSON")


def _finite(number: str) -> float:
    return msgspec.json.decode(number, type=float)
