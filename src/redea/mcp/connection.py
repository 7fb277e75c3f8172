"""Lists and calls the tools of one server, and logs in to it. This module imports the SDK."""

import asyncio
import base64
import contextlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

import httpx2
import mcp_types as types
from mcp import Client
from mcp.client import oauth
from mcp.shared.exceptions import MCPError

from redea import __version__
from redea.errors import RedeaError, UsageError
from redea.mcp.settings import START_TIMEOUT, TIMEOUT, Server, expand_variables
from redea.mcp.transports import HttpTransport, StdioTransport, auth_for
from redea.session.messages import Image, Json
from redea.settings.declare import Settings
from redea.text import duration
from redea.tools.contract import Context, Outcome
from redea.tools.images import prepare

_MAX_PAGES = 100
_MAX_IMAGES = 8
_CLOSE_TIMEOUT = 3.0
_REVOKE_TIMEOUT = 10.0
_LOGIN_TIMEOUT = 330.0  # the SDK gives a person 300 seconds
# These need not come from the server: the SDK raises them for a missing or unreadable reply.
_LOST_REPLY_CODES = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
)

for _logger in ("mcp", "client"):  # or each stray line of a server's would print a traceback
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class ServerConnection:
    """Connects to a server when it is needed, and again if the connection was lost.

    Its methods raise RedeaError if the server cannot be used, or answers with an error.
    """

    def __init__(
        self,
        name: str,
        server: Server,
        settings: Settings,
        workspace: str,
        config: Path,
        environ: Mapping[str, str],
    ) -> None:
        self._name, self._server, self._settings = name, server, settings
        self._workspace, self._config, self._environ = workspace, config, environ
        self.instructions = ""  # the server's advice for the model
        self.tokens: set[str] = set()  # every bearer token that was sent, for the redactor
        self._authorize: oauth.AuthorizationHandler | None = None  # set only by `log_in`
        self._current: _ClientTask | None = None
        self._closing: set[asyncio.Task[None]] = set()

    async def tools(self) -> list[types.Tool]:
        return (await self._connect_and_list())[1]

    async def call(self, ctx: Context, tool: str, arguments: Json) -> Outcome | None:
        """Call a tool. Returns None if the server has no such tool."""
        # Listing first finds a dead server while it is still safe to start another.
        running, tools = await self._connect_and_list()
        if all(one.name != tool for one in tools):
            return None

        async def report(progress: float, total: float | None, message: str | None) -> None:
            text = message or f"{progress:g}" + (f" of {total:g}" if total else "")
            ctx.progress(f"{text}\n")

        transport = running.transport
        seconds, errors_before = self._settings[TIMEOUT], transport.server_errors
        try:
            async with asyncio.timeout(seconds):
                client = await running.ready()
                result = await client.call_tool(tool, arguments, None, report)
        except TimeoutError:
            cause = f"no answer came within {duration(seconds)} ({TIMEOUT.key})"
        except Exception as error:
            cause = self._cause(error)
            answered = isinstance(error, MCPError) and error.code not in _LOST_REPLY_CODES
            refused = answered and transport.server_errors == errors_before
            if refused or isinstance(error, oauth.OAuthError):
                raise RedeaError(f"{self._name} failed the call: {cause}.") from None
        else:
            return await _outcome_of(result, ctx)
        unknown = f"The outcome is unknown: {cause}. {transport.diagnostics()}".strip()
        advice = "It may have taken effect, and was not sent again. Check before you repeat it."
        return Outcome(f"{unknown}\n{advice}", "unknown")

    async def log_in(self) -> int:
        """Log in through the browser, and return how many tools the server then offers."""
        auth, asked = self._oauth(), False

        async def ask(auth: oauth.UserAuth, challenge: oauth.Challenge | None) -> None:
            nonlocal asked
            asked = True
            await oauth.authorize_in_browser(auth, challenge)

        self._authorize = ask
        try:
            # Connecting comes first, because the server's refusal says where and for what to ask.
            await self.tools()
            if not asked:
                await ask(auth, None)
            return len(await self.tools())
        except oauth.OAuthError as error:
            problem = f"{self._name} answers, but logging in to it failed: {error}."
            raise RedeaError(problem) from None
        finally:
            await self.close()

    async def log_out(self) -> None:
        """Delete the stored tokens, after trying to revoke them."""
        auth = self._oauth()
        with contextlib.suppress(oauth.OAuthError, TimeoutError):
            async with asyncio.timeout(_REVOKE_TIMEOUT):
                await auth.delete_tokens()
        try:
            await auth.delete_tokens(revoke=False)
        except oauth.OAuthError as error:
            folder = self._config / "mcp"
            raise RedeaError(f"Cannot delete the tokens in {folder}: {error}.") from None

    async def close(self) -> None:
        if self._current:
            self._disconnect(self._current)
        for _ in range(2):  # wait for a clean exit, and then for the cancellation
            if self._closing:
                for task in (await asyncio.wait(self._closing, timeout=_CLOSE_TIMEOUT))[1]:
                    task.cancel()

    async def _connect_and_list(self) -> tuple["_ClientTask", list[types.Tool]]:
        if (running := self._current) and running.settled.is_set():
            with contextlib.suppress(RedeaError):  # the connection was lost, so make another
                return running, await self._list(running)
        if self._current is None:
            try:
                self._current = _ClientTask(self._transport())
            except Exception as error:
                raise RedeaError(f"{self._name} is unavailable: {self._cause(error)}.") from None
        return (running := self._current), await self._list(running)

    async def _list(self, running: "_ClientTask") -> list[types.Tool]:
        """List the server's tools. Any failure ends this connection."""
        seconds = _LOGIN_TIMEOUT if self._authorize else self._settings[START_TIMEOUT]
        try:
            async with asyncio.timeout(seconds):
                client = await running.ready()
                self.instructions = client.instructions or ""
                return await _all_tools(client)
        except TimeoutError:
            cause = f"it did not answer within {duration(seconds)} ({START_TIMEOUT.key})"
        except Exception as error:
            cause = self._cause(error)
        self._disconnect(running)
        raise RedeaError(f"{self._name} is unavailable: {cause}. {running.transport.diagnostics()}")

    def _transport(self) -> StdioTransport | HttpTransport:
        server = expand_variables(self._server, self._workspace, self._environ)
        if not server.url:
            return StdioTransport(server, self._workspace, self._config, self._environ)
        return HttpTransport(server, auth_for(server, self._config, self._authorize), self.tokens)

    def _oauth(self) -> oauth.UserAuth:
        try:
            server = expand_variables(self._server, self._workspace, self._environ)
            auth = auth_for(server, self._config)
        except (UsageError, ValueError, oauth.OAuthError, httpx2.InvalidURL) as error:
            raise UsageError(f"{self._name} is unavailable: {error}.") from None
        if auth is None:
            raise UsageError(
                f"{self._name} has no login: its credentials, if any, are in its entry."
            )
        return auth

    def _cause(self, error: BaseException) -> str:
        """Describe an error from the SDK, without the groups and wrappers around it."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, oauth.AuthorizationRequiredError):
            return f"it needs the user to run `redea mcp login {self._name}`"
        if isinstance(error, MCPError) and error.__cause__:
            error = error.__cause__
        return (str(error) or type(error).__name__).rstrip(".")

    def _disconnect(self, running: "_ClientTask") -> None:
        if self._current is running:
            self._current = None
        running.stop()
        self._closing.add(running.task)
        running.task.add_done_callback(self._closing.discard)


class _ClientTask:
    """Keeps the SDK's client open in a task of its own, since one task must enter and exit it."""

    def __init__(self, transport: StdioTransport | HttpTransport) -> None:
        self.transport = transport
        self.settled = asyncio.Event()  # set once connecting has succeeded or failed
        self._stopping = asyncio.Event()
        self._client: Client | None = None
        self._error: BaseException | None = None
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        me = types.Implementation(name="redea", version=__version__)
        try:
            async with (
                self.transport.opened() as transport,
                # A result that does not fit its schema still tells what happened.
                Client(transport, client_info=me, cache=None, validate_tool_results=False) as one,
            ):
                self._client = one
                self.settled.set()
                await self._stopping.wait()
        except Exception as error:
            self._error = error
        finally:
            self._client = None
            self.settled.set()

    async def ready(self) -> Client:
        await self.settled.wait()
        if self._client is None:
            raise self._error or ConnectionError("the connection was closed")
        return self._client

    def stop(self) -> None:
        if not self.settled.is_set() and not self._stopping.is_set():
            self.task.cancel()
        self._stopping.set()


