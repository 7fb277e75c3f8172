"""Handles what the user enters: a message, a `!` command or a slash command."""

import asyncio
import base64
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import cast

from redea.config.loading import typed_value
from redea.errors import RedeaError, UsageError
from redea.service.client import Names, Report, envelope, slash_command, split_slash
from redea.service.prompts import built_in_prompt
from redea.session.commands import Revoke, Shell
from redea.terminal import copies, inspecting, navigation, work
from redea.terminal.menu import Menu, Option
from redea.terminal.rows import ACCENT, cut, hung, plain
from redea.terminal.session import Terminal
from redea.text import one_line, table
from redea.views.stats import stats_rows
from redea.views.status import MODES

_KEYS = {
    "enter": "Send. During a run, steer it",
    "tab": "Complete. During a run, queue the message for afterwards",
    "ctrl-j": "New line; also alt-enter, shift-enter, or \\ and enter",
    "esc": "Interrupt. Twice: rewind",
    "shift-tab": "Change the mode",
    "@path": "Name a file, or attach an image",
    "!command": "Run a command in the sandbox, and show the model",
    "!!command": "The same outside the sandbox, with all your rights",
    "ctrl-r": "Search the history",
    "ctrl-g": "Edit the message in $EDITOR",
    "up": "Take back a message that waits; or else the history",
    "ctrl-b": "Send the running command to the background",
    "ctrl-o": "Show all of the running command's output, or what was folded",
    "ctrl-c": "Clear the message, or interrupt. Twice: quit",
}
_BEGIN_WORK = ("plan", "goal", "init", "attempts")  # the commands that can start to change files
_REPLACEABLE = ("review", "init", "agents", "background", "request")  # by a user's own command
_NO_ARGUMENT = {"new", "undo", "tree", "context", "cost", "background", "mcp", "copy", "quit"}
# Flags, a key and a value, as in `--save context.window=20000`.
_SET = r"(?s)((?:--\S+\s+)*)([^\s=-][^\s=]*)\s*=(.*)"
_CLIPBOARDS = {  # the program that sets the clipboard, by the variable that shows it can work
    "WAYLAND_DISPLAY": ["wl-copy"],
    "DISPLAY": ["xclip", "-selection", "clipboard"],
    "TERM_PROGRAM": ["pbcopy"],
}


async def handle_input(terminal: Terminal, text: str, *, queue: bool = False) -> None:
    await terminal.entered.wait()
    slash, composer = split_slash(text), terminal.screen.composer
    try:
        async with terminal.input_lock:
            await terminal.modes.flush()
            if not slash or slash[0] in _BEGIN_WORK:
                await copies.offer_isolation(terminal)
            if slash:
                await _run_slash(terminal, *slash)
            elif text.startswith("!!") and text[2:].strip():
                await terminal.send(Shell(text[2:].strip(), outside=True, **envelope()))
            elif text.startswith("!") and text[1:].strip():
                await terminal.send(Shell(text[1:].strip(), **envelope()))
            else:
                await terminal.prompt(text, queue=queue)
    except RedeaError:
        if not (composer.text or slash):
            composer.put(text)  # so that nothing typed is lost
        raise


async def _run_slash(terminal: Terminal, name: str, argument: str) -> None:
    if name not in ("quit", "exit"):
        echo = plain(one_line(f"❯ /{name} {argument}", 200), "dim")
        terminal.screen.print([cut(echo, terminal.screen.width)])
    own = COMMANDS.get(ALIASES.get(name, name))
    if name in _REPLACEABLE and name in await terminal.client.names(terminal.session, "commands"):
        own = None
    if own and argument and ALIASES.get(name, name) in _NO_ARGUMENT:
        raise UsageError(f"/{name} takes no argument, so nothing was done. Alone: {own[1]}.")
    if own:
        await own[0](terminal, argument)
        return
    known = await terminal.client.names(terminal.session, "commands")
    # Extensions name their commands once they are loaded, which is when the session begins.
    if name not in known and terminal.status.seq and not name.startswith("mcp__"):
        close = get_close_matches(name, [*COMMANDS, *known], n=1)
        advice = f"Did you mean /{close[0]}?" if close else "/help lists them."
        raise UsageError(f"There is no command /{name}. {advice}")
    await terminal.send(slash_command(name, argument))


def _with_built_in(users: Mapping[str, str]) -> dict[str, str]:
    """All commands, the built-in ones first, each with the description of the one that runs."""
    in_effect = (name for name in users if name not in BUILT_IN or name in _REPLACEABLE)
    return BUILT_IN | {name: users[name] for name in in_effect}


