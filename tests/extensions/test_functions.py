"""Functions that run in the caller's process."""

import asyncio
import http.server
import socket
import sys
import threading
import time
import urllib.request

import httpx2
import pytest
import requests

import redea
from redea.errors import RedeaError
from redea.extensions.adapter import as_tool
from redea.extensions.leaks import changed_variables, snapshot_variables
from tests.support.cli import until
from tests.support.tool_calls import Session


@pytest.fixture
def session(tmp_path):
    return Session(tmp_path, secrets={"TOKEN": "a-very-secret-value"}, ext={"unit": "kg"})


async def test_state_is_committed_only_with_a_good_result(session):
    @as_tool
    def change(ctx, how: str):
        ctx.state.setdefault("seen", []).append(how)
        if how == "first":
            ctx.state["flag"] = ctx.state["gone"] = 1
        if how == "second":
            ctx.state["flag"] = True
            del ctx.state["gone"]
        if how == "raise":
            raise ValueError("no good")
        if how == "exit":
            sys.exit(3)
        if how == "set":
            ctx.state["seen"].append({1})
        return ctx.settings["unit"]

    outcomes = [await session.call(change, how=h) for h in ("first", "raise", "exit", "set")]
    assert [outcome.status for outcome in outcomes] == ["ok", "error", "error", "error"]
    assert outcomes[1].text.startswith("ValueError: no good (test_functions.py, line")
    assert "ctx.state['seen'][2] is of type set. It returned: kg" in outcomes[3].text
    await session.call(change, how="second")
    assert repr(session.state) == repr({"functions": {"seen": ["first", "second"], "flag": True}})


async def test_reconcile_gets_the_key_and_arguments_and_updates_state(session):
    landed = {}

    async def find(ctx, text):
        ctx.state["found"] = text
        return landed.get(ctx.key)

    @as_tool
    @redea.tool(reconcile=find, key=lambda text: f"key-of-{text}")
    def publish(ctx, text: str, note: str = ""):
        landed[ctx.key] = {"receipt": 1}

    action = await publish.plan(session, {"text": "a", "note": "not needed"})
    assert action.intent == {"key": "key-of-a", "arguments": {"text": "a"}}
    assert publish.effect == "reconciled"
    assert await publish.reconcile(session, action.intent) is None
    await action.run()
    found = await publish.reconcile(session, action.intent)
    assert (found.text, found.facts[0].values) == ('{"receipt":1}', {"found": "a"})

    secret = await publish.plan(session, {"text": "a-very-secret-value"})
    assert "secret-value" not in str(secret.intent)
    with pytest.raises(RedeaError, match="not recorded"):
        await publish.reconcile(session, secret.intent)


async def test_an_overrun_is_unknown_and_not_reconciled_while_it_runs(session):
    release, noticed = threading.Event(), []

    @as_tool
    @redea.tool(reconcile=lambda: None, deadline=0.05)
    def slow(ctx):
        release.wait()
        noticed.append(ctx.cancelled)

    outcome = await session.call(slow)
    assert outcome.status == "unknown" and "may still be running" in outcome.text
    with pytest.raises(RedeaError, match="still running"):
        await slow.reconcile(session, {})
    release.set()
    until(lambda: not any(thread.name == "slow" for thread in threading.enumerate()))
    assert noticed == [True] and await slow.reconcile(session, {}) is None


async def test_an_async_tool_runs_on_the_callers_loop_and_is_cancelled(session):
    started, ended = asyncio.Event(), asyncio.Event()

    async def wait():
        started.set()
        try:
            await asyncio.sleep(600)
        finally:
            ended.set()

    call = asyncio.create_task(session.call(as_tool(wait)))
    await started.wait()
    call.cancel()
    await asyncio.wait([call])
    await ended.wait()
    assert call.cancelled()


async def test_progress_is_bounded_and_the_view_is_redacted(session):
    async def noisy(ctx):
        for number in range(5000):
            ctx.progress(f"{number} {'x' * 3000}")
        ctx.view("table", rows=[["a-very-secret-value"]])

    outcome = await session.call(as_tool(noisy))
    assert outcome.view == {"type": "table", "rows": [["[redacted:TOKEN]"]]}
    assert len(session.progressed) == 1000 and session.progressed[-1].startswith("4999 ")
    assert max(map(len, session.progressed)) == 2000


async def test_a_function_goes_on_as_a_job_until_it_is_killed(session):
    @redea.tool(deadline=60)
    def watch(ctx):
        ctx.background()
        ctx.progress("watching")
        while not ctx.cancelled:
            time.sleep(0.01)

    outcome = await session.call(as_tool(watch))
    assert "as job 1" in outcome.text and outcome.facts[0].command == "watch"
    job = session.jobs.live[1]
    await job.kill()
    assert job.end.result().ended_by == "kill" and job.output.take().startswith("watching\n")


class Flaky(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hang":
            self.rfile.read(1)
        elif self.path == "/cut":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")
        elif self.path != "/drop":
            self.send_error(int(self.path[1:]))

    def log_message(self, *arguments):
        pass


def with_urllib(url, timeout):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout).read()


def with_requests(url, timeout):
    with requests.Session() as client:
        client.trust_env = False
        client.get(url, timeout=timeout).raise_for_status()


def with_httpx(url, timeout):
    httpx2.get(url, timeout=timeout, trust_env=False, verify=False).raise_for_status()


@pytest.mark.parametrize("get", [with_urllib, with_requests, with_httpx])
async def test_a_lost_reply_is_not_taken_for_a_failure(session, get):
    @as_tool
    def fetch(url: str):
        try:
            get(url, 0.05 if url.endswith("hang") else 60)
        except Exception as error:
            raise RuntimeError("as an SDK would wrap it") from error

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server,
        socket.socket() as deaf,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        deaf.bind(("127.0.0.1", 0))
        base = f"http://127.0.0.1:{server.server_port}"
        try:
            for url, lost in {
                f"{base}/hang": TimeoutError,
                f"{base}/504": TimeoutError,
                f"{base}/drop": ConnectionError,
                f"{base}/cut": ConnectionError,
                f"http://127.0.0.1:{deaf.getsockname()[1]}": ConnectionError,
            }.items():
                with pytest.raises(lost):
                    await session.call(fetch, url=url)
            assert (await session.call(fetch, url=f"{base}/404")).status == "error"
        finally:
            server.shutdown()


COUNTS = {"calls": [0]}


def test_state_outside_ctx_is_named():
    total = 0

    def leaky(cache=[]):  # noqa: B006
        nonlocal total
        total += 1
        COUNTS["calls"][0] += 1
        cache.append(1)

    before = snapshot_variables(leaky)
    assert changed_variables(leaky, before) == ()
    leaky()
    changed = changed_variables(leaky, before)
    assert changed == ("leaky.cache", "leaky.total", "test_functions.COUNTS")
