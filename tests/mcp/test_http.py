import asyncio
import json
import socket
import sys
from unittest import mock

import pytest
from starlette.responses import Response, StreamingResponse

from tests.mcp.servers import Authority, Http, eventually
from tests.support.network import proxying

pytestmark = pytest.mark.slow

ADD = {"call": "web__add", "arguments": {"a": 2, "b": 3}}
BROWSER = "import sys, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(sys.argv[1])"


async def test_headers_are_expanded_sent_and_kept_secret(using, http):
    entry = {"url": http.url, "headers": {"Authorization": "Bearer ${WEB}"}}
    use = using({"web": entry}, environ={"WEB": "hunter2-abc"})
    assert [secret.value for secret in use.servers.secrets()] == ["hunter2-abc"]
    assert (await use(**ADD)).text == "5"
    assert {r.headers["authorization"] for r in http.requests} == {"Bearer hunter2-abc"}
    assert use.shown == ["halfway\n"]


async def test_the_older_transport_of_server_sent_events(using):
    with Http(sse=True).running() as server:
        use = using({"web": {"type": "sse", "url": server.url}})
        assert (await use(**ADD)).text == "5"
        await use.servers.close()


async def test_cancelling_stops_the_servers_work(using, http):
    use = using({"web": {"url": http.url}})
    call = asyncio.create_task(use(call="web__hang"))
    await eventually(lambda: http.calls)
    call.cancel()
    await eventually(lambda: http.calls == ["hang", "stopped"])
    assert (await use(**ADD)).text == "5"


async def test_a_lost_reply_is_unknown_and_not_sent_again(using, http):
    use = using({"web": {"url": http.url}})
    cut_short = StreamingResponse(iter([b": working\n\n"]), media_type="text/event-stream")
    replies = [Response(status_code=504), cut_short]
    http.guard = lambda request, body: b"tools/call" in body and replies.pop()
    assert (await use(**ADD)).status == "unknown"
    assert len(replies) == 1
    outcome = await use(**ADD)
    assert outcome.status == "unknown"
    assert "HTTP 504" in outcome.text


