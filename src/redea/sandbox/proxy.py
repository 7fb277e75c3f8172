"""The HTTP and CONNECT proxy through which sandboxed commands reach the network.

Commands have no network of their own, so the stub passes their connections here. `Proxy` speaks
HTTP to the command. `Router` checks the allowlist, may ask the user, and connects. A decision is
recorded before any byte leaves. A name is looked up only once it is allowed, and only the addresses
that were checked are used.
"""

import asyncio
import base64
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import cached_property
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import SplitResult, unquote, urlsplit

import h11
from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy as SocksProxy

from redea.errors import UsageError
from redea.network.authorities import trust_authorities
from redea.network.proxies import port_of, proxy_for
from redea.sandbox import hosts
from redea.sandbox.contract import NetworkDecision, NetworkGate
from redea.sandbox.denials import grant
from redea.sandbox.git_login import GIT_HOST
from redea.sandbox.hosts import Address, Allowlist
from redea.sandbox.settings import ATTEMPT_HOSTS, NETWORK_ALLOW
from redea.settings.declare import Settings

_REQUEST_HEAD_SECONDS = 60
_CANNOT_CONNECT = (OSError, ValueError, EOFError, asyncio.LimitOverrunError, ProxyError, UsageError)
_HOP_BY_HOP = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


Resolver = Callable[[str], Awaitable[list[Address]]]
_CONNECT_SECONDS = 10  # seconds for each address
_TUNNEL_SECONDS = 30  # for the user's own proxy to open one


class ProxyClient(Protocol):
    """A connection from inside the sandbox."""

    async def read(self) -> bytes: ...
    async def send(self, data: bytes) -> bool: ...
    def accept(self) -> None: ...
    def close(self) -> None: ...


class Service(Protocol):
    """Answers the requests for a host name of redea's own."""

    async def serve(
        self, client: ProxyClient, parser: h11.Connection, head: h11.Request
    ) -> None: ...


class Refusal(Exception):
    """A connection is not made. The client gets this HTTP status and reason."""

    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class Upstream(NamedTuple):
    """A connection to a server, or to the user's own proxy."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    proxy_headers: list[tuple[bytes, bytes]] | None = None  # if it leads to the user's own proxy


async def lookup(host: str) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [address for *_, place in found if (address := hosts.address(str(place[0])))]


class Proxy:
    """Serves the connections of one sandbox. Each refusal is also passed to `note`."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        gate: NetworkGate,
        note: Callable[[str], None],
        resolver: Resolver = lookup,
    ) -> None:
        self.router = Router(settings, environ, gate, resolver)
        self.git_relay: Callable[[], Service | None] = lambda: None
        self._note = note

    async def serve(self, client: ProxyClient, port: int = 0, host: str = "") -> None:
        """Serve one connection. With a port it leads there, by default on the host's loopback."""
        try:
            if port:
                upstream = await self.router.connect_directly(host, port)
                client.accept()
                await _tunnel(client, upstream, b"")
            else:
                await self._serve(client)
        except Refusal as refusal:
            self._note(refusal.reason)
            await client.send(b"" if port else error_response(refusal.status, refusal.reason))
        except (OSError, h11.ProtocolError):  # either side hung up, or broke off a body
            pass
        finally:
            client.close()

    async def _serve(self, client: ProxyClient) -> None:
        parser = h11.Connection(h11.SERVER)
        try:
            async with asyncio.timeout(_REQUEST_HEAD_SECONDS):
                request = await next_event(parser, client)
            if not isinstance(request, h11.Request):
                return
            host, port, path = _target(request)
        except (h11.RemoteProtocolError, ValueError) as error:
            await client.send(
                error_response(400, f"The sandbox's proxy cannot read this: {error}.")
            )
            return
        if host == GIT_HOST and (relay := self.git_relay()):
            await relay.serve(client, parser, request)
            return
        upstream = await self.router.connect(host, port, path is None)
        if path is None:
            await client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await _tunnel(client, upstream, parser.trailing_data[0])
        else:
            authority = hosts.join(host, port).removesuffix(":80")
            await _exchange(
                client,
                upstream,
                _forward_request(parser, client, upstream, request, authority, path),
            )


