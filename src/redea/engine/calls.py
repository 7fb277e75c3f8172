"""Takes one tool call from the model's proposal to its recorded result.

The order is fixed: parse the arguments, run the command hooks, let the tool plan, judge the plan,
ask the extensions' `before_call` hooks, commit `tool_started`, run, pass the outcome through the
`after_call` hooks, record the changes to files and the result, and run the command hooks again.
"""

import asyncio
import contextlib
import re
from collections.abc import Iterable
from typing import Any

from msgspec import convert, to_builtins
from msgspec.structs import replace

from redea.concurrency import shielded, task_group
from redea.config.declarations import UNAPPROVED
from redea.context.prompt import render_instructions
from redea.engine.access.approval import has_approval
from redea.engine.call_context import HOST, PROGRAM, CallContext
from redea.engine.hooks import Hooks
from redea.engine.runtime import Runtime
from redea.journal.contract import StoreError
from redea.policy.shell.effects import only_prints
from redea.redaction.marks import ANY_ORIGIN, MARK
from redea.sandbox.contract import AccessDenied, FileError, SandboxError
from redea.sandbox.paths import moved
from redea.sandbox.settings import ADD_DIRS, BACKEND
from redea.session.changes import Backgrounded, Seen, digest_of
from redea.session.events import (
    Alert,
    ApprovalRequested,
    Learned,
    Notice,
    ToolResult,
    ToolStarted,
    ToolSuspended,
)
from redea.session.messages import Call, map_json, strings_in, valid
from redea.session.state import CallState
from redea.tools.arguments import Malformed, parse
from redea.tools.bash import BashArguments
from redea.tools.catalog import describe, kind_of
from redea.tools.contract import (
    Action,
    Forbidden,
    Outcome,
    Postponed,
    Refused,
    Suspended,
    Tool,
)
from redea.tools.processes import terminal_text

# After one of these the call may or may not have taken effect, so it is recovered as after a crash.
_LOST_CONTACT = (SandboxError, TimeoutError, ConnectionError)
_SEARCHED_FILE = r"(?m)^([^\s:]{1,256}):"
_REPEATED = (
    "It can act outside the copy of the files, and each of the other attempts may do so too."
)


def _idempotency_key(runtime: Runtime, call_state: CallState) -> str:
    """A key that every attempt at this call shares, and no other call has."""
    if call_state.started and call_state.started.key:
        return call_state.started.key
    state = runtime.log.state
    # A workflow proposes a step again under its old id, if the first attempt took no effect.
    place = call_state.call.id if state.workflow else f"{call_state.proposed} {call_state.index}"
    return digest_of(f"{state.nonce} {runtime.log.session} {place}".encode())[:32]


async def execute_calls(runtime: Runtime, calls: list[CallState]) -> None:
    """Run these calls at once. Each ends with a result, a request for approval, or still open."""
    if len(calls) == 1:
        await _execute(runtime, calls[0])
        return
    async with task_group() as group:
        for call_state in calls:
            group.create_task(_execute(runtime, call_state))


