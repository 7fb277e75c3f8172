"""`redea mcp`: adding, listing and removing MCP servers, and logging in to them."""

import argparse
import asyncio
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import msgspec

from redea.cli.command import (
    JSON,
    WORKSPACE,
    Arguments,
    argument,
    as_json,
    command,
    say,
    settings_given,
    warn,
)
from redea.config.options import check_workspace
from redea.config.paths import find_paths
from redea.config.servers import declared_servers
from redea.errors import RedeaError, UsageError
from redea.mcp import config
from redea.mcp.config import PROJECT_FILE, DeclaredServer
from redea.mcp.settings import Server, literal_secrets
from redea.mcp.tool import McpServers
from redea.redaction.redactor import Redactor
from redea.text import count, one_line, table

_ADD = "Use `redea mcp add NAME URL` or `redea mcp add NAME -- COMMAND [ARGUMENT…]`."


class _Optional(argparse.Action):
    """A positional argument that may be left out, and that unlike `?` may come after flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.required = False

    def __call__(self, _: object, args: Arguments, values: object, option: object = None) -> None:
        setattr(args, self.dest, values)


class _KnownServers:
    """The servers that a run here would find, and those that it would after `redea trust`."""

    def __init__(self, args: Arguments) -> None:
        self.workspace, self.settings = check_workspace(args.workspace), settings_given(args)
        paths = find_paths(os.environ)
        self.config = paths.config
        self.usable, self.untrusted, warnings = declared_servers(
            paths, self.settings, self.workspace
        )
        warn(*warnings)

    def servers(self, entries: dict[str, DeclaredServer]) -> McpServers:
        servers = {name: entry.server for name, entry in entries.items()}
        return McpServers(servers, self.settings, self.workspace, self.config, os.environ)

    def named(self, name: str) -> DeclaredServer:
        if name in self.usable:
            return self.usable[name]
        if name in self.untrusted:
            raise UsageError(
                f"{name} is in {self.untrusted[name].origin}. Read that, and run `redea trust`."
            )
        raise UsageError(f"There is no MCP server `{name[:64]}`. `redea mcp list` shows them.")


@command(
    argument("action", choices=["add", "list", "remove", "login", "logout"]),
    argument("name", action=_Optional, metavar="NAME"),
    argument("target", action=_Optional, nargs="+", metavar="URL | -- COMMAND"),
    argument("-e", "--env", action="append", default=[], metavar="NAME=VALUE", help="for add"),
    argument("-H", "--header", action="append", default=[], metavar="NAME:VALUE", help="for add"),
    argument("-t", "--transport", choices=["stdio", "http", "sse"], help="for add; seldom needed"),
    argument("--project", action="store_true", help=f"change {PROJECT_FILE}, not your own file"),
    argument("--check", action="store_true", help="for list: connect, and count the tools"),
    JSON,
    WORKSPACE,
)
async def mcp(args: Arguments) -> int:
    if args.target and args.action != "add":
        raise UsageError(f"`redea mcp {args.action}` takes one NAME at most.")
    if args.action == "list":
        return await _list(args)
    if not args.name:
        raise UsageError(_ADD if args.action == "add" else f"Use `redea mcp {args.action} NAME`.")
    await {"add": _add, "remove": _remove, "login": _login, "logout": _login}[args.action](args)
    return 0


def _file(args: Arguments) -> Path:
    if args.project:
        return Path(check_workspace(args.workspace), PROJECT_FILE)
    return config.user_file(find_paths(os.environ).config)


def _save(args: Arguments, document: dict[str, Any]) -> None:
    config.write_document(_file(args), document, 0o666 if args.project else 0o600)
    if args.project:
        say("The project's servers are off until you run `redea trust`.")


async def _add(args: Arguments) -> None:
    try:
        name, server = config.normalize_name(args.name), config.parse_server(_described(args))
    except ValueError as error:
        raise UsageError(f"Cannot add {args.name[:64]}: {error}. {_ADD}") from None
    if args.project and (found := literal_secrets(server)):
        raise UsageError(
            f"{found[0]} is a secret, and {PROJECT_FILE} is shared. "
            "Write '${VARIABLE}' in its place, or leave out --project."
        )
    document = config.read_document(path := _file(args))
    if name in document["mcpServers"]:
        raise UsageError(f"{path} already has {name}. Remove it first, or choose another name.")
    document["mcpServers"][name] = msgspec.to_builtins(server)
    _save(args, document)
    say(f"Added {name} to {path}. `redea mcp list --check` tries it.")


def _described(args: Arguments) -> dict[str, object]:
    """The entry of `mcpServers` that the arguments of `add` describe. Raises ValueError."""
    words = args.target or [""]
    if "--" in sys.argv[:-1] and words[0] == sys.argv[(start := sys.argv.index("--") + 1)]:
        words = sys.argv[start:]  # argparse drops a second `--`, which is the server's
    if "://" in words[0] or args.transport in ("http", "sse"):
        if len(words) > 1 or args.env or args.transport == "stdio":
            raise ValueError("a URL takes --header, and no arguments or --env")
        headers = _pairs(args.header, ":=", "--header takes 'NAME: VALUE'")
        return {"type": args.transport or "http", "url": words[0], "headers": headers}
    if args.header:
        raise ValueError("a command takes --env, and no --header")
    if len(words) > 1 and (args.env or args.transport) and "--" not in sys.argv:
        raise ValueError("without `--`, it is unclear which flags are the server's")
    if not args.project:  # it will be started from another folder
        words = [os.path.abspath(w) if _names_file(w, i) else w for i, w in enumerate(words)]
    env = _pairs(args.env, "=", "--env takes NAME=VALUE")
    return {"command": words[0], "args": words[1:], "env": env}


def _names_file(word: str, index: int) -> bool:
    """Whether a word of a command is a file's path. A program without a slash comes from PATH."""
    return ("/" in word or (index > 0 and "." in word)) and os.path.isfile(word)


