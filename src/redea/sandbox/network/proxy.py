"""The HTTP and CONNECT proxy through which sandboxed commands reach the network.

It speaks HTTP to the command, and leaves each decision and connection to the `router`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

from redea.sandbox import hosts
from redea.sandbox.contract import NetworkGate
from redea.sandbox.network.git_helper import GIT_HOST
from redea.sandbox.network.router import Refusal, Resolver, Router, Upstream, lookup
from redea.sandbox.network.streams import SandboxStream, copy_in, copy_out, uploading
from redea.settings.declare import Settings

_REQUEST_HEAD_SECONDS = 60
_HOP_BY_HOP = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


# Answers a request whose head has been read.
Service = Callable[[SandboxStream, h11.Connection, h11.Request], Awaitable[None]]


class Proxy:
    """Serves the connections of one sandbox. Each refusal is also passed to `note`.

    `git_relay` takes the requests for GIT_HOST.
    """

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        gate: NetworkGate,
        note: Callable[[str], None],
        resolver: Resolver = lookup,
    ) -> None:
        self.router = Router(settings, environ, gate, resolver)
        self.git_relay: Service | None = None
        self._note = note

    async def serve(self, client: SandboxStream, port: int = 0, host: str = "") -> None:
        """Serve one connection.

        Without a port, the client speaks to us as an HTTP proxy. With one it is joined to that port
        of `host`, by default the user's loopback.
        """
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

    async def _serve(self, client: SandboxStream) -> None:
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
        if host == GIT_HOST and self.git_relay:
            await self.git_relay(client, parser, request)
        elif path is None:
            upstream = await self.router.connect(host, port, tunnel=True)
            await client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await _tunnel(client, upstream, parser.trailing_data[0])
        else:
            upstream = await self.router.connect(host, port, tunnel=False)
            authority = hosts.join(host, port).removesuffix(":80")
            upload = _forward_request(parser, client, upstream, request, authority, path)
            await _exchange(client, upstream, upload)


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


async def next_event(parser: h11.Connection, client: SandboxStream) -> object:
    """Return the parser's next event, reading from the client as needed."""
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await client.read())
    return event


async def _forward_request(
    parser: h11.Connection,
    client: SandboxStream,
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
    try:
        event: object = h11.Request(method=request.method, target=where, headers=headers)
        while isinstance(event, h11.Request | h11.Data):
            upstream.writer.write(writer.send(event))
            await upstream.writer.drain()
            event = await next_event(parser, client)
        upstream.writer.write(writer.send(h11.EndOfMessage()))
    except h11.ProtocolError:  # the server would wait for the rest of the body
        upstream.writer.transport.abort()
        return
    await client.read()  # its end, or a second request, which must come on a new connection
    upstream.writer.write_eof()


async def _tunnel(client: SandboxStream, upstream: Upstream, early: bytes) -> None:
    """Copy bytes both ways. `early` are those that the client has sent already."""

    async def upload() -> None:
        upstream.writer.write(early)
        await copy_out(client, upstream.writer)
        upstream.writer.write_eof()

    await _exchange(client, upstream, upload())


async def _exchange(
    client: SandboxStream, upstream: Upstream, upload: Coroutine[None, None, None]
) -> None:
    """Run the upload, and pass the server's bytes to the client until the server has finished."""
    try:
        async with uploading(upload):
            await copy_in(upstream.reader, client)
    finally:
        upstream.writer.transport.abort()


def error_response(status: int, reason: str) -> bytes:
    body = f"{reason}\n".encode(errors="replace")
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
        f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
