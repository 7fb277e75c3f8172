"""Sends batches of spans to a collector, as OTLP over HTTP.

OpenTelemetry's own exporter is not used. It blocks, reads `os.environ`, and does not say whether a
batch that failed can be sent again.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

from redea import __version__
from redea.errors import RedeaError
from redea.inference.failures import retry_after
from redea.inference.transport import HttpTransport
from redea.settings.declare import Settings
from redea.text import count, one_line
from redea.tracing.spans import Span

_MAX_REPLY_BYTES = 64_000
_REQUEST_SECONDS = 10.0
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_BAD_BATCH_STATUSES = (400, 413, 422)
_MIN_CREDENTIAL_CHARS = 6


class NotRetryable(RedeaError):
    """The protocol forbids a retry, and the batch may not be at fault. It waits for another run."""


class Collector:
    """The client of an OTLP collector, configured by the standard OTEL_* variables."""

    def __init__(self, url: str, environ: Mapping[str, str]) -> None:
        self.url, self._environ = url, environ
        self.remarks: dict[str, str] = {}  # for the user: the latest loss, and the latest advice
        self._retry_at = 0.0  # by the monotonic clock
        self._protocol = self._variable("PROTOCOL") or "http/protobuf"
        self._transport: HttpTransport | None = None

    async def load_protobuf(self) -> None:
        """Import protobuf in a thread, where that does not hold up the session."""
        await asyncio.to_thread(self._encode, [])

    def seconds_to_wait(self) -> float:
        """Return the seconds for which the collector still wants no request."""
        return max(0.0, self._retry_at - time.monotonic())

    async def send(self, spans: Sequence[Span]) -> None:
        """Send a batch. Raises if it should be sent again, and drops it if that cannot help."""
        from redea.tracing import otlp  # which `load_protobuf` has imported

        if self._protocol == "grpc":
            raise RedeaError(
                "redea has no OTLP over gRPC. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf "
                "and name the collector's HTTP port, usually 4318."
            )
        status, media_type, reply = await self._post(*self._encode(spans))
        if 200 <= status < 300:
            rejected, reason = otlp.partial_success(media_type, reply)
            if rejected:
                self._note_loss(f"The collector rejected {count(rejected, 'span')}", reason)
            elif reason:
                self.remarks["advice"] = self._quote("The trace's collector warns", reason)
            return
        answer = f"The collector answered HTTP {status}"
        reason = otlp.error_message(media_type, reply)
        if status in _BAD_BATCH_STATUSES:  # one bad batch must not hold up the rest
            self._note_loss(answer, reason)
        elif status in _RETRYABLE_STATUSES:
            raise RedeaError(self._quote(answer, reason))
        else:
            raise NotRetryable(self._quote(answer, reason))

    async def _post(self, body: bytes, media_type: str) -> tuple[int, str, bytes]:
        """Return the reply's status, its media type and the start of its body."""
        headers, reply = self._headers() | {"content-type": media_type}, b""
        try:
            async with (
                asyncio.timeout(_REQUEST_SECONDS),
                self._http().request("POST", self.url, headers, body) as response,
            ):
                if response.status in _RETRYABLE_STATUSES:
                    self._retry_at = time.monotonic() + (retry_after(response.header) or 0)
                with contextlib.suppress(RedeaError):  # the status holds, even if the body is cut
                    async for chunk in response.chunks():
                        if len(reply := reply + chunk) > _MAX_REPLY_BYTES:
                            break
                return response.status, response.header("content-type") or "", reply
        except TimeoutError:
            raise RedeaError("The collector did not answer.") from None
        except ValueError:  # its text could quote a header
            raise RedeaError("The collector's URL or headers are not valid.") from None

    def _note_loss(self, what: str, reason: str) -> None:
        self.remarks["loss"] = f"Part of the trace was refused. {self._quote(what, reason)}"

    def _quote(self, what: str, reason: str) -> str:
        """Add the collector's reason to a sentence, without any credential that it repeats."""
        for value in self._headers().values():
            if len(credential := value.rpartition(" ")[2]) >= _MIN_CREDENTIAL_CHARS:
                reason = reason.replace(credential, "…")
        return f"{what}: {one_line(reason, 300).rstrip('.')}." if reason else f"{what}."

    def _headers(self) -> dict[str, str]:
        return _parse_pairs(self._variable("HEADERS"))

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()

    def _variable(self, name: str) -> str:
        names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return next(filter(None, map(self._environ.get, names)), "")

    def _http(self) -> HttpTransport:
        if self._transport is None:
            trusted = {"SSL_CERT_FILE": path} if (path := self._variable("CERTIFICATE")) else {}
            self._transport = HttpTransport(Settings(), {**self._environ, **trusted})
        return self._transport

    def _encode(self, spans: Sequence[Span]) -> tuple[bytes, str]:
        """Return a request's body and its media type."""
        from redea.tracing import otlp  # protobuf is heavy, and most runs are not traced

        service = {"service.name": "redea", "service.version": __version__}
        service |= _parse_pairs(self._environ.get("OTEL_RESOURCE_ATTRIBUTES", ""))
        if name := self._environ.get("OTEL_SERVICE_NAME"):
            service["service.name"] = name
        if self._protocol == "http/json":
            return otlp.as_json(spans, service), "application/json"
        return otlp.as_protobuf(spans, service), "application/x-protobuf"


def _parse_pairs(text: str) -> dict[str, str]:
    """Parse OpenTelemetry's `key=value,key=value`, whose values are percent-encoded."""
    items = (item.partition("=") for item in text.split(","))
    return {key.strip(): unquote(value.strip()) for key, equals, value in items if equals}
