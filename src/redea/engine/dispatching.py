"""Sessions that the fleet drives: what calls for a run, and how one ends without a worker.

Only the journal is involved. Whoever can reach the store can therefore steer the fleet.
"""

from collections.abc import Mapping, Sequence

from redea.engine.folding import load
from redea.engine.inbox import letters
from redea.engine.log import Log
from redea.engine.supervisor import INTERRUPTED
from redea.engine.world import Services
from redea.errors import UsageError
from redea.journal.contract import Store
from redea.session.commands import (
    Approve,
    Command,
    Deny,
    Interrupt,
    Prompt,
    Resume,
    Set,
    Settle,
    UserCommand,
)
from redea.session.effects import End
from redea.session.events import Alert, RunEnded, RunStarted, Submitted
from redea.session.state import State


async def is_submitted(store: Store, session: str) -> bool:
    return any(isinstance(event, Submitted) for event in await store.read(session, 1, 1))


def as_history(event: Submitted) -> Alert:
    """For a copy of the session, which is not the fleet's to run."""
    text = f"It began as a task of a fleet, on {event.repo} at {event.commit[:12]}."
    return Alert(text, seq=event.seq, parent=event.parent, time=event.time)


async def post(
    services: Services, session: str, command: Command, blobs: Mapping[str, bytes]
) -> None:
    if isinstance(command, Approve) and command.scope == "always":
        raise UsageError(
            "The workers' settings decide what later tasks may do. Use the scope `session`."
        )
    stopped = False
    if isinstance(command, Prompt):
        outcome = (await load(services.store, session)).state.outcome
        stopped = outcome in ("failed", "limit", "interrupted")
    if await services.store.send(session, command, blobs) and stopped:
        # A message from after a run stopped cannot have been meant for it, and asks for another.
        await services.store.send(session, Resume({}, **services.envelope()), {})
    if isinstance(command, Approve | Deny | Settle):
        # A decision may be applied by its sender, or by a run that has already chosen to stop.
        # This stays in the inbox until a run is sure to act on it.
        sequel = Resume({}, if_waiting=True, id=f"{command.id} resume", actor=command.actor)
        await services.store.send(session, sequel, {})


def is_due(state: State, mail: Sequence[Command], now: float) -> bool:
    """Whether a worker should be running the session."""
    resumes = [command for command in mail if isinstance(command, Resume)]
    if state.running or any(not resume.if_waiting for resume in resumes):
        return True
    if (ended := state.ended) and ended.outcome == "waiting":
        decided = any(isinstance(command, Approve | Deny | Settle) for command in mail)
        return decided or bool(resumes) or (ended.wake_at is not None and ended.wake_at <= now)
    # A message does not restart a run that failed or was stopped: it may have been meant for it.
    work = [command for command in mail if isinstance(command, Prompt | UserCommand | Set)]
    return len(work) > len(resumes) and state.outcome in (None, "done")


def is_unfinished(state: State, mail: Sequence[Command], now: float) -> bool:
    """Whether it will go on without anyone's help."""
    timed = state.ended is not None and state.ended.wake_at is not None
    return is_due(state, mail, now) or (timed and not state.approvals)


async def heed_interrupt(services: Services, log: Log) -> None:
    """With no run under way. The latest of an interrupt and a resume stands."""
    mail = [letter.command for letter in await letters(services, log)]
    stops = [place for place, command in enumerate(mail) if isinstance(command, Interrupt)]
    if not stops:
        return
    earlier = mail[: stops[-1] + 1]
    if log.state.outcome == "waiting" or is_unfinished(log.state, earlier, services.now()):
        end_unrun(log, INTERRUPTED)
    for command in earlier:
        if isinstance(command, Interrupt | Resume):
            log.take(command.id)
    await log.commit()


def end_unrun(log: Log, end: End) -> None:
    """A run with no step. If the one before it crashed, the next will recover that."""
    log.record(RunStarted(log.state.workspace, log.crashed_at() if log.state.running else None))
    log.record(RunEnded(log.session, end.outcome, end.text, end.wake_at))
