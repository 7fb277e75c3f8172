"""Encodes OTLP's requests, and reads its replies, as protobuf or as JSON. It imports protobuf."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from msgspec import Struct
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from redea import __version__
from redea.files import decode
from redea.tracing.spans import Span

_OTLP_KINDS = {"internal": 1, "client": 3}
_OTLP_ERROR_STATUS = 2


class _Rejection(Struct, rename="camel"):
    rejected_spans: int = 0
    error_message: str = ""


class _JsonReply(Struct, rename="camel"):
    partial_success: _Rejection | None = None  # with a 2xx status
    message: str = ""  # with any other


def as_protobuf(spans: Sequence[Span], service: Mapping[str, str]) -> bytes:
    """Return the body of a request. `service` has the attributes of the spans' resource."""
    return _request(spans, service).SerializeToString()


def as_json(spans: Sequence[Span], service: Mapping[str, str]) -> bytes:
    document = MessageToDict(_request(spans, service), use_integers_for_enums=True)
    encoded = document["resourceSpans"][0]["scopeSpans"][0].get("spans", [])
    for fields, span in zip(encoded, spans, strict=True):  # OTLP wants ids in hex, not base64
        fields |= {"traceId": span.trace, "spanId": span.id, "parentSpanId": span.parent}
    return json.dumps(document).encode()


def partial_success(media_type: str, body: bytes) -> tuple[int, str]:
    """Return how many spans an accepted request lost, and the collector's reason or warning."""
    if "json" in media_type:
        lost = _from_json(body).partial_success or _Rejection()
        return lost.rejected_spans, lost.error_message
    try:
        parsed = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:
        return 0, ""
    return parsed.rejected_spans, parsed.error_message


def error_message(media_type: str, body: bytes) -> str:
    """Return the reason that came with an HTTP error, or "" if it cannot be read."""
    if "json" in media_type:
        return _from_json(body).message
    if media_type.startswith("text/plain"):  # from a gateway, or a check of the credentials
        return " ".join(decode(body).split())
    # The body is a google.rpc.Status, from a package that we lack. This has the same first fields.
    try:
        return ExportTracePartialSuccess.FromString(body).error_message
    except DecodeError:
        return ""


def _from_json(body: bytes) -> _JsonReply:
    try:
        return msgspec.json.decode(body, type=_JsonReply, strict=False)  # numbers may be strings
    except (ValueError, RecursionError):
        return _JsonReply()


def _request(spans: Sequence[Span], service: Mapping[str, str]) -> ExportTraceServiceRequest:
    scope = {"scope": {"name": "redea", "version": __version__}, "spans": [*map(_span, spans)]}
    resource: Any = {"resource": {"attributes": _attributes(service)}, "scope_spans": [scope]}
    return ExportTraceServiceRequest(resource_spans=[resource])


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
