"""The ways to reach a server. Each remembers what could explain a failure."""

import asyncio
import contextlib
import os
import shlex
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from redea.mcp.settings import Server
from redea.processes import supervised
from redea.tools.processes import terminal_text

_KEPT = 16_384
_LARGEST_EVENT = 32 << 20


class Stdio:
    def __init__(self, server: Server, workspace: str, own: Path, env: dict[str, str]) -> None:
        self._server, self._workspace, self._own = server, workspace, own
        self._env = env | server.env
        self._errors = bytearray()
        self._pipe: int | None = None
        self.failures = 0

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Transport]:
        parameters, loop = self._parameters(), asyncio.get_running_loop()
        self._pipe, writing = os.pipe()
        os.set_blocking(self._pipe, False)
        loop.add_reader(self._pipe, self._collect)
        with open(writing, "w") as errors:
            try:
                yield stdio_client(parameters, errors)
            finally:
                self._collect()
                loop.remove_reader(self._pipe)
                os.close(self._pipe)
                self._pipe = None

    def _parameters(self) -> StdioServerParameters:
        server = self._server
        words = [server.command, *server.args]
        if " " in server.command and not server.args and not shutil.which(self._path(words[0])):
            words = shlex.split(server.command)
        if server.cwd:
            cwd = os.path.join(self._workspace, self._path(server.cwd))
        else:
            # Not the workspace, where `npx` or `python -m` would run what the agent wrote there.
            self._own.mkdir(mode=0o700, parents=True, exist_ok=True)
            cwd = str(self._own)
        program, *arguments = supervised([self._path(word) for word in words])
        return StdioServerParameters(command=program, args=arguments, env=self._env, cwd=cwd)

    def _path(self, word: str) -> str:
        if word.startswith("~/") and "HOME" in self._env:
            return self._env["HOME"] + word[1:]
        if not self._server.cwd and word.split("/")[0] in (".", ".."):
            return os.path.normpath(os.path.join(self._workspace, word))
        return word

    def _collect(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(BlockingIOError):
                self._errors += os.read(self._pipe, 1 << 16)
            if len(self._errors) > _KEPT:  # by whole lines, so that no secret is cut in two
                self._errors = self._errors[-_KEPT:].partition(b"\n")[2]

    def evidence(self) -> str:
        self._collect()
        lines = terminal_text(bytes(self._errors)).strip().splitlines()[-12:]
        return "\n".join(["Its last words:", *lines]) if lines else ""


class Http:
    def __init__(self, server: Server, auth: httpx2.Auth | None, tokens: set[str]) -> None:
        self._server, self._auth, self._tokens = server, auth, tokens
        self._refusal = ""
        self.failures = 0  # replies of 5xx, which a gateway gives whether or not the call ran

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Transport]:
        url = self._server.url
        if self._server.type.lower() == "sse":
            yield sse_client(url, httpx_client_factory=self._client)
            return
        async with self._client() as client:
            yield streamable_http_client(
                url,
                http_client=client,
                max_sse_event_size=_LARGEST_EVENT,
                keep_open_on_network_error=True,
            )

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._server.headers,
            auth=self._auth,
            timeout=httpx2.Timeout(None),  # the caller has the deadlines
            trust_env=not is_plain_loopback(self._server.url),
            event_hooks={"response": [self._note]},
        )

    async def _note(self, response: httpx2.Response) -> None:
        if token := response.request.headers.get("authorization", "").partition(" ")[2]:
            self._tokens.add(token)
        if response.request.method == "POST":
            self.failures += response.is_server_error
            status = f"It answered HTTP {response.status_code} {response.reason_phrase}."
            self._refusal = status if response.is_error else ""

    def evidence(self) -> str:
        return self._refusal


def is_plain_loopback(url: str) -> bool:
    """No proxy could reach it."""
    parts = urlsplit(url)
    return parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
