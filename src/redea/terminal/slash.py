"""The slash commands that are the terminal's own."""

import asyncio
import base64
import os
import shutil
import subprocess
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from redea.errors import RedeaError, UsageError
from redea.session.commands import Compact
from redea.settings.layers import Typed
from redea.terminal import keys, travel
from redea.terminal.code import diff_rows
from redea.terminal.link import Report
from redea.terminal.menu import Menu, Option
from redea.terminal.rows import ACCENT, hung, indented, plain
from redea.text import dollars, duration, one_line, table
from redea.views.standing import MODES

if TYPE_CHECKING:
    from redea.terminal.app import Terminal

_REVIEW = (
    "Review {}. Change nothing. Read enough of the surrounding code to be sure of each point. "
    "Report real defects, the worst first, each with its file and line and the input that shows "
    "it. If you find none, say so."
)
_INIT = (
    "Study this project and write AGENTS.md, or improve the one that is there. Say how to build, "
    "test and lint it, how it is laid out, and which conventions a newcomer would get wrong. "
    "Try the commands that you list, and keep it to one page."
)
_CLIPBOARDS = {
    "WAYLAND_DISPLAY": ["wl-copy"],
    "DISPLAY": ["xclip", "-selection", "clipboard"],
    "TERM_PROGRAM": ["pbcopy"],
}


async def _help(terminal: "Terminal", _: str) -> None:
    width = terminal.screen.width
    described = BUILT_IN | await terminal.link.names(terminal.session, "commands") | BUILT_IN
    for group in ({f"/{name}": text for name, text in described.items()}, keys.HELP):
        entries = ((plain(f"  {name:<13} ", ACCENT), plain(text)) for name, text in group.items())
        terminal.screen.print([row for name, text in entries for row in hung(text, width, name)])


async def _compact(terminal: "Terminal", focus: str) -> None:
    undo = focus == "undo"
    await terminal.send(Compact("" if undo else focus, undo, **terminal.envelope()))


async def _pick(terminal: "Terminal", title: str, names: dict[str, str], note: str = "") -> str:
    options = [Option(*entry) for entry in names.items()]
    chosen = await terminal.screen.choose(Menu(title, options, note=note))
    return "" if chosen is None else options[chosen].label


async def _model(terminal: "Terminal", name: str) -> None:
    if not name:
        names = await terminal.link.names(terminal.session, "models")
        name = await _pick(terminal, "Which model?", names, "For any other: /model PROVIDER/MODEL")
    if name:
        await terminal.set({"model.name": name})


async def _mode(terminal: "Terminal", name: str) -> None:
    if name and name not in MODES:
        raise UsageError(f"There is no mode `{name[:40]}`. Choose from {', '.join(MODES)}.")
    if name := name or await _pick(terminal, "Which mode?", MODES):
        terminal.modes.want(name)
        await terminal.modes.flush()


async def _plan(terminal: "Terminal", task: str) -> None:
    leaving = terminal.modes.shown == "plan" and not task
    await _mode(terminal, terminal.standing.mode if leaving else "plan")
    if task:
        await terminal.prompt(task)


async def _goal(terminal: "Terminal", goal: str) -> None:
    if not goal:
        now = terminal.standing.goal
        terminal.say(f"Goal: {now}\n/goal off drops it." if now else "No goal is set: /goal TEXT")
        return
    await terminal.set({"goal": ""})  # a goal that was met stays met until it has been dropped
    if goal != "off":
        await terminal.set({"goal": goal})
        await terminal.prompt(goal)


async def _review(terminal: "Terminal", what: str) -> None:
    await terminal.prompt(_REVIEW.format(what or "the uncommitted changes"))


async def _init(terminal: "Terminal", wishes: str) -> None:
    await terminal.prompt(f"{_INIT} {wishes}".strip())


async def _report(topic: Report, terminal: "Terminal", _: str) -> None:
    terminal.say(await terminal.link.report(terminal.session, topic), "")


async def _diff(terminal: "Terminal", _: str) -> None:
    if not (patch := await terminal.link.report(terminal.session, "diff")):
        terminal.say("This session has changed no files.")
        return
    rows = diff_rows(patch, terminal.screen.width - 2)
    terminal.screen.print(indented(rows[not rows[0] :], "  ", "  "))


async def _context(terminal: "Terminal", _: str) -> None:
    sources, now = (await terminal.link.stats(terminal.session)).context, terminal.standing
    most = max(sources.values(), default=0) or 1
    rows = [[s, f"{n:>9,}", "▇" * round(20 * n / most)] for s, n in sources.items()]
    total = f"{now.tokens:,} of {now.window:,} tokens ({now.tokens / now.window:.0%})"
    terminal.say(f"{total}\n{table(rows)}".strip(), "")


