"""The interfaces through which the engine uses a model, whichever provider serves it."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from msgspec import Struct, field

from redea.errors import RedeaError
from redea.session.messages import Call, Json, Message, Reasoning, Stop, Text, Usage

ReplyBlock = Text | Reasoning | Call


class Constraints(Struct, frozen=True):
    """What one reply must be. Each field is sent only if the profile says that it works."""

    tool: str | None = None  # a call of this tool
    schema: Json | None = None  # JSON that fits this schema
    grammar: str | None = None  # GBNF


class Receipt(Struct):
    """What the provider has reported about a request's use, whether or not a reply came of it."""

    usage: Usage = Usage()
    cost: float | None = None  # in USD
    searches: int = 0  # web searches that the provider ran, and charges for


class Request(Struct, frozen=True):
    """An encoded request, which is sent once."""

    body: bytes
    digest: str  # identifies `body`; it is computed incrementally
    # Maps an index in the provider's list of messages to a `seq`, for errors that name one.
    seq_at: Callable[[int], int | None] | None = None
    receipt: Receipt = field(default_factory=Receipt)  # filled in while the reply streams


class Source(Struct, frozen=True):
    """A page that the provider's search found."""

    url: str = ""
    title: str = ""


class Reply(Struct, frozen=True):
    """A model's complete reply."""

    blocks: tuple[ReplyBlock, ...]
    stop: Stop
    usage: Usage
    model: str  # the one that really answered
    cost: float | None = None  # in USD, where the provider reports it
    explanation: str = ""  # the provider's reason for a refusal
    sources: tuple[Source, ...] = ()

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if isinstance(block, Text))


class Delta(Struct, frozen=True):
    """Something to show while work is under way. It is never recorded.

    "text" and "reasoning" are pieces of a reply, and "output" is a piece of a command's output.
    A "status" says what is being waited for, and replaces the previous one. A "failure" is an
    error that could not be recorded, such as one of the store itself.
    """

    kind: Literal["text", "reasoning", "status", "output", "failure"]
    text: str
    call: str = ""  # the id of the call that it is about, if any
    # Where a piece of "text" belongs, so that a watcher can tell a gap or a repeat:
    after: int = 0  # the `seq` of the last event before its request
    offset: int = 0  # how many characters of the reply come before it


Failure = Literal[
    "transient",  # connection, overload, rate limit, or a stream that was cut, silent or damaged
    "quota",  # a usage or spending limit: only a long wait or another model helps
    "auth",
    "overflow",  # the prompt exceeds the window, or the request is too many bytes
    "reasoning",  # replayed reasoning was rejected
    "image",
    "rejected",  # something else in the conversation was rejected
    "parameter",  # one that the request can do without was refused
    "call",  # the provider checks the model's calls itself, and found one malformed
    "safety",  # the provider's safety system has stopped the work
    "model",  # it is unknown, or this key cannot reach it
    "fatal",  # no change to the conversation can help, as for a wrong URL
]


class ProviderError(RedeaError):
    """A request failed. `failure` says how, and so what the engine can do about it."""

    def __init__(
        self,
        failure: Failure,
        message: str,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        window: int | None = None,
        seq: int | None = None,
        parameters: Sequence[str] = (),
        generation: str = "",
    ) -> None:
        super().__init__(message)
        self.failure: Failure = failure
        self.status = status  # of the HTTP response
        self.retry_after = retry_after  # seconds
        self.window = window  # the real one, where an overflow names it
        self.seq = seq  # of the message at fault, where the provider points at one
        self.parameters = parameters  # those that may have been refused, most dispensable first
        self.generation = generation  # the malformed call, as the model wrote it


def describe_refusal(*reasons: str) -> str:
    said = " ".join(filter(None, map(str.strip, reasons)))
    return f"The model refused{f': {said}' if said else '.'}"


class Encoder(Protocol):
    """Builds the requests of one epoch without I/O. Each message is encoded once."""

    def extend(self, messages: Sequence[Message], images: Mapping[str, bytes]) -> None:
        """Append messages. `images` holds the bytes of their pictures, by blob."""

    def request(self, constraints: Constraints | None = None) -> Request:
        """Return the request for all the messages so far."""


class Model(Protocol):
    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        """Send a request once, and return the reply. Raises ProviderError; the engine retries."""

    async def close(self) -> None: ...


class Response(Protocol):
    @property
    def status(self) -> int: ...

    def header(self, name: str) -> str | None: ...

    def chunks(self) -> AsyncIterator[bytes]: ...


class Transport(Protocol):
    """An HTTP client. It raises ProviderError if it cannot connect or read, or times out."""

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> AbstractAsyncContextManager[Response]: ...

    async def close(self) -> None: ...