class Router:
    """Decides on each connection, has the decision recorded, and connects."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], gate: NetworkGate, resolver: Resolver
    ) -> None:
        self._environ, self._gate, self._resolver = environ, gate, resolver
        self._asking: dict[tuple[str, int], asyncio.Future[bool]] = {}
        self.adopt(settings)

    def adopt(self, settings: Settings) -> None:
        self._settings, self._allowlist = settings, Allowlist(settings[NETWORK_ALLOW])

    async def connect(
        self, host: str, port: int, tunnel: bool, *, directly: bool = False
    ) -> Upstream:
        addresses, where = await self.admit(host, port), hosts.join(host, port)
        try:
            proxy = proxy_for(f"{'https' if tunnel else 'http'}://{where}", self._environ)
            if proxy is None or directly:
                return await _dial([str(address) for address in addresses], port)
            if proxy.url.scheme == "socks5h":
                return await _through_socks(proxy.url, host, port)
            tls = self._tls if proxy.url.scheme == "https" else None
            return await _through_proxy(proxy.url, tls, where if tunnel else None)
        except _CANNOT_CONNECT as error:
            cause = str(error).rstrip(".") or "no answer"
            raise Refusal(502, f"{where} is allowed, but cannot be reached: {cause}.") from None

    async def connect_directly(self, host: str, port: int) -> Upstream:
        """Connect as a program that ignores proxies would. No host is the user's loopback."""
        host = host or ("127.0.0.1" if self._allowlist.lists("127.0.0.1", port) else "localhost")
        try:
            host, _ = hosts.split(hosts.join(host, port))
        except ValueError as error:
            raise Refusal(400, f"The sandbox refused a connection: {error}.") from None
        return await self.connect(host, port, True, directly=True)

    async def admit(self, host: str, port: int) -> list[Address]:
        """Return the addresses that may be used, once that is recorded, or raise Refusal."""
        try:
            try:
                addresses, reason = await self._decide(host, port)
            except Refusal as refusal:
                await self._gate.record(NetworkDecision(host, port, False, refusal.reason))
                raise
            await self._gate.record(NetworkDecision(host, port, True, reason))
        except Refusal:
            raise
        except Exception as error:
            reason = f"{hosts.join(host, port)} was refused, as no decision was recorded: {error}"
            raise Refusal(403, reason) from None
        return addresses

    async def _decide(self, host: str, port: int) -> tuple[list[Address], str]:
        """Return the addresses that may be used, and the reason why."""
        where, literal = hosts.join(host, port), hosts.address(host)
        listed = self._allowlist.lists(host, port)
        # A name is looked up only once it is allowed, because the look-up itself could leak data.
        if not listed and (hosts.is_local(host) or not await self._ask(host, port)):
            entry = where if hosts.is_local(host) or port not in (80, 443) else host
            entry = next((name for name, its in hosts.REGISTRIES.items() if entry in its), entry)
            raise self._refusal(f"The sandbox refused a connection to {where}.", entry)
        if listed and self._gate.is_repeated:
            await self._ask_for_attempt(host, port)
        addresses = [literal] if literal else await self._resolver(host)
        admitted = [found for found in addresses if self._allowlist.admits(host, found, port)]
        if addresses and not admitted:
            private = hosts.join(str(addresses[0]), port)
            cause = f"The sandbox refused {where}, which is at the private address {addresses[0]}."
            raise self._refusal(cause, private)
        return admitted, f"listed in {NETWORK_ALLOW.key}" if listed else "approved"

    async def _ask_for_attempt(self, host: str, port: int) -> None:
        if not (
            Allowlist(self._settings[ATTEMPT_HOSTS]).lists(host, port)
            or await self._ask(host, port)
        ):
            remedy = grant(self._settings, ATTEMPT_HOSTS, where := hosts.join(host, port))
            cause = f"The sandbox refused a connection to {where}, as each attempt would make it."
            raise Refusal(403, f"{cause} The user can allow it with {remedy}.")

    def _refusal(self, cause: str, entry: str) -> Refusal:
        remedy = grant(self._settings, NETWORK_ALLOW, entry)
        return Refusal(403, f"{cause} The user can allow it with {remedy}.")

    async def _ask(self, host: str, port: int) -> bool:
        """Ask the session. Connections that open at once to one host share the question."""
        if (host, port) in self._asking:
            return await asyncio.shield(self._asking[host, port])
        shared = self._asking[host, port] = asyncio.get_running_loop().create_future()
        answer = False
        try:
            answer = await self._gate.ask(host, port)
        finally:
            del self._asking[host, port]
            shared.set_result(answer)
        return answer

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return trust_authorities(ssl.create_default_context(), self._environ)


class _Target(NamedTuple):
    """Where a request wants to go."""

    host: str
    port: int
    path: str | None  # None for a tunnel


