"""Carries out the commands that act on work under way: on jobs, subagents, messages and grants.

They are taken at once, even during a request to the model, so their events add nothing to the
conversation. The model learns what happened from the result of the call or the job.
"""

import asyncio
from collections.abc import Collection, Sequence

from redea.config.paths import Paths
from redea.config.trust import remove_rule, saved_rules
from redea.engine.children.subagents import Subagents
from redea.engine.log import Log
from redea.engine.runtime import Runtime
from redea.errors import RedeaError
from redea.journal.contract import StoreError
from redea.redaction.marks import ANY_ORIGIN
from redea.session.changes import Delegated
from redea.session.commands import (
    Background,
    Command,
    ControlJob,
    ControlSubagent,
    Prompt,
    Revoke,
    Withdraw,
    WorkControl,
)
from redea.session.events import Alert, Controlled, MessageWithdrawn, Revoked
from redea.session.ledger import Ledger
from redea.session.schedule import resume_id
from redea.session.state import Job, State
from redea.tools.contract import Refused

_WRITE_SECONDS = 2.0  # for a job to read its input, during which an interrupt waits
_NO_COMMAND = "No command of the model's is running."


def check_control(state: State, ledger: Ledger, command: WorkControl) -> None:
    """Raise if the command cannot apply to the session as it is."""
    if isinstance(command, Background):
        if not (state.running_command or state.awaited_commands):
            raise RedeaError(_NO_COMMAND)
    elif isinstance(command, ControlJob):
        job = find_job(state, command.job)
        if job.end:
            raise RedeaError(f"Job {command.job} {job.end.ending}, so it no longer runs.")
        if command.action == "write" and not job.origin.takes_input:
            why = "It is a subagent, which you can steer." if job.origin.agent else ""
            why = why or "It began in the foreground, where commands have none."
            raise RedeaError(f"Job {command.job} takes no input. {why}")
    else:
        name = (found := _find_subagent(state, command.subagent)).session
        is_stopped = name in ledger.stopped
        if command.action == "resume" and (not is_stopped or state.workflow):
            raise RedeaError(f"{found.subagent} is not a stopped subagent that can go on.")
        if command.action != "resume" and (is_stopped or name not in state.working_subagents):
            raise RedeaError(f"The subagent {found.subagent} is not working.")
        if command.action == "steer" and not command.text.strip():
            raise RedeaError(f"Give a message for {found.subagent}.")


def find_job(state: State, number: int) -> Job:
    if number not in state.jobs:
        known = ", ".join(map(str, state.jobs)) or "none"
        raise RedeaError(f"There is no job {number}. This session has: {known}.")
    return state.jobs[number]


def _find_subagent(state: State, name: str) -> Delegated:
    """The latest message to the subagent with this id, or the one that this session answers."""
    for one in reversed(state.delegations):
        if name in (one.subagent, one.session):
            return one
    known = ", ".join(dict.fromkeys(one.subagent for one in state.delegations)) or "none"
    raise RedeaError(f"There is no subagent {name[:200]}. This session has: {known}.")


async def control_work(runtime: Runtime, subagents: Subagents, command: WorkControl) -> None:
    """Take the command and carry it out, or record why that cannot be done."""
    log = runtime.log
    try:
        log.take(command.id)
        check_control(log.state, log.ledger, command)
        if isinstance(command, Background):
            _send_to_background(runtime, command.actor)
        elif isinstance(command, ControlJob):
            await _control_job(runtime, subagents, command)
        else:
            await _control_subagent(subagents, log.state, command)
    except StoreError:
        raise
    except (RedeaError, Refused) as error:
        log.record(Alert(runtime.redactor.text(str(error))))


def _send_to_background(runtime: Runtime, actor: str) -> None:
    jobs = [0] if runtime.jobs.stop_waiting() else list(runtime.log.state.awaited_commands)
    if not jobs:
        raise RedeaError(_NO_COMMAND)
    for number in jobs:
        runtime.log.record(Controlled("background", actor, number))


async def _control_job(runtime: Runtime, subagents: Subagents, command: ControlJob) -> None:
    log, number = runtime.log, command.job
    if (origin := log.state.jobs[number].origin).agent:
        subagents.stop_one(subagents.session_name(origin.key), command.actor)
        return
    if (job := runtime.jobs.live.get(number)) is None or job.end.done():
        raise RedeaError(f"Job {number} no longer runs.")
    text, _ = runtime.secrets.restore(command.input, ANY_ORIGIN, None)
    log.record(Controlled(command.action, command.actor, number))
    await log.commit()
    if command.action == "stop":
        await runtime.jobs.stop(number)
        return
    # The input may be a password, so neither the log nor the model gets it.
    await job.output.write(
        b"[The user typed here.]\n" if text else b"[The user ended the input.]\n"
    )
    try:
        async with asyncio.timeout(_WRITE_SECONDS):
            await job.process.write(text.encode(), close=not text)
    except TimeoutError:
        raise RedeaError(f"Job {number} has not read all of the input.") from None


async def _control_subagent(subagents: Subagents, state: State, command: ControlSubagent) -> None:
    found = _find_subagent(state, command.subagent)
    if command.action == "stop":
        subagents.stop_one(found.session, command.actor)
    elif command.action == "steer":
        await subagents.steer(found, Prompt(command.text, id=command.id, actor=command.actor))
    else:
        await subagents.resume(found, command.actor)


def withdraw(
    log: Log, command: Withdraw, inbox: Sequence[Command], claimed: Collection[str] = ()
) -> None:
    """Take a prompt out of the inbox, unless it is delivered or `claimed` for delivery.

    Only the owner delivers prompts, and nothing here awaits, so exactly one of the two happens.
    """
    log.take(command.id)
    name = command.message
    waits = any(isinstance(one, Prompt) and one.id == name for one in inbox)
    if waits and not (log.has_taken(name) or name in claimed):
        for one in inbox:
            if one.id in (name, resume_id(name)):
                log.take(one.id)
        log.record(MessageWithdrawn(name, command.actor))


def grants_of(paths: Paths, folder: str, state: State, ledger: Ledger) -> dict[str, str]:
    """The rules that approvals have allowed, each with where it holds."""
    own = dict.fromkeys(ledger.unrevoked(state.grants), "this session")
    return own | dict.fromkeys(saved_rules(paths, folder), "this project")


def check_revocation(paths: Paths, folder: str, state: State, ledger: Ledger, rule: str) -> None:
    if rule not in (grants := grants_of(paths, folder, state, ledger)):
        raise RedeaError(
            f"No approval has allowed `{rule[:200]}`. Approvals have allowed: "
            f"{', '.join(grants) or 'nothing'}. A rule from the settings is changed there."
        )


def revoke(paths: Paths, log: Log, command: Revoke) -> None:
    """Take a grant back, from this session and from the project's saved rules."""
    log.take(command.id)
    try:
        remove_rule(paths, log.state.folder, command.rule)
    except RedeaError as error:
        log.record(Alert(f"The rule may still be saved for the project. {error}"))
    log.record(Revoked((command.rule,), command.actor))
