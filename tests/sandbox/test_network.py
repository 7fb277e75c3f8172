"""The way out, against servers on loopback. Names and private addresses are only ever judged."""

import asyncio
import base64
import contextlib
import os
import random
import socket
import sys
from ipaddress import ip_address

import pytest

from redea.sandbox import hosts
from redea.sandbox.network.proxy import Proxy
from redea.sandbox.network.router import Refusal, Router
from redea.settings.declare import Settings
from tests.support.box import Doorman, run, start, until

PYTHON = os.path.realpath(sys.executable)
CURL = "curl -sS -m 20"
BODY = random.Random(1).randbytes(3_000_000)


class Server:
    """Answers each request with BODY, and acts as a proxy's far end too."""

    def __init__(self):
        self.requests = []

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"CONNECT"):
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                head += await reader.readuntil(b"\r\n\r\n")
            size = int(head.lower().partition(b"content-length:")[2].split(b"\r")[0] or 0)
            self.requests.append(head + await reader.readexactly(size))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY))
            await writer.drain()


@pytest.fixture
async def server():
    found = Server()
    async with await asyncio.start_server(found.serve, "127.0.0.1", 0) as listener:
        found.place = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield found


class Script:
    """A client of the proxy that says its pieces and hangs up."""

    def __init__(self, *pieces):
        self.pieces, self.heard, self.closed = list(pieces), b"", False

    async def read(self):
        return self.pieces.pop(0) if self.pieces else b""

    async def send(self, data):
        self.heard += data
        return True

    def close(self):
        self.closed = True


def resolving(*addresses, log=None):
    async def resolver(host):
        (log if log is not None else []).append(host)
        return [hosts.address(address) for address in addresses]

    return resolver


@pytest.mark.system
@pytest.mark.parametrize("way", ["", "--noproxy ''", "--noproxy '' --proxytunnel"])
async def test_a_listed_server_is_reached_and_recorded(tier, way, opener, workspace, server):
    gate = Doorman()
    (workspace / "up").write_bytes(BODY)
    async with opener(workspace, {"network.allow": [server.place]}, gate=gate) as box:
        script = f"{CURL} {way} -H Expect: --data-binary @up -o down http://{server.place}/a?b"
        assert (await run(box, script))[0] == ""
    assert (workspace / "down").read_bytes() == BODY
    assert server.requests[0].startswith(b"POST /a?b HTTP/1.1\r\n")
    assert server.requests[0].endswith(BODY)
    assert ([passage.allowed for passage in gate.passages], gate.asked) == ([True], [])


@pytest.mark.system
async def test_an_unlisted_server_is_refused_with_the_remedy(tier, opener, workspace, server):
    gate = Doorman(answer=True)
    async with opener(workspace, {"network.allow": ["pypi"]}, gate=gate) as box:
        output, end = await run(box, f"{CURL} --noproxy '' http://{server.place}/")
    assert f"""--set 'network.allow=["pypi", "{server.place}"]'""" in output
    assert end.notes == (output.strip(),) == (gate.passages[0].reason,)
    assert (server.requests, gate.asked) == ([], [])


async def test_going_round_the_proxy_is_explained(opener, workspace, server):
    async with opener(workspace) as box:
        output, _ = await run(box, f": </dev/tcp/{server.place.replace(':', '/')}")
        assert f"""'network.allow=["{server.place}"]'""" in await box.explain(output)
        assert "network.allow" in await box.explain("ssh: Could not resolve hostname a.example")


@pytest.mark.system
async def test_the_proxy_reaches_into_another_machine(opener, workspace, server, ssh):
    settings = {"sandbox.backend": "command", "sandbox.command": ssh}
    async with opener(workspace, {**settings, "network.allow": [server.place]}) as box:
        script = f"for i in $(seq 8); do {CURL} --noproxy '' http://{server.place} & done | wc -c"
        assert int((await run(box, script))[0]) == 8 * len(BODY)