async def test_a_server_that_is_down_or_refuses_is_a_plain_error(using, http):
    http.guard = lambda request, body: Response(status_code=401)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        down = {"url": f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp"}
        use = using({"down": down, "web": {"url": http.url, "headers": {"authorization": "x"}}})
        outcome = await use(call="down__add")
    assert (outcome.status, outcome.text[:20]) == ("error", "down is unavailable:")
    assert "HTTP 401" in (await use(**ADD)).text
    http.guard = lambda request, body: None
    assert (await use(**ADD)).text == "5"


async def test_logging_in_refreshing_and_logging_out(using, http, redea):
    http.guard = authority = Authority(http)
    use = using({"web": {"url": http.url}})
    assert "`redea mcp login web`" in (await use(**ADD)).text

    browser = redea.write("browser", f"#!{sys.executable}\n{BROWSER}")
    browser.chmod(0o700)
    redea("mcp", "add", "web", http.url)
    assert "2 tools" in redea("mcp", "login", "web", env={"BROWSER": str(browser)}).stdout
    [store] = (redea.home / "mcp").iterdir()
    assert (store.parent.stat().st_mode & 0o777, store.stat().st_mode & 0o777) == (0o700, 0o600)
    assert (await use(**ADD)).text == "5"

    authority.access = "expired"
    assert (await use(**ADD)).text == "5"
    assert authority.grants == ["authorization_code", "refresh_token"]
    assert http.calls == ["add", "add"]
    assert "redacted" in use.ctx.redactor.text(authority.access)

    redea("mcp", "logout", "web")
    assert authority.refresh.encode() not in store.read_bytes()
    assert "`redea mcp login web`" in (await use(**ADD)).text


@pytest.mark.parametrize("key", ["clientId", "clientMetadataUrl"])
def test_a_login_can_name_a_client_in_place_of_registering_one(http, redea, key):
    http.guard = authority = Authority(http)
    name = "https://example.org/client.json"
    oauth = {key: name} | ({"issuer": http.origin} if key == "clientId" else {})
    servers = {"mcpServers": {"web": {"url": http.url, "oauth": oauth}}}
    redea.write("../redea-home/mcp.json", json.dumps(servers))
    browser = redea.write("browser", f"#!{sys.executable}\n{BROWSER}")
    browser.chmod(0o700)
    assert "2 tools" in redea("mcp", "login", "web", env={"BROWSER": str(browser)}).stdout
    assert authority.client == name


@pytest.mark.parametrize("kind", ["sse", "http", ""])
async def test_an_sse_server_is_found_whatever_the_entry_says_and_may_say_much(using, kind):
    with Http(sse=True).running() as server:
        server.add_tool(lambda: "x" * 1_200_000, "large", structured_output=False)
        use = using({"web": {"type": kind, "url": server.url}})
        assert len((await use(call="web__large")).text) == 1_200_000
        await use.servers.close()


async def test_a_wrong_address_is_reported_as_the_first_answer(using, http):
    outcome = await using({"web": {"url": f"{http.origin}/elsewhere"}})(**ADD)
    assert outcome.status == "error" and "HTTP 404" in outcome.text


class Sessions:
    """A guard that holds a server to the handshake, which has sessions, and can spoil listings."""

    def __init__(self):
        self.opened, self.replies = 0, []

    def __call__(self, request, body):
        self.opened += b'"initialize"' in body
        if b"server/discover" in body and request.url.path == "/mcp":
            return Response(status_code=400)
        return b"tools/list" in body and self.replies and self.replies.pop(0)


def too_many(seconds):
    return Response(status_code=429, headers={"retry-after": seconds})


@pytest.mark.parametrize("sse", [False, True])
async def test_a_busy_server_keeps_its_session_and_is_left_alone(using, sse):
    with Http(sse).running() as server:
        server.guard = guard = Sessions()
        use = using({"web": {"url": server.url, "type": "sse" if sse else "http"}})
        assert (await use(**ADD)).text == "5"
        opened = guard.opened
        for reply in (too_many("0"), Response(status_code=500)):
            guard.replies = [reply]
            assert (await use(**ADD)).text == "5"
        guard.replies, before = [too_many("3600")], len(server.requests)
        for _ in range(2):
            assert "web is busy, and wants no call for" in (await use(**ADD)).text
        assert (len(server.requests), guard.opened) == (before + 1, opened)
        assert "DELETE" not in [request.method for request in server.requests]
        await use.servers.close()


@pytest.mark.parametrize("sse", [False, True])
async def test_a_call_that_is_refused_is_an_error_and_one_at_a_gateway_is_unknown(using, sse):
    with Http(sse).running() as server:
        replies = [too_many("0"), Response(status_code=502)]
        server.guard = lambda request, body: b"tools/call" in body and replies and replies.pop(0)
        use = using({"web": {"url": server.url, "type": "sse" if sse else "http"}})
        outcomes = [await use(**ADD) for _ in range(3)]
        assert [outcome.status for outcome in outcomes] == ["error", "unknown", "ok"]
        assert "HTTP 429" in outcomes[0].text and server.calls == ["add"]
        await use.servers.close()


async def test_a_session_outlasts_a_cut_connection(using, http):
    async def cut(scope, receive, send):
        headers = [(b"content-type", b"application/json"), (b"content-length", b"9")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    http.guard = guard = Sessions()
    use = using({"web": {"url": http.url}})
    await use(**ADD)
    guard.replies = [cut]
    assert ((await use(**ADD)).text, guard.replies, guard.opened) == ("5", [], 1)


@pytest.mark.parametrize("status", [404, 400])
async def test_the_model_is_told_of_a_session_that_the_server_forgot(using, http, status):
    http.guard = guard = Sessions()
    use = using({"web": {"url": http.url}})
    await use(**ADD)
    guard.replies = [Response(status_code=status)]
    outcome = await use(**ADD)
    assert outcome.text.startswith("5\n[The connection to web was lost") and guard.opened == 2


async def test_a_login_is_refreshed_through_the_proxy(using, http, redea):
    http.origin = http.origin.replace("127.0.0.1", "localhost")
    http.url = f"{http.origin}/mcp"
    http.guard = authority = Authority(http)
    browser = redea.write("browser", f"#!{sys.executable}\n{BROWSER}")
    browser.chmod(0o700)
    redea("mcp", "add", "web", http.url)
    redea("mcp", "login", "web", env={"BROWSER": str(browser)})
    authority.access = "expired"
    async with proxying("socks") as (proxy, proxied):
        with mock.patch("redea.network.proxies._LOOPBACK", ()):
            use = using({"web": {"url": http.url}}, environ={"ALL_PROXY": proxy})
            before = len(http.requests)
            assert (await use(**ADD)).text == "5"
            await use.servers.close()
    assert len(proxied) == len({request.client.port for request in http.requests[before:]})
    assert authority.grants[-1] == "refresh_token"
