"""Settling calls that started and have no result: after a crash, a lost reply or an interrupt."""

import asyncio
from typing import Literal

from redea.engine.bench import Bench
from redea.engine.call_context import CallContext
from redea.engine.calls import finish
from redea.engine.decisions import settlement
from redea.engine.job_events import lose_jobs
from redea.journal.contract import StoreError
from redea.session.events import (
    Learned,
    Mention,
    Recovered,
    ToolResult,
    ToolStarted,
    ToolSuspended,
)
from redea.session.state import CallState
from redea.tools.catalog import describe
from redea.tools.contract import Outcome
from redea.tools.processes import terminal_text

_ATTEMPTS = 3
_LOOK_UP_TIME = 30.0
_HURRIED_LOOK_UP_TIME = 1.0
_UNKNOWN = (
    "The outcome is unknown: this call started, but contact with it was lost before it finished. "
    "It may have taken effect wholly, partly or not at all, and was not run again. "
    "Check before you repeat it."
)

Finding = Outcome | Literal["absent", "unknown"]


async def recover(bench: Bench) -> None:
    log = bench.log
    running = [progress for progress in log.state.calls if progress.running]
    reused = [progress for progress in log.state.calls if progress.result]
    if any(not j.end for j in log.state.jobs.values()) or any(map(_can_write, running)):
        await bench.look_after([p.started for p in running if p.started])
    # Nothing is recorded until all is known, so that one commit holds the results and the report.
    findings = [await _find(bench, progress) for progress in running]
    kept = log.ledger.finished
    repeated, verified, unknown = list[CallState](), list[CallState](), list[CallState]()
    for progress, finding in zip(running, findings, strict=True):
        if isinstance(finding, Outcome):
            verified.append(progress)
            _close(bench, progress, finding)
        elif finding == "absent":
            repeated.append(progress)
        else:
            unknown.append(progress)
            _close(bench, progress, Outcome(_UNKNOWN, "unknown"))
    lose_jobs(bench)

    def named(calls: list[CallState]) -> tuple[Mention, ...]:
        return tuple(Mention(p.call.id, bench.redactor.text(describe(p.call))) for p in calls)

    log.record(Recovered(named(reused), named(repeated), named(verified), named(unknown), kept))


def _can_write(progress: CallState) -> bool:
    return progress.started is not None and progress.started.effect != "read"


async def _find(bench: Bench, progress: CallState) -> Finding:
    started = progress.started
    assert started is not None
    finding: Finding = "unknown"
    if started.effect in ("read", "idempotent"):
        finding = "absent"
    elif started.effect == "reconciled":
        finding = await _look_up(bench, started, _LOOK_UP_TIME)
    # A call that brings the harness down each time must not keep the session from going on.
    tool = bench.tools.get(started.name)
    tired = started.attempt >= _ATTEMPTS and not (tool and tool.durable)
    return "unknown" if finding == "absent" and tired else finding


async def _look_up(bench: Bench, started: ToolStarted, patience: float) -> Finding:
    tool = bench.tools.get(started.name)
    if tool is None or tool.reconcile is None:
        return "unknown"
    try:
        async with asyncio.timeout(patience):
            return await tool.reconcile(CallContext(bench, started.key), started.intent) or "absent"
    except StoreError:
        raise
    except Exception:
        return "unknown"


def _close(bench: Bench, progress: CallState, outcome: Outcome) -> None:
    assert progress.started is not None
    key = progress.started.key
    if outcome.status in ("unknown", "cancelled") and (files := bench.changed_by(progress.call.id)):
        outcome = Outcome(f"{outcome.text}\nFiles that it changed: {files}", outcome.status)
    if key:  # a start that is only presumed, after damage, has none
        spool = bench.services.store.spool(key)
        bench.log.after_commit(spool.discard)
        if outcome.status in ("unknown", "cancelled") and (printed := terminal_text(spool.read())):
            outcome = Outcome(f"{outcome.text}\nIts output so far:\n{printed}", outcome.status)
    finish(bench, progress, CallContext(bench, key), outcome)


async def cancel(bench: Bench, why: str, *, unstarted: bool) -> None:
    """Give one result to each call that was stopped, and if asked to each that never started."""
    open_calls = bench.log.state.open_calls
    if writers := [p.started for p in open_calls if p.running and p.started and _can_write(p)]:
        await bench.look_after(writers)
    for progress in open_calls:
        call, started = progress.call, progress.started
        durable = call.name in bench.tools and bench.tools[call.name].durable
        if started and durable and not unstarted:
            bench.log.record(ToolSuspended(call.id))
        elif started and (progress.running or (unstarted and durable)):
            _close(bench, progress, await _stopped(bench, started, why))
        elif unstarted and started and started.effect != "read":
            _close(bench, progress, Outcome(_UNKNOWN, "unknown"))  # it was due to be repeated
        elif unstarted:
            bench.log.record(ToolResult(call.id, call.name, "cancelled", f"Not run: {why}."))


async def _stopped(bench: Bench, started: ToolStarted, why: str) -> Outcome:
    if started.effect == "read":
        return Outcome(f"Stopped: {why}.", "cancelled")
    if started.effect == "reconciled":
        finding = await _look_up(bench, started, _HURRIED_LOOK_UP_TIME)
        # "Absent" says that a second attempt is safe, not that the first can no longer land.
        return finding if isinstance(finding, Outcome) else Outcome(_UNKNOWN, "unknown")
    return Outcome(f"Stopped while running: {why}. It may have partly taken effect.", "cancelled")


async def look_again(bench: Bench) -> None:
    """Settle the unknown outcomes whose look-up has come back."""
    for started in list(bench.log.ledger.unknown.values()):
        finding = await _look_up(bench, started, _LOOK_UP_TIME)
        if finding != "unknown":
            note = bench.redactor.text(finding.text)[:8000] if isinstance(finding, Outcome) else ""
            if isinstance(finding, Outcome) and finding.facts:
                bench.log.record(Learned(finding.facts))
            bench.log.record(settlement(started, finding != "absent", "a look-up", note))