@pytest.mark.system
async def test_a_dev_server_in_one_job_answers_the_next(tier, opener, workspace):
    (workspace / "index.html").write_text("hello")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    async with opener(workspace) as box:
        assert (await run(box, f"{CURL} localhost:{port}"))[1].status == 7
        _, log = await start(box, f"{PYTHON} -m http.server -b 127.0.0.1 {port}")
        await until(lambda: "Serving" in log.text)
        assert (await run(box, f"{CURL} localhost:{port} 127.0.0.1:{port}"))[0] == "hellohello"


@pytest.mark.parametrize(
    "address",
    "127.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.1.1 169.254.7.7 100.64.0.1 224.0.0.1 :: ::1 "  # noqa: SIM905
    "255.255.255.255 fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::".split(),
)
async def test_no_name_or_approval_unlocks_a_private_address(address):
    gate = Doorman(answer=True)
    router = Router(Settings({"network.allow": ["listed.example"]}), {}, gate, resolving(address))
    for host in ("listed.example", "approved.example"):
        with pytest.raises(Refusal, match="private address"):
            await router.admit(host, 443)
    with pytest.raises(Refusal):
        await router.admit(str(hosts.address(address)), 443)
    assert gate.asked == [("approved.example", 443)]
    assert [passage.allowed for passage in gate.passages] == [False] * 3


async def test_only_judged_addresses_are_used():
    allow = Settings({"network.allow": ["*", "10.1.0.0/16"]})
    router = Router(allow, {}, Doorman(), resolving("10.2.0.1", "10.1.0.1", "198.51.100.1"))
    assert await router.admit("a.example", 80) == [*map(ip_address, ("10.1.0.1", "198.51.100.1"))]
    with pytest.raises(Refusal):
        await router.admit("192.168.0.1", 80)


async def test_a_name_is_asked_about_once_and_not_looked_up_before():
    class Slow(Doorman):
        is_repeated = False

        async def ask(self, host, port):
            await asyncio.sleep(0)
            return await super().ask(host, port)

    gate, lookups = Slow(), []
    router = Router(Settings(), {}, gate, resolving("198.51.100.1", log=lookups))
    attempts = [router.admit("pypi.org", 443) for _ in range(5)]
    refusals = await asyncio.gather(*attempts, return_exceptions=True)
    assert all('network.allow=["pypi"]' in refusal.reason for refusal in refusals)
    assert (len(gate.asked), len(gate.passages), lookups) == (1, 5, [])
    gate.answer = True
    assert await router.admit("pypi.org", 443)


