"""Gives a result to each call that started and has none: after a crash, lost contact or a stop.

A call is repeated only if its effect class makes that safe. Otherwise its outcome is called
unknown.
"""

import asyncio
from typing import Literal

from msgspec.structs import replace

from redea.engine.call_context import CallContext
from redea.engine.calls import exact_for_workflow, record_result
from redea.engine.children.subagents import unmerged_note
from redea.engine.runtime import Runtime
from redea.journal.contract import StoreError
from redea.session.events import (
    Learned,
    Mention,
    Recovered,
    Settled,
    ToolResult,
    ToolStarted,
    ToolSuspended,
)
from redea.session.state import CallState
from redea.text import abridged
from redea.tools.catalog import describe
from redea.tools.contract import Outcome
from redea.tools.processes import terminal_text

_MAX_ATTEMPTS = 3
_RECONCILE_TIME = 30.0  # seconds
_RECONCILE_TIME_AT_STOP = 1.0
_LISTED_FILES = 30
_UNKNOWN = (
    "The outcome is unknown: this call started, but contact with it was lost before it finished. "
    "It may have taken effect wholly, partly or not at all, and was not run again. "
    "Check before you repeat it."
)

# What became of a call that started: its outcome, if that was found.
Finding = Outcome | Literal["safe_to_repeat", "unknown"]


async def recover(runtime: Runtime) -> None:
    """Find out what became of the calls that were running, and record that."""
    log = runtime.log
    running = [call_state for call_state in log.state.calls if call_state.running]
    reused = [call_state for call_state in log.state.calls if call_state.result]
    if any(not j.end for j in log.state.jobs.values()) or any(map(_can_write, running)):
        await runtime.recording.scan_after(log.state.running_calls)
    # Nothing is recorded until all is known, so that one commit holds the results and the report.
    findings = [await _outcome_after_crash(runtime, call_state) for call_state in running]
    kept = log.ledger.finished_calls
    repeated, verified, unknown = list[CallState](), list[CallState](), list[CallState]()
    for call_state, finding in zip(running, findings, strict=True):
        if isinstance(finding, Outcome):
            verified.append(call_state)
            _record_recovered(runtime, call_state, finding)
        elif finding == "safe_to_repeat":
            repeated.append(call_state)
        else:
            unknown.append(call_state)
            _record_recovered(runtime, call_state, Outcome(_UNKNOWN, "unknown"))
    runtime.jobs.record_lost()

    def named(calls: list[CallState]) -> tuple[Mention, ...]:
        return tuple(Mention(p.call.id, runtime.redactor.text(describe(p.call))) for p in calls)

    log.record(Recovered(named(reused), named(repeated), named(verified), named(unknown), kept))


def _can_write(call_state: CallState) -> bool:
    return call_state.started is not None and call_state.started.effect != "read"


async def _outcome_after_crash(runtime: Runtime, call_state: CallState) -> Finding:
    started = call_state.started
    assert started is not None
    finding: Finding = "unknown"
    if started.effect in ("read", "idempotent"):
        finding = "safe_to_repeat"
    elif started.effect == "reconciled":
        finding = await _reconcile(runtime, started, _RECONCILE_TIME)
    # A call that brings the harness down each time must not keep the session from going on.
    tool = runtime.tools.by_name.get(started.name)
    tried_enough = started.attempt >= _MAX_ATTEMPTS and not (tool and tool.resumable)
    return "unknown" if finding == "safe_to_repeat" and tried_enough else finding


async def _reconcile(runtime: Runtime, started: ToolStarted, seconds: float) -> Finding:
    """Ask the tool's `reconcile` whether the call took effect."""
    tool = runtime.tools.by_name.get(started.name)
    if tool is None or tool.reconcile is None:
        return "unknown"
    try:
        async with asyncio.timeout(seconds):
            return (
                await tool.reconcile(CallContext(runtime, started.key), started.intent)
                or "safe_to_repeat"
            )
    except StoreError:
        raise
    except Exception:
        return "unknown"


