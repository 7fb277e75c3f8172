"""Uses the tools, resources and prompts of one server, and logs in to it. It imports the SDK."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import mcp_types as types
from mcp import Client
from mcp.client import oauth
from mcp.shared.exceptions import MCPError
from msgspec.structs import replace

from redea import __version__
from redea.errors import RedeaError, UsageError
from redea.mcp.content import outcome_of, text_of
from redea.mcp.listing import ToolLister
from redea.mcp.settings import START_TIMEOUT, TIMEOUT, Server, expand_variables
from redea.mcp.transports import HttpTransport, Rejected, ServerTransport, StdioTransport, auth_for
from redea.session.messages import Json
from redea.settings.declare import Settings
from redea.text import abridged, duration
from redea.tools.aliases import decoded
from redea.tools.contract import Context, Outcome, Refused

_IDEMPOTENCY_KEY = "redea/idempotency-key"
_MAX_LISTED = 200  # resources
_Result = TypeVar("_Result")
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
        self._latest: _ClientTask | None = None
        self._lost_state = False  # a server with state is gone, and the model is yet to be told
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def notes(self) -> list[str]:
        """What the latest listing left out."""
        notes = self._latest.lister.notes if self._latest else []
        return [f"{self._name}: {note}" for note in notes]

    async def tools(self) -> list[types.Tool]:
        return (await self._connect_and_list()).tools or []

    async def call(self, ctx: Context, tool: str, arguments: Json) -> Outcome | None:
        """Call a tool. Returns None if the server has no such tool."""
        # Listing first finds a dead server while it is still safe to start another.
        running = await self._connect_and_list()
        if not (listed := next((one for one in running.tools or () if one.name == tool), None)):
            return None
        arguments = _checked_arguments(arguments, listed)
        running.was_called = True
        running.open_calls += 1
        try:
            outcome = await self._send_call(running, ctx, tool, arguments)
        finally:
            running.open_calls -= 1
        if not self._lost_state or running.is_stopped:
            return outcome
        self._lost_state = False
        note = (
            f"The connection to {self._name} was lost before this call, which went to a new one. "
            "Any state that earlier calls left in the server is gone."
        )
        text = f"{outcome.text}\n[{note}]"
        return replace(outcome, text=text, value_length=len(outcome.text), alerts=(note,))

    async def resources(self) -> list[str]:
        """Return a line for each resource and template on the first page of its lists."""

        async def listed(client: Client) -> list[str]:
            if not client.server_capabilities.resources:
                return []
            resources = (await client.list_resources()).resources
            lines = [f"{x.uri}: {x.description or x.name}" for x in resources]
            with contextlib.suppress(MCPError):
                templates = (await client.list_resource_templates()).resource_templates
                lines += (f"{x.uri_template}: {x.description or x.name}" for x in templates)
            return abridged(lines, _MAX_LISTED)

        return await self._read_only_request(listed)

    async def read_resource(self, ctx: Context, uri: str) -> Outcome:
        contents = (
            await self._read_only_request(lambda client: client.read_resource(uri))
        ).contents
        return await outcome_of(ctx, [types.EmbeddedResource(resource=one) for one in contents])

    async def prompts(self) -> list[types.Prompt]:
        async def listed(client: Client) -> list[types.Prompt]:
            if not client.server_capabilities.prompts:
                return []
            return (await client.list_prompts()).prompts

        return await self._read_only_request(listed)

    async def prompt(self, name: str, arguments: dict[str, str]) -> str:
        messages = (
            await self._read_only_request(lambda client: client.get_prompt(name, arguments))
        ).messages
        return "\n\n".join(text_of(message.content) for message in messages)

    async def _read_only_request(self, request: Callable[[Client], Awaitable[_Result]]) -> _Result:
        """Make a request that changes nothing, so that any failure is a plain error."""
        running = await self._connect_and_list()
        try:
            async with asyncio.timeout(self._settings[TIMEOUT]):
                return await request(await running.ready())
        except Exception as error:
            raise RedeaError(f"{self._name} failed the request: {self._cause(error)}.") from None

    async def _send_call(
        self, running: "_ClientTask", ctx: Context, tool: str, arguments: Json
    ) -> Outcome:
        """Send a call once. A failure is "unknown", unless the server is sure to have refused."""

        async def report(progress: float, total: float | None, message: str | None) -> None:
            text = message or f"{progress:g}" + (f" of {total:g}" if total else "")
            ctx.progress(f"{text}\n")

        transport = running.transport
        seconds, errors_before = self._settings[TIMEOUT], transport.server_errors
        try:
            async with asyncio.timeout(seconds):
                client = await running.ready()
                meta: Any = {_IDEMPOTENCY_KEY: ctx.key}
                result = await client.call_tool(tool, arguments, None, report, meta=meta)
        except TimeoutError:
            cause = f"no answer came within {duration(seconds)} ({TIMEOUT.key})"
        except Exception as error:
            cause = self._cause(error)
            answered = isinstance(error, MCPError) and self._came_from_server(error)
            answered |= isinstance(_unwrapped(error), Rejected)
            # An HTTP 5xx meanwhile may be a gateway's, behind which the call has run.
            refused = answered and transport.server_errors == errors_before
            if refused or isinstance(error, oauth.OAuthError):
                text = f"{self._name} failed the call: {cause}. {transport.refusal}"
                return Outcome(text.strip(), "error")
        else:
            outcome = await outcome_of(ctx, result.content, result.structured_content)
            return replace(outcome, status="error" if result.is_error else "ok")
        unknown = f"The outcome is unknown: {cause}. {transport.diagnostics()}".strip()
        advice = "It may have taken effect, and was not sent again. Check before you repeat it."
        return Outcome(f"{unknown}\n{advice}", "unknown")

    def _came_from_server(self, error: MCPError) -> bool:
        """Tell a server's own error from one that the SDK raises for a lost reply."""
        if error.code != types.CONNECTION_CLOSED:
            return error.code not in _LOST_REPLY_CODES
        # Many servers give this code to any error. The SDK's own never has `data`.
        # Over stdio it also has only this one message.
        has_own_message = not self._server.url and error.message != "Connection closed"
        return has_own_message or error.data is not None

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
        if self._latest:
            self._disconnect(self._latest)
        for _ in range(2):  # wait for a clean exit, and then for the cancellation
            if self._closing:
                for task in (await asyncio.wait(self._closing, timeout=_CLOSE_TIMEOUT))[1]:
                    task.cancel()

    async def _connect_and_list(self) -> "_ClientTask":
        """Return a connection whose `tools` are current. Listing is safe to try twice."""
        running = await self._connect()
        has_worked = running.tools is not None
        try:
            await self._list(running)
        except RedeaError:
            if not (has_worked or running.transport.retry_at):
                raise
            await self._list(running := await self._connect())
        return running

    async def _connect(self) -> "_ClientTask":
        """Wait for as long as the server has asked, and return the open connection or a new one."""
        if self._latest and (pause := self._latest.transport.retry_at - time.monotonic()) > 0:
            if pause > self._settings[START_TIMEOUT]:
                raise RedeaError(f"{self._name} is busy, and wants no call for {duration(pause)}.")
            await asyncio.sleep(pause)
        if self._latest is None or self._latest.is_stopped:
            try:
                self._latest = _ClientTask(self._transport(), self._workspace)
            except Exception as error:
                raise RedeaError(f"{self._name} is unavailable: {self._cause(error)}.") from None
        return self._latest

    async def _list(self, running: "_ClientTask") -> None:
        """Update the connection's tools. It is ended if the server is gone, or silent and idle."""
        if running.open_calls:  # a server may answer nothing else until it has finished a call
            return
        seconds = _LOGIN_TIMEOUT if self._authorize else self._settings[START_TIMEOUT]
        try:
            async with asyncio.timeout(seconds):
                client = await running.ready()
                self.instructions = client.instructions or ""
                listed = await running.lister.tools(client)
                running.tools = [tool for tool in listed if self._server.offers(tool.name)]
                return
        except TimeoutError:
            if running.open_calls:
                return
            cause = f"it did not answer within {duration(seconds)} ({START_TIMEOUT.key})"
            self._disconnect(running)
        except Exception as error:
            cause = self._cause(error)
            if not running.is_open or running.transport.is_lost(error):
                self._disconnect(running)
        raise RedeaError(f"{self._name} is unavailable: {cause}. {running.transport.diagnostics()}")

    def _transport(self) -> ServerTransport:
        server = expand_variables(self._server, self._workspace, self._environ)
        if not server.url:
            return StdioTransport(server, self._workspace, self._config, self._environ)
        auth = auth_for(server, self._config, self._environ, self._authorize)
        return HttpTransport(server, auth, self.tokens, self._environ)

    def _oauth(self) -> oauth.UserAuth:
        try:
            server = expand_variables(self._server, self._workspace, self._environ)
            auth = auth_for(server, self._config, self._environ)
        except (UsageError, ValueError, oauth.OAuthError, httpx2.InvalidURL) as error:
            raise UsageError(f"{self._name} is unavailable: {error}.") from None
        if auth is None:
            raise UsageError(
                f"{self._name} has no login: its credentials, if any, are in its entry."
            )
        return auth

    def _cause(self, error: BaseException) -> str:
        """Describe an error from the SDK."""
        error = _unwrapped(error)
        if isinstance(error, oauth.AuthorizationRequiredError):
            return f"it needs the user to run `redea mcp login {self._name}`"
        data = error.data if isinstance(error, MCPError) else None
        details = "" if data is None else f": {json.dumps(data, ensure_ascii=False)}"
        return (str(error) or type(error).__name__).rstrip(".") + details

    def _disconnect(self, running: "_ClientTask") -> None:
        if running.is_stopped:
            return
        self._lost_state |= running.was_called and running.transport.has_session
        running.stop()
        self._closing.add(running.task)
        running.task.add_done_callback(self._closing.discard)