async def _execute(runtime: Runtime, call_state: CallState) -> None:
    log, call, hooks = runtime.log, call_state.call, Hooks(runtime)
    try:
        tool, arguments = parse(call, runtime.tools.by_name)
        if skipped := _skipped_after_failed_edit(runtime, call_state, tool, arguments):
            log.record(skipped)
            return
        verdict = await hooks.before_call(call)
        if call_state.call is not call:  # a hook has changed the arguments
            tool, arguments = parse(call := call_state.call, runtime.tools.by_name)
    except Malformed as error:
        log.record(ToolResult(call.id, call.name, "error", str(error)[:2000], malformed=True))
        return
    if verdict.denial:
        log.record(ToolResult(call.id, call.name, "denied", f"Not run. {verdict.denial}"))
        return
    key = _idempotency_key(runtime, call_state)
    ctx = CallContext(runtime, key, call.id, origin_of(tool, arguments))
    if tool.confined and runtime.has_builtin_tools:
        await runtime.outputs.save_mentioned(call.arguments, runtime.sandbox)
    try:
        action = await _plan(runtime, ctx, tool, arguments, call_state)
    except (SandboxError, StoreError):
        raise
    except Exception as error:
        record_result(runtime, call, ctx, _failed(error))
        return
    action = replace(
        action, caution=action.caution or verdict.question, is_approved=verdict.approved
    )
    if tool.confined and (caution := await runtime.recording.protect_from(action)):
        action = replace(action, caution=caution)
    if runtime.is_repeated and not action.caution and _would_be_repeated(runtime, tool, action):
        action = replace(action, caution=_REPEATED)
    pushes = [] if action.outside else await runtime.pushes_in(action.command or "", ctx.cwd)
    blocked = await runtime.permissions.check_call(ctx, call_state, tool, action, pushes)
    if isinstance(blocked, ApprovalRequested) and hooks.any_for("PermissionRequest"):
        if (verdict := await hooks.on_request(call)).denial:
            blocked = ToolResult(call.id, call.name, "denied", f"Not run. {verdict.denial}")
        elif verdict.approved:
            action = replace(action, is_approved=True)
            blocked = await runtime.permissions.check_call(ctx, call_state, tool, action, pushes)
    if isinstance(blocked, ApprovalRequested) and runtime.settings[UNAPPROVED] == "deny":
        text = f"Not run: it needs approval, and nobody can give that. {blocked.reason}"
        blocked = ToolResult(call.id, call.name, "denied", text)
    if blocked := blocked or await _run_before_hooks(runtime, ctx, call):
        log.record(blocked)
        if isinstance(blocked, ApprovalRequested):
            await hooks.notify("permission_prompt", f"redea needs approval: {blocked.summary}")
        return
    by_person = bool(pushes) and await has_approval(ctx, call_state, tool, action, pushes)
    started = _start_event(runtime, call_state, ctx.key, tool, action)
    if started.may_write:
        await runtime.recording.scan_before_write(action.edits)
    ctx.named_files += [*action.reads, *action.edits]
    await runtime.secrets.learn(ctx.named_files, on_host=not tool.confined)
    started = log.record(started)
    with runtime.access.approved(ctx.key, pushes, by_person=by_person):
        outcome = await _run(runtime, ctx, started, action)
    if outcome is None:
        return
    try:
        outcome = await _run_after_hooks(runtime, ctx, call, outcome)
    except asyncio.CancelledError:
        # A hook may exist to remove sensitive text. It did not finish, so only the status is kept.
        outcome = replace(outcome, text="[Interrupted before its output was checked.]")
        raise
    finally:  # whatever stops the run from here on, the outcome is known and must not be lost
        await shielded(_record_changes_and_result(runtime, call, started, ctx, action, outcome))
    if result := call_state.result:
        await hooks.after_call(call, result.status, result.text, wrote=started.may_write)


def _skipped_after_failed_edit(
    runtime: Runtime, call_state: CallState, tool: Tool, arguments: Any
) -> ToolResult | None:
    """The result of a call that may write, if an edit before it in its reply was not made.

    The model wrote the call on the assumption that the edit would be, as with a commit.
    """
    state, call = runtime.log.state, call_state.call
    earlier = [] if state.workflow or call_state.started else state.calls[: call_state.index]
    edits = (one.result for one in earlier if one.result and kind_of(one.call.name) == "edit")
    if not (failed := next((result for result in edits if result.status != "ok"), None)):
        return None
    prints = isinstance(arguments, BashArguments) and only_prints(arguments.command, state.cwd)
    if tool.effect == "read" or prints:
        return None
    text = (
        f"Not run, because an earlier {failed.name} in this reply failed. Send it again if needed."
    )
    return ToolResult(call.id, call.name, "cancelled", text)


def origin_of(tool: Tool, arguments: Any) -> str:
    if isinstance(arguments, BashArguments) and arguments.outside:
        return HOST
    if tool.confined:
        return ANY_ORIGIN
    return f"the server {tool.server(arguments)}" if tool.server else PROGRAM


async def _plan(
    runtime: Runtime, ctx: CallContext, tool: Tool, arguments: Any, call_state: CallState
) -> Action:
    """Have the tool plan the call, with secrets in place of their marks."""
    secrets, given = runtime.secrets, to_builtins(arguments)
    texts = list(strings_in(given))
    ctx.named_files = secrets.named_files(texts, ctx.cwd)
    # First, since a plan may quote files.
    if not runtime.log.state.workflow:  # which may never need a key
        await runtime.models.learn_key()
    await secrets.learn(ctx.named_files, on_host=not tool.confined)
    # A workflow's step takes its arguments from the workflow's code.
    if not (tool.confined or runtime.log.state.workflow):
        arguments = convert(map_json(given, ctx.restore), tool.arguments)
    action = await tool.plan(ctx, arguments)
    if tool.server and (sent := [x for x in ctx.restored if not secrets.is_from(ctx.origin, x)]):
        return replace(action, caution=f"It gives the secret {sent[0]} to {ctx.origin}.")
    if tool.confined and ctx.restored:
        asked = call_state.request is not None
        return await secrets.commits.guard(ctx, action, secrets.values(ctx.restored), asked=asked)
    return action


