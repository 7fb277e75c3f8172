"""One call, from the model's proposal to its recorded result."""

import asyncio
import re
from collections.abc import Coroutine

from msgspec.structs import replace

from redea.context.truncation import fit
from redea.engine import authority
from redea.engine.bench import Bench
from redea.engine.call_context import CallContext
from redea.journal.contract import StoreError
from redea.journal.records import reworded
from redea.sandbox.contract import FileError, SandboxError
from redea.session.events import Alert, Learned, ToolResult, ToolStarted, ToolSuspended
from redea.session.facts import Backgrounded
from redea.session.files import digest_of
from redea.session.messages import Call, valid
from redea.session.state import CallState
from redea.tools.arguments import Malformed, parse
from redea.tools.catalog import describe
from redea.tools.contract import Action, Outcome, Refused, Suspended

# None of these proves that nothing happened, so each is handled as a crash is.
_LOST_REPLY = (SandboxError, TimeoutError, ConnectionError)
# A guess from the command, since git's own data is not recorded.
_CHANGES_GIT = (
    r"\bgit\b.{0,200}\b(add|commit|merge|rebase|reset|stash|checkout|switch|tag|pull|rm|mv|am)\b"
)


def key_of(bench: Bench, progress: CallState) -> str:
    if progress.started and progress.started.key:
        return progress.started.key
    state = bench.log.state
    # A workflow proposes a step again under its old id, if the first attempt did not land.
    place = progress.call.id if state.workflow else f"{progress.proposed} {progress.index}"
    return digest_of(f"{state.nonce} {bench.log.session} {place}".encode())[:32]


async def execute_all(bench: Bench, calls: list[CallState]) -> None:
    if len(calls) == 1:
        await _execute(bench, calls[0])
        return
    try:
        async with asyncio.TaskGroup() as group:
            for progress in calls:
                group.create_task(_execute(bench, progress))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _execute(bench: Bench, progress: CallState) -> None:
    log, call = bench.log, progress.call
    ctx = CallContext(bench, key_of(bench, progress), call.id)
    try:
        tool, arguments = parse(call, bench.tools)
    except Malformed as error:
        log.record(ToolResult(call.id, call.name, "error", str(error)[:2000], malformed=True))
        return
    bench.learn_secrets()
    try:
        action = await tool.plan(ctx, arguments)
    except (SandboxError, StoreError):
        raise
    except Exception as error:
        finish(bench, progress, ctx, _failed(error))
        return
    objection = await authority.objection(bench, progress, tool, action)
    if verdict := objection or await _veto(bench, ctx, call):
        log.record(verdict)
        return
    bench.learn_secrets(also=[*action.reads, *action.edits])
    reads_only = tool.effect == "read" or (action.harmless and not action.command)
    edits = action.edits if reads_only or (action.edits and not action.command) else None
    if edits != ():
        await bench.look_before(action.edits)
    started = ToolStarted(
        call.id,
        call.name,
        bench.redactor.text(describe(call)),
        tool.effect,
        ctx.key,
        action.intent,
        progress.started.attempt + 1 if progress.started else 1,
        edits,
        not reads_only and not (tool.confined and bench.contains(action)),
        bool(re.search(_CHANGES_GIT, action.command or "")),
    )
    if (outcome := await _run(bench, ctx, log.record(started), action)) is None:
        return
    try:
        if bench.extensions:
            outcome = await bench.extensions.after_call(ctx, call, outcome)
    except asyncio.CancelledError:
        # A hook may be there to hold text back, so none is given, but the status stands.
        outcome = replace(outcome, text="[Interrupted before its output was checked.]")
        raise
    finally:  # whatever stops the run from here on, the outcome is known and must not be lost
        await uninterrupted(_conclude(bench, progress, ctx, action, outcome))


async def _veto(bench: Bench, ctx: CallContext, call: Call) -> ToolResult | None:
    if bench.extensions is None:
        return None
    reason, facts = await bench.extensions.before_call(ctx, call)
    if facts:
        bench.log.record(Learned(facts))
    if reason is None:
        return None
    return ToolResult(
        call.id, call.name, "denied", bench.redactor.text(f"Not run. {reason}")[:4000]
    )


async def _run(
    bench: Bench, ctx: CallContext, started: ToolStarted, action: Action
) -> Outcome | None:
    try:
        await bench.log.commit()
        return await action.run()
    except StoreError:
        raise
    except Suspended as pause:
        bench.log.record(ToolSuspended(started.call, pause.until))
    except (asyncio.CancelledError, *_LOST_REPLY) as error:
        # The call stays open. Recovery settles it from the log and the spool, as after a crash.
        if ctx.printed:
            ctx.printed.finish()
        if isinstance(error, asyncio.CancelledError):
            raise
        cause = bench.redactor.text(str(error) or type(error).__name__)
        bench.log.record(Alert(f"No reply came from {started.name}: {cause}"))
    except Exception as error:
        return _failed(error)
    return None


async def _conclude(
    bench: Bench, progress: CallState, ctx: CallContext, action: Action, outcome: Outcome
) -> None:
    assert progress.started is not None
    if progress.started.edits != ():
        # Ahead of the result, so that a rewind to the result keeps the call's changes.
        await bench.look_after([progress.started])
    finish(bench, progress, ctx, outcome)
    bench.tell_of_instructions([*action.reads, *action.edits])


async def uninterrupted(work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


def _failed(error: Exception) -> Outcome:
    if isinstance(error, Refused | FileError):
        return Outcome(str(error), "error")
    return Outcome(f"{type(error).__name__}: {error}", "error")


def finish(bench: Bench, progress: CallState, ctx: CallContext, outcome: Outcome) -> None:
    """Every tool's text is redacted and cut here, before the log or anyone else sees it."""
    log, call = bench.log, progress.call
    if ctx.printed:  # the command may have written a .env file and then printed it
        bench.learn_secrets()
    told = bench.gate.take_refusals()  # the user has seen these, as connections
    refusals = [f"[{r}]" for r in told if r not in outcome.text]
    text, whole = capture(bench, "\n".join([outcome.text, *refusals]))
    result = ToolResult(
        call.id, call.name, outcome.status, text, outcome.images, outcome.facts, whole
    )
    if outcome.view is not None:
        result = reworded(replace(result, view=outcome.view), bench.redactor.text)
    log.record(result)
    for alert in outcome.alerts:
        if alert not in told:
            log.record(Alert(bench.redactor.text(alert)))
    if ctx.printed and not any(isinstance(fact, Backgrounded) for fact in outcome.facts):
        log.after_commit(ctx.printed.discard)


def capture(bench: Bench, text: str) -> tuple[str, str | None]:
    """The text for the next event, and a blob with all of it if it had to be cut."""
    text = bench.redactor.text(valid(text))
    fitted = fit(text, bench.budget, bench.log.next_seq)
    return fitted, None if fitted is text else bench.log.keep(text.encode())