async def _help(terminal: Terminal, _: str) -> None:
    width = terminal.screen.width
    described = _with_built_in(await terminal.client.names(terminal.session, "commands"))
    for group in ({f"/{name}": text for name, text in described.items()}, _KEYS):
        entries = ((plain(f"  {name:<13} ", ACCENT), plain(text)) for name, text in group.items())
        terminal.screen.print([row for name, text in entries for row in hung(text, width, name)])


async def _publish(terminal: Terminal, port: str) -> None:
    await terminal.send(slash_command("publish", port))


async def _pick(terminal: Terminal, title: str, names: dict[str, str], note: str = "") -> str:
    options = [Option(*entry) for entry in names.items()]
    chosen = await terminal.screen.choose(Menu(title, options, note=note))
    return "" if chosen is None else options[chosen].label


async def _model(terminal: Terminal, name: str) -> None:
    if not name:
        names = await terminal.client.names(terminal.session, "models")
        name = await _pick(terminal, "Which model?", names, "For any other: /model PROVIDER/MODEL")
    if name:
        await terminal.set({"model.name": name})


async def _mode(terminal: Terminal, name: str) -> None:
    if name and name not in MODES:
        raise UsageError(f"There is no mode `{name[:40]}`. Choose from {', '.join(MODES)}.")
    if name := name or await _pick(terminal, "Which mode?", MODES):
        terminal.modes.want(name)
        await terminal.modes.flush()


async def _plan(terminal: Terminal, task: str) -> None:
    leaving = terminal.modes.shown == "plan" and not task
    await _mode(terminal, terminal.status.mode if leaving else "plan")
    if task:
        await terminal.prompt(task)


async def _goal(terminal: Terminal, goal: str) -> None:
    if not goal:
        now = terminal.status.goal
        terminal.say(f"Goal: {now}\n/goal off drops it." if now else "No goal is set: /goal TEXT")
        return
    await terminal.set({"goal": ""})  # a goal that was met stays met until it has been dropped
    if goal != "off":
        await terminal.set({"goal": goal})
        await terminal.prompt(goal)


async def _review(terminal: Terminal, what: str) -> None:
    await terminal.prompt(built_in_prompt("review", what))


async def _init(terminal: Terminal, extra: str) -> None:
    await terminal.prompt(built_in_prompt("init", extra))


async def _report(topic: Report, terminal: Terminal, _: str) -> None:
    terminal.say(await terminal.client.report(terminal.session, topic), "")


async def _context(terminal: Terminal, _: str) -> None:
    sources, now = (await terminal.client.stats(terminal.session)).context, terminal.status
    most = max(sources.values(), default=0) or 1
    rows = [[s, f"{n:>9,}", "▇" * round(20 * n / most)] for s, n in sources.items()]
    total = f"{now.tokens:,} of {now.window:,} tokens ({now.tokens / now.window:.0%})"
    terminal.say(f"{total}\n{table(rows)}".strip(), "")


async def _cost(terminal: Terminal, _: str) -> None:
    stats = await terminal.client.stats(terminal.session)
    terminal.say(f"{table(stats_rows(stats))}\n{stats.warning or ''}".strip(), "")


async def _permissions(terminal: Terminal, given: str) -> None:
    if not given:
        await _report("permissions", terminal, "")
        return
    action, _, rule = given.partition(" ")
    if action != "revoke":
        raise UsageError("Use /permissions, or /permissions revoke [RULE]. /set adds a rule.")
    if not (rule := rule.strip()):
        if not (grants := await terminal.client.names(terminal.session, "grants")):
            raise RedeaError("No approval has allowed a rule, so there is none to take back.")
        rule = await _pick(terminal, "Take back which grant?", grants)
    if rule:
        await terminal.send(Revoke(rule, **envelope()))
        if not terminal.status.seq:  # a draft has no log to say so
            terminal.say(f"Took back the grant of {rule}.")


async def _set(terminal: Terminal, given: str) -> None:
    if not given:
        await _report("settings", terminal, "")
        return
    found = re.fullmatch(_SET, given)
    if not found or not (flags := set(found[1].split())) <= {"--save", "--project"}:
        raise UsageError(
            "/set takes KEY=VALUE, such as /set context.window=20000. To keep it, put --save (your "
            "file) or --project (the project's) first."
        )
    client, key, text = terminal.client, found[2], found[3].strip()
    if re.search(r"\s--(save|project)$", text):
        raise UsageError(f"Put the flag first: /set {text.split()[-1]} {key}=…")
    if flags:
        said = await client.save_setting(terminal.session, key, text, project="--project" in flags)
        terminal.say("\n".join(said))
    await terminal.set({key: typed_value(key, text)})


