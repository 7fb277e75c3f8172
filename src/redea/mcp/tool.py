"""The `mcp` tool, with which the model searches, describes and calls the tools of all servers."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from redea.errors import RedeaError
from redea.mcp.search import ListedTool, search_results
from redea.mcp.settings import Server, expand_variables, secrets_of
from redea.redaction.shapes import Secret
from redea.session.messages import Json
from redea.settings.declare import Settings
from redea.tools.contract import Action, Context, Outcome, Refused
from redea.tools.session_tools import McpArguments, mcp_tool

if TYPE_CHECKING:  # it imports the SDK, which is slow to load
    from redea.mcp.connection import ServerConnection

_MAX_SUMMARY_CHARS = 300
_WAIT_FOR_SLOW_SERVERS = 5.0  # seconds that a search waits for the next, once one has answered


class McpServers:
    """A session's servers, and the tool that reaches them."""

    def __init__(
        self,
        servers: Mapping[str, Server],
        settings: Settings,
        workspace: str,
        config: Path,
        environ: Mapping[str, str],
    ) -> None:
        self._servers = dict(servers)
        self._settings, self._workspace, self._config = settings, workspace, config
        self._environ = environ
        self._connections: dict[str, ServerConnection] = {}
        self.tool = mcp_tool(self._plan)

    @property
    def names(self) -> list[str]:
        return sorted(self._servers)

    def summary(self) -> str:
        """Return the line that tells the model which servers there are."""
        names, limit = self.names, _MAX_SUMMARY_CHARS
        shown = [n for i, n in enumerate(names) if len(", ".join(names[: i + 1])) <= limit]
        more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
        return f"MCP servers, through the mcp tool: {', '.join(shown) or 'none'}{more}."

    def secrets(self) -> list[Secret]:
        """Return the secrets in the entries, and the tokens that were sent so far."""
        tokens = {token for one in self._connections.values() for token in one.tokens}
        found = [Secret("MCP_TOKEN", token) for token in sorted(tokens)]
        for server in self._servers.values():
            expanded = expand_variables(server, self._workspace, self._environ, missing="")
            found += secrets_of(expanded)
        return found

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    async def connection(self, name: str) -> "ServerConnection":
        if name not in self._connections:
            # In a thread, so that the session can still be interrupted while the SDK loads.
            self._connections.setdefault(name, await asyncio.to_thread(self._new_connection, name))
        return self._connections[name]

    def _new_connection(self, name: str) -> "ServerConnection":
        from redea.mcp.connection import ServerConnection  # imports the SDK, in about a second

        return ServerConnection(
            name, self._servers[name], self._settings, self._workspace, self._config, self._environ
        )

    async def _plan(self, ctx: Context, given: McpArguments) -> Action:
        if given.call:
            server, tool = self._split_name(given.call)
            if not tool:
                raise Refused(f"`call` takes {server}__TOOL. Search for {server} to list them.")
            work = partial(self._call, ctx, server, tool, given.arguments)
            # Rules give some characters a meaning, and a grant must be able to spell the name.
            target = "mcp__{}__{}".format(server, re.sub(r"[^\w.:-]", "_", tool))
            return Action(partial(self._run, ctx, work), intent={"tool": target}, target=target)
        if given.arguments:
            raise Refused("Nothing ran. `arguments` needs `call`, the tool's name as server__tool.")
        if given.read:
            server, uri = self._split_name(given.read)
            work = partial(self._read, ctx, server, uri)
            return Action(partial(self._run, ctx, work), harmless=True, target=f"mcp__{server}")
        if given.describe:
            look = partial(self._describe, ctx, *self._split_name(given.describe))
        else:
            look = partial(self._search, ctx, given.search)
        return Action(partial(self._run, ctx, look), harmless=True)

    def _split_name(self, name: str) -> tuple[str, str]:
        """Split `server__tool` or `mcp__server__tool` into its server and its tool."""
        for spelling in (name.strip().removeprefix("mcp__"), name.strip()):
            server, _, tool = spelling.partition("__")
            if server in self._servers:
                return server, tool
        raise Refused(f"Nothing ran. A tool's name is server__tool. {self.summary()}")

    async def _run(self, ctx: Context, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        try:
            return await work()
        except RedeaError as error:
            return Outcome(str(error).strip(), "error")
        finally:
            ctx.redactor.add(self.secrets())  # a token may be new, and a server may echo it

    async def _call(self, ctx: Context, server: str, tool: str, arguments: Json) -> Outcome:
        connection = await self.connection(server)
        return await connection.call(ctx, tool, arguments) or await self._no_such_tool(server, tool)

    async def _read(self, ctx: Context, server: str, uri: str) -> Outcome:
        connection = await self.connection(server)
        if uri:
            return await connection.read_resource(ctx, uri)
        lines = [f"{server}__{line}" for line in await connection.resources()]
        return Outcome("\n".join(lines) or f"{server} has no resources.")

    async def prompt(self, command: str, argument: str) -> str:
        """Return the prompt of `/mcp__server__name`, whose arguments are the words in order."""
        server, name = self._split_name(command)
        connection = await self.connection(server)
        prompts = {prompt.name: prompt for prompt in await connection.prompts()}
        if name not in prompts:
            names = ", ".join(f"/mcp__{server}__{one}" for one in prompts) or "none"
            raise Refused(f"There is no command /{command}. The prompts of {server} are: {names}.")
        wanted = prompts[name].arguments or []
        words = argument.split(maxsplit=max(len(wanted) - 1, 0))  # the last takes all the rest
        if any(one.required for one in wanted[len(words) :]) or len(words) > len(wanted):
            raise Refused(f"/{command} takes: {' '.join(one.name for one in wanted) or 'nothing'}.")
        arguments = {one.name: word for one, word in zip(wanted, words, strict=False)}
        return await connection.prompt(name, arguments)

    async def _describe(self, ctx: Context, server: str, tool: str) -> Outcome:
        if not tool:
            return await self._search(ctx, server)
        for listed in await self._tools(server):
            if listed.name == f"{server}__{tool}":
                return Outcome(listed.with_schema())
        return await self._no_such_tool(server, tool)

    async def _no_such_tool(self, server: str, tool: str) -> Outcome:
        nearest = search_results(await self._tools(server), tool, 2000)
        lines = [f"Nothing ran: {server} has no tool `{tool[:128]}`.", nearest]
        return Outcome("\n".join([*lines, *self._connections[server].notes]), "error")

    async def _tools(self, server: str) -> list[ListedTool]:
        tools = await (await self.connection(server)).tools()
        return [
            ListedTool(f"{server}__{t.name}", t.description or "", t.input_schema) for t in tools
        ]

    async def _search(self, ctx: Context, query: str) -> Outcome:
        """Search the servers that the query names, or all of them if it names none."""
        words = re.split(r"[\s,*]+|__", query[:1000].lower().removeprefix("mcp__"))
        named = [name for name in self._servers if name.lower() in words]
        rest = " ".join(word for word in words if word not in map(str.lower, named))
        found, notes = await self._tools_of_all(
            named or list(self._servers), wait_for_all=bool(named)
        )
        for name in named:
            if not rest.strip() and (advice := self._connections[name].instructions.strip()):
                notes.append(f"{name} says: {advice[:2000]}")
        if not named and not rest.strip():
            notes.append(f"Servers: {', '.join(self._servers)}.")
        tools = [tool for tools in found for tool in tools]
        room = max(ctx.output_budget - sum(map(len, notes)), ctx.output_budget // 2)
        lines = [search_results(tools, rest, room), *notes] if found else notes
        return Outcome("\n".join(lines) or self.summary(), "ok" if found else "error")

    async def _tools_of_all(
        self, names: Sequence[str], *, wait_for_all: bool
    ) -> tuple[list[list[ListedTool]], list[str]]:
        """Return the tools of each server that answers, and a note on each that does not."""
        tasks = {name: asyncio.create_task(self._tools(name)) for name in names}
        pending, timeout = set(tasks.values()), None
        try:
            while pending:
                done, pending = await asyncio.wait(
                    pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    break
                if not wait_for_all and any(task.exception() is None for task in done):
                    timeout = _WAIT_FOR_SLOW_SERVERS
        finally:
            for task in pending:
                task.cancel()  # its server goes on starting
            await asyncio.gather(*tasks.values(), return_exceptions=True)
        found, notes = [], []
        for name, task in tasks.items():
            if task in pending:
                notes.append(f"{name} has not answered yet. Search for it by name to wait for it.")
            elif error := task.exception():
                notes.append(str(error).strip())
            else:
                found.append(task.result())
                notes += self._connections[name].notes
        return found, notes
