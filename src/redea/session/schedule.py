"""The one rule for whether a session should run.

It depends only on the session's state and its inbox, so the process that owns a session, a worker
of the fleet and someone who waits for the result all reach the same answer.
"""

import math
from collections.abc import Sequence

from redea.session.commands import (
    Approve,
    Command,
    ControlSubagent,
    Decision,
    Deny,
    Prompt,
    Resume,
    Set,
    UserCommand,
)
from redea.session.state import State


def should_run(
    state: State, inbox: Sequence[Command], now: float, *, supervised: bool = False
) -> bool:
    """Whether a run should start, or go on, now.

    `supervised` means that the fleet or a server has undertaken to finish the session. It then also
    runs without being asked: after a crash, after a shutdown, and when its timer is due.
    """
    resumes = [command for command in inbox if isinstance(command, Resume)]
    prompts = [command for command in inbox if isinstance(command, Prompt)]
    has_immediate_prompt = any(not prompt.queue for prompt in prompts)
    if any(not resume.if_waiting for resume in resumes):
        return True
    if state.running:  # the run has not recorded an end, so it is under way or it crashed
        return (
            supervised or has_immediate_prompt or any(isinstance(c, Approve | Deny) for c in inbox)
        )
    if (ended := state.ended) and ended.outcome == "waiting":
        timer_due = supervised and ended.wake_at is not None and ended.wake_at <= now
        return timer_due or bool(resumes) or any(isinstance(c, Decision) for c in inbox)
    if ended and ended.outcome != "done":
        # A prompt that is still in the inbox was meant for the run that stopped, so it must not
        # undo an interrupt. One that was sent later comes with a `Resume`: see `implied_resume`.
        return supervised and ended.shutdown
    # A queued prompt waits for the task to be done, which it may not be after a rewind.
    task_is_done = state.stop_reason == "end" and not state.open_calls
    if has_immediate_prompt or (task_is_done and prompts):
        return True
    # A worker opens a session only to run it, so these commands must start a run too.
    others = (command for command in inbox if not isinstance(command, Resume))  # which is a `Set`
    return supervised and any(isinstance(command, UserCommand | Set) for command in others)


def will_run(state: State, inbox: Sequence[Command], now: float, *, supervised: bool) -> bool:
    """Whether the session should run now, or later without anyone's help."""
    # A timer counts as due, unless an approval is open too: a person must get to hear of that.
    return should_run(state, inbox, now if state.approvals else math.inf, supervised=supervised)


def implied_resume(state: State, command: Command) -> Resume | None:
    """The `Resume` to put in the inbox after this command, given the state that its sender saw."""
    # A decision may be recorded when no run can act on it, so a `Resume` goes with it, which stays
    # until a run takes it. A prompt needs one too, if the last run did not end as done.
    is_decision = isinstance(command, Decision)
    is_late_prompt = isinstance(command, Prompt) and state.outcome not in (None, "done")
    if is_decision or is_late_prompt or resumes_subagent(command):
        return Resume({}, if_waiting=is_decision, id=resume_id(command.id), actor=command.actor)
    return None


def resume_id(command_id: str) -> str:
    """The id of the `Resume` that goes with a command, so that a retry does not send a second."""
    return f"{command_id} resume"


def resumes_subagent(command: Command) -> bool:
    """Whether it has a stopped subagent go on, which is the one control that needs a run."""
    return isinstance(command, ControlSubagent) and command.action == "resume"