async def _export(terminal: Terminal, name: str) -> None:
    form: Report = "html" if name.lower().endswith((".html", ".htm")) else "markdown"
    text = await terminal.client.report(terminal.session, form)
    path = os.path.abspath(os.path.expanduser(name or f"redea-{terminal.session}.md"))
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise RedeaError(f"Cannot write {path}: {error.strerror}. Give another name.") from None
    terminal.say(f"Wrote the conversation to {path}")


async def _copy(terminal: Terminal, _: str) -> None:
    if not (data := terminal.feed.answer.encode()):
        raise RedeaError("There is no reply to copy yet.")
    terminal.screen.emit(f"\x1b]52;c;{base64.b64encode(data).decode()}\a")  # works over ssh too
    for variable, program in _CLIPBOARDS.items():
        if os.environ.get(variable) and shutil.which(program[0]):
            quiet = subprocess.DEVNULL
            await asyncio.to_thread(subprocess.run, program, input=data, stdout=quiet, stderr=quiet)
            break
    terminal.say("Sent the last reply to the clipboard.")


async def _quit(terminal: Terminal, _: str) -> None:
    terminal.quit()


COMMANDS: dict[str, tuple[Callable[[Terminal, str], Awaitable[None]], str]] = {
    "help": (_help, "List the commands and keys"),
    "new": (navigation.new, "Start a new session"),
    "resume": (navigation.resume, "Go to an earlier session"),
    "fork": (
        navigation.fork,
        "Go on in a copy of this session and its files; from an event if given",
    ),
    "rewind": (navigation.rewind, "Go back to an earlier message, files included"),
    "undo": (navigation.undo, "Take back the last message and all that it caused"),
    "tree": (partial(_report, "tree"), "Show the branches that rewinds have made"),
    "compact": (
        inspecting.compact,
        "Summarise older messages, with a focus if given; or `show`, `undo`",
    ),
    "request": (inspecting.request, "Print what the model was sent at a step"),
    "model": (_model, "Change the model"),
    "mode": (_mode, "Change what runs without a question"),
    "plan": (_plan, "Change nothing until you approve a plan"),
    "goal": (_goal, "Work until a judge finds that this holds; or `off`"),
    "review": (_review, "Review the uncommitted changes, or what you name"),
    "diff": (copies.show_diff, "Show this session's changes"),
    "merge": (copies.merge, "Bring a copy's work into the real folder, or make it this branch"),
    "attempts": (copies.attempts, "Try a task N times at once: N TASK. Alone, compare and pick"),
    "context": (_context, "Show what fills the context window"),
    "cost": (_cost, "Show cost, tokens, cache hits and time"),
    "jobs": (work.jobs, "List background jobs; or read, write to or stop one"),
    "background": (work.background, "Let the running command go on as a job"),
    "agents": (work.agents, "List subagents; or open, steer or stop one"),
    "publish": (_publish, "Open a port of the sandbox at localhost: PORT"),
    "permissions": (_permissions, "Show the rules in force; or `revoke` a grant"),
    "mcp": (partial(_report, "mcp"), "List MCP servers"),
    "set": (_set, "Change a setting: KEY=VALUE for this session, after --save for good"),
    "init": (_init, "Write an AGENTS.md for this project"),
    "export": (_export, "Save the conversation as Markdown, or as FILE.html"),
    "copy": (_copy, "Copy the last reply"),
    "quit": (_quit, "Leave"),
}
BUILT_IN = {name: description for name, (_, description) in COMMANDS.items()}
ALIASES = {"clear": "new", "exit": "quit", "status": "cost"}

_COMPLETIONS_FRESH_FOR = 5.0


class Completions:
    """The names that completion offers. They are fetched in the background when first wanted."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._lists: dict[str, Mapping[str, str]] = {"commands": BUILT_IN, "modes": MODES}
        self._fetched: dict[str, float] = {}

    def get(self, kind: str) -> Mapping[str, str]:
        stale = time.monotonic() > self._fetched.get(kind, -math.inf) + _COMPLETIONS_FRESH_FOR
        if stale and kind != "modes" and self._terminal.session:
            self._fetched[kind] = time.monotonic()
            self._terminal.spawn(self._fetch(cast(Names, kind)))
        return self._lists.get(kind, {})

    async def _fetch(self, kind: Names) -> None:
        terminal = self._terminal
        found = await terminal.client.names(terminal.session, kind)
        if kind == "commands":
            found = _with_built_in(found)
        if found != self._lists.get(kind):
            self._lists[kind] = found
            terminal.screen.composer.suggest()
            terminal.screen.refresh()
