"""examples/support_chat.py, served for real and killed in mid-turn."""

import contextlib
import json
import re
import sqlite3
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.cli import call, say, until
from tests.support.manual import ROOT

ASKING = "I am sorry about your teapot. I will ask a colleague to approve the refund."
PAID = "Your refund of 24 euros is on its way, and should arrive within three days."
MESSAGE = {"id": "m1", "text": "Order 7 came broken."}


class Shop:
    def __init__(self, redea, env):
        command = [sys.executable, ROOT / "examples/support_chat.py"]
        output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, cwd=redea.workspace, env=env, **output)
        redea.stack.enter_context(self.process)
        redea.stack.callback(self.process.kill)
        found = (re.search(r"http://127\S+", line) for line in self.process.stderr)
        self.url = next(filter(None, found))[0]

    def ask(self, path, who, body=None):
        headers = {"Authorization": f"Bearer {who}-demo"}
        request = Request(self.url + path, body and json.dumps(body).encode(), headers)
        return build_opener(ProxyHandler({})).open(request, timeout=60)

    def chat(self):
        with self.ask("/chat", "ana", MESSAGE) as response:
            *pieces, end = map(json.loads, response)
        return "".join(piece["text"] for piece in pieces), end["outcome"]

    def kill_in_mid_reply(self, start):
        """Read the turn until the text that begins so has begun, and then `kill -9`."""
        with self.ask("/chat", "ana", MESSAGE) as response:
            assert any(start in json.loads(line)["text"] for line in response)
            self.process.kill()
            self.process.wait()


def test_a_refund_is_paid_once_although_the_server_is_killed_twice(redea):
    stalls = {"fault": {"cut_after": 4, "hang": True}}
    script = [call("orders"), call("refund", order=7) | say(ASKING) | stalls, say(PAID) | stalls]
    _, model, _, url = redea.serve(script)
    env = redea.env | {"REDEA_MODEL": model, "ANTHROPIC_BASE_URL": url, "PORT": "0"}

    def events(kind):
        return redea.events(kind, "support-ana")

    Shop(redea, env).kill_in_mid_reply(ASKING[:10])
    shop = Shop(redea, env)
    assert shop.chat() == (ASKING, "waiting")
    (request,) = json.load(shop.ask("/staff/ana", "rui"))
    assert request["arguments"] == {"order": 7}
    decision = {"request": request["id"], "approve": True}
    with pytest.raises(HTTPError, match="401"):
        shop.ask("/staff/ana", "ana", decision)
    shop.ask("/staff/ana", "rui", decision).close()
    shop.kill_in_mid_reply(PAID[:10])

    shop = Shop(redea, env)
    until(lambda: events("run_ended")[-1]["outcome"] == "done")  # although no client has asked
    assert shop.chat() == (f"{ASKING}\n\n{PAID}", "done")
    with pytest.raises(HTTPError, match="409"):
        shop.ask("/staff/ana", "rui", decision)
    with contextlib.closing(sqlite3.connect(redea.workspace / "shop.db")) as database:
        assert database.execute("SELECT order_id FROM refunds").fetchall() == [(7,)]
    listed, paid = (result["text"] for result in events("tool_result"))
    assert "teapot" in listed and "lamp" not in listed and paid == "Refunded 2400 cents."
    assert [event["actor"] for event in events("approval_decided")] == ["rui"]
    assert len(events("user_message")) == 1
