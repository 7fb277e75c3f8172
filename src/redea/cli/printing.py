"""`redea -p`: `run`, with the flags and the results of `claude -p`."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redea.cli import running
from redea.cli.command import Arguments, Command, argument, as_json, chosen_session, warn
from redea.cli.prompts import read_prompt
from redea.config.options import Options
from redea.errors import UsageError
from redea.files import read_settings_file
from redea.foreign.claude_rules import translate_rule
from redea.mcp.config import ServerFile, find_entries, parse_document
from redea.mcp.settings import Server
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session.events import Event
from redea.session.ledger import Spent
from redea.settings.declare import Settings
from redea.settings.layers import Layer
from redea.views.claude_messages import ClaudeMessages

_MODES: dict[str, dict[str, Any]] = {
    **{name: {"mode": "ask"} for name in ("default", "manual", "dontAsk")},
    **{name: {"mode": "auto"} for name in ("auto", "bypassPermissions")},
    "acceptEdits": {"mode": "ask", "policy.allow": ["edit(./**)"]},
    "plan": {"mode": "read-only"},
}
# Claude Code never asks about these, so scripts do not list them.
_READING = "cat,cd,diff,du,echo,git status,grep,head,ls,pwd,stat,tail,wc"
# Rules are parted by spaces or commas, except within their brackets, as in `Bash(git log:*)`.
_RULE = r"[^\s,(]+(?:\((?:[^()]|\([^()]*\))*\))?"
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_FLAGS = (
    argument("--output-format", choices=["text", "json", "stream-json"], help="how to print"),
    argument("--max-turns", type=int, metavar="N", help="stop after this many more replies"),
    argument("--allowedTools", "--allowed-tools", **_MANY, help="allow these, and deny what asks"),
    argument("--disallowedTools", "--disallowed-tools", **_MANY, help="deny these"),
    argument("--append-system-prompt", metavar="TEXT", help="add this to the system prompt"),
    argument("--permission-mode", choices=list(_MODES), help="the mode, by Claude Code's name"),
    argument(
        "--mcp-config", **_MANY, metavar="FILE", help="more MCP servers, in a file or as JSON"
    ),
    argument("-c", "--continue", dest="last", action="store_true", help="the latest session here"),
    argument("-r", "--resume", metavar="ID", help="go on with this session"),
    argument("--verbose", action="store_true", help=argparse.SUPPRESS),  # scripts must pass it
)


async def print_(args: Arguments) -> int:
    is_piped = args.prompt is None and not os.isatty(0)
    async with LocalClient.connect(Options(mcp_servers=_servers(args.mcp_config))) as client:
        if goes_on := bool(args.last or args.resume):
            session = await chosen_session(client, args.resume, args.last, args.workspace or ".")
        else:
            session = client.session_name(args.session)
        exists = bool(await client.head(session))
        given = "-" if is_piped and (goes_on or not exists) else args.prompt
        prompt, blobs = read_prompt(args, given, adds_input=True)
        if not (exists or prompt):
            raise UsageError('Say what to do: redea -p "PROMPT". Put it before any list of tools.')
        before = (await client.status(session)).spent if exists else Spent()
        args.layers[:0] = _layers(args, before.steps)
        await running.refuse_late_flags(client, session, args, has_prompt=goes_on)
        start = Start(
            prompt, blobs, only_if_new=not goes_on, layers=args.layers, workspace=args.workspace
        )
        if args.output_format in (None, "text"):
            return await running.start_and_follow(client, session, start, json=args.json)
        messages = ClaudeMessages(session, streams=args.output_format == "stream-json")

        def show(event: Event) -> None:
            for message in messages.add(event):
                print(as_json(message), flush=True)

        status = await running.start_and_follow(client, session, start, json=False, printer=show)
        subagents = (await client.status(session)).spent.subagent_cost - before.subagent_cost
        print(as_json(messages.result(await client.wait(session), subagents)))
        return status


PRINT = Command(print_, (*running.run.arguments, *_FLAGS))


def _layers(args: Arguments, steps: int) -> Iterator[Layer]:
    """Yield the settings that Claude Code's flags stand for, after `steps` earlier steps."""
    mode = args.permission_mode or ("default" if args.allowedTools else None)
    values = dict(_MODES[mode]) if mode else {}
    if values.get("mode") == "ask":
        reading = (f"bash({command})" for command in _READING.split(","))
        values["policy.allow"] = [*values.get("policy.allow", ()), *reading]
    if mode or args.output_format:
        values["run.unapproved"] = "deny"
    if args.max_turns is not None:
        values["budget.steps"] = steps + args.max_turns
    if args.append_system_prompt:
        values["prompt.append"] = args.append_system_prompt
    if values:
        yield Layer("-p", values, adds=True)
    for kind, words in (("allow", args.allowedTools), ("deny", args.disallowedTools)):
        for rule in re.findall(_RULE, " ".join(words)):
            try:
                yield Layer("-p", translate_rule(kind, rule, ".", "."), adds=True)
            except ValueError as error:
                if kind == "deny":
                    raise UsageError(f"{rule} cannot be denied: {error}.") from None
                warn(f"{rule} allows nothing: {error}.")


def _servers(given: list[str]) -> dict[str, Server]:
    files = []
    for text in given:
        is_inline = text.lstrip().startswith("{")
        path = Path("--mcp-config" if is_inline else text)
        if (data := os.fsencode(text) if is_inline else read_settings_file(path)) is None:
            raise UsageError(f"--mcp-config takes a file or JSON, and {text} is no file.")
        files.append(ServerFile(str(path), parse_document(path, data)["mcpServers"]))
    entries, flaws = find_entries(Settings(), files)
    if flaws:
        raise UsageError(flaws[0])
    return {name: entry.server for name, entry in entries.items() if entry.on}
