"""The `job` tool, with which the model lists, reads, writes to and kills background jobs."""

import asyncio
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.processes import LiveJob, describe_exit, terminal_text
from redea.tools.settings import PATIENCE

_REPLY_SECONDS = 0.3  # how long to wait for output after writing to a job
_WRITE_SECONDS = 5.0  # how long a job gets to read its input


class JobArguments(Struct):
    action: Literal["list", "read", "wait", "write", "kill"]
    id: int | None = None
    input: str = ""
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
    arguments = replace(arguments, input=ctx.restore(arguments.input))
    # The job may be a shell, so what is typed into it is judged as a command.
    typed = arguments.input if arguments.action == "write" and arguments.input.strip() else None
    harmless, waits = arguments.action != "write", arguments.action == "wait"
    return Action(run, command=typed, harmless=harmless, awaits_job=waits)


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
    match arguments.action:
        case "wait":
            await asyncio.wait([job.end], timeout=arguments.timeout or ctx.settings[PATIENCE])
        case "kill":
            await job.kill()
        case "write":
            try:
                async with asyncio.timeout(_WRITE_SECONDS):
                    await job.process.write(arguments.input.encode(), close=not arguments.input)
            except TimeoutError:
                note = " It has not read all of the input."
            await asyncio.wait([job.end], timeout=arguments.timeout or _REPLY_SECONDS)
    if (
        job.end.done()
        and arguments.action != "kill"
        and ctx.jobs.known()[arguments.id or 0].origin.agent
    ):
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