async def _all_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools:
                break
            raise
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            break
    return list(tools.values())


async def _outcome_of(result: types.CallToolResult, ctx: Context) -> Outcome:
    """Convert a server's result. Text and images are kept, and anything else becomes a note."""
    images: list[Image] = []
    parts = []
    for block in result.content:
        if (encoded := _image_data(block)) is None:
            parts.append(_text(block))
        else:
            parts.append(await _keep_image(encoded, images, ctx))
    structured = result.structured_content
    if structured is not None and not any(isinstance(b, types.TextContent) for b in result.content):
        parts.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(parts).strip() or "(no output)"
    return Outcome(text, "error" if result.is_error else "ok", images=tuple(images))


def _image_data(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob if (resource.mime_type or "").startswith("image/") else None
    return None


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[link: {block.uri}] {block.description or block.name}"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[{block.resource.uri} was left out: it is binary]"
    return f"[{block.type} was left out]"


async def _keep_image(encoded: str, images: list[Image], ctx: Context) -> str:
    """Store an image and add it to `images`. Returns the text that takes its place."""
    if not ctx.vision:
        return "[an image was left out: this model cannot see]"
    if len(images) == _MAX_IMAGES:
        return f"[an image was left out: a result holds at most {_MAX_IMAGES}]"
    try:
        data, image = await asyncio.to_thread(prepare, base64.b64decode(encoded))
    except (RedeaError, ValueError) as error:
        return f"[an image was left out: {error}]"
    ctx.put_blob(data)
    images.append(image)
    return f"[image {len(images)}, {image.width}x{image.height}]"
