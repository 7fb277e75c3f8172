"""Opens the SDK's transport to a server, over stdio or HTTP, and keeps what explains a failure."""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import httpx2
from mcp.client import Transport
from mcp.client.oauth import (
    AuthorizationHandler,
    FileOAuthStore,
    OAuthApp,
    RegisteredClient,
    ServerSettings,
    UserAuth,
)
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._per_request_error import PerRequestError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from redea.inference.failures import retry_after
from redea.mcp.settings import OAuthClient, Server
from redea.network.httpx import AsyncRoutedTransport
from redea.processes import supervised
from redea.tools.processes import terminal_text

_MAX_STDERR_BYTES = 16_384
_MAX_EVENT_BYTES = 32 << 20
_DEFAULT_RETRY_SECONDS = 1.0
# What programs need in order to run and to fetch packages. No provider's key is among them.
_INHERITED_VARIABLES = (
    r"(?i)HOME|USER|LOGNAME|PATH|SHELL|TERM|TZ|TMPDIR|LANG|LC_\w+|XDG_\w+|(WAYLAND_)?DISPLAY"
    r"|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
    r"|NPM_CONFIG_REGISTRY|(PIP|UV)_INDEX_URL|UV_DEFAULT_INDEX|DOCKER_(HOST|CONTEXT)|JAVA_HOME"
)


class ServerTransport(ABC):
    """One connection to a server, and what it has learned of that server's state and errors."""

    has_session = True  # whether the server can keep state that ends with the connection
    server_errors = 0  # HTTP 5xx replies, which a gateway gives whether or not the call ran
    refusal = ""  # describes the latest reply, if it was an HTTP error
    retry_at = 0.0  # by the monotonic clock; the server wants no request before it

    @abstractmethod
    def opened(self) -> contextlib.AbstractAsyncContextManager[Transport]: ...

    def is_lost(self, error: BaseException) -> bool:
        """Whether this error of a request means that no later one can succeed."""
        return isinstance(error, ConnectionClosedError)

    def fall_back(self) -> bool:
        """After a failure to connect, switch to the older SSE transport. False if there is none."""
        return False

    def diagnostics(self) -> str:
        """Return what may explain a failure, to add to its message."""
        return self.refusal


# Programs, and interpreters' flags, that load code or settings from the working directory.
_RUNS_FROM_FOLDER = (
    r"p?np[mx]|yarn|bunx?|deno|tsx|ts-node|uvx?|pipx|poetry|pdm|pixi|hatch|conda|mise|direnv|go"
    r"|cargo|dotnet|mvn|gradle|java|bundle|make|just|nix|(ba|z|fi)?sh|.*\.sh"
    r"|-\w*[mcepr]|--(eval|require|import|loader)\b.*"
)


