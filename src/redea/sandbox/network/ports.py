"""Opens ports of the sandbox on the user's loopback, and reports those that begin to listen."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from redea.sandbox.connection import Channel
from redea.sandbox.contract import SandboxError
from redea.sandbox.network.streams import copy_in, copy_out, uploading

_FIRST_EPHEMERAL = 32768  # tests listen on such ports all the time, so they are not offered
_OFFER_AFTER = 1.0  # seconds that a server must have been listening


class PublishedPorts:
    """The ports of one sandbox that the user can reach.

    `connect` opens a connection to a port inside. `announce` takes a port that listens, and the
    port at which the user reaches it, or None if it is not published.
    """

    def __init__(
        self,
        connect: Callable[[int], Awaitable[Channel | None]],
        announce: Callable[[int, int | None], None],
    ) -> None:
        self._connect, self._announce = connect, announce
        self._wanted: set[int] = set()
        self._servers: dict[int, list[asyncio.Server]] = {}
        self._outer: dict[int, int] = {}  # the user's port, for each that is published
        self._listening: set[int] = set()
        self._announced: set[tuple[int, int | None]] = set()
        self._connections: set[asyncio.StreamWriter] = set()

    async def publish(self, ports: Collection[int]) -> None:
        """Make these the published ports."""
        added, removed = set(ports) - self._wanted, self._wanted - set(ports)
        self._wanted = set(ports)
        for port in removed:
            self._stop_relay(port)
            self._outer.pop(port, None)
        for port in added:
            self._outer[port] = await self._relay(port)
            self._announced = {one for one in self._announced if one[0] != port}
            self._report(port)

    def on_listening(self, ports: Collection[int]) -> None:
        """Take the stub's report of all the ports that now listen."""
        began, self._listening = set(ports) - self._listening, set(ports)
        for port in began:
            if port in self._outer:
                self._report(port)
            elif port < _FIRST_EPHEMERAL:
                asyncio.get_running_loop().call_later(_OFFER_AFTER, self._report, port)

    def announce_again(self, port: int) -> None:
        """Repeat the address of a port, if it is published already."""
        if port in self._outer:
            self._announce(port, self._outer[port])

    def is_listening(self, port: int) -> bool:
        return port in self._listening

    def close(self) -> None:
        self._listening.clear()
        for port in list(self._servers):
            self._stop_relay(port)
        for writer in self._connections:
            writer.transport.abort()

    def _report(self, port: int) -> None:
        """Announce a port if it still listens, unless that was announced already."""
        ports = port, self._outer.get(port)
        if port in self._listening and ports not in self._announced:
            self._announced.add(ports)
            self._announce(*ports)

    async def _relay(self, port: int) -> int:
        """Listen for the user's programs, on the same port if it is free. Returns the port."""
        serve = partial(self._serve, port)
        try:
            server = await asyncio.start_server(serve, "127.0.0.1", port)
        except OSError:
            server = await asyncio.start_server(serve, "127.0.0.1", 0)
        outer: int = server.sockets[0].getsockname()[1]
        self._servers[port] = [server]
        with contextlib.suppress(OSError):  # a machine may have no IPv6
            self._servers[port].append(await asyncio.start_server(serve, "::1", outer))
        return outer

    def _stop_relay(self, port: int) -> None:
        for server in self._servers.pop(port, ()):
            server.close()

    async def _serve(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Join a connection from one of the user's programs to a port in the sandbox."""

        async def upload(channel: Channel) -> None:
            with contextlib.suppress(OSError):
                await copy_in(reader, channel)
            channel.end()

        self._connections.add(writer)
        try:
            with contextlib.suppress(SandboxError, OSError):
                if channel := await self._connect(port):
                    with contextlib.closing(channel):
                        async with uploading(upload(channel)):
                            await copy_out(channel, writer)
        finally:
            self._connections.discard(writer)
            writer.close()
