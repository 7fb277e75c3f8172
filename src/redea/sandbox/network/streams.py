"""Copies bytes between a connection into the sandbox and a socket or pipe on the host."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Protocol

READ_BYTES = 1 << 17


class SandboxStream(Protocol):
    """A connection whose other end is inside the sandbox. `connection.Channel` is one."""

    async def read(self) -> bytes: ...
    async def send(self, data: bytes) -> bool: ...
    def accept(self) -> None: ...
    def close(self) -> None: ...


async def copy_in(reader: asyncio.StreamReader, stream: SandboxStream) -> bool:
    """Send all of a reader's bytes into the sandbox. Returns False if that side hung up first."""
    while data := await reader.read(READ_BYTES):
        if not await stream.send(data):
            return False
    return True


async def copy_out(stream: SandboxStream, writer: asyncio.StreamWriter) -> None:
    """Write all that comes out of the sandbox."""
    while data := await stream.read():
        writer.write(data)
        await writer.drain()


@contextlib.asynccontextmanager
async def uploading(upload: Coroutine[None, None, None]) -> AsyncIterator[None]:
    """Copy from a client to its server while the block copies the other way.

    The exchange is over when the server has finished, so the upload ends with the block. If it
    fails sooner, the server's answer must still arrive, so its error is dropped.
    """
    task = asyncio.create_task(upload)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