def _only_reads(tool: Tool, action: Action) -> bool:
    return tool.effect == "read" or (action.harmless and not (action.command or action.awaits_job))


def _reaches_outside(runtime: Runtime, tool: Tool, action: Action) -> bool:
    """Whether a call can act beyond the sandbox, where no rewind reaches."""
    settings = runtime.settings
    if action.command is None:
        stays_inside = all(path.startswith(f"{runtime.files.path}/") for path in action.edits)
    else:
        stays_inside = settings[BACKEND] == "native" and not (settings[ADD_DIRS] or action.outside)
    return not _only_reads(tool, action) and not (tool.confined and stays_inside)


def _would_be_repeated(runtime: Runtime, tool: Tool, action: Action) -> bool:
    """Whether a call of an attempt is an outside effect. Without a sandbox, any command may be."""
    state = runtime.log.state
    if action.command and only_prints(action.command, state.cwd, state.variables):
        return False
    # All that this sandbox can write outside the copy, such as its /tmp, is the attempt's own.
    is_private = runtime.settings[BACKEND] == "native" and not runtime.settings[ADD_DIRS]
    return _reaches_outside(runtime, tool, action) and not (tool.confined and is_private)


def _start_event(
    runtime: Runtime, call_state: CallState, key: str, tool: Tool, action: Action
) -> ToolStarted:
    call, only_reads = call_state.call, _only_reads(tool, action)
    return ToolStarted(
        call.id,
        call.name,
        runtime.redactor.text(describe(call)),
        tool.effect,
        key,
        action.intent,
        attempt=call_state.started.attempt + 1 if call_state.started else 1,
        edits=action.edits if only_reads or (action.edits and not action.command) else None,
        outside=_reaches_outside(runtime, tool, action),
        git=False,
    )


async def _run_before_hooks(runtime: Runtime, ctx: CallContext, call: Call) -> ToolResult | None:
    """A denial, if an extension's `before_call` hook refuses the call."""
    if (extensions := runtime.plugins.extensions) is None:
        return None
    reason, facts = await extensions.before_call(ctx, call)
    if facts:
        runtime.log.record(Learned(facts))
    if reason is None:
        return None
    text = runtime.redactor.text(f"Not run. {reason}")[:4000]
    return ToolResult(call.id, call.name, "denied", text)


async def _run_after_hooks(
    runtime: Runtime, ctx: CallContext, call: Call, outcome: Outcome
) -> Outcome:
    if (extensions := runtime.plugins.extensions) is None:
        return outcome
    changed = await extensions.after_call(ctx, call, outcome)
    if outcome.value_length is None or changed.text.startswith(outcome.text):
        return replace(changed, value_length=outcome.value_length)
    return replace(changed, value_length=len(changed.text))  # the hook's text is the value now


async def _run(
    runtime: Runtime, ctx: CallContext, started: ToolStarted, action: Action
) -> Outcome | None:
    """Commit the call's start and run it. None means that it stays open, with no known outcome."""
    try:
        await runtime.log.commit()
        return await action.run()
    except StoreError:
        raise
    except Suspended as pause:
        runtime.log.record(ToolSuspended(started.call, pause.until))
    except (asyncio.CancelledError, *_LOST_CONTACT) as error:
        # The call stays open. Recovery settles it from the log and the spool, as after a crash.
        if ctx.output_buffer:
            ctx.output_buffer.finish()
        if isinstance(error, asyncio.CancelledError):
            raise
        cause = runtime.redactor.text(str(error) or type(error).__name__)
        runtime.log.record(Alert(f"No reply came from {started.name}: {cause}"))
    except Exception as error:
        return _failed(error)
    return None


