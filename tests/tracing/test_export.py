import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import termios

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from redea.journal.contract import Batch
from redea.journal.records import pack
from redea.journal.sqlite import SqliteStore
from redea.session.events import RunStarted
from redea.settings.declare import Settings
from redea.tracing.export import Tracer
from tests.support.cli import until
from tests.tracing.story import CHILD, PARENT

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture
async def store(tmp_path):
    opened = await SqliteStore.open(tmp_path)
    yield opened
    await opened.close()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("redea.tracing.export._BATCH_SECONDS", 0.01)


async def append(store, session, events):
    lease = await store.acquire(session, "test")
    await store.append(lease, Batch([pack(session, event) for event in events]))
    await store.release(lease)


async def trace(store, environ, session="s", until_then=None):
    tracer = Tracer(Settings(), environ, store, session)
    tracer.event(PARENT[0])
    if until_then:
        await asyncio.to_thread(until, until_then)
    await tracer.close()


@pytest.mark.parametrize(
    ("settings", "environ"),
    [
        ({}, {}),
        ({}, {ENDPOINT: ""}),
        ({}, {ENDPOINT: "http://localhost", "OTEL_SDK_DISABLED": "TRUE"}),
        ({}, {ENDPOINT: "http://localhost", "OTEL_TRACES_EXPORTER": "none"}),
        ({"trace.endpoint": ""}, {ENDPOINT: "http://localhost"}),
    ],
)
async def test_off(settings, environ):
    before = asyncio.all_tasks()
    tracer = Tracer(Settings(settings), environ, None, "s")
    assert asyncio.all_tasks() == before
    await tracer.close()


async def test_each_span_is_sent_once_over_several_processes(store, receiver):
    environ = {
        ENDPOINT: f"{receiver.url}/base/",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Basic%20YQ==, x-team=a",
        "OTEL_SERVICE_NAME": "nightly",
    }
    await append(store, "s", PARENT[:8])
    await append(store, "s.child", CHILD[:4])
    await trace(store, environ, until_then=lambda: len(receiver.spans) == 3)
    await append(store, "s", PARENT[8:])
    await append(store, "s.child", CHILD[4:])
    await trace(store, environ, "s.child")
    assert len(receiver.spans) == 3
    await trace(store, environ, until_then=lambda: len(receiver.spans) >= 9)
    await trace(store, environ)
    ids = {span.span_id for span in receiver.spans}
    assert len(ids) == len(receiver.spans) == 9
    assert {span.parent_span_id for span in receiver.spans} - ids == {b""}
    assert b"PRIVATE" not in b"".join(receiver.accepted)
    path, headers = receiver.requests[0]
    assert (path, headers["authorization"]) == ("/base/v1/traces", "Basic YQ==")
    assert receiver.resources[0].resource.attributes[0].value.string_value == "nightly"


@pytest.mark.parametrize("status", [None, 503, 401])
async def test_what_a_broken_collector_missed_is_sent_later(store, receiver, status, caplog):
    await append(store, "s", PARENT)
    receiver.status = status
    await trace(store, {ENDPOINT: receiver.url}, until_then=lambda: receiver.requests)
    assert caplog.text.count("The trace is incomplete") == 1
    receiver.status = 200
    await trace(store, {ENDPOINT: receiver.url}, until_then=lambda: receiver.spans)
    assert len(receiver.spans) == 7


@pytest.mark.parametrize(
    "environ",
    [
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"},
        {"OTEL_EXPORTER_OTLP_HEADERS": "key=PRIVATE%0A"},
        {ENDPOINT: "no url"},
    ],
)
async def test_bad_variables_are_one_warning(store, receiver, environ, caplog):
    await append(store, "s", PARENT)
    await trace(store, {ENDPOINT: receiver.url} | environ)
    assert len(caplog.records) == 1
    assert "PRIVATE" not in caplog.text
    assert not receiver.requests


@pytest.mark.parametrize("status", [400, 413])
async def test_a_rejected_batch_is_reported_and_not_sent_again(store, receiver, status, caplog):
    await append(store, "s", PARENT)
    receiver.status = status
    await trace(store, {ENDPOINT: receiver.url}, until_then=lambda: receiver.requests)
    assert caplog.messages == [
        f"Part of the trace was refused. The collector answered HTTP {status}."
    ]
    receiver.status = 200
    await trace(store, {ENDPOINT: receiver.url})
    assert len(receiver.requests) == 1


PROTOBUF, JSON = "application/x-protobuf", "application/json"
REFUSED = "Part of the trace was refused. The collector"


def accepted(**fields):
    return ExportTraceServiceResponse(partial_success=fields).SerializeToString()


