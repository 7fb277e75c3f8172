"""The `bash` tool. A command that is slow, or that leaves processes running, becomes a job."""

import contextlib
import os
import re
import shlex
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.redaction.shell import quote_at
from redea.sandbox.contract import Command, Exit, FileError, SandboxError
from redea.session.changes import Exported, Fact, Moved
from redea.session.messages import ToolSpec
from redea.tools import variables
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.processes import describe_exit
from redea.tools.settings import DEADLINE, PATIENCE, longest_wait

_MAX_OUTSIDE_CHARACTERS = 4000
_EXPLAINED_CHARACTERS = 16_384  # how much of the output's end is searched for a denial
# The lines that may show a denial although the status is 0, as it is with `| tail`.
_DENIAL_LINES = (
    r"(?im)^.*(?:read-only file system|resource busy|permission denied|not permitted"
    r"|connection refused|connect to the docker|could not resolve host|\bE401\b).*$"
)


class BashArguments(Struct, forbid_unknown_fields=True):
    command: str
    workdir: str = ""
    timeout: (
        Annotated[float, Meta(ge=0, le=1e9, description="Seconds until it is killed")] | None
    ) = None
    background: bool = False
    terminal: Annotated[bool, Meta(description="As a job with a terminal")] = False
    outside: Annotated[bool, Meta(description="Ask to run it outside the sandbox")] = False


async def plan(ctx: Context, arguments: BashArguments) -> Action:
    if not arguments.command.strip() or "\0" in arguments.command:
        raise Refused("`command` must be shell text: not empty, and without NUL characters.")
    if arguments.outside:
        return await _plan_outside(ctx, arguments)
    await ctx.sandbox.probe()  # fail now if the sandbox cannot start, while nothing has run
    depends_on_cwd = ctx.cwd != ctx.workspace and not os.path.isabs(arguments.workdir)
    if depends_on_cwd and not await _is_folder(ctx, ctx.cwd):
        return Action(lambda: _return_to_workspace(ctx), harmless=True)
    folder = _workdir(ctx, arguments)
    if folder != ctx.cwd and not await _is_folder(ctx, folder):
        raise Refused(f"Nothing ran: `workdir` is {folder}, and the sandbox has no such folder.")
    return _action(ctx, arguments, folder)


async def _plan_outside(ctx: Context, arguments: BashArguments) -> Action:
    """Plan a command on the host. Nothing that the model does later can add to what was shown."""
    if (
        arguments.background
        or arguments.terminal
        or len(arguments.command) > _MAX_OUTSIDE_CHARACTERS
    ):
        raise Refused(
            "Nothing ran. A command outside takes no `background` or `terminal`, and has up to "
            f"{_MAX_OUTSIDE_CHARACTERS:,} characters, so that the user can read all that it does."
        )
    folder = _workdir(ctx, arguments)
    if (await ctx.host.look(folder)).kind != "folder":
        raise Refused(f"Nothing ran: there is no folder {folder} outside the sandbox.")
    return _action(ctx, arguments, folder)


def _workdir(ctx: Context, arguments: BashArguments) -> str:
    return os.path.normpath(os.path.join(ctx.cwd, os.path.expanduser(arguments.workdir)))


def _action(ctx: Context, arguments: BashArguments, folder: str) -> Action:
    script = ctx.restore(arguments.command, quote_for_shell)
    # Rules and approvals judge `workdir` as they would the `cd` that it stands for.
    entering = "" if folder == ctx.cwd else f"cd {shlex.quote(folder)}\n"
    return Action(
        lambda: _run(ctx, arguments, script, folder),
        command=entering + script,
        preview=lambda: entering + arguments.command,
        outside=arguments.outside,
    )


BASH = Tool(
    ToolSpec(
        "bash",
        "Run a command with no input. The directory and exported variables persist, not functions. "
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


async def _run(ctx: Context, arguments: BashArguments, script: str, folder: str) -> Outcome:
    background = arguments.background or arguments.terminal
    values, lost = ({}, []) if arguments.outside else variables.restored(ctx)
    command = Command(
        script,
        folder,
        {"REDEA_IDEMPOTENCY_KEY": ctx.key},
        arguments.timeout or (None if background else ctx.settings[DEADLINE]),
        "terminal" if arguments.terminal else "pipe" if background else "closed",
        variables=values,
        spares_survivors=True,
    )
    output = ctx.output()
    process = await (ctx.host if arguments.outside else ctx.sandbox).spawn(command, output.write)
    output.open_spool()
    background_after = longest_wait(ctx.settings) if arguments.timeout else ctx.settings[PATIENCE]
    waited = None if background else await ctx.jobs.wait_for(process, background_after)
    end = waited if isinstance(waited, Exit) else None  # None: still running
    if end and not end.survivors:
        output.finish()
    text = output.take()
    facts, notes = ([], []) if arguments.outside else _shell_changes(ctx, arguments, end, values)
    lines = [text.rstrip("\n"), *lost]
    alerts = list(end.notes) if end else []
    failed = bool(end and (end.status or end.ended_by))
    if end and failed:
        limit = f" Its limit was {command.deadline:g} s." if end.ended_by == "deadline" else ""
        lines.append(f"[The command {describe_exit(end)}.{limit}]")
    if not arguments.outside:
        alerts += await _sandbox_hints(ctx, command, text[-_EXPLAINED_CHARACTERS:], failed=failed)
    lines += notes
    if end is None or end.survivors:
        job = ctx.jobs.adopt(process, output, arguments.command, ctx.key)
        facts.append(replace(job, foreground=waited == "slow", takes_input=background))
        subject = "What it left running goes on" if end else "Running in the background"
        advice = "Wait for it if you need its result."
        if waited == "user":
            subject, advice = "The user sent it to the background", "Go on without waiting for it."
        lines.append(f"[{subject} as job {job.job}. {advice}]")
    lines += (f"[{alert}]" for alert in alerts)
    text = "\n".join(filter(None, lines)) or "The command succeeded. It printed nothing."
    if failed:
        return Outcome(text, "error", tuple(facts), alerts=tuple(alerts), blocked=bool(alerts))
    return Outcome(text, "ok", tuple(facts), alerts=tuple(alerts))


async def _sandbox_hints(ctx: Context, command: Command, output: str, *, failed: bool) -> list[str]:
    """Return the sandbox's explanation, if it may have denied the command something."""
    errors = output if failed else "\n".join(re.findall(_DENIAL_LINES, output))
    if errors or "$" in command.script:  # a variable that the sandbox withholds causes no error
        with contextlib.suppress(SandboxError):  # the outcome is known, whatever fails now
            if hint := await ctx.sandbox.explain(errors, command):
                return [hint]
    return []


def _shell_changes(
    ctx: Context, arguments: BashArguments, end: Exit | None, values: variables.Variables
) -> tuple[list[Fact], list[str]]:
    """Return facts for the variables and the directory that a command left, and notes on them.

    `values` are the variables that it started with.
    """
    facts, notes = list[Fact](), list[str]()
    kept: variables.Variables = {name: ctx.variables[name] for name in values}
    if end and end.variables is not None:
        kept, notes = variables.to_record(ctx, end, arguments.command)
    if kept != ctx.variables:
        facts.append(Exported(dict(kept)))
    if end and end.cwd and end.cwd != ctx.cwd and not arguments.workdir:
        facts.append(Moved(end.cwd))
        notes.append(f"[The working directory is now {end.cwd}.]")
    return facts, notes