async def test_a_decision_that_cannot_be_recorded_is_a_refusal(server):
    class Broken(Doorman):
        async def record(self, passage):
            raise OSError("disk full")

    client = Script(f"GET http://{server.place}/ HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    await Proxy(Settings({"network.allow": [server.place]}), {}, Broken(), len).serve(client)
    assert client.heard.startswith(b"HTTP/1.1 403")
    assert server.requests == []


def test_what_entries_mean():
    allow = hosts.Allowlist(["Example.org.", "*.git.example", "db.example:5432", "[::1]:80", "npm"])
    yes = ["example.org:1", "a.b.git.example:443", "db.example:5432", "[::1]:80"]
    no = ["a.example.org:443", "badexample.org:443", "git.example:443", "db.example:80", "[::1]:81"]
    assert [place for place in yes + no if allow.lists(*hosts.split(place))] == yes
    assert allow.lists("registry.npmjs.org", 443)
    for odd in ("2130706433", "0x7f.1", "127.1", "0177.0.0.1", "a@b.org", "b.org:0", "é.org", ""):
        with pytest.raises(ValueError, match="not a host"):
            hosts.split(odd)
    for entry in ("https://example.org", "example.org/path", "*example.org", "a b"):
        with pytest.raises(ValueError, match="is none of"):
            hosts.Allowlist([entry])


@pytest.mark.parametrize("tunnel", [False, True])
async def test_the_users_proxy_is_chained(server, tunnel):
    environ = dict.fromkeys(("HTTP_PROXY", "https_proxy"), f"http://ada:p%40ss@{server.place}")
    proxy = Proxy(Settings({"network.allow": ["a.example"]}), environ, Doorman(), len, resolving())
    get = b"GET http://a.example/ HTTP/1.1\r\nHost: b.example\r\n\r\n"
    rider = b"GET http://b.example/ HTTP/1.1\r\nHost: b.example\r\n\r\n"
    connect = b"CONNECT a.example:443 HTTP/1.1\r\nHost: a.example\r\n\r\n"
    client = Script(connect + get if tunnel else get + rider)
    await proxy.serve(client)
    (request,) = server.requests
    assert client.heard.endswith(BODY)
    assert request.startswith((connect if tunnel else get).split(b"\r")[0])
    assert base64.b64encode(b"ada:p@ss") in request
    assert tunnel or b"b.example" not in request


async def test_no_proxy_is_honoured(server):
    environ = {"http_proxy": f"http://{server.place}", "NO_PROXY": "other, .example"}
    proxy = Proxy(Settings({"network.allow": ["a.example"]}), environ, Doorman(), len, resolving())
    client = Script(b"GET http://a.example/ HTTP/1.1\r\nHost: a.example\r\n\r\n")
    await proxy.serve(client)
    assert b"does not resolve" in client.heard
    assert server.requests == []


async def test_fuzzed_requests_get_an_answer_and_never_pass():
    dice, gate = random.Random(3), Doorman()
    proxy = Proxy(Settings(), {}, gate, len, resolving())
    seeds = [
        b"CONNECT a.example:443 HTTP/1.1\r\nHost: a.example\r\n\r\n",
        b"POST http://[2001:db8::1]:8/p?q HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi",
        b"GET http://a.example/ HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
    ]
    spice = [b"\r\n", b"\0", b"@", b":", b"[", b"]", b"%", b"\xff", b" ", b"9" * 30, b"a" * 20_000]
    statuses = set()
    for _ in range(3000):
        data = bytearray(dice.choice(seeds))
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(data) + 1)
            data[at : at + dice.randint(0, 3)] = dice.choice([*spice, dice.randbytes(2), b""])
        cut = dice.randint(1, len(data))
        client = Script(bytes(data[:cut]), bytes(data[cut:]))
        await proxy.serve(client)
        assert client.closed
        statuses.add(client.heard[:12])
    assert statuses == {b"HTTP/1.1 400", b"HTTP/1.1 403"}
    assert all(hosts.split(hosts.join(p.host, p.port)) == (p.host, p.port) for p in gate.passages)
    assert not any(passage.allowed for passage in gate.passages)


async def test_a_program_without_a_proxy_reaches_a_listed_name(
    opener, workspace, tier, monkeypatch
):
    looked_up, real = [], socket.getaddrinfo

    def look_up(host, *more, **options):
        looked_up.append(host)
        return real("127.0.0.2" if host == "db.corp.test" else host, *more, **options)

    async def answer(reader, writer):
        writer.write(b"ready\n")
        writer.close()

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    async with await asyncio.start_server(answer, "127.0.0.2", 0) as server:
        port, gate = server.sockets[0].getsockname()[1], Doorman()
        settings = {"network.allow": (f"*.corp.test:{port}", "127.0.0.2")}
        async with opener(workspace, settings, gate=gate) as box:
            script = f"cat </dev/tcp/db.corp.test/{port}; getent hosts leak.test || echo unknown"
            assert (await run(box, script))[0] == "ready\nunknown\n"
    assert [(one.host, one.allowed) for one in gate.passages] == [("db.corp.test", True)]
    assert "leak.test" not in looked_up
