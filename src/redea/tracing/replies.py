"""Reads the body of a collector's reply. One that cannot be read says nothing."""

import contextlib

import msgspec
from msgspec import Struct

from redea.files import decode

MAX_REPLY_BYTES = 64_000


class _Rejection(Struct, rename="camel"):
    rejected_spans: int = 0
    error_message: str = ""


class _JsonReply(Struct, rename="camel"):
    partial_success: _Rejection | None = None  # with a 2xx status
    message: str = ""  # with any other


def partial_success(media_type: str, body: bytes) -> tuple[int, str]:
    """Return how many spans an accepted request lost, and the collector's reason or warning."""
    # protobuf is heavy, and most runs are not traced.
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    if "json" in media_type:
        lost = _from_json(body).partial_success or _Rejection()
        return lost.rejected_spans, lost.error_message
    try:
        parsed = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:
        return 0, ""
    return parsed.rejected_spans, parsed.error_message


def error_message(media_type: str, body: bytes) -> str:
    """Return the reason that came with an HTTP error."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess

    if "json" in media_type:
        return _from_json(body).message
    if media_type.startswith("text/plain"):  # from a gateway, or a check of the credentials
        return " ".join(decode(body).split())
    # The body is a google.rpc.Status, from a package that we lack. This has the same first fields.
    with contextlib.suppress(DecodeError):
        return ExportTracePartialSuccess.FromString(body).error_message
    return ""


def _from_json(body: bytes) -> _JsonReply:
    try:
        return msgspec.json.decode(body, type=_JsonReply, strict=False)  # numbers may be strings
    except (ValueError, RecursionError):
        return _JsonReply()
