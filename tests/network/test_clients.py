"""Every HTTP client reads proxies and authorities alike. All servers here are on loopback."""

import asyncio
import contextlib
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from redea.errors import RedeaError
from redea.inference.transport import HttpTransport
from redea.journal.postgres.bucket import Bucket
from redea.network.proxies import proxy_for
from redea.sandbox.network.proxy import Proxy
from redea.settings.declare import Settings
from tests.local.models import talking
from tests.mcp.servers import Use
from tests.sandbox.test_network import Script, resolving
from tests.support.box import Doorman
from tests.support.network import REMOTE, Authority, listening, proxying


async def provider(url, environ):
    """The client of providers, which tracing and `redea attach` use too."""
    async with contextlib.AsyncExitStack() as stack:
        transport = HttpTransport(Settings(), environ)
        stack.push_async_callback(transport.close)
        await stack.enter_async_context(transport.request("POST", url, {}, b""))


async def mcp(url, environ):
    entry = {"url": url, "headers": {"authorization": "key"}}
    use = Use(Path(environ["TEST_FOLDER"]), {"web": entry}, environ=environ)
    outcome = await use(search="web")
    await use.servers.close()
    raise RedeaError(outcome.text)


async def box(url, environ):
    place = urlsplit(url).netloc
    settings = Settings({"network.allow": [place, "127.0.0.1"]})
    client = Script(f"GET {url}/ HTTP/1.1\r\nHost: {place}\r\n\r\n".encode())
    client.read = lambda read=client.read: read() if client.pieces else asyncio.Event().wait()
    await Proxy(settings, environ, Doorman(), len, resolving("127.0.0.1")).serve(client)
    raise RedeaError(client.heard.decode())


async def s3(url, environ):
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    await Bucket("s3://blobs", environ | keys | {"AWS_ENDPOINT_URL": url}, 0).get("name")


async def hub(url, environ):
    folder = Path(environ["TEST_FOLDER"])
    places = {"HF_ENDPOINT": url, "HF_HOME": f"{folder}/hf", "HF_HUB_CACHE": f"{folder}/hf"}
    async with talking("org/model", folder, environ | places) as ask:
        await ask()


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ours/ca.pem")


