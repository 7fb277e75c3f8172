"""Splits a reply's bytes into events, each of which is JSON."""

import json
from typing import Protocol

import msgspec

from redea.inference.contract import ProviderError

MAX_EVENT_BYTES = 32_000_000
_AWS_STATUSES = {"validationException": 400, "throttlingException": 429}  # all others are as a 500


class Splitter(Protocol):
    def feed(self, chunk: bytes) -> list[bytes]:
        """Return each event that this chunk completes."""

    def finish(self) -> list[bytes]:
        """Return any event that the end of the stream completes."""


def splitter_for(content_type: str | None) -> Splitter:
    """Return the splitter for a response. Many servers do not label server-sent events as such."""
    is_aws = (content_type or "").startswith("application/vnd.amazon.eventstream")
    return AwsSplitter() if is_aws else EventSplitter()


def damaged(why: str) -> ProviderError:
    return ProviderError("transient", f"The reply's stream was damaged: {why}.")


class EventSplitter:
    """Splits a stream of server-sent events, cut anywhere, in linear time.

    Only each event's data is kept, since every provider repeats the event's name in it.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that this chunk completes."""
        if not chunk:
            return []
        rest = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r")
        *lines, unfinished = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += unfinished
        events = [event for line in lines if (event := self._take(line))]
        if self._size + len(self._line) > MAX_EVENT_BYTES:
            raise ProviderError("transient", f"An event exceeded {MAX_EVENT_BYTES:,} bytes.")
        return events

    def finish(self) -> list[bytes]:
        """Return the last event, if the server left out the final blank line."""
        return self.feed(b"\n\n")

    def _take(self, line: bytes) -> bytes | None:
        if not line:
            event, self._size = b"\n".join(self._data).strip(), 0
            self._data.clear()
            return event
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data":
            self._data.append(value.removeprefix(b" "))
            self._size += len(line)
        return None


class _AwsChunk(msgspec.Struct):
    data: bytes = msgspec.field(name="bytes")


class AwsSplitter:
    """Splits AWS's binary event stream, in which each frame wraps one of the API's own events."""

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer  # an extra

        self._frames = EventStreamBuffer()

    def feed(self, chunk: bytes) -> list[bytes]:
        from botocore.eventstream import ParserError

        self._frames.add_data(chunk)
        try:
            return [self._unwrapped(frame.headers, frame.payload) for frame in self._frames]
        except (ParserError, msgspec.DecodeError, UnicodeError) as error:
            raise damaged(str(error)) from None

    def finish(self) -> list[bytes]:
        return []

    def _unwrapped(self, headers: dict[str, str], payload: bytes) -> bytes:
        if kind := headers.get(":exception-type") or headers.get(":error-code"):
            said = headers.get(":error-message") or payload.decode(errors="replace")
            error = {"type": kind, "message": said, "code": _AWS_STATUSES.get(kind, 500)}
            return json.dumps({"error": error}).encode()
        is_chunk = headers.get(":event-type") == "chunk"
        return msgspec.json.decode(payload, type=_AwsChunk).data if is_chunk else b"{}"
