"""Chooses a run's next effect from its state. A resumed run needs no logic of its own."""

from itertools import takewhile

from redea.session import effects as fx
from redea.session.events import Notice, ToolResult
from redea.session.history import BYTES_PER_TOKEN, size, weigh
from redea.session.ledger import Ledger
from redea.session.limits import COMPACT_AT, exhausted, out_of_time, window
from redea.session.retries import after_failure, image_excess
from redea.session.settings import ATTEMPT_COUNT
from redea.session.state import Attempts, Job, State
from redea.settings.declare import Settings

_MAX_MALFORMED_REPLIES = 8
_MAX_FUTILE_COMPACTIONS = 2
_MAX_RULINGS = 100  # by Directors, on a single reply
# For a reply that is no answer: what the model is told, how often, and what the user is told then.
_NUDGES = {
    "empty": (
        "Your reply was empty. Go on with the task, or give your final answer.",
        2,
        "The model keeps sending empty replies.",
    ),
    "length": (
        "Your reply reached the output limit. Continue exactly where it stopped.",
        3,
        "The model's replies keep reaching its output limit.",
    ),
    "thought": (
        "Your reasoning reached the output limit before you had answered. Think more briefly.",
        2,
        "The model keeps reaching its output limit while it reasons. Lower `model.effort`, or "
        "raise `max_output` in a rule.",
    ),
    "pause": ("Continue.", 8, "The model keeps pausing without finishing."),
    "interrupted": ("Your last reply was cut short. Go on with the task.", 8, ""),
    "resumed": ("Your last reply ended in a refusal. The user has resumed the session.", 8, ""),
}
_TRY_ELSE = "Resume with a new prompt or another model."
_REVIEW = "That is a safety stop, which is never retried. Review the session before you resume it."


def decide(state: State, ledger: Ledger, settings: Settings, now: float) -> fx.Effect:
    """The next thing to do. Open calls come first, then the end of the run, then a request."""
    calls = state.open_calls
    if state.crashed or any(call_state.running for call_state in calls):
        return fx.Recover()
    # The calls of a refused reply are answered first. Any others are cancelled as the run ends.
    if (stop := safety_stop(state)) and not (calls and calls[0].reason_not_to_run):
        return stop
    if calls:
        late = out_of_time(state, ledger, settings, now)
        return late or _next_for_calls(state, ledger, settings, now)
    if state.directors.failure:
        return fx.End("failed", state.directors.failure)
    if state.stop_reason == "end":
        return _next_after_answer(state, ledger, settings, now)
    if state.workflow:
        return out_of_time(state, ledger, settings, now) or fx.RequestReply()
    if state.attempts and state.attempts.is_open:
        return _next_for_attempts(state, state.attempts, exhausted(state, ledger, settings, now))
    return (
        exhausted(state, ledger, settings, now)
        or _nudge(state)
        or after_failure(state, settings, now)
        or _compact_if_full(state, settings)
        or image_excess(state)
        or (fx.StartAttempts() if _wants_attempts(state, settings) else None)
        or fx.RequestReply()
    )


def _wants_attempts(state: State, settings: Settings) -> bool:
    """One message gets one round, which waits for a plan's approval and for the subagents."""
    if settings[ATTEMPT_COUNT] == 1 or (state.attempts and state.attempts.is_current):
        return False
    return not (state.directors.read_only or state.subagents)


def _next_for_attempts(state: State, attempts: Attempts, spent: fx.End | None) -> fx.Effect:
    """Run all that can run, and then merge the best. One that passed waits for no approval."""
    asking = {request.call for request in state.approvals.values()}
    if not spent and (ready := [name for name in attempts.unfinished if name not in asking]):
        return fx.RunAttempts(ready)
    if ranked := attempts.ranked():
        return fx.MergeAttempt(ranked[0].attempt)
    if attempts.unfinished:
        return spent or fx.Wait()
    first = attempts.ended[attempts.started.sessions[0]]
    text = f"No attempt passed, so nothing was merged. The first ended so: {first.text}"
    return fx.End("failed", text)


def safety_stop(state: State) -> fx.End | None:
    """How the run ends, if a model or its provider has refused to go on."""
    if not (state.safety_stop or state.stop_reason == "refusal"):
        return None
    text = f"{state.safety_stop or 'The model refused.'}\n{_REVIEW}"
    return fx.End("failed", text, cause="refusal")


