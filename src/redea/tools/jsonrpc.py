"""The JSON-RPC connection to a language server, with the Language Server Protocol's framing."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import msgspec

from redea.errors import RedeaError
from redea.sandbox.contract import Command, Process, Sandbox

_MAX_MESSAGE_BYTES = 8 << 20


class ServerFailed(RedeaError):
    """The server has exited, or has broken the protocol."""


class RequestDeclined(RedeaError):
    """The server answered a request with an error, and is still running."""


class _Message(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    params: Any = None
    result: Any = None
    error: Any = None


class JsonRpc:
    """JSON-RPC over the standard streams of a process in the sandbox."""

    def __init__(self, on_notification: Callable[[str, Any], None]) -> None:
        self._on_notification = on_notification
        self._process: Process | None = None
        self._buffer = bytearray()
        self._count = 0
        self._replies: dict[int | str | None, asyncio.Future[_Message]] = {}
        self._server_requests: asyncio.Queue[_Message] = asyncio.Queue(100)
        self._tasks: list[asyncio.Task[None]] = []
        self._failed = False

    async def open(self, sandbox: Sandbox, script: str, cwd: str) -> None:
        command = Command(script, cwd, input="pipe", stderr=False)
        self._process = await sandbox.spawn(command, self._receive)
        self._tasks = [asyncio.create_task(work) for work in (self._watch(), self._answer())]

    async def request(self, method: str, params: object) -> Any:
        number = self._count = self._count + 1
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            await self._send({"id": number, "method": method, "params": params})
            message = await reply
        finally:
            del self._replies[number]
        if self._failed:
            raise ServerFailed("The language server has stopped.")
        if message.error is not None:
            raise RequestDeclined(method)
        return message.result

    async def notify(self, method: str, params: object) -> None:
        await self._send({"method": method, "params": params})

    async def close(self) -> None:
        self._fail()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if process := self._process:
            self._process = None
            await process.kill()

    async def _send(self, message: dict[str, object]) -> None:
        if self._failed or self._process is None:
            raise ServerFailed("The language server has stopped.")
        body = msgspec.json.encode({"jsonrpc": "2.0", **message})
        await self._process.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    async def _receive(self, data: bytes) -> None:
        if self._failed:
            return
        self._buffer += data
        try:
            while (body := self._next_body()) is not None:
                self._dispatch(msgspec.json.decode(body, type=_Message))
        except (ValueError, RecursionError, msgspec.MsgspecError, asyncio.QueueFull):
            self._fail()

    def _next_body(self) -> bytes | None:
        """Take the next complete message from the buffer, or return None if there is none yet."""
        end = self._buffer.find(b"\r\n\r\n", 0, 4096)
        if end < 0 and len(self._buffer) < 4096:
            return None
        length = re.search(rb"(?i)content-length: *(\d{1,9})", self._buffer[: max(end, 0)])
        if length is None or int(length[1]) > _MAX_MESSAGE_BYTES:
            raise ValueError("not a frame")
        stop = end + 4 + int(length[1])
        if len(self._buffer) < stop:
            return None
        body = bytes(self._buffer[end + 4 : stop])
        del self._buffer[:stop]
        return body

    def _dispatch(self, message: _Message) -> None:
        if message.method is None:
            if (reply := self._replies.get(message.id)) and not reply.done():
                reply.set_result(message)
        elif message.id is None:
            self._on_notification(message.method, message.params)
        else:
            # Answering here could deadlock: the server is paused while its output is handled.
            self._server_requests.put_nowait(message)

    async def _answer(self) -> None:
        """Answer each request from the server with null, which means "use your defaults"."""
        while message := await self._server_requests.get():
            items = message.params.get("items") if isinstance(message.params, dict) else None
            defaults = [None] * len(items) if isinstance(items, list) else None
            await self._send({"id": message.id, "result": defaults})

    async def _watch(self) -> None:
        try:
            if self._process:
                await self._process.exited()
        finally:
            self._fail()

    def _fail(self) -> None:
        self._failed = True
        self._buffer.clear()
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(_Message())
