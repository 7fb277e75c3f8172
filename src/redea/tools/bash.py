"""The `bash` tool. A command that is slow, or that leaves processes running, becomes a job."""

import asyncio
import contextlib
import re
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.redaction.shell import quote_at
from redea.sandbox.contract import Command, Exit, FileError, Process, SandboxError
from redea.session.changes import Fact, Moved
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.processes import describe_exit
from redea.tools.settings import DEADLINE, PATIENCE


class BashArguments(Struct):
    command: str
    timeout: (
        Annotated[float, Meta(ge=0, le=1e9, description="Seconds until it is killed")] | None
    ) = None
    background: bool = False
    terminal: Annotated[bool, Meta(description="As a job with a terminal")] = False


async def plan(ctx: Context, arguments: BashArguments) -> Action:
    if not arguments.command.strip() or "\0" in arguments.command:
        raise Refused("`command` must be shell text: not empty, and without NUL characters.")
    await ctx.sandbox.probe()  # fail now if the sandbox cannot start, while nothing has run
    if ctx.cwd != ctx.workspace and not await _is_folder(ctx, ctx.cwd):
        return Action(lambda: _return_to_workspace(ctx), harmless=True)
    script = ctx.restore(arguments.command, quote_for_shell)
    return Action(
        lambda: _run(ctx, arguments, script), command=script, preview=lambda: arguments.command
    )


BASH = Tool(
    ToolSpec(
        "bash",
        "Run a command with no input. The directory persists; variables do not. "
        "A slow or background command becomes a job.",
        schema_of(BashArguments),
    ),
    BashArguments,
    plan,
    kind="execute",
    title_from=("command",),
    confined=True,
)


def quote_for_shell(mark: re.Match[str], value: str) -> str:
    """Return what to write for a mark in shell text, so that its value arrives unchanged."""
    if (quoted := quote_at(mark.string, mark.start(), value)) is None:
        raise Refused(
            f"Nothing ran. The secret behind {mark[0]} has special characters, which could be "
            f"misread here. Assign it first, as in V='{mark[0]}'; and then use \"$V\"."
        )
    return quoted


async def _is_folder(ctx: Context, path: str) -> bool:
    try:
        return (await ctx.sandbox.look(path)).kind == "folder"
    except FileError:
        return False


async def _return_to_workspace(ctx: Context) -> Outcome:
    """The working directory is gone. Run nothing, since `rm -rf ./*` would hit the wrong folder."""
    text = f"Not run: the working directory {ctx.cwd} is gone. It is {ctx.workspace} again."
    return Outcome(text, "error", (Moved(ctx.workspace),))


async def _run(ctx: Context, arguments: BashArguments, script: str) -> Outcome:
    background = arguments.background or arguments.terminal
    command = Command(
        script,
        ctx.cwd,
        {"REDEA_IDEMPOTENCY_KEY": ctx.key},
        arguments.timeout or (None if background else ctx.settings[DEADLINE]),
        "terminal" if arguments.terminal else "pipe" if background else "closed",
    )
    output = ctx.output()
    process = await ctx.sandbox.spawn(command, output.write)
    output.open_spool()
    # Without a `timeout` it becomes a job after `shell.patience`, and is killed at the deadline.
    background_after = None if arguments.timeout else ctx.settings[PATIENCE]
    end = None if background else await _wait(process, background_after)  # None: still running
    if end and not end.survivors:
        output.finish()
    text = output.take()
    lines, facts = [text.rstrip("\n")], list[Fact]()
    alerts = list(end.notes) if end else []
    failed = bool(end and (end.status or end.ended_by))
    if end and failed:
        lines.append(f"[The command {describe_exit(end)}.]")
    # Git may exit with 0 although it could not write its protected config.
    if failed or "resource busy" in text[-16_384:]:
        with contextlib.suppress(SandboxError):  # the outcome is known, whatever fails now
            alerts += filter(None, [await ctx.sandbox.explain(text[-16_384:])])
    if end and end.cwd and end.cwd != ctx.cwd:
        facts.append(Moved(end.cwd))
        lines.append(f"[The working directory is now {end.cwd}.]")
    if end is None or end.survivors:
        job = ctx.jobs.adopt(process, output, arguments.command, ctx.key)
        facts.append(replace(job, foreground=end is None and not background))
        subject = "What it left running goes on" if end else "Running in the background"
        lines.append(f"[{subject} as job {job.job}. Wait for it if you need its result.]")
    lines += (f"[{alert}]" for alert in alerts)
    text = "\n".join(filter(None, lines)) or "The command succeeded. It printed nothing."
    return Outcome(text, "error" if failed else "ok", tuple(facts), alerts=tuple(alerts))


async def _wait(process: Process, background_after: float | None) -> Exit | None:
    """Wait for the command's exit, or return None after this many seconds. Cancelling kills it."""
    try:
        async with asyncio.timeout(background_after):
            return await process.exited()
    except TimeoutError:
        return None
    except asyncio.CancelledError:
        with contextlib.suppress(SandboxError):
            await process.kill()
        raise