def _next_for_calls(state: State, ledger: Ledger, settings: Settings, now: float) -> fx.Effect:
    """Refuse a call that may not run, run those that are ready, or wait for an approval."""
    calls = state.open_calls
    for call_state in calls:
        call, decision = call_state.call, call_state.decision
        if problem := call_state.reason_not_to_run or call.problem:
            return fx.Record(ToolResult(call.id, call.name, "error", problem, malformed=True))
        if decision and not decision.approved:
            reason = f" Their reason: {decision.reason}" if decision.reason else ""
            text = f"Not run: {decision.actor} denied this call.{reason}"
            return fx.Record(ToolResult(call.id, call.name, "denied", text))
    # Calls run in order. The leading ones that may run in parallel are a batch, or else the first.
    batch = list(takewhile(lambda c: _can_run_in_parallel(state, c.call.name), calls)) or calls[:1]
    # A subagent stops when the shared budget runs out, and would only stop again.
    paused = any(c.suspended and c.suspended.until is None for c in batch)
    if paused and (spent := exhausted(state, ledger, settings, now)):
        return spent
    unapproved = {request.call for request in state.approvals.values()}
    timers = {c.call.id: c.suspended.until for c in batch if c.suspended and c.suspended.until}
    ready = [c for c in batch if c.call.id not in unapproved and timers.get(c.call.id, now) <= now]
    return fx.Execute(ready) if ready else fx.Wait(min(timers.values(), default=None))


def _can_run_in_parallel(state: State, tool: str) -> bool:
    epoch = state.epoch
    allowed = epoch is not None and (epoch.effects.get(tool) == "read" or tool in epoch.parallel)
    return allowed or bool(state.workflow)


def _next_after_answer(state: State, ledger: Ledger, settings: Settings, now: float) -> fx.Effect:
    """The model wants to stop. Subagents, commands, Directors, held changes and a push precede."""
    if state.subagents:
        return exhausted(state, ledger, settings, now) or fx.Wait()
    if commands := state.awaited_commands:
        if not (state.workflow or all(job.reminded for job in commands.values())):
            return fx.Record(_reminder_of(commands))
        return out_of_time(state, ledger, settings, now) or fx.AwaitCommand(min(commands))
    directors = state.directors
    for index in range(directors.next, -1, -1):
        if "on_stop" not in directors.stack[index].hooks:
            continue
        if any(request.is_from_director for request in state.approvals.values()):
            return fx.Wait()
        if directors.rulings > _MAX_RULINGS:
            return fx.End("failed", f"The Director {directors.stack[index].name} never settles.")
        return out_of_time(state, ledger, settings, now) or fx.ConsultDirector(index)
    if state.held_requests:
        return fx.Wait()
    return fx.Push() if ledger.owes_push else fx.End("done", state.answer)


def _reminder_of(commands: dict[int, Job]) -> Notice:
    listed = "".join(f"\n- job {n}: {job.origin.command[:200]}" for n, job in commands.items())
    text = (
        f"These commands have not finished:{listed}\nIf one will not end by itself, such as a "
        "server, kill it with `job`, and start it with `background` if it must stay. Otherwise "
        "reply in a few words. You will be told the result, and can then give your report."
    )
    return Notice(text, wakes=True, jobs=tuple(commands))


def _nudge(state: State) -> fx.Effect | None:
    """After an unusable reply, tell the model to go on. After too many, fail the run."""
    if state.stop_reason is None:
        if state.bad_replies < _MAX_MALFORMED_REPLIES:
            return None
        text = f"The model sent {state.bad_replies} unusable replies in a row. {_TRY_ELSE}"
        return fx.End("failed", text)
    nudge, max_nudges, complaint = _NUDGES[state.stop_reason]
    if state.bad_replies > max_nudges:
        cut_off = state.stop_reason in ("length", "thought")
        return fx.End("failed", f"{complaint} {_TRY_ELSE}", cause="length" if cut_off else None)
    return fx.Record(Notice(nudge, wakes=True))


def _compact_if_full(state: State, settings: Settings) -> fx.Effect | None:
    history, tokens = state.history, window(state, settings)
    if history.tokens() <= tokens * COMPACT_AT:
        return None
    if state.futile_compactions < _MAX_FUTILE_COMPACTIONS:
        return None if state.just_compacted else fx.CompactHistory()
    kept = {
        "the fixed overhead of system prompt, project instructions and tool schemas": history.fixed,
        "the first message": weigh(history.messages[0]),
        **{f"the text about {topic}": size(note.text) for topic, note in state.notices.items()},
    }
    largest = max(kept, key=kept.__getitem__)
    return fx.End(
        "failed",
        f"Compaction cannot make room in a window of {tokens:,} tokens. The largest part that it "
        f"must keep is {largest}, at about {kept[largest] // BYTES_PER_TOKEN:,} tokens. "
        "Shorten that, raise context.window, or use a larger model.",
    )
