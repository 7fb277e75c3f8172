"""Proxies and certificates, against servers on loopback that these tests start."""

import asyncio
import base64
import socket
import ssl
from contextlib import asynccontextmanager, closing, suppress

import pytest
import trustme

from redea.errors import RedeaError
from redea.inference.contract import ProviderError
from redea.inference.transport import HttpTransport
from redea.settings.declare import Settings

HELLO = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello"
REMOTE = "provider.invalid"  # only ever named to the test's own proxy, and never looked up


@asynccontextmanager
async def serving(answer=HELLO, tls=None, tunnel=None):
    """Yields its address, and the heads of the requests that it got."""
    heads = []

    async def handle(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        if tunnel:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(tunnel)
            heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(answer)
        await writer.drain()
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def fetch(url, environ):
    transport = HttpTransport(Settings(), environ)
    try:
        async with transport.request("POST", url, {"authorization": "Bearer key"}, b"") as response:
            return response.status, b"".join([chunk async for chunk in response.chunks()])
    finally:
        await transport.close()


@pytest.fixture
def private(tmp_path):
    """A server's TLS context, and the variable that makes a client trust it."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", REMOTE).configure_cert(context)
    bundle = tmp_path / "bundle.pem"
    bundle.write_bytes(trustme.CA().cert_pem.bytes() + b"# ours\n" + authority.cert_pem.bytes())
    return context, {"SSL_CERT_FILE": str(bundle)}


async def test_a_private_authority_is_trusted_only_when_named(private):
    context, trust = private
    async with serving(tls=context) as (address, _):
        assert await fetch(f"https://{address}", trust) == (200, b"hello")
        with pytest.raises(ProviderError, match="SSL_CERT_FILE") as caught:
            await fetch(f"https://{address}", {})
    assert caught.value.failure == "fatal"


async def test_https_is_tunnelled_so_that_the_proxy_sees_no_key(private):
    context, trust = private
    async with serving(tunnel=context) as (proxy, heads):
        environ = trust | {"HTTPS_PROXY": f"http://me:word@{proxy}"}
        assert await fetch(f"https://{REMOTE}/v1", environ) == (200, b"hello")
    assert heads[0].startswith(f"CONNECT {REMOTE}:443")
    assert base64.b64encode(b"me:word").decode() in heads[0]
    assert "Bearer key" not in heads[0] and "Bearer key" in heads[1]


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
async def test_loopback_is_not_proxied_and_other_hosts_are(variable):
    async with serving() as (proxy, proxied), serving() as (address, direct):
        await fetch(f"http://{REMOTE}/v1", {variable: proxy})
        await fetch(f"http://{address}/v1", {variable: proxy})
        await fetch(f"http://{address.replace('127.0.0.1', 'localhost')}/v1", {variable: proxy})
    assert [head.split()[1] for head in proxied] == [f"http://{REMOTE}/v1"]
    assert len(direct) == 2


async def test_no_proxy_exempts_a_host(monkeypatch):
    monkeypatch.setattr("redea.network.proxies._LOOPBACK", ())
    async with serving() as (proxy, proxied), serving() as (address, direct):
        await fetch(f"http://{address}", {"http_proxy": proxy, "NO_PROXY": "a.test, 127.0.0.0/8"})
        await fetch(f"http://{address}", {"http_proxy": proxy, "NO_PROXY": "*"})
        await fetch(f"http://{address}", {"http_proxy": proxy, "NO_PROXY": "a.test"})
    assert (len(direct), len(proxied)) == (2, 1)


async def test_a_proxy_that_refuses_the_password_is_final_and_the_password_is_not_shown():
    async with serving(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n") as (proxy, _):
        with pytest.raises(ProviderError, match="proxy") as caught:
            await fetch(f"https://{REMOTE}", {"HTTPS_PROXY": f"http://me:hunter2@{proxy}"})
    assert caught.value.failure == "fatal"
    assert "hunter2" not in str(caught.value)


async def test_a_request_cancelled_before_any_answer_is_dropped_at_the_first_bytes():
    asked, answer, left = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        asked.set()
        await answer.wait()
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        with suppress(ConnectionError):
            await reader.read()
        left.set()
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server, asyncio.timeout(20):
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        attempt = asyncio.create_task(fetch(url, {}))
        await asked.wait()
        attempt.cancel()
        await asyncio.wait([attempt])
        answer.set()
        await left.wait()
    assert attempt.cancelled()


async def test_no_cancellation_is_lost_in_a_busy_stream():
    async def flood(reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError), closing(writer):
            await reader.readuntil(b"\r\n\r\n")  # a client refuses an answer that comes first
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                writer.write(b"x")
                await writer.drain()
                await asyncio.sleep(0)

    async with await asyncio.start_server(flood, "127.0.0.1", 0) as server:
        transport = HttpTransport(Settings(), {})
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for attempt in range(100):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(attempt / 20_000) as limit:
                    async with transport.request("POST", url, {}, b"") as response:
                        async for _ in response.chunks():
                            assert not limit.expired()
        await transport.close()


async def test_a_redirect_is_not_followed():
    async with serving() as (elsewhere, heads):
        moved = f"HTTP/1.1 307 Moved\r\nLocation: http://{elsewhere}\r\nContent-Length: 0\r\n\r\n"
        async with serving(moved.encode()) as (address, _):
            assert await fetch(f"http://{address}", {}) == (307, b"")
    assert not heads


@pytest.mark.parametrize("answer", [b"", b"not HTTP\r\n\r\n", HELLO[:-2]])
async def test_a_broken_answer_is_transient(answer):
    async with serving(answer) as (address, _):
        with pytest.raises(ProviderError, match=address) as caught:
            await fetch(f"http://{address}", {})
    assert caught.value.failure == "transient"


async def test_a_server_or_proxy_that_is_not_listening_is_named():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(ProviderError, match=f"{address}.*refused"):
            await fetch(f"http://{address}", {})
        with pytest.raises(ProviderError, match=r"HTTPS_PROXY.*refused"):
            await fetch(f"https://{REMOTE}", {"HTTPS_PROXY": address})


@pytest.mark.parametrize(
    "content", [None, b"", b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"]
)
async def test_a_bad_bundle_names_its_variable(tmp_path, private, content):
    if content is not None:
        (tmp_path / "ca.pem").write_bytes(content)
    async with serving(tls=private[0]) as (address, _):
        with pytest.raises(RedeaError, match="REQUESTS_CA_BUNDLE"):
            await fetch(f"https://{address}", {"REQUESTS_CA_BUNDLE": str(tmp_path / "ca.pem")})