@pytest.fixture
def reach(tmp_path, monkeypatch):
    """Has a client ask a server that refuses all. Gives whether it arrived, and the error."""
    for name in os.environ.copy():
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)

    async def run(client, host, variables, tls=None):
        heads, error = [], ""

        async def refuse(reader, writer):
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(b"HTTP/1.1 403 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

        async with listening(refuse, tls) as port:
            environ = {name: text.replace("PORT", str(port)) for name, text in variables.items()}
            with monkeypatch.context() as patch:
                for name, text in environ.items():  # where the libraries would find them
                    patch.setenv(name, text)
                try:
                    url = f"http{'s' * bool(tls)}://{host}:{port}"
                    await client(url, environ | {"TEST_FOLDER": str(tmp_path)})
                except RedeaError as caught:
                    error = str(caught)
        return bool(heads), error

    return run


@pytest.mark.parametrize("client", [provider, mcp, box, s3])
async def test_no_proxy_means_one_thing(reach, client, monkeypatch):
    monkeypatch.setattr("redea.network.proxies._LOOPBACK", ())
    for host, listed, exempt in [
        ("localhost", "*.localhost", True),
        ("localhost", "localhost:PORT", True),
        ("localhost", "a.test localhost", True),
        ("127.0.0.1", "*", True),
        ("127.0.0.1", "a.test, 127.0.0.0/8", True),
        ("localhost", "localhost:1,a.test", False),
    ]:
        async with proxying() as (proxy, proxied):
            arrived, _ = await reach(client, host, {"http_proxy": proxy, "NO_PROXY": listed})
        assert (arrived, not proxied) == (True, exempt), listed


@pytest.mark.parametrize(
    ("url", "listed", "exempt"),
    [
        ("https://api.corp.test", "*.corp.test", True),
        ("https://API.corp.test.", ".CORP.test", True),
        ("https://api.corp.test", "https://corp.test/", True),
        ("https://api.corp.test", "corp.test:443", True),
        ("http://api.corp.test", "corp.test:443", False),
        ("https://notcorp.test", "corp.test,.,,", False),
        ("https://192.0.2.7", "192.0.2.1/24", True),
        ("https://192.0.2.7", "2.7", False),
        ("https://[2001:db8::1]:8", "[2001:db8::1]:8", True),
        ("https://[2001:db8::1]", "2001:db8::/32", True),
        ("https://app.localhost", "", True),
        ("https://[::ffff:127.0.0.2]", "", True),
    ],
)
def test_the_forms_of_no_proxy(url, listed, exempt):
    assert (proxy_for(url, {"ALL_PROXY": "proxy.test:3128", "no_proxy": listed}) is None) == exempt


@pytest.mark.parametrize("scheme", ["http", "https", "socks", "socks5"])
@pytest.mark.parametrize("client", [provider, mcp, box, s3])
async def test_each_kind_of_proxy_and_never_for_loopback(reach, authority, client, scheme):
    async with proxying(scheme, authority.tls) as (proxy, proxied):
        environ = {"all_proxy": proxy, "REQUESTS_CA_BUNDLE": authority.file}
        assert (await reach(client, "127.0.0.1", environ))[0] and not proxied
        arrived, error = await reach(client, REMOTE, environ)
    if client is s3 and "socks" in scheme:
        assert "all_proxy is a SOCKS proxy" in error and "NO_PROXY" in error
    else:
        assert (arrived, set(proxied)) == (True, {REMOTE})


@pytest.mark.parametrize("client", [provider, mcp, box, s3])
async def test_a_bad_proxy_is_named_without_its_password(reach, client):
    _, error = await reach(client, REMOTE, {"HTTP_PROXY": "http://ada:hunter2#@127.0.0.1"})
    assert "HTTP_PROXY is not the URL" in error and "hunter2" not in error


@pytest.mark.parametrize("client", [provider, mcp, s3])
async def test_each_named_authority_is_trusted_beside_the_systems(
    reach, authority, client, tmp_path, monkeypatch
):
    other = Authority(tmp_path / "other/ca.pem")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR"):
        place = str(tmp_path / "ours") if name == "SSL_CERT_DIR" else authority.file
        environ = {"SSL_CERT_FILE": other.file, name: place}
        assert (await reach(client, "127.0.0.1", environ, authority.tls))[0], name
    environ = {"SSL_CERT_FILE": other.file}
    arrived, error = await reach(client, "127.0.0.1", environ, authority.tls)
    assert not arrived and (client is s3 or "(SSL_CERT_FILE)" in error)
    monkeypatch.setattr("redea.network.authorities._SYSTEM_BUNDLES", [authority.file])
    assert (await reach(client, "127.0.0.1", environ, authority.tls))[0]


@pytest.mark.parametrize("client", [provider, mcp, s3])
async def test_a_missing_bundle_is_named_and_does_not_stop_plain_http(reach, authority, client):
    environ = {"CURL_CA_BUNDLE": f"{authority.file}.gone"}
    assert "CURL_CA_BUNDLE names" in (await reach(client, "127.0.0.1", environ, authority.tls))[1]
    assert (await reach(client, "127.0.0.1", environ))[0]


async def test_a_model_is_fetched_through_the_proxy_and_its_authority(reach, authority):
    async with proxying("socks") as (proxy, proxied):
        environ = {"ALL_PROXY": proxy, "CURL_CA_BUNDLE": authority.file}
        _, error = await reach(hub, REMOTE, environ, authority.tls)
    assert "HTTP 403" in error and set(proxied) == {REMOTE}