class StdioTransport(ServerTransport):
    """Runs a server as a child process, and keeps the end of its standard error."""

    def __init__(
        self, server: Server, workspace: str, config: Path, environ: Mapping[str, str]
    ) -> None:
        self._server, self._workspace = server, workspace
        self._private_folder = config / "mcp" / "work"
        inherited = {k: v for k, v in environ.items() if re.fullmatch(_INHERITED_VARIABLES, k)}
        self._env = inherited | server.env
        self._stderr = bytearray()
        self._pipe: int | None = None

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Transport]:
        parameters, loop = self._parameters(), asyncio.get_running_loop()
        self._pipe, writing = os.pipe()
        os.set_blocking(self._pipe, False)
        loop.add_reader(self._pipe, self._read_stderr)
        with open(writing, "w") as errors:
            try:
                yield stdio_client(parameters, errors)
            finally:
                self._read_stderr()
                loop.remove_reader(self._pipe)
                os.close(self._pipe)
                self._pipe = None

    def _parameters(self) -> StdioServerParameters:
        server = self._server
        words = [server.command, *server.args]
        if " " in server.command and not server.args and not shutil.which(self._path(words[0])):
            words = shlex.split(server.command)  # a whole command line was given as the command
        if server.cwd:
            cwd = os.path.join(self._workspace, self._path(server.cwd))
        elif not any(re.fullmatch(_RUNS_FROM_FOLDER, os.path.basename(word)) for word in words):
            cwd = self._workspace
        else:  # in the workspace it could run what the agent wrote there
            self._private_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            cwd = str(self._private_folder)
        program, *arguments = supervised([self._path(word) for word in words])
        return StdioServerParameters(command=program, args=arguments, env=self._env, cwd=cwd)

    def _path(self, word: str) -> str:
        """Expand `~/`. Start `.` and `..` at the workspace, unless the entry has its own `cwd`."""
        if word.startswith("~/") and "HOME" in self._env:
            return self._env["HOME"] + word[1:]
        if not self._server.cwd and word.split("/")[0] in (".", ".."):
            return os.path.normpath(os.path.join(self._workspace, word))
        return word

    def _read_stderr(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(BlockingIOError):
                self._stderr += os.read(self._pipe, 1 << 16)
            if len(self._stderr) > _MAX_STDERR_BYTES:
                # By whole lines, since half a secret would not be redacted.
                self._stderr = self._stderr[-_MAX_STDERR_BYTES:].partition(b"\n")[2]

    def diagnostics(self) -> str:
        self._read_stderr()
        lines = terminal_text(bytes(self._stderr)).strip().splitlines()[-12:]
        return "\n".join(["Its last words:", *lines]) if lines else ""


class HttpTransport(ServerTransport):
    """Reaches a server by URL. It adds each bearer token that it sends to `tokens`."""

    def __init__(
        self, server: Server, auth: httpx2.Auth | None, tokens: set[str], environ: Mapping[str, str]
    ) -> None:
        self._server, self._auth, self._tokens, self._environ = server, auth, tokens, environ
        self._is_sse = self.has_session = server.type.lower() == "sse"
        self._status = 0  # of the latest POST

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Transport]:
        url = self._server.url
        if self._is_sse:
            yield sse_client(
                url, httpx_client_factory=self._client, max_sse_event_size=_MAX_EVENT_BYTES
            )
            return
        async with self._client() as client:
            yield streamable_http_client(
                url,
                http_client=client,
                max_sse_event_size=_MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            )

    def is_lost(self, error: BaseException) -> bool:
        # The protocol's answer for an unknown session is 404, but many servers say 400.
        if isinstance(error, SessionNotFoundError) or self._status in (400, 404, 410):
            return True
        # Over streamable HTTP, a session outlasts the connection of any one request.
        return self._is_sse and super().is_lost(error)

    def fall_back(self) -> bool:
        if self._is_sse or self._status not in (400, 404, 405):
            return False
        self._is_sse = self.has_session = True
        return True

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._server.headers,
            auth=self._auth,
            timeout=httpx2.Timeout(None),  # the caller has the deadlines
            transport=AsyncRoutedTransport(self._environ),
            trust_env=False,
            event_hooks={"response": [self._on_response]},
        )

    async def _on_response(self, response: httpx2.Response) -> None:
        if token := response.request.headers.get("authorization", "").partition(" ")[2]:
            self._tokens.add(token)
        if response.request.method != "POST":
            return
        self._status, self.refusal = response.status_code, ""
        self.has_session |= "mcp-session-id" in response.headers
        if not response.is_error:
            return
        self.server_errors += response.is_server_error
        self.refusal = f"It answered HTTP {self._status} {response.reason_phrase}."
        if self._status in (429, 503):
            asked = retry_after(response.headers.get)
            self.retry_at = time.monotonic() + (_DEFAULT_RETRY_SECONDS if asked is None else asked)
        if self._is_sse and not (self._auth and self._status in (401, 403)):
            raise Rejected("Server returned an error response")


class Rejected(PerRequestError):
    """An HTTP error that fails one request over SSE, where the SDK would stop sending for good."""


def auth_for(
    server: Server,
    config: Path,
    environ: Mapping[str, str],
    handler: AuthorizationHandler | None = None,
) -> UserAuth | None:
    """Return the OAuth client for a server, or None if it has its own credentials or no URL.

    Without a `handler` it only uses and refreshes stored tokens, and never asks a person.
    """
    own = "authorization" in map(str.lower, server.headers)
    if not server.url or own or httpx2.URL(server.url).userinfo:
        return None
    named = server.oauth or OAuthClient()
    client = (
        RegisteredClient(issuer=named.issuer, client_id=named.client_id) if named.issuer else None
    )
    app = OAuthApp(
        "redea",
        client_metadata_url=named.client_metadata_url or None,
        server_settings={server.url: ServerSettings(client=client)},
        store=FileOAuthStore(config / "mcp", encryption_key=None),
        authorization_handler=handler,
        http_client_factory=lambda: httpx2.AsyncClient(
            transport=AsyncRoutedTransport(environ), trust_env=False
        ),
    )
    # Tokens are kept by URL, so another server that takes the name gets none of them.
    return app.auth(server.url, user_id="local")
