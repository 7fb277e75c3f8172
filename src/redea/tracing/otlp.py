"""Spans to a collector, as OTLP over HTTP.

The OpenTelemetry SDK makes ids and times itself and exports from a thread, whereas ours come from
the log. So only its message definitions are used.
"""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from redea import __version__
from redea.errors import RedeaError
from redea.settings.declare import Settings
from redea.tracing.spans import Span

if TYPE_CHECKING:
    from redea.inference.transport import HttpTransport

_PATIENCE = 10.0
_KINDS = {"internal": 1, "client": 3}
_ERROR = 2


class Undelivered(RedeaError):
    """The same spans may be accepted later."""


class Rejected(RedeaError):
    """The collector will never take these spans."""


class Collector:
    def __init__(self, url: str, environ: Mapping[str, str]) -> None:
        self._url, self._environ = url, environ
        self._protocol = self._variable("PROTOCOL") or "http/protobuf"
        self._transport: HttpTransport | None = None
        self._resource = {
            "service.name": "redea",
            "service.version": __version__,
            **_pairs(environ.get("OTEL_RESOURCE_ATTRIBUTES", "")),
            **({"service.name": name} if (name := environ.get("OTEL_SERVICE_NAME")) else {}),
        }

    def _variable(self, name: str) -> str:
        names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return next(filter(None, map(self._environ.get, names)), "")

    async def prepare(self) -> None:
        """Load protobuf, away from the driver."""
        await asyncio.to_thread(self._encode, [])

    async def send(self, spans: Sequence[Span]) -> None:
        if self._protocol == "grpc":
            raise Undelivered(
                "redea has no OTLP over gRPC. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf "
                "and name the collector's HTTP port, usually 4318."
            )
        body, media_type = self._encode(spans)
        headers = _pairs(self._variable("HEADERS")) | {"content-type": media_type}
        try:
            async with (
                asyncio.timeout(_PATIENCE),
                self._http().post(self._url, headers, body) as response,
            ):
                status = response.status
        except TimeoutError:
            raise Undelivered("The collector did not answer.") from None
        except ValueError:  # its text could quote a header
            raise Undelivered("The collector's URL or headers are not valid.") from None
        except Exception as error:
            raise Undelivered(str(error)) from None
        if not 200 <= status < 300:
            kind = Rejected if status in (400, 413) else Undelivered
            raise kind(f"The collector answered HTTP {status}.")

    def _http(self) -> "HttpTransport":
        from redea.inference.transport import HttpTransport

        if self._transport is None:
            own = {"SSL_CERT_FILE": path} if (path := self._variable("CERTIFICATE")) else {}
            self._transport = HttpTransport(Settings(), {**self._environ, **own})
        return self._transport

    def _encode(self, spans: Sequence[Span]) -> tuple[bytes, str]:
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
            ExportTraceServiceRequest,
        )

        scope = {"scope": {"name": "redea", "version": __version__}, "spans": [*map(_span, spans)]}
        resource: Any = {"resource": _attributes(self._resource), "scope_spans": [scope]}
        request = ExportTraceServiceRequest(resource_spans=[resource])
        if self._protocol == "http/json":
            return _as_json(request, spans), "application/json"
        return request.SerializeToString(), "application/x-protobuf"

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()


def _pairs(text: str) -> dict[str, str]:
    items = (item.partition("=") for item in text.split(","))
    return {key.strip(): unquote(value.strip()) for key, equals, value in items if equals}


def _span(span: Span) -> dict[str, Any]:
    return {
        "trace_id": bytes.fromhex(span.trace),
        "span_id": bytes.fromhex(span.id),
        "parent_span_id": bytes.fromhex(span.parent),
        "name": span.name,
        "kind": _KINDS[span.kind],
        "start_time_unix_nano": _nanoseconds(span.start),
        "end_time_unix_nano": _nanoseconds(span.end),
        "events": [{"time_unix_nano": _nanoseconds(at), "name": name} for at, name in span.marks],
        "status": {"code": _ERROR if "error.type" in span.attributes else 0},
        **_attributes(span.attributes),
    }


def _nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e6)) * 1000


def _attributes(values: Mapping[str, object]) -> dict[str, Any]:
    return {"attributes": [{"key": key, "value": _value(one)} for key, one in values.items()]}


def _value(value: object) -> dict[str, Any]:
    match value:
        case int():
            return {"int_value": value}
        case float():
            return {"double_value": value}
        case list():
            return {"array_value": {"values": [*map(_value, value)]}}
    return {"string_value": str(value).encode(errors="replace")}


def _as_json(request: Any, spans: Sequence[Span]) -> bytes:
    from google.protobuf.json_format import MessageToDict

    document = MessageToDict(request, use_integers_for_enums=True)
    encoded = document["resourceSpans"][0]["scopeSpans"][0].get("spans", [])
    for fields, span in zip(encoded, spans, strict=True):  # OTLP wants ids in hex, not base64
        fields |= {"traceId": span.trace, "spanId": span.id, "parentSpanId": span.parent}
    return json.dumps(document).encode()
