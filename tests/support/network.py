"""Proxies and TLS for the tests. A proxy here leads every name to 127.0.0.1, and looks none up."""

import asyncio
import contextlib
import ssl
from urllib.parse import urlsplit

import trustme

REMOTE = "remote.invalid"  # only ever named to these proxies


class Authority:
    """A private certificate authority. `file` is its PEM file, and `tls` a server's context."""

    def __init__(self, file):
        authority, self.tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "localhost", REMOTE).configure_cert(self.tls)
        file.parent.mkdir(exist_ok=True)
        authority.cert_pem.write_to_path(file)
        self.file = str(file)


@contextlib.asynccontextmanager
async def listening(serve, tls=None):
    """Yields the port on which `serve(reader, writer)` answers."""

    async def handle(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await serve(reader, writer)

    server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls)
    with contextlib.closing(server):
        yield server.sockets[0].getsockname()[1]


@contextlib.asynccontextmanager
async def proxying(scheme="http", tls=None):
    """Yields a proxy's URL, and the host of each connection that it was asked for."""
    hosts = []

    async def serve(reader, writer):
        greet = _greet_socks if scheme.startswith("socks") else _greet_http
        host, port, first = await greet(reader, writer)
        hosts.append(host)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        far_writer.write(first)
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    async with listening(serve, tls if scheme == "https" else None) as port:
        yield f"{scheme}://ada:p%40ss@127.0.0.1:{port}", hosts


async def _greet_http(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    assert b"Basic YWRhOnBAc3M=" in head
    method, target = head.decode().split()[:2]
    if method == "CONNECT":
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        url = urlsplit(f"//{target}")
        return url.hostname, url.port, b""
    url = urlsplit(target)
    return url.hostname, url.port, head.replace(f"http://{url.netloc}".encode(), b"", 1)


async def _greet_socks(reader, writer):
    async def field(skip):
        return await reader.readexactly((await reader.readexactly(skip + 1))[-1])

    await field(1)  # the ways to log in
    writer.write(b"\5\2")
    assert (await field(1), await field(0)) == (b"ada", b"p@ss")
    writer.write(b"\1\0")
    host, port = await field(4), await reader.readexactly(2)
    writer.write(b"\5\0\0\1" + bytes(6))
    return host.decode(), int.from_bytes(port), b""


async def _copy(reader, writer):
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()
