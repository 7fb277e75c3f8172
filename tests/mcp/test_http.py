import asyncio
import socket
import sys

from starlette.responses import Response, StreamingResponse

from tests.mcp.servers import Authority, Http, eventually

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
