"""The one tool through which all MCP tools are found and called.

Its description never depends on the servers, so none of them can change a request's prefix. What a
server says of a tool, such as that it only reads, is not believed: every call is opaque.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from redea.errors import RedeaError
from redea.mcp.catalog import Listed, search
from redea.mcp.settings import Server
from redea.mcp.variables import expanded, secrets_of
from redea.session.messages import Json
from redea.settings.declare import Settings
from redea.tools.contract import Action, Context, Outcome, Refused
from redea.tools.session_tools import McpArguments, mcp_tool

if TYPE_CHECKING:
    from redea.mcp.connection import Connection

_SUMMARY = 300  # characters of names
_STRAGGLERS = 5.0  # seconds that a search of all servers waits for the next, once one has answered


class McpServers:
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
        self._connections: dict[str, Connection] = {}
        self._tokens: set[str] = set()
        self.tool = mcp_tool(self._plan)

    def summary(self) -> str:
        names = sorted(self._servers)
        shown = [n for i, n in enumerate(names) if len(", ".join(names[: i + 1])) <= _SUMMARY]
        more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
        return f"MCP servers, through the mcp tool: {', '.join(shown) or 'none'}{more}."

    def secrets(self) -> dict[str, str]:
        found = [("MCP_TOKEN", token) for token in sorted(self._tokens)]
        for server in self._servers.values():
            found += secrets_of(expanded(server, self._workspace, self._environ, missing=""))
        labelled: dict[str, str] = {}
        for label, secret in dict.fromkeys(found):
            labelled[f"{label}.{len(labelled)}" if label in labelled else label] = secret
        return labelled

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    async def connection(self, name: str) -> "Connection":
        # The SDK takes about a second to import, during which the driver must still listen.
        await asyncio.to_thread(import_module, "redea.mcp.connection")
        from redea.mcp.connection import Connection, Surroundings

        around = Surroundings(
            self._settings, self._workspace, self._config, self._environ, self._tokens
        )
        return self._connections.setdefault(name, Connection(name, self._servers[name], around))

    async def _plan(self, ctx: Context, given: McpArguments) -> Action:
        if given.call:
            server, tool = self._split(given.call)
            if not tool:
                raise Refused(f"`call` takes {server}__TOOL. Search for {server} to list them.")
            work = partial(self._call, ctx, server, tool, given.arguments)
            # Rules give some characters a meaning, and a grant must be able to spell the name.
            target = "mcp__{}__{}".format(server, re.sub(r"[^\w.:-]", "_", tool))
            return Action(partial(self._guarded, ctx, work), intent={"tool": target}, target=target)
        if given.arguments:
            raise Refused("Nothing ran. `arguments` needs `call`, the tool's name as server__tool.")
        if given.describe:
            look = partial(self._describe, ctx, *self._split(given.describe))
        else:
            look = partial(self._search, ctx, given.search)
        return Action(partial(self._guarded, ctx, look), harmless=True)

    def _split(self, name: str) -> tuple[str, str]:
        for spelling in (name.strip().removeprefix("mcp__"), name.strip()):
            server, _, tool = spelling.partition("__")
            if server in self._servers:
                return server, tool
        raise Refused(f"Nothing ran. A tool's name is server__tool. {self.summary()}")

    async def _guarded(self, ctx: Context, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        try:
            return await work()
        except RedeaError as error:
            return Outcome(str(error).strip(), "error")
        finally:
            ctx.redactor.add(self.secrets())  # a token may be new, and a server may echo it

    async def _call(self, ctx: Context, server: str, tool: str, arguments: Json) -> Outcome:
        connection = await self.connection(server)
        from redea.mcp.connection import NoReply
        from redea.mcp.results import outcome_of

        try:
            result = await connection.call(tool, arguments, lambda text: ctx.progress(f"{text}\n"))
        except NoReply as error:
            return Outcome(
                f"The outcome is unknown: {str(error).strip()}\n"
                "It may have taken effect, and was not sent again. Check before you repeat it.",
                "unknown",
            )
        return await outcome_of(result, ctx) if result else await self._missing(server, tool)

    async def _describe(self, ctx: Context, server: str, tool: str) -> Outcome:
        if not tool:
            return await self._search(ctx, server)
        for listed in await self._tools(server):
            if listed.name == f"{server}__{tool}":
                return Outcome(listed.in_full())
        return await self._missing(server, tool)

    async def _missing(self, server: str, tool: str) -> Outcome:
        nearest = search(await self._tools(server), tool, 2000)
        return Outcome(f"Nothing ran: {server} has no tool `{tool[:128]}`.\n{nearest}", "error")

    async def _tools(self, server: str) -> list[Listed]:
        tools = await (await self.connection(server)).tools()
        return [Listed(f"{server}__{t.name}", t.description or "", t.input_schema) for t in tools]

    async def _search(self, ctx: Context, query: str) -> Outcome:
        """Only the servers that the query names are started, if it names any."""
        words = re.split(r"[\s,*]+|__", query[:1000].lower().removeprefix("mcp__"))
        named = [name for name in self._servers if name.lower() in words]
        rest = " ".join(word for word in words if word not in map(str.lower, named))
        found, notes = await self._gather(named or list(self._servers), patient=bool(named))
        for name in named:
            if not rest.strip() and (advice := self._connections[name].instructions.strip()):
                notes.append(f"{name} says: {advice[:2000]}")
        if not named and not rest.strip():
            notes.append(f"Servers: {', '.join(self._servers)}.")
        tools = [tool for tools in found for tool in tools]
        room = max(ctx.budget - sum(map(len, notes)), ctx.budget // 2)
        lines = [search(tools, rest, room), *notes] if found else notes
        return Outcome("\n".join(lines) or self.summary(), "ok" if found else "error")

    async def _gather(
        self, names: Sequence[str], *, patient: bool
    ) -> tuple[list[list[Listed]], list[str]]:
        """The tools of each server that answers, and a note on each that does not."""
        tasks = {name: asyncio.create_task(self._tools(name)) for name in names}
        pending, patience = set(tasks.values()), None
        try:
            while pending:
                done, pending = await asyncio.wait(
                    pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    break
                if not patient and any(task.exception() is None for task in done):
                    patience = _STRAGGLERS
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
        return found, notes
