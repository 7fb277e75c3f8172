import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Receiver(ThreadingHTTPServer):
    """Decodes OTLP with the protocol's own messages. A `status` of None never answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.requests, self.accepted = 200, [], []
        self.reply_headers, self.reply = {}, b""
        self.stopping = threading.Event()

    @property
    def resources(self):
        requests = map(ExportTraceServiceRequest.FromString, self.accepted)
        return [resource for request in requests for resource in request.resource_spans]

    @property
    def spans(self):
        return [span for one in self.resources for scope in one.scope_spans for span in scope.spans]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.requests.append((self.path, self.headers))
        if status is None:
            self.server.stopping.wait()
            return
        if status == 200:
            self.server.accepted.append(body)
        self.send_response(status)
        self.send_header("content-length", str(len(self.server.reply)))
        for name, value in self.server.reply_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(self.server.reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.stopping.set()
        server.shutdown()
