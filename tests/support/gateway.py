"""A gateway on loopback, in front of the scripted model, that answers some requests itself."""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from tests.support.cli import APIS, call, say, together

OBLIGING = [  # a script that passes each step of `redea doctor --live`
    say("One, two, three."),
    together(call("look_up", key="north"), call("look_up", key="south")) | {"thinking": "Hm."},
    *map(say, ["The word is heron.", "It is green.", "OK.", "Fine."]),
]


@dataclass
class Sent:
    path: str
    headers: dict
    body: dict
    data: bytes


def error(status, message="", **fields):
    return status, [json.dumps({"error": {"message": message, **fields}}).encode()]


class Gateway(ThreadingHTTPServer):
    """`intercept` takes a `Sent`, and returns a status, chunks and any headers, or None."""

    def __init__(self, redea, script, intercept, api="anthropic", model="scripted"):
        super().__init__(("127.0.0.1", 0), Handler)
        redea.serve(script)
        self.intercept, self.behind, self.requests = intercept, redea.model, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.flags = ["--model", f"{api}/{model}", "--base-url", self.url + APIS.get(api, "/v1")]
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        redea.stack.callback(self.server_close)
        redea.stack.callback(self.shutdown)

    def pass_on(self, sent):
        with contextlib.closing(HTTPConnection(self.behind.url.removeprefix("http://"))) as behind:
            headers = sent.headers | {"content-length": str(len(sent.data))}
            behind.request("POST" if sent.data else "GET", sent.path, sent.data, headers)
            response = behind.getresponse()
            return response.status, [response.read()]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        is_form = "urlencoded" in headers.get("content-type", "")
        body = dict(parse_qsl(data.decode())) if is_form else json.loads(data or "{}")
        self.server.requests.append(sent := Sent(self.path, headers, body, data))
        status, chunks, *more = self.server.intercept(sent) or self.server.pass_on(sent)
        self.send_response(status)
        for name, value in dict(*more).items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for chunk in chunks:
                self.wfile.write(chunk)

    do_GET = do_POST

    def log_message(self, *_):
        pass
