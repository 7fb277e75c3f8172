"""One server: started when it is needed, and again if it was lost. A call is never sent twice."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import mcp_types as types
from mcp import Client
from mcp.client.oauth import AuthorizationHandler, AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import MCPError

from redea import __version__
from redea.errors import RedeaError
from redea.mcp.oauth import auth_for
from redea.mcp.settings import START_TIMEOUT, TIMEOUT, Server
from redea.mcp.transports import Http, Stdio
from redea.mcp.variables import expanded, inherited
from redea.session.messages import Json
from redea.settings.declare import Settings
from redea.text import duration

_MOST_PAGES = 100
_LEAVING = 3.0  # seconds
# The SDK also makes these up, for a reply that never came or could not be read.
_NO_VERDICT = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
)

for _logger in ("mcp", "client"):  # or each stray line of a server's would print a traceback
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class Unavailable(RedeaError):
    """The server could not be used, or said that the call failed."""


class NoReply(RedeaError):
    """The call was sent, and may have taken effect."""


@dataclass(frozen=True)
class Surroundings:
    settings: Settings
    workspace: str
    config: Path
    environ: Mapping[str, str]
    tokens: set[str]  # every bearer token that was sent, so that it can be redacted


class _Life:
    """The SDK's client must be entered and left by one task, which outlives any call."""

    def __init__(self, route: Stdio | Http) -> None:
        self.route = route
        self.client: Client | None = None
        self.error: BaseException | None = None
        self.settled, self.leaving = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._live())

    async def _live(self) -> None:
        me = types.Implementation(name="redea", version=__version__)
        try:
            async with (
                self.route.opened() as transport,
                # A result that misses its schema still tells what happened.
                Client(transport, client_info=me, cache=None, validate_tool_results=False) as one,
            ):
                self.client = one
                self.settled.set()
                await self.leaving.wait()
        except Exception as error:
            self.error = error
        finally:
            self.client = None
            self.settled.set()

    async def ready(self) -> Client:
        await self.settled.wait()
        if self.client is None:
            raise self.error or ConnectionError("the connection was closed")
        return self.client

    def end(self) -> None:
        if not self.settled.is_set() and not self.leaving.is_set():
            self.task.cancel()
        self.leaving.set()


class Connection:
    def __init__(
        self,
        name: str,
        server: Server,
        around: Surroundings,
        authorize: AuthorizationHandler | None = None,
    ) -> None:
        self.name, self.instructions = name, ""
        self._server, self._around, self._authorize = server, around, authorize
        self._life: _Life | None = None
        self._ending: set[asyncio.Task[None]] = set()

    async def tools(self) -> list[types.Tool]:
        return (await self._listed())[1]

    async def _listed(self) -> tuple[_Life, list[types.Tool]]:
        """Asked anew each time, which also finds a dead server while it is safe to start again."""
        if (life := self._life) and life.settled.is_set():
            with contextlib.suppress(Unavailable):
                return life, await self._list(life)
        if self._life is None:
            try:
                self._life = _Life(self._route())
            except Exception as error:
                raise Unavailable(f"{self.name} is unavailable: {self._cause(error)}.") from None
        return (life := self._life), await self._list(life)

    def _route(self) -> Stdio | Http:
        around = self._around
        server = expanded(self._server, around.workspace, around.environ)
        if server.url:
            return Http(server, auth_for(server, around.config, self._authorize), around.tokens)
        own = around.config / "mcp" / "work"
        return Stdio(server, around.workspace, own, inherited(around.environ))

    async def _list(self, life: _Life) -> list[types.Tool]:
        seconds = self._around.settings[START_TIMEOUT]
        try:
            async with asyncio.timeout(seconds):
                client = await life.ready()
                self.instructions = client.instructions or ""
                return await _all_tools(client)
        except TimeoutError:
            cause = f"it did not answer within {duration(seconds)} ({START_TIMEOUT.key})"
        except Exception as error:
            cause = self._cause(error)
        self._drop(life)
        raise Unavailable(f"{self.name} is unavailable: {cause}. {life.route.evidence()}")

    async def call(
        self, tool: str, arguments: Json, show: Callable[[str], None]
    ) -> types.CallToolResult | None:
        """None if the server has no such tool."""
        life, tools = await self._listed()
        if all(one.name != tool for one in tools):
            return None

        async def report(progress: float, total: float | None, message: str | None) -> None:
            show(message or f"{progress:g}" + (f" of {total:g}" if total else ""))

        seconds, failures = self._around.settings[TIMEOUT], life.route.failures
        try:
            async with asyncio.timeout(seconds):
                client = await life.ready()
                return await client.call_tool(tool, arguments, None, report)
        except TimeoutError:
            cause = f"no answer came within {duration(seconds)} ({TIMEOUT.key})"
        except Exception as error:
            cause = self._cause(error)
            answered = isinstance(error, MCPError) and error.code not in _NO_VERDICT
            if isinstance(error, OAuthError) or (answered and life.route.failures == failures):
                raise Unavailable(f"{self.name} failed the call: {cause}.") from None
        raise NoReply(f"{cause}. {life.route.evidence()}")

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, AuthorizationRequiredError):
            return f"it needs the user to run `redea mcp login {self.name}`"
        if isinstance(error, MCPError) and error.__cause__:
            error = error.__cause__
        return (str(error) or type(error).__name__).rstrip(".")

    def _drop(self, life: _Life) -> None:
        if self._life is life:
            self._life = None
        life.end()
        self._ending.add(life.task)
        life.task.add_done_callback(self._ending.discard)

    async def close(self) -> None:
        if self._life:
            self._drop(self._life)
        for _ in range(2):
            if self._ending:
                for task in (await asyncio.wait(self._ending, timeout=_LEAVING))[1]:
                    task.cancel()


async def _all_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MOST_PAGES):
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
