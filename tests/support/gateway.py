"""A gateway on loopback, in front of the scripted model, that answers some requests itself."""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.cli import APIS


@dataclass
class Sent:
    path: str
    headers: dict
    body: dict


def error(status, message="", **fields):
    return status, [json.dumps({"error": {"message": message, **fields}}).encode()]


class Gateway(ThreadingHTTPServer):
    """`intercept` takes a `Sent`, and returns a status and chunks, or None to pass it on."""

    def __init__(self, redea, script, intercept, api="anthropic", model="scripted"):
        super().__init__(("127.0.0.1", 0), Handler)
        redea.serve(script)
        self.intercept, self.behind, self.requests = intercept, redea.model, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.flags = ["--model", f"{api}/{model}", "--base-url", self.url + APIS.get(api, "/v1")]
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        redea.stack.callback(self.server_close)
        redea.stack.callback(self.shutdown)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(sent := Sent(self.path, headers, json.loads(data or "{}")))
        status, chunks = self.server.intercept(sent) or self._pass_on(headers, data)
        self.send_response(status)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for chunk in chunks:
                self.wfile.write(chunk)

    do_GET = do_POST

    def _pass_on(self, headers, data):
        address = self.server.behind.url.removeprefix("http://")
        with contextlib.closing(HTTPConnection(address)) as behind:
            behind.request(self.command, self.path, data, headers)
            response = behind.getresponse()
            return response.status, [response.read()]

    def log_message(self, *_):
        pass