def _pairs(given: list[str], separators: str, usage: str) -> dict[str, str]:
    found = [re.fullmatch(rf"(?s)([\w.-]+)[{separators}] *(.*)", pair) for pair in given]
    if not all(found):
        raise ValueError(usage)
    return {match[1]: match[2] for match in found if match}


async def _remove(args: Arguments) -> None:
    document = config.read_document(path := _file(args))
    if args.name not in document["mcpServers"]:
        known = _KnownServers(args)
        origin = (known.untrusted.get(args.name) or known.named(args.name)).origin
        advice = " Add --project." if origin.endswith(f"/{PROJECT_FILE}") else ""
        raise UsageError(f"{path} has no {args.name}. It comes from {origin}.{advice}")
    del document["mcpServers"][args.name]
    _save(args, document)
    say(f"Removed {args.name} from {path}.")


async def _login(args: Arguments) -> None:
    known = _KnownServers(args)
    connection = await known.servers({args.name: known.named(args.name)}).connection(args.name)
    if args.action == "logout":
        await connection.log_out()
        say(f"Logged out of {args.name}.")
    else:
        say(f"Logged in to {args.name}, which has {await connection.log_in()} tools.")


async def _list(args: Arguments) -> int:
    known = _KnownServers(args)
    if args.name and args.name not in known.untrusted:
        known.named(args.name)
    redactor = Redactor(known.servers(known.untrusted).secrets())
    servers = known.servers(known.usable)

    async def row(name: str, entry: DeclaredServer, state: str) -> dict[str, Any]:
        found: dict[str, Any] = {"name": name, "state": state, "origin": entry.origin}
        if args.check and state == "on":
            try:
                connection = await servers.connection(name)
                found["tools"] = [tool.name for tool in await connection.tools()]
                found |= {"warning": "\n".join(connection.notes)} if connection.notes else {}
            except RedeaError as error:
                found |= {"state": "failed", "error": str(error).strip()}
        redactor.add(servers.secrets())
        found["server"] = _shown(entry.server)
        return {k: redactor.text(v) if isinstance(v, str) else v for k, v in found.items()}

    states = [(n, entry, "on" if entry.on else "off") for n, entry in known.usable.items()]
    states += [(n, entry, "untrusted") for n, entry in known.untrusted.items()]
    try:
        rows = await asyncio.gather(*(row(*one) for one in states if args.name in (None, one[0])))
    finally:
        await servers.close()
    if args.json:
        print(as_json(rows))
    else:
        _print(rows)
    return int(any("error" in row for row in rows))


def _shown(server: Server) -> str:
    return server.url or shlex.join([server.command, *server.args])


def _print(rows: list[dict[str, Any]]) -> None:
    lines = [["NAME", "STATE", "SERVER", "FROM"]]
    for row in rows:
        state = count(len(row["tools"]), "tool") if "tools" in row else row["state"]
        lines.append([row["name"], state, one_line(row["server"], 70), row["origin"]])
    say(table(lines) if rows else f"There are no MCP servers. {_ADD}")
    for row in rows:
        if problem := row.get("error") or row.get("warning"):
            say(f"\n{problem}")
    if any(row["state"] == "untrusted" for row in rows):
        say(f"\nTo turn on the project's servers, read {PROJECT_FILE} and run `redea trust`.")
