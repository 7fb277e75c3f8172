"""The box's only way out: an HTTP and CONNECT proxy in the host."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

import h11

from redea.sandbox import hosts
from redea.sandbox.contract import NetworkGate
from redea.sandbox.route import Connection, Refusal, Resolver, Router, lookup
from redea.settings.declare import Settings

HEAD_PATIENCE = 60
HOP_BY_HOP = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


class Client(Protocol):
    """A connection from inside the box."""

    async def read(self) -> bytes: ...
    async def send(self, data: bytes) -> bool: ...
    def close(self) -> None: ...


class Target(NamedTuple):
    host: str
    port: int
    path: str | None  # None for a tunnel


def target(request: h11.Request) -> Target:
    text = request.target.decode("ascii")
    if request.method == b"CONNECT":
        host, port = hosts.split(text)
        return Target(host, port or 443, None)
    url = urlsplit(text)
    if url.scheme != "http":
        raise ValueError("this is a proxy, which takes CONNECT or a whole http:// address")
    host, port = hosts.split(url.netloc)
    return Target(host, port or 80, (url.path or "/") + f"?{url.query}" * ("?" in text))


class Proxy:
    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        gate: NetworkGate,
        note: Callable[[str], None],
        resolver: Resolver = lookup,
    ) -> None:
        self._router = Router(settings, environ, gate, resolver)
        self._note = note

    async def serve(self, client: Client, port: int = 0) -> None:
        """With a port, the client came straight for the host's own server there."""
        try:
            if port:
                await tunnel(client, await self._router.connect_home(port), b"")
            else:
                await self._serve(client)
        except Refusal as refusal:
            self._note(refusal.reason)
            await client.send(b"" if port else response(refusal.status, refusal.reason))
        except (OSError, h11.ProtocolError):  # either side hung up, or broke off a body
            pass
        finally:
            client.close()

    async def _serve(self, client: Client) -> None:
        parser = h11.Connection(h11.SERVER)
        try:
            async with asyncio.timeout(HEAD_PATIENCE):
                request = await next_event(parser, client)
            if not isinstance(request, h11.Request):
                return
            host, port, path = target(request)
        except (h11.RemoteProtocolError, ValueError) as error:
            await client.send(response(400, f"The sandbox's proxy cannot read this: {error}."))
            return
        far = await self._router.connect(host, port, path is None)
        if path is None:
            await client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await tunnel(client, far, parser.trailing_data[0])
        else:
            authority = hosts.join(host, port).removesuffix(":80")
            await exchange(client, far, pass_request(parser, client, far, request, authority, path))


async def next_event(parser: h11.Connection, client: Client) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await client.read())
    return event


async def pass_request(
    parser: h11.Connection,
    client: Client,
    far: Connection,
    request: h11.Request,
    authority: str,
    path: str,
) -> None:
    """One request, written anew, so that nothing unjudged can ride along behind it."""
    chunked = any(name == b"transfer-encoding" for name, _ in request.headers)
    dropped = (*HOP_BY_HOP, b"content-length") if chunked else HOP_BY_HOP
    headers = [(b"Host", authority.encode()), (b"Connection", b"close"), *(far.proxy_headers or ())]
    headers += [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
    where = path if far.proxy_headers is None else f"http://{authority}{path}"
    writer = h11.Connection(h11.CLIENT)
    event: object = h11.Request(method=request.method, target=where, headers=headers)
    while isinstance(event, h11.Request | h11.Data):
        far.writer.write(writer.send(event))
        await far.writer.drain()
        event = await next_event(parser, client)
    far.writer.write(writer.send(h11.EndOfMessage()))
    await client.read()  # its end, or a second request, which must come on a new connection
    far.writer.write_eof()


async def tunnel(client: Client, far: Connection, early: bytes) -> None:
    async def upload() -> None:
        far.writer.write(early)
        while data := await client.read():
            far.writer.write(data)
            await far.writer.drain()
        far.writer.write_eof()

    await exchange(client, far, upload())


async def exchange(client: Client, far: Connection, upload: Coroutine[None, None, None]) -> None:
    """Until the far side has finished answering."""

    def stop_if_broken(task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and isinstance(task.exception(), h11.ProtocolError):
            far.writer.transport.abort()

    sending = asyncio.create_task(upload)
    sending.add_done_callback(stop_if_broken)
    try:
        while (data := await far.reader.read(1 << 17)) and await client.send(data):
            pass
    finally:
        sending.cancel()
        far.writer.transport.abort()
        await asyncio.wait([sending])


def response(status: int, reason: str) -> bytes:
    body = f"{reason}\n".encode(errors="replace")
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
        f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
