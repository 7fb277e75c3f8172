"""Runs the real `redea serve`, and speaks to it."""

import contextlib
import http.client
import json
import re
import signal
from typing import NamedTuple

from redea.server.tokens import TokenStore
from tests.support.cli import until


class Answer(NamedTuple):
    status: int
    body: object
    headers: object


class Message(NamedTuple):
    id: int | None
    name: str | None
    data: dict


class Server:
    """Requests are the driver ana's, about the session "s", unless they are told otherwise."""

    def __init__(self, redea, script, *flags, **options):
        self.redea, self.port = redea, 0
        self._flags = [*redea.serve(script, **options), *flags]
        self.driver = self.token("driver", name="ana")
        self.start()

    def start(self):
        self.process = self.redea.spawn("serve", "--port", self.port, *self._flags)
        self.greeting = ""
        while "--revoke" not in self.greeting:
            line = self.process.stdout.readline()
            assert line, self.process.stderr.read()
            self.greeting += line
        self.port = int(re.search(r"on port (\d+)", self.greeting)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def stop(self, number=signal.SIGTERM):
        """Returns all else that it printed."""
        self.process.send_signal(number)
        printed = "".join(self.process.communicate(timeout=60))
        assert "Traceback" not in printed, printed
        return printed

    def token(self, role, name=None, session=None, seconds=3600):
        with contextlib.closing(TokenStore(self.redea.home)) as records:
            return records.issue(role, name, session, seconds)[0]

    def _open(self, method, path, body, token, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self.redea.stack.callback(connection.close)
        token = self.driver if token is None else token
        sent = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, sent)
        return connection, connection.getresponse()

    def ask(self, path, body=None, *, token=None, headers=None, method=None):
        method = method or ("GET" if body is None else "POST")
        connection, response = self._open(method, path, body, token, headers)
        with contextlib.closing(connection):
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return Answer(response.status, json.loads(text) if is_json else text, response.headers)

    def get(self, rest="", session="s", **options):
        answer = self.ask(f"/v1/sessions/{session}{rest}", **options)
        assert answer.status == 200, answer.body
        return answer.body

    def begin(self, prompt="Do the task.", session="s", **more):
        answer = self.ask("/v1/sessions", {"prompt": prompt, "id": session, **more})
        assert (answer.status, answer.body) == (201, {"id": session})

    def command(self, kind, *, session="s", token=None, status=202, **fields):
        answer = self.ask(f"/v1/sessions/{session}/commands", {"kind": kind, **fields}, token=token)
        assert answer.status == status, answer.body
        return answer.body

    def await_status(self, status, session="s"):
        return until(lambda: (now := self.get(session=session))["status"] == status and now)

    def metric(self, name):
        return float(re.search(rf"(?m)^{name} (\S+)", self.ask("/metrics").body)[1])

    def stream(self, rest="/events", session="s", *, after=None, token=None):
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        _, response = self._open("GET", f"/v1/sessions/{session}{rest}", None, token, headers)
        assert response.status == 200, response.read()
        return _messages(response)


def _messages(response):
    fields = {}
    for line in response:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        fields[name] = value
        if line == b"\n" and "data" in fields:
            seq = int(fields["id"]) if "id" in fields else None
            yield Message(seq, fields.get("event"), json.loads(fields["data"]))
            fields = {}


def read_until(stream, kind="run_ended"):
    found = []
    for message in stream:
        found.append(message)
        if message.data.get("kind") == kind:
            return found
    raise AssertionError(f"the stream ended before {kind}")
