"""The `job` tool, with which the model watches and controls background jobs."""

import asyncio
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.processes import LiveJob, describe_exit, terminal_text
from redea.tools.settings import PATIENCE, longest_wait

_REPLY_SECONDS = 0.3  # how long to wait for output after writing to a job
_WRITE_SECONDS = 5.0  # how long a job gets to read its input
_POLL_SECONDS = 0.05
_MATCH_SECONDS = 2.0  # for one search, since a pattern can take exponential time
_SIGNALS = ("INT", "TERM", "HUP", "QUIT", "KILL", "USR1", "USR2", "STOP", "CONT", "WINCH")


class JobArguments(Struct, forbid_unknown_fields=True):
    action: Literal["list", "read", "wait", "write", "signal", "kill"]
    id: int | None = None
    input: str = ""
    until: Annotated[str, Meta(max_length=500, description="Regex to wait for")] = ""
    signal: str = ""
    timeout: Annotated[float, Meta(ge=0, le=1e9)] | None = None


async def plan(ctx: Context, arguments: JobArguments) -> Action:
    async def run() -> Outcome:
        if arguments.action == "list" or arguments.id is None:
            return Outcome(_listing(ctx))
        if job := ctx.jobs.live.get(arguments.id):
            return await _act_on_live_job(ctx, arguments, job)
        return await _report_ended_job(ctx, arguments.id, failed=arguments.action == "write")

    if arguments.action != "list" and arguments.id not in ctx.jobs.known():
        raise Refused(f"`id` must be the number of a job.\n{_listing(ctx)}")
    if arguments.action == "signal":
        arguments = replace(arguments, signal=_signal_name(arguments), input="")
    elif arguments.signal or (arguments.input and arguments.action != "write"):
        raise Refused(
            "Nothing ran. `input` needs the action write, and `signal` the action signal."
        )
    _matches(arguments.until, b"")  # so that a bad pattern is refused before anything is done
    arguments = replace(arguments, input=ctx.restore(arguments.input))
    # The job may be a shell, so what is typed into it is judged as a command.
    typed = arguments.input if arguments.action == "write" and arguments.input.strip() else None
    waits = arguments.action == "wait" or bool(arguments.until)
    return Action(run, command=typed, harmless=arguments.action != "write", awaits_job=waits)


JOB = Tool(
    ToolSpec(
        "job",
        "Manage background jobs, which die when the run ends. Writing nothing closes the input.",
        schema_of(JobArguments),
    ),
    JobArguments,
    plan,
    kind="execute",
    title_from=("action", "id"),
    confined=True,
)


def _signal_name(arguments: JobArguments) -> str:
    given = (arguments.signal or arguments.input or "INT").strip()
    if (name := given.upper().removeprefix("SIG")) not in _SIGNALS:
        raise Refused(f"Nothing ran. `signal` is one of {', '.join(_SIGNALS)}.")
    return f"SIG{name}"


def _matches(pattern: str, output: bytes) -> bool:
    if not pattern:
        return False
    import regex  # unlike `re`, it can give up a search, and lets other threads run meanwhile

    try:
        text = terminal_text(output)
        return bool(regex.search(pattern, text, regex.M, timeout=_MATCH_SECONDS, concurrent=True))
    except regex.error as error:
        raise Refused(f"Nothing ran. `until` is not a regular expression: {error}.") from None
    except TimeoutError:
        raise Refused("`until` takes too long to match. Use a simpler pattern.") from None


async def _wait_for_pattern(job: LiveJob, pattern: str, seconds: float) -> bool:
    """Wait until the output matches, the job ends or the time is up. Returns whether it matched."""
    loop, searched = asyncio.get_running_loop(), -1
    deadline = loop.time() + seconds
    while True:
        is_last = job.end.done() or loop.time() >= deadline
        if searched != job.output.size:
            searched = job.output.size
            if await asyncio.to_thread(_matches, pattern, job.output.since(job.unmatched_from)):
                job.unmatched_from = searched
                return True
        if is_last:
            return False
        await asyncio.wait([job.end], timeout=_POLL_SECONDS)


def _listing(ctx: Context) -> str:
    lines = []
    for number, known in ctx.jobs.known().items():
        status = known.end.ending if known.end else _status(ctx.jobs.live.get(number))
        lines.append(f"job {number} {status}: {known.origin.command[:200]}")
    return "\n".join(lines) or "There are no jobs."


def _status(job: LiveJob | None) -> str:
    if job is None:
        return "is paused"
    return describe_exit(job.end.result()) if job.end.done() else "is running"


async def _act_on_live_job(ctx: Context, arguments: JobArguments, job: LiveJob) -> Outcome:
    note = ""
    if arguments.action in ("write", "signal"):  # a pattern is about the job's answer to that
        job.unmatched_from = job.output.size
    match arguments.action:
        case "kill":
            await job.kill()
        case "signal":
            await job.process.signal(arguments.signal)
        case "write":
            try:
                async with asyncio.timeout(_WRITE_SECONDS):
                    await job.process.write(arguments.input.encode(), close=not arguments.input)
            except TimeoutError:
                note = " It has not read all of the input."
    is_waiting = arguments.action == "wait" or arguments.until
    seconds = arguments.timeout or (ctx.settings[PATIENCE] if is_waiting else _REPLY_SECONDS)
    seconds = min(seconds, longest_wait(ctx.settings))
    if arguments.until:
        is_found = await _wait_for_pattern(job, arguments.until, seconds)
        note += f" Its output {'matches' if is_found else 'does not match'} `until`."
    elif arguments.action != "read":
        await asyncio.wait([job.end], timeout=seconds)
    is_subagent = ctx.jobs.known()[arguments.id or 0].origin.agent
    if is_subagent and job.end.done() and arguments.action != "kill":
        return Outcome("[It has finished, or waits for approval. You will be told its answer.]")
    job.reported = job.end.done()
    text = job.output.take().rstrip("\n") or "(no new output)"
    return Outcome(f"{text}\n[Job {arguments.id} {_status(job)}.{note}]")


async def _report_ended_job(ctx: Context, number: int, *, failed: bool) -> Outcome:
    end = ctx.jobs.known()[number].end
    if end is None:  # only a paused subagent has neither a process nor an end
        return Outcome(f"[Job {number} is paused, and you will be told when it ends.]")
    data = await ctx.get_blob(end.output) if end.output else None
    text = terminal_text(data or b"").rstrip("\n") or "(no output)"
    return Outcome(f"{text}\n[Job {number} {end.ending}.]", "error" if failed else "ok")
