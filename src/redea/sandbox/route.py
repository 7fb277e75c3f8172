"""Judging where a command wants to go, and connecting it there."""

import asyncio
import base64
import contextlib
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from redea.sandbox import hosts
from redea.sandbox.contract import NetworkDecision, NetworkGate
from redea.sandbox.denials import grant
from redea.sandbox.hosts import Address, Allowlist
from redea.sandbox.settings import NETWORK_ALLOW
from redea.settings.declare import Settings

Resolver = Callable[[str], Awaitable[list[Address]]]
CONNECT_PATIENCE = 10  # seconds for each address


class Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    proxy_headers: list[tuple[bytes, bytes]] | None = None  # if it leads to the user's own proxy


async def lookup(host: str) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [address for *_, place in found if (address := hosts.address(str(place[0])))]


class Router:
    def __init__(
        self, settings: Settings, environ: Mapping[str, str], gate: NetworkGate, resolver: Resolver
    ) -> None:
        self._settings, self._environ = settings, environ
        self._gate, self._resolver = gate, resolver
        self._allowlist = Allowlist(settings[NETWORK_ALLOW])
        self._asking: dict[tuple[str, int], asyncio.Future[bool]] = {}

    async def connect(self, host: str, port: int, tunnel: bool) -> Connection:
        addresses = await self.admit(host, port)
        try:
            if proxy := self._users_proxy(host, tunnel):
                return await through(proxy, hosts.join(host, port) if tunnel else None)
            return await dial([str(address) for address in addresses], port)
        except (OSError, ValueError, EOFError, asyncio.LimitOverrunError) as error:
            cause = str(error) or "no answer"
            reason = f"{hosts.join(host, port)} is allowed, but cannot be reached: {cause}."
            raise Refusal(502, reason) from None

    async def connect_home(self, port: int) -> Connection:
        by_address = self._allowlist.lists("127.0.0.1", port)
        return await self.connect("127.0.0.1" if by_address else "localhost", port, True)

    async def admit(self, host: str, port: int) -> list[Address]:
        """The addresses that were judged, which are the only ones to connect to."""
        try:
            try:
                addresses, reason = await self._judge(host, port)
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

    async def _judge(self, host: str, port: int) -> tuple[list[Address], str]:
        where, literal = hosts.join(host, port), hosts.address(host)
        listed = self._allowlist.lists(host, port)
        # A name is looked up only once it is allowed, because the look-up itself leaves the box.
        if not listed and (hosts.local(host) or not await self._ask(host, port)):
            entry = where if hosts.local(host) or port not in (80, 443) else host
            entry = next((name for name, its in hosts.REGISTRIES.items() if entry in its), entry)
            raise self._refusal(f"The sandbox refused a connection to {where}.", entry)
        addresses = [literal] if literal else await self._resolver(host)
        admitted = [found for found in addresses if self._allowlist.admits(host, found, port)]
        if addresses and not admitted:
            private = hosts.join(str(addresses[0]), port)
            cause = f"The sandbox refused {where}, which is at the private address {addresses[0]}."
            raise self._refusal(cause, private)
        return admitted, f"listed in {NETWORK_ALLOW.key}" if listed else "approved"

    def _refusal(self, cause: str, entry: str) -> Refusal:
        remedy = grant(self._settings, NETWORK_ALLOW, entry)
        return Refusal(403, f"{cause} The user can allow it with {remedy}.")

    async def _ask(self, host: str, port: int) -> bool:
        """A package manager opens many connections at once, and they share one question."""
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

    def _users_proxy(self, host: str, tunnel: bool) -> SplitResult | None:
        def variable(name: str) -> str:
            return self._environ.get(name) or self._environ.get(name.upper(), "")

        url = variable("https_proxy" if tunnel else "http_proxy") or variable("all_proxy")
        literal = hosts.address(host)
        own = host == "localhost" or (literal and literal.is_loopback)
        if not url or own or exempt(host, variable("no_proxy")):
            return None
        return urlsplit(url if "://" in url else f"http://{url}")


def exempt(host: str, no_proxy: str) -> bool:
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.lstrip("*.").rsplit(":", entry.count(":") == 1)[0]
        with contextlib.suppress(ValueError):
            if "/" in entry and Allowlist([entry]).lists(host, 0):
                return True
        if entry == "*" or host == name or host.endswith(f".{name}"):
            return True
    return False


async def dial(addresses: list[str], port: int, *, tls: bool = False) -> Connection:
    trouble = OSError("the name does not resolve")
    for address in sorted(dict.fromkeys(addresses), key=lambda text: ":" in text):
        try:
            async with asyncio.timeout(CONNECT_PATIENCE):
                opened = await asyncio.open_connection(address, port, limit=1 << 17, ssl=tls)
        except OSError as error:
            trouble = error
        else:
            return Connection(*opened)
    raise trouble


async def through(proxy: SplitResult, tunnel_to: str | None) -> Connection:
    """The user's proxy gets the name, and its password stays out of the box."""
    if proxy.scheme not in ("http", "https") or not proxy.hostname:
        raise ValueError("your proxy variables name no http:// or https:// proxy")
    tls = proxy.scheme == "https"
    reader, writer, _ = await dial([proxy.hostname], proxy.port or (443 if tls else 80), tls=tls)
    login = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}".encode()
    headers = [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login))] * (login != b":")
    if not tunnel_to:
        return Connection(reader, writer, headers)
    lines = [f"CONNECT {tunnel_to} HTTP/1.1\r\nHost: {tunnel_to}".encode()]
    writer.write(b"\r\n".join([*lines, *map(b": ".join, headers), b"", b""]))
    try:
        async with asyncio.timeout(3 * CONNECT_PATIENCE):
            status = (await reader.readuntil(b"\r\n\r\n"))[9:12]
        if status != b"200":
            raise OSError(f"your proxy answered {int(status)}")
    except BaseException:
        writer.transport.abort()
        raise
    return Connection(reader, writer)
