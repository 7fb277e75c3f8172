"""What the engine asks of a model, whichever provider serves it."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from msgspec import Struct

from redea.errors import RedeaError
from redea.session.messages import Call, Json, Message, Reasoning, Stop, Text, Usage

ReplyBlock = Text | Reasoning | Call


class Constraints(Struct, frozen=True):
    """Native constraints on one reply. Each is sent only where the profile says that it works."""

    tool: str | None = None
    schema: Json | None = None
    grammar: str | None = None  # GBNF


class Request(Struct, frozen=True):
    body: bytes
    digest: str  # of everything in `body`, and computed at the cost of the new messages alone
    # The `seq` of the message behind an index in the provider's list, to place a rejection.
    seq_at: Callable[[int], int | None] | None = None


class Reply(Struct, frozen=True):
    blocks: tuple[ReplyBlock, ...]
    stop: Stop
    usage: Usage
    model: str  # the one that really answered
    cost: float | None = None  # in USD, where the provider reports it

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if isinstance(block, Text))


class Delta(Struct, frozen=True):
    # A status says what the wait is for, and replaces the last. Output is a command's. A failure
    # is one that could not be recorded, such as that of the store.
    kind: Literal["text", "reasoning", "status", "output", "failure"]
    text: str
    call: str = ""


Failure = Literal[
    "transient",  # connection, overload, rate limit, or a stream that was cut, silent or damaged
    "quota",  # a usage or spending limit: only a long wait or another model helps
    "auth",
    "overflow",  # the prompt exceeds the window, or the request is too many bytes
    "reasoning",  # replayed reasoning was rejected
    "image",
    "rejected",  # something else in the conversation was rejected
    "fatal",  # no change to the conversation can help: an unknown model, parameter or URL
]


class ProviderError(RedeaError):
    def __init__(
        self,
        failure: Failure,
        message: str,
        *,
        retry_after: float | None = None,
        window: int | None = None,
        seq: int | None = None,
    ) -> None:
        super().__init__(message)
        self.failure: Failure = failure
        self.retry_after = retry_after  # seconds
        self.window = window  # the real one, where an overflow names it
        self.seq = seq  # of the message at fault, where the provider points at one


class Encoder(Protocol):
    """Builds the requests of one epoch without I/O. Each message is encoded once."""

    def extend(self, messages: Sequence[Message], images: Mapping[str, bytes]) -> None:
        """Append messages. `images` holds the bytes of their pictures, by blob."""

    def request(self, demand: Constraints | None = None) -> Request: ...


class Model(Protocol):
    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        """Make one attempt. Raises ProviderError; retrying is the engine's business."""

    async def close(self) -> None: ...


class Response(Protocol):
    @property
    def status(self) -> int: ...

    def header(self, name: str) -> str | None: ...

    def chunks(self) -> AsyncIterator[bytes]: ...


class Transport(Protocol):
    """HTTP. Failures to connect or to read, and silence, are raised as ProviderError."""

    def post(
        self, url: str, headers: Mapping[str, str], body: bytes
    ) -> AbstractAsyncContextManager[Response]: ...

    async def close(self) -> None: ...