async def _cost(terminal: "Terminal", _: str) -> None:
    stats = await terminal.link.stats(terminal.session)
    known = "" if stats.cost is not None else ", without models whose price is unknown"
    times = (f"{name} {duration(seconds)}" for name, seconds in stats.seconds.items())
    rows = [
        ["Cost", dollars(terminal.standing.cost) + known],
        ["Steps", f"{stats.steps:,}, and {stats.subagent_steps:,} by subagents"],
        ["Tokens", f"{stats.input_tokens:,} in, {stats.output_tokens:,} out"],
        ["Cache hits", f"{stats.cache_hit_rate:.0%}"],
        ["Time", ", ".join(times)],
    ]
    terminal.say(f"{table(rows)}\n{stats.warning or ''}".strip(), "")


async def _jobs(terminal: "Terminal", _: str) -> None:
    jobs = terminal.standing.jobs
    rows = [[str(j.number), j.ending or "is running", one_line(j.command, 80)] for j in jobs]
    terminal.say(table(rows) if rows else "There are no jobs.", "")


async def _set(terminal: "Terminal", pair: str) -> None:
    if not pair:
        await _report("settings", terminal, "")
        return
    key, equals, text = pair.partition("=")
    if not equals:
        raise UsageError("/set takes KEY=VALUE, such as /set context.window=20000.")
    await terminal.set({key.strip(): next(Typed(text.strip()).readings())})


async def _export(terminal: "Terminal", name: str) -> None:
    form: Report = "html" if name.lower().endswith((".html", ".htm")) else "markdown"
    text = await terminal.link.report(terminal.session, form)
    path = os.path.abspath(os.path.expanduser(name or f"redea-{terminal.session}.md"))
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise RedeaError(f"Cannot write {path}: {error.strerror}. Give another name.") from None
    terminal.say(f"Wrote the conversation to {path}")


async def _copy(terminal: "Terminal", _: str) -> None:
    if not (data := terminal.feed.answer.encode()):
        raise RedeaError("There is no reply to copy yet.")
    terminal.screen.emit(f"\x1b]52;c;{base64.b64encode(data).decode()}\a")  # works over ssh too
    for variable, program in _CLIPBOARDS.items():
        if os.environ.get(variable) and shutil.which(program[0]):
            quiet = subprocess.DEVNULL
            await asyncio.to_thread(subprocess.run, program, input=data, stdout=quiet, stderr=quiet)
            break
    terminal.say("Sent the last reply to the clipboard.")


async def _quit(terminal: "Terminal", _: str) -> None:
    terminal.quit()


COMMANDS: dict[str, tuple[Callable[["Terminal", str], Awaitable[None]], str]] = {
    "help": (_help, "List the commands and keys"),
    "new": (travel.new, "Start a new session"),
    "resume": (travel.resume, "Go to an earlier session"),
    "fork": (travel.fork, "Go on in a copy of this session"),
    "rewind": (travel.rewind, "Go back to an earlier message, files included"),
    "undo": (travel.undo, "Take back the last message and all that it caused"),
    "tree": (partial(_report, "tree"), "Show the branches that rewinds have made"),
    "compact": (_compact, "Summarise older messages, with a focus if given; or `undo`"),
    "model": (_model, "Change the model"),
    "mode": (_mode, "Change what runs without a question"),
    "plan": (_plan, "Change nothing until you approve a plan"),
    "goal": (_goal, "Work until a judge finds that this holds; or `off`"),
    "review": (_review, "Review the uncommitted changes, or what you name"),
    "diff": (_diff, "Show this session's changes"),
    "context": (_context, "Show what fills the context window"),
    "cost": (_cost, "Show cost, tokens, cache hits and time"),
    "jobs": (_jobs, "List background jobs"),
    "permissions": (partial(_report, "permissions"), "Show the rules in force"),
    "mcp": (partial(_report, "mcp"), "List MCP servers"),
    "set": (_set, "Change a setting for this session: KEY=VALUE"),
    "init": (_init, "Write an AGENTS.md for this project"),
    "export": (_export, "Save the conversation as Markdown, or as FILE.html"),
    "copy": (_copy, "Copy the last reply"),
    "quit": (_quit, "Leave"),
}
BUILT_IN = {name: description for name, (_, description) in COMMANDS.items()}
ALIASES = {"clear": "new", "exit": "quit", "status": "cost"}