def _target(request: h11.Request) -> _Target:
    text = request.target.decode("ascii")
    if request.method == b"CONNECT":
        host, port = hosts.split(text)
        return _Target(host, port or 443, None)
    url = urlsplit(text)
    if url.scheme != "http":
        raise ValueError("this is a proxy, which takes CONNECT or a whole http:// address")
    host, port = hosts.split(url.netloc)
    return _Target(host, port or 80, (url.path or "/") + f"?{url.query}" * ("?" in text))


async def next_event(parser: h11.Connection, client: ProxyClient) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await client.read())
    return event


async def _forward_request(
    parser: h11.Connection,
    client: ProxyClient,
    upstream: Upstream,
    request: h11.Request,
    authority: str,
    path: str,
) -> None:
    """Send one request, encoded anew, so that no unchecked one can follow it."""
    chunked = any(name == b"transfer-encoding" for name, _ in request.headers)
    dropped = (*_HOP_BY_HOP, b"content-length") if chunked else _HOP_BY_HOP
    headers = [
        (b"Host", authority.encode()),
        (b"Connection", b"close"),
        *(upstream.proxy_headers or ()),
    ]
    headers += [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
    where = path if upstream.proxy_headers is None else f"http://{authority}{path}"
    writer = h11.Connection(h11.CLIENT)
    event: object = h11.Request(method=request.method, target=where, headers=headers)
    while isinstance(event, h11.Request | h11.Data):
        upstream.writer.write(writer.send(event))
        await upstream.writer.drain()
        event = await next_event(parser, client)
    upstream.writer.write(writer.send(h11.EndOfMessage()))
    await client.read()  # its end, or a second request, which must come on a new connection
    upstream.writer.write_eof()


async def _tunnel(client: ProxyClient, upstream: Upstream, early: bytes) -> None:
    async def upload() -> None:
        upstream.writer.write(early)
        while data := await client.read():
            upstream.writer.write(data)
            await upstream.writer.drain()
        upstream.writer.write_eof()

    await _exchange(client, upstream, upload())


async def _exchange(
    client: ProxyClient, upstream: Upstream, upload: Coroutine[None, None, None]
) -> None:
    """Run the upload, and pass the server's bytes to the client until the server has finished."""

    def stop_if_broken(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(task.exception(), h11.ProtocolError):
            upstream.writer.transport.abort()

    sending = asyncio.create_task(upload)
    sending.add_done_callback(stop_if_broken)
    try:
        while (data := await upstream.reader.read(1 << 17)) and await client.send(data):
            pass
    finally:
        sending.cancel()
        upstream.writer.transport.abort()
        await asyncio.wait([sending])


def error_response(status: int, reason: str) -> bytes:
    body = f"{reason}\n".encode(errors="replace")
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
        f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def _dial(addresses: list[str], port: int, tls: ssl.SSLContext | None = None) -> Upstream:
    last_error = OSError("the name does not resolve")
    for address in sorted(dict.fromkeys(addresses), key=lambda text: ":" in text):
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                opened = await asyncio.open_connection(address, port, limit=1 << 17, ssl=tls)
        except OSError as error:
            last_error = error
        else:
            return Upstream(*opened)
    raise last_error


async def _through_socks(proxy: SplitResult, host: str, port: int) -> Upstream:
    name, password = unquote(proxy.username or ""), unquote(proxy.password or "")
    socks = SocksProxy(ProxyType.SOCKS5, proxy.hostname or "", port_of(proxy), name, password, True)
    connected = await socks.connect(host, port, _TUNNEL_SECONDS)
    return Upstream(*await asyncio.open_connection(sock=connected, limit=1 << 17))


async def _through_proxy(
    proxy: SplitResult, tls: ssl.SSLContext | None, tunnel_to: str | None
) -> Upstream:
    """Connect to the user's own proxy, whose password stays out of the sandbox."""
    reader, writer, _ = await _dial([proxy.hostname or ""], port_of(proxy), tls)
    login = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}".encode()
    headers = [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login))] * (login != b":")
    if not tunnel_to:
        return Upstream(reader, writer, headers)
    lines = [f"CONNECT {tunnel_to} HTTP/1.1\r\nHost: {tunnel_to}".encode()]
    writer.write(b"\r\n".join([*lines, *map(b": ".join, headers), b"", b""]))
    try:
        async with asyncio.timeout(_TUNNEL_SECONDS):
            status = (await reader.readuntil(b"\r\n\r\n"))[9:12]
        if status != b"200":
            raise OSError(f"your proxy answered {int(status)}")
    except BaseException:
        writer.transport.abort()
        raise
    return Upstream(reader, writer)
