"""Decides whether a command may reach a host, has the decision recorded, and connects.

A decision is recorded before any byte leaves. A name is looked up only once it is allowed, and only
the addresses that were checked are used.
"""

import asyncio
import base64
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import NamedTuple
from urllib.parse import SplitResult, unquote

from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy as SocksProxy

from redea.errors import UsageError
from redea.network.authorities import trust_authorities
from redea.network.proxies import port_of, proxy_for
from redea.sandbox import hosts
from redea.sandbox.contract import NetworkDecision, NetworkGate
from redea.sandbox.denials import grant
from redea.sandbox.hosts import Address, Allowlist
from redea.sandbox.network.streams import READ_BYTES
from redea.sandbox.settings import ATTEMPT_HOSTS, NETWORK_ALLOW
from redea.settings.declare import Setting, Settings

Resolver = Callable[[str], Awaitable[list[Address]]]
_CONNECT_SECONDS = 10  # for each address
_TUNNEL_SECONDS = 30  # for the user's own proxy to open one
_CANNOT_CONNECT = (OSError, ValueError, EOFError, asyncio.LimitOverrunError, ProxyError, UsageError)


class Refusal(Exception):
    """A connection is not made. The client gets this HTTP status and reason."""

    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class Upstream(NamedTuple):
    """A connection to a server, or to the user's own proxy."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    proxy_headers: list[tuple[bytes, bytes]] | None = None  # if it leads to the user's own proxy


def checked_host(host: str, port: int) -> str:
    """Return the canonical spelling of a host that a command named, or raise Refusal."""
    try:
        return hosts.canonical(host, port)
    except ValueError as error:
        raise Refusal(400, f"The sandbox refused a connection: {error}.") from None


async def lookup(host: str) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [address for *_, place in found if (address := hosts.address(str(place[0])))]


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
        self, host: str, port: int, *, tunnel: bool, directly: bool = False
    ) -> Upstream:
        """Admit a host and connect to it, through the user's proxy unless `directly`.

        With `tunnel` the connection carries any bytes, and otherwise one plain HTTP request.
        """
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
        """Connect as a program that ignores proxies would. An empty host is the user's loopback."""
        host = host or ("127.0.0.1" if self._allowlist.lists("127.0.0.1", port) else "localhost")
        return await self.connect(checked_host(host, port), port, tunnel=True, directly=True)

    async def admit(self, host: str, port: int, *, approved: bool = False) -> list[Address]:
        """Return the addresses that may be used, once that is recorded, or raise Refusal.

        `approved` means that the user has approved this very use of the host, so it needs no entry.
        """
        try:
            try:
                addresses, reason = await self._decide(host, port, approved)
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

    async def _decide(self, host: str, port: int, approved: bool) -> tuple[list[Address], str]:
        """Return the addresses that may be used, and the reason why."""
        where, literal = hosts.join(host, port), hosts.address(host)
        if approved:
            return [literal] if literal else await self._resolver(host), "approved with its push"
        listed = self._allowlist.lists(host, port)
        # A name is looked up only once it is allowed, because the look-up itself could leak data.
        if not listed and (hosts.is_local(host) or not await self._ask(host, port)):
            entry = where if hosts.is_local(host) or port not in (80, 443) else host
            entry = next((name for name, its in hosts.REGISTRIES.items() if entry in its), entry)
            raise self._refusal(f"The sandbox refused a connection to {where}.", entry)
        if listed and self._gate.is_repeated and not await self._attempt_may_reach(host, port):
            cause = f"The sandbox refused a connection to {where}, as each attempt would make it."
            raise self._refusal(cause, where, ATTEMPT_HOSTS)
        addresses = [literal] if literal else await self._resolver(host)
        admitted = [found for found in addresses if self._allowlist.admits(host, found, port)]
        if addresses and not admitted:
            private = hosts.join(str(addresses[0]), port)
            cause = f"The sandbox refused {where}, which is at the private address {addresses[0]}."
            raise self._refusal(cause, private)
        return admitted, f"listed in {NETWORK_ALLOW.key}" if listed else "approved"

    async def _attempt_may_reach(self, host: str, port: int) -> bool:
        """Each of several attempts would repeat a request, so being listed is not enough."""
        is_listed = Allowlist(self._settings[ATTEMPT_HOSTS]).lists(host, port)
        return is_listed or await self._ask(host, port)

    def _refusal(
        self, cause: str, entry: str, setting: Setting[tuple[str, ...]] = NETWORK_ALLOW
    ) -> Refusal:
        """Return a refusal whose remedy adds `entry` to a setting."""
        remedy = grant(self._settings, setting, entry)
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


async def _dial(addresses: list[str], port: int, tls: ssl.SSLContext | None = None) -> Upstream:
    """Connect to the first address that answers, trying IPv4 before IPv6."""
    last_error = OSError("the name does not resolve")
    for address in sorted(dict.fromkeys(addresses), key=lambda text: ":" in text):
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                opened = await asyncio.open_connection(address, port, limit=READ_BYTES, ssl=tls)
        except OSError as error:
            last_error = error
        else:
            return Upstream(*opened)
    raise last_error


async def _through_socks(proxy: SplitResult, host: str, port: int) -> Upstream:
    name, password = unquote(proxy.username or ""), unquote(proxy.password or "")
    socks = SocksProxy(ProxyType.SOCKS5, proxy.hostname or "", port_of(proxy), name, password, True)
    connected = await socks.connect(host, port, _TUNNEL_SECONDS)
    return Upstream(*await asyncio.open_connection(sock=connected, limit=READ_BYTES))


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