def _record_recovered(runtime: Runtime, call_state: CallState, outcome: Outcome) -> None:
    """Record a result. One that is in doubt also says what the call changed and printed."""
    assert call_state.started is not None
    call, key = call_state.call, call_state.started.key
    in_doubt = outcome.status in ("unknown", "cancelled")
    if in_doubt and (paths := runtime.recording.changed_by(call.id)):
        files = ", ".join(abridged(paths, _LISTED_FILES))
        outcome = Outcome(f"{outcome.text}\nFiles that it changed: {files}", outcome.status)
    if key:  # a start that is only presumed, after damage, has none
        spool = runtime.services.store.spools.open(key)
        runtime.log.after_commit(spool.discard)
        if in_doubt and (printed := terminal_text(spool.read())):
            outcome = Outcome(f"{outcome.text}\nIts output so far:\n{printed}", outcome.status)
    record_result(runtime, call, CallContext(runtime, key), outcome)


async def cancel_open_calls(runtime: Runtime, *, by_user: bool) -> None:
    """As a run ends early, give a result to each call that it stopped.

    A user's interrupt also cancels the calls that never started. Otherwise those run on resume, and
    a resumable call, such as a subagent, is suspended until then.
    """
    why = "the user interrupted the run" if by_user else "the run had to stop"
    state = runtime.log.state
    if writers := [started for started in state.running_calls if started.effect != "read"]:
        await runtime.recording.scan_after(writers)
    for call_state in state.open_calls:
        call, started = call_state.call, call_state.started
        tool = runtime.tools.by_name.get(call.name)
        resumable = tool is not None and tool.resumable
        if started and resumable and not by_user:
            runtime.log.record(ToolSuspended(call.id))
        elif started and (call_state.running or (by_user and resumable)):
            _record_recovered(runtime, call_state, await _stopped(runtime, started, why))
        elif by_user and started and started.effect != "read":  # it was due to be repeated
            _record_recovered(runtime, call_state, Outcome(_UNKNOWN, "unknown"))
        elif by_user:
            runtime.log.record(ToolResult(call.id, call.name, "cancelled", f"Not run: {why}."))


async def _stopped(runtime: Runtime, started: ToolStarted, why: str) -> Outcome:
    """The outcome of a call that was cancelled while it ran."""
    if started.effect == "read":
        return Outcome(f"Stopped: {why}.", "cancelled")
    ledger = runtime.log.ledger
    if stopped := next((x for x in ledger.stopped.values() if x.key == started.key), None):
        return Outcome(f"Stopped: {why}. {unmerged_note(ledger, stopped)}", "cancelled")
    if started.effect == "reconciled":
        finding = await _reconcile(runtime, started, _RECONCILE_TIME_AT_STOP)
        # The call was stopped only just now, so an effect that is not there yet may still come.
        return finding if isinstance(finding, Outcome) else Outcome(_UNKNOWN, "unknown")
    return Outcome(f"Stopped while running: {why}. It may have partly taken effect.", "cancelled")


async def reconcile_unknown(runtime: Runtime) -> None:
    """As a run begins, try to settle each call whose outcome is unknown.

    The attempt ended with an earlier run, so an effect that is still not there counts as absent.
    """
    for started in list(runtime.log.ledger.unknown.values()):
        finding, note, exact = await _reconcile(runtime, started, _RECONCILE_TIME), "", None
        if finding == "unknown":
            continue
        if isinstance(finding, Outcome):
            note = runtime.redactor.text(finding.text)[:8000]
            exact = exact_for_workflow(runtime, finding.text)
            if finding.facts:
                runtime.log.record(Learned(finding.facts))
        settled = settlement(started, finding != "safe_to_repeat", "a look-up", note)
        runtime.log.record(replace(settled, exact=exact))


def settlement(started: ToolStarted, happened: bool, actor: str, note: str) -> Settled:
    """The event that says whether a call with an unknown outcome took effect."""
    verdict = "did take effect" if happened else "did not take effect"
    text = f"The call `{started.summary}` {verdict}, according to {actor}. {note}".strip()
    return Settled(started.seq, started.call, happened, actor, text, note)
