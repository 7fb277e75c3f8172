"""Reads the logs of a session and its subagents, and sends their spans as OTLP over HTTP.

The log is the queue. A bookmark moves on once the collector has a batch, so whatever a crash or an
outage held back is sent by the session's next run, and nothing piles up in memory meanwhile.

Only OpenTelemetry's message definitions are used. Its exporter blocks, reads `os.environ`, and does
not say whether a batch that failed can be sent again.
"""

import asyncio
import contextlib
import json
import logging
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import msgspec

from redea import __version__
from redea.errors import RedeaError
from redea.inference.failures import retry_after
from redea.inference.transport import HttpTransport
from redea.journal.contract import Store
from redea.session.changes import digest_of
from redea.session.events import Event, RunStarted, SessionStarted
from redea.settings.declare import Settings
from redea.text import count, one_line
from redea.tracing.replies import MAX_REPLY_BYTES, error_message, partial_success
from redea.tracing.settings import CONTENT, collector_url
from redea.tracing.spans import Bookmark, Span, SpanBuilder

_BATCH_SECONDS = 1.0
_MAX_RETRY_PAUSE_SECONDS = 30.0
_REQUEST_SECONDS = 10.0
_CLOSE_SECONDS = 1.5
_CLOSE_SECONDS_AFTER_FAILURE = 0.25
_BATCH_EVENTS = 256
_BATCH_EVENTS_WITH_CONTENT = 32
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_BAD_BATCH_STATUSES = (400, 413, 422)
_MIN_CREDENTIAL_CHARS = 6
_OTLP_KINDS = {"internal": 1, "client": 3}
_OTLP_ERROR_STATUS = 2


class Tracer:
    """Exports a session and its subagents in the background. With no collector it does nothing."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], store: Store, session: str
    ) -> None:
        self._store, self._session, self._content = store, session, settings[CONTENT]
        self._collector = _Collector(collector_url(settings, environ), environ)
        self._exporter: _SessionExporter | None = None
        self._has_work, self._closing = asyncio.Event(), asyncio.Event()
        self._failure = ""  # of the latest attempt
        self._waits_for_next_run = False
        self._task = asyncio.create_task(self._keep_sending()) if self._collector.url else None

    def event(self, event: Event) -> None:
        """Note that the log has grown. Call this once the event is durable."""
        if isinstance(event, RunStarted):
            self._waits_for_next_run = False
        self._has_work.set()

    async def close(self) -> None:
        """Send what is left, if that takes only a moment. The store must still be open."""
        task, self._task = self._task, None
        if task is None:
            return
        try:
            await self._collector.load_protobuf()  # first, so that it does not use up the time
            self._closing.set()
            self._has_work.set()
            seconds = _CLOSE_SECONDS_AFTER_FAILURE if self._failure else _CLOSE_SECONDS
            await asyncio.wait([task], timeout=seconds)
            if not task.done():
                self._failure = self._failure or "The collector was too slow."
        finally:
            task.cancel()
            await asyncio.wait([task])
            await self._collector.close()
        warn = logging.getLogger("redea").warning
        if self._failure:
            warn("The trace is incomplete until this session runs again. %s", self._failure)
        for remark in self._collector.remarks.values():
            warn("%s", remark)

    async def _keep_sending(self) -> None:
        pause, is_last = _BATCH_SECONDS, False
        while not is_last:
            await self._has_work.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), pause + self._collector.wait())
            self._has_work.clear()
            is_last = self._closing.is_set()
            if self._waits_for_next_run or (is_last and self._collector.wait()):
                continue
            try:
                await self._catch_up()
                pause, self._failure = _BATCH_SECONDS, ""
            except _NotRetryable as error:
                self._failure, self._waits_for_next_run = str(error), True
            except Exception as error:  # whatever it is, it must not end the run
                # At random, so that many workers do not all come back at once.
                pause = min(pause * 2, _MAX_RETRY_PAUSE_SECONDS) * random.uniform(0.75, 1)
                self._failure = str(error) or repr(error)
                self._has_work.set()

    async def _catch_up(self) -> None:
        if self._exporter is None:
            if not (page := await self._store.read(self._session, 0, 1)):
                return
            if isinstance(page[0], SessionStarted) and page[0].parent_call:
                return  # a subagent is exported by its parent's tracer
            await self._collector.load_protobuf()
            start = Bookmark(self._session)
            self._exporter = _SessionExporter(self._store, page[0], start, self._content)
        await self._exporter.catch_up(self._collector)


def bookmark_key(session: str, first: Event) -> str:
    """Return the key of a bookmark's spool. The nonce tells apart two sessions of one name."""
    return digest_of(f"trace {session} {getattr(first, 'nonce', '')}".encode())[:32]