@pytest.mark.parametrize(
    ("status", "media_type", "reply", "warning"),
    [
        (
            200,
            PROTOBUF,
            accepted(rejected_spans=7, error_message="too old"),
            f"{REFUSED} rejected 7 spans: too old.",
        ),
        (200, JSON, b'{"partialSuccess": {"rejectedSpans": "1"}}', f"{REFUSED} rejected 1 span."),
        (200, PROTOBUF, accepted(error_message="Slow."), "The trace's collector warns: Slow."),
        (200, PROTOBUF, accepted(), None),
        (200, JSON, b"[" * 99_999, None),
        (200, "text/html", b"<p>OK", None),
        (400, PROTOBUF, b"\x08\x03\x12\x06bad id", f"{REFUSED} answered HTTP 400: bad id."),
        (400, JSON, b'{"message": "not hunter2"}', f"{REFUSED} answered HTTP 400: not …."),
        (413, "text/plain", b"too\nlarge\n", f"{REFUSED} answered HTTP 413: too large."),
    ],
    ids=range(9),
)
async def test_what_the_collector_says_is_passed_on(
    store, receiver, caplog, status, media_type, reply, warning
):
    await append(store, "s", PARENT)
    receiver.status, receiver.reply = status, reply
    receiver.reply_headers = {"content-type": media_type}
    environ = {ENDPOINT: receiver.url, "OTEL_EXPORTER_OTLP_HEADERS": "key=Bearer hunter2"}
    await trace(store, environ, until_then=lambda: receiver.requests)
    assert (caplog.messages, len(receiver.requests)) == ([warning] if warning else [], 1)


@pytest.mark.parametrize(
    ("status", "headers", "retried"),
    [
        *((status, {}, True) for status in (429, 502, 503, 504)),
        *((status, {}, False) for status in (401, 404, 500)),
        (429, {"retry-after": "3600"}, False),
        (503, {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}, False),
    ],
)
async def test_a_request_is_repeated_only_as_the_collector_allows(
    store, receiver, caplog, status, headers, retried
):
    await append(store, "s", PARENT)
    receiver.status, receiver.reply_headers = status, headers
    # Closing would send once more, if that were allowed.
    await trace(
        store, {ENDPOINT: receiver.url}, until_then=lambda: len(receiver.requests) > retried
    )
    assert (len(receiver.requests) > 1) == retried
    assert f"HTTP {status}" in caplog.text


async def test_the_next_run_of_an_open_session_tries_again(store, receiver, caplog):
    await append(store, "s", PARENT)
    receiver.status = 500
    tracer = Tracer(Settings(), {ENDPOINT: receiver.url}, store, "s")
    tracer.event(PARENT[0])
    await asyncio.to_thread(until, lambda: tracer._failure)
    receiver.status = 200
    tracer.event(RunStarted("/workspace"))
    await asyncio.to_thread(until, lambda: not tracer._failure)
    await tracer.close()
    assert (len(receiver.spans), caplog.messages) == (7, [])


async def test_json_has_its_ids_in_hex(store, receiver):
    await append(store, "s", PARENT)
    environ = {ENDPOINT: receiver.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
    await trace(store, environ, until_then=lambda: receiver.accepted)
    span = json.loads(receiver.accepted[0])["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    assert re.fullmatch("[0-9a-f]{32} [0-9a-f]{16} 3", "{traceId} {spanId} {kind}".format(**span))


@pytest.fixture
def viewer():
    """otel-tui, which is the OpenTelemetry Collector's receiver with a screen attached."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        http, grpc = a.getsockname()[1], b.getsockname()[1]
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (50, 250))
    os.set_blocking(ours, False)
    flags = f"--host 127.0.0.1 --http {http} --grpc {grpc} --disable-internal-metrics".split()
    environ = {"PATH": os.environ["PATH"], "TERM": "xterm", "AUTH_TOKEN": "token"}
    pipes = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    screen = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 1 << 16))
        return text.encode() in re.sub(rb"\x1b(\[[0-?]*[@-~]|\(B)", b"", screen)

    def listens():
        with socket.socket() as probe:
            return shows("") and probe.connect_ex(("127.0.0.1", http)) == 0

    with subprocess.Popen(["setsid", "-c", "otel-tui", *flags], env=environ, **pipes) as process:
        try:
            until(listens)
            yield f"http://127.0.0.1:{http}", shows
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.system
@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json"])
async def test_the_collectors_own_receiver_takes_the_trace(store, viewer, protocol, caplog):
    url, shows = viewer
    await append(store, "s", PARENT)
    environ = {
        ENDPOINT: url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer token",
    }
    await trace(store, environ | {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer hunter2"})
    assert re.search(r"HTTP 401: \w", caplog.text) and "hunter2" not in caplog.text
    assert not shows("invoke_agent")
    await trace(store, environ, until_then=lambda: shows("invoke_agent"))