class _ClientTask:
    """Keeps the SDK's client open in a task of its own, since one task must enter and exit it."""

    def __init__(self, transport: ServerTransport, workspace: str) -> None:
        self._workspace = Path(workspace)
        self.transport, self.lister = transport, ToolLister()
        self.tools: list[types.Tool] | None = None  # None until they have been listed
        self.open_calls, self.was_called = 0, False
        self._settled = asyncio.Event()  # set once connecting has succeeded or failed
        self._stopping = asyncio.Event()
        self._client: Client | None = None
        self._error: BaseException | None = None
        self.task = asyncio.create_task(self._run())

    @property
    def is_open(self) -> bool:
        return self._client is not None

    @property
    def is_stopped(self) -> bool:
        return self._stopping.is_set()

    async def _run(self) -> None:
        try:
            self._error = await self._stay_connected()
            if not self._settled.is_set() and self.transport.fall_back():
                # Keep the first transport's error, unless the fallback only lacks a login.
                error = await self._stay_connected()
                if error and isinstance(_unwrapped(error), oauth.OAuthError):
                    self._error = error
        finally:
            self._client = None
            self._settled.set()

    async def _stay_connected(self) -> Exception | None:
        """Connect, and wait for `stop`. Returns the error that ended the connection, if one did."""
        try:
            async with (
                self.transport.opened() as transport,
                Client(
                    transport,
                    client_info=types.Implementation(name="redea", version=__version__),
                    cache=None,
                    list_roots_callback=self._roots,
                    middleware=[self.lister.screen],
                    validate_tool_results=False,  # one that does not fit still tells what happened
                ) as client,
            ):
                self._client, self._error = client, None
                self._settled.set()
                await self._stopping.wait()
        except Exception as error:
            return error
        return None

    async def _roots(self, context: object) -> types.ListRootsResult:
        root = {"uri": self._workspace.as_uri(), "name": self._workspace.name}
        return types.ListRootsResult.model_validate({"roots": [root]})

    async def ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise self._error or ConnectionError("the connection was closed")
        return self._client

    def stop(self) -> None:
        if not self._settled.is_set():
            self.task.cancel()
        self._stopping.set()


def _unwrapped(error: BaseException) -> BaseException:
    """Return an error from the SDK without the groups and wrappers around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.__cause__ if isinstance(error, MCPError) and error.__cause__ else error


def _checked_arguments(arguments: Json, tool: types.Tool) -> Json:
    """Return the arguments to send. Refuses unknown ones, which a server may ignore in silence.

    An unknown `description` is only a title for the user, and is left out.
    """
    schema = tool.input_schema
    properties = schema.get("properties")
    widening = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
    is_open = any(schema.get(key) not in (None, False) for key in widening)
    if not isinstance(properties, dict) or is_open:
        return arguments
    if unknown := [name for name in arguments if name not in (*properties, "description")]:
        takes = ", ".join(properties)[:1000] or "no arguments"
        raise Refused(
            f"Nothing ran: {tool.name} has no argument `{unknown[0]}`. It takes: {takes}."
        )
    return {
        name: decoded(arguments[name], properties[name]) for name in arguments if name in properties
    }