class _SessionExporter:
    """Sends one log's spans from its stored bookmark on, and then those of its subagents."""

    def __init__(self, store: Store, first: Event, start: Bookmark, content: bool) -> None:
        self._store, self._content = store, content
        self._spool = store.spools.open(bookmark_key(start.session, first))
        with contextlib.suppress(msgspec.DecodeError):
            start = msgspec.json.decode(self._spool.read(), type=Bookmark)
        self._bookmark, self._builder = start, SpanBuilder(start, content=content)
        self._unsent: list[Span] = []
        self._children: dict[str, _SessionExporter] = {}

    async def catch_up(self, collector: "_Collector") -> bool:
        """Send all that is new. Returns whether the session and its subagents have finished."""
        at, store = self._bookmark, self._store
        size = _BATCH_EVENTS_WITH_CONTENT if self._content else _BATCH_EVENTS
        await self._send(collector)
        while page := await store.read(at.session, at.seq, size):
            self._unsent += filter(None, map(self._builder.add, page))
            await self._send(collector)
        for name in list(at.children):
            if name not in self._children and (page := await store.read(name, 0, 1)):
                start = Bookmark(name, at.trace)
                self._children[name] = _SessionExporter(store, page[0], start, self._content)
            if name in self._children and await self._children[name].catch_up(collector):
                at.children.remove(name)
                del self._children[name]
        return at.outcome in ("done", "failed") and not at.children

    async def _send(self, collector: "_Collector") -> None:
        if self._unsent:
            await collector.send(self._unsent)
            self._unsent = []
            self._spool.replace(msgspec.json.encode(self._bookmark))


class _NotRetryable(RedeaError):
    """The protocol forbids a retry, and the batch may not be at fault. It waits for another run."""


class _Collector:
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

    def wait(self) -> float:
        """Return the seconds for which the collector still wants no request."""
        return max(0.0, self._retry_at - time.monotonic())

    async def send(self, spans: Sequence[Span]) -> None:
        """Send a batch. Raises if it should be sent again, and drops it if that cannot help."""
        if self._protocol == "grpc":
            raise RedeaError(
                "redea has no OTLP over gRPC. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf "
                "and name the collector's HTTP port, usually 4318."
            )
        status, media_type, reply = await self._post(*self._encode(spans))
        if 200 <= status < 300:
            rejected, reason = partial_success(media_type, reply)
            if rejected:
                self._note_loss(f"The collector rejected {count(rejected, 'span')}", reason)
            elif reason:
                self.remarks["advice"] = self._quote("The trace's collector warns", reason)
            return
        answer, reason = f"The collector answered HTTP {status}", error_message(media_type, reply)
        if status in _BAD_BATCH_STATUSES:  # one bad batch must not hold up the rest
            self._note_loss(answer, reason)
        elif status in _RETRYABLE_STATUSES:
            raise RedeaError(self._quote(answer, reason))
        else:
            raise _NotRetryable(self._quote(answer, reason))

    async def _post(self, body: bytes, media_type: str) -> tuple[int, str, bytes]:
        """Return the reply's status, its media type and the start of its body."""
        headers, reply = self._headers() | {"content-type": media_type}, b""
        try:
            async with (
                asyncio.timeout(_REQUEST_SECONDS),
                self._http().post(self.url, headers, body) as response,
            ):
                if response.status in _RETRYABLE_STATUSES:
                    self._retry_at = time.monotonic() + (retry_after(response.header) or 0)
                with contextlib.suppress(RedeaError):  # the status holds, even if the body is cut
                    async for chunk in response.chunks():
                        if len(reply := reply + chunk) > MAX_REPLY_BYTES:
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
        # protobuf is heavy, and most runs are not traced.
        from google.protobuf.json_format import MessageToDict
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

        service = {"service.name": "redea", "service.version": __version__}
        service |= _parse_pairs(self._environ.get("OTEL_RESOURCE_ATTRIBUTES", ""))
        if name := self._environ.get("OTEL_SERVICE_NAME"):
            service["service.name"] = name
        scope = {"scope": {"name": "redea", "version": __version__}, "spans": [*map(_span, spans)]}
        resource: Any = {"resource": {"attributes": _attributes(service)}, "scope_spans": [scope]}
        request = otlp.ExportTraceServiceRequest(resource_spans=[resource])
        if self._protocol != "http/json":
            return request.SerializeToString(), "application/x-protobuf"
        document = MessageToDict(request, use_integers_for_enums=True)
        encoded = document["resourceSpans"][0]["scopeSpans"][0].get("spans", [])
        for fields, span in zip(encoded, spans, strict=True):  # OTLP wants ids in hex, not base64
            fields |= {"traceId": span.trace, "spanId": span.id, "parentSpanId": span.parent}
        return json.dumps(document).encode(), "application/json"


def _parse_pairs(text: str) -> dict[str, str]:
    """Parse OpenTelemetry's `key=value,key=value`, whose values are percent-encoded."""
    items = (item.partition("=") for item in text.split(","))
    return {key.strip(): unquote(value.strip()) for key, equals, value in items if equals}


def _span(span: Span) -> dict[str, Any]:
    """Return the fields of a span's protobuf message."""
    return {
        "trace_id": bytes.fromhex(span.trace),
        "span_id": bytes.fromhex(span.id),
        "parent_span_id": bytes.fromhex(span.parent),
        "name": span.name,
        "kind": _OTLP_KINDS[span.kind],
        "start_time_unix_nano": _nanoseconds(span.start),
        "end_time_unix_nano": _nanoseconds(span.end),
        "events": [{"time_unix_nano": _nanoseconds(at), "name": name} for at, name in span.marks],
        "status": {"code": _OTLP_ERROR_STATUS if "error.type" in span.attributes else 0},
        "attributes": _attributes(span.attributes),
    }


def _nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e6)) * 1000


def _attributes(values: Mapping[str, object]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _any_value(value)} for key, value in values.items()]


def _any_value(value: object) -> dict[str, Any]:
    match value:
        case int():
            return {"int_value": value}
        case float():
            return {"double_value": value}
        case list():
            return {"array_value": {"values": [*map(_any_value, value)]}}
    return {"string_value": str(value).encode(errors="replace")}