async def _record_changes_and_result(
    runtime: Runtime,
    call: Call,
    started: ToolStarted,
    ctx: CallContext,
    action: Action,
    outcome: Outcome,
) -> None:
    if started.may_write:
        # Ahead of the result, so that a rewind to the result keeps the call's changes.
        in_sandbox = (action.command is not None or action.awaits_job) and ctx.origin == ANY_ORIGIN
        await runtime.recording.scan_after([started], ctx.sandbox.untouched if in_sandbox else None)
    # A search names files only in its output, and a command may have made a file and printed it.
    searched = runtime.secrets.named_files(
        re.findall(_SEARCHED_FILE, outcome.text[:65_536]), ctx.cwd
    )
    ctx.named_files += searched
    with contextlib.suppress(SandboxError):  # the outcome is known, and must not be lost
        await runtime.secrets.learn(ctx.named_files, on_host=ctx.origin != ANY_ORIGIN)
    if action.command:
        outcome = replace(outcome, facts=(*outcome.facts, *await _printed_whole(ctx, outcome.text)))
    if ctx.restored and outcome.status == "ok":
        note = f"[The real value was used for {', '.join(list(dict.fromkeys(ctx.restored))[:3])}.]"
        length = len(outcome.text) if outcome.value_length is None else outcome.value_length
        outcome = replace(outcome, text=f"{outcome.text}\n{note}", value_length=length)
    record_result(runtime, call, ctx, outcome)
    _tell_nested_instructions(runtime, [*action.reads, *action.edits])


async def _printed_whole(ctx: CallContext, output: str) -> list[Seen]:
    """The files that someone else changed, and whose whole text a command has shown the model."""
    found, shown = [], len(output.encode(errors="replace")) <= ctx.output_budget
    for path in (path for path in dict.fromkeys(ctx.named_files) if shown and path in ctx.unseen):
        with contextlib.suppress(FileError, SandboxError):
            info = await ctx.sandbox.look(path, limit=ctx.output_budget)
            if info.data and info.digest:
                text = ctx.redactor.text(terminal_text(info.data)).strip()
                found += [Seen(path, info.digest)] if text in output else []
    return found


def _tell_nested_instructions(runtime: Runtime, paths: Iterable[str]) -> None:
    """Show a folder's own instructions, or a rule's, when the model first touches its paths."""
    files, instructions = runtime.files, runtime.instructions
    for path in paths:
        for found in (
            instructions.for_path(moved(path, files.path, files.project)) if instructions else ()
        ):
            if (topic := f"instructions {found.path}") not in runtime.log.state.notices:
                text = runtime.redactor.text(render_instructions([found]))
                runtime.log.record(Notice(text, topic))


def _failed(error: Exception) -> Outcome:
    if isinstance(error, Forbidden | AccessDenied):
        return Outcome(str(error), "error", blocked=True)
    if isinstance(error, Refused | FileError):
        return Outcome(str(error), "cancelled" if isinstance(error, Postponed) else "error")
    return Outcome(f"{type(error).__name__}: {error}", "error")


def exact_for_workflow(runtime: Runtime, value: str) -> str | None:
    """Store a workflow's value as a blob if it holds a secret, which the log has only as a mark."""
    if runtime.log.state.workflow and any(runtime.redactor.find(value := valid(value))):
        return runtime.log.put_blob(value.encode())
    return None


def record_result(runtime: Runtime, call: Call, ctx: CallContext, outcome: Outcome) -> None:
    """Redact and cut a call's text, and record it. The model and the log get only this version."""
    log, redact = runtime.log, ctx.redactor.text
    refused = runtime.permissions.network.take_refusals()
    notes = [f"[{reason}]" for reason in refused if reason not in outcome.text]
    whole = redact(valid("\n".join([outcome.text, *notes])))
    view = outcome.view and map_json(outcome.view, redact)
    if ctx.origin == ANY_ORIGIN and re.search(MARK, whole):
        runtime.secrets.note_sources(ctx.named_files)
    text, blob = runtime.outputs.cut_result(whole, runtime.output_budget)
    result = ToolResult(
        call.id, call.name, outcome.status, text, outcome.images, outcome.facts, blob
    )
    if notes or outcome.value_length is not None:
        value = redact(valid(outcome.text[: outcome.value_length]))
        result = replace(result, value_length=len(value))
    exact = exact_for_workflow(runtime, outcome.text[: outcome.value_length])
    blocked = outcome.blocked or (outcome.status == "error" and bool(refused))
    log.record(replace(result, view=view, exact=exact, blocked=blocked))
    for alert in outcome.alerts:
        if alert not in refused:  # the user has seen those, as `connection` events
            log.record(Alert(redact(alert)))
    if ctx.output_buffer and not any(isinstance(fact, Backgrounded) for fact in outcome.facts):
        log.after_commit(ctx.output_buffer.discard)
