"""Events in the life of a call, from the reply that proposes it to what it leaves behind."""

from msgspec.structs import replace

from redea.session import events as e
from redea.session import facts
from redea.session.fold.conversation import release, tell
from redea.session.messages import Assistant, Call, Result, Results, ResultStatus, Text
from redea.session.state import CallState, Direction, Job, State, Step

_CUT_OFF = (
    "Not run: your reply reached the output limit before this call was complete. "
    "Send it again, in smaller pieces if it is long."
)
_LOST = "The record of this call is damaged, so whether it took effect is unknown."


def on_reply(state: State, event: e.AssistantMessage) -> None:
    for progress in state.open_calls:  # only after damage
        _close(state, progress, Result(progress.call.id, progress.call.name, "unknown", _LOST))
    release(state)
    _note_acceptance(state, event)
    blocks = (Text(f"{event.text}\n[interrupted]"),) if event.interrupted else event.blocks
    calls = [block for block in blocks if isinstance(block, Call)]
    _propose(state, calls, event.seq)
    if calls or event.text.strip():
        state.history.append(Assistant(blocks, event.seq))

    if event.stop == "refusal":
        state.stop, state.answer = "refusal", event.text
        for progress in state.calls:
            progress.obstacle = "Not run: the provider refused the reply that held this call."
    elif calls:
        state.stop, state.answer = None, ""
        if event.stop == "length" and blocks[-1] is calls[-1]:
            state.calls[-1].obstacle = _CUT_OFF
    elif event.interrupted:
        state.stop, state.answer = "interrupted", ""
    else:
        state.answer += event.text
        state.stop = event.stop if state.answer.strip() else "empty"
        state.strikes = 0 if state.stop == "end" else state.strikes + 1


def on_proposal(state: State, event: e.Proposed) -> None:
    state.workflow = event.workflow
    for place in event.dropped:
        state.steps.pop(place, None)
    state.steps.update((place, Step(call, event.time)) for place, call in event.calls.items())
    _propose(state, list(event.calls.values()), event.seq)
    for progress, place in zip(state.calls, event.calls, strict=True):
        progress.index = place
    state.stop, state.answer = None if event.answer is None else "end", event.answer or ""


def _propose(state: State, calls: list[Call], seq: int) -> None:
    state.calls = [CallState(call, seq, index) for index, call in enumerate(calls)]
    stack = state.direction.stack
    state.direction = Direction(stack, state.direction.installed, next=len(stack) - 1)


def _note_acceptance(state: State, event: e.AssistantMessage) -> None:
    state.failure, state.failures, state.set_aside, state.just_compacted = None, 0, [], False
    live = state.history
    live.accepted = event.seq - 1
    weight = live.fixed + live.weight
    # A count far below the weight comes from a server that cuts the prompt or counts nothing.
    if weight and event.usage.input * 12 > weight:
        live.counted, live.counted_weight = event.usage.input, weight


def on_request(state: State, event: e.ApprovalRequested) -> None:
    state.approvals[event.seq] = event
    if not event.relay and (progress := state.progress(event.call)):
        progress.request, progress.decision = event, None


def on_decision(state: State, event: e.ApprovalDecided) -> None:
    state.grants.extend(rule for rule in event.rules if rule not in state.grants)
    request = state.approvals.pop(event.request, None)
    if request is None or request.relay:
        return
    if progress := state.progress(request.call):
        progress.decision = event
    else:
        state.direction.decisions[request.digest] = event


def on_withdrawal(state: State, event: e.ApprovalWithdrawn) -> None:
    state.approvals.pop(event.request, None)


def on_start(state: State, event: e.ToolStarted) -> None:
    if progress := state.progress(event.call):
        progress.started, progress.running, progress.suspended = event, True, None


def on_suspension(state: State, event: e.ToolSuspended) -> None:
    if progress := state.progress(event.call):
        progress.running, progress.suspended = False, event


def on_recovery(state: State, event: e.Recovered) -> None:
    state.crashed = False
    for mention in event.repeated:
        if progress := state.progress(mention.call):
            progress.running = False


def on_result(state: State, event: e.ToolResult) -> None:
    _learn(state, event.facts)
    if (progress := state.progress(event.call)) is None:
        tell(state, f"A {event.name} call ended as {event.status}:\n{event.text}", event.seq)
        return
    if not event.malformed:
        state.strikes = 0
    elif progress.index == 0:
        state.strikes += 1
    if step := state.steps.get(progress.index):
        step.result = event
    result = Result(event.call, event.name, event.status, event.text, event.images, event.seq)
    _close(state, progress, result)


def _close(state: State, progress: CallState, result: Result) -> None:
    progress.result, progress.running = result, False
    if state.approvals:
        state.approvals = {n: r for n, r in state.approvals.items() if r.call != result.call}
    if not (state.open_calls or state.workflow):
        results = tuple(p.result for p in state.calls if p.result)
        # Numbered right after the reply, so that it stays ahead of the messages held back.
        state.history.append(Results(results, progress.proposed + 1))
        release(state)


def on_settlement(state: State, event: e.Settled) -> None:
    tell(state, event.text, event.seq)
    for step in state.steps.values():
        if step.call.id == event.call and step.result:
            status: ResultStatus = "ok" if event.happened else "cancelled"
            step.result = replace(step.result, status=status, text=event.note, output=None)


def on_job_end(state: State, event: e.JobEnded) -> None:
    tell(state, event.text, event.seq)
    if (job := state.jobs.get(event.job)) is None:
        return
    job.end = replace(event, text="")
    if job.origin.agent and event.text and state.stop == "end":
        state.stop, state.answer = None, ""  # the model has not heard its subagent's answer


def on_change(state: State, event: e.FilesChanged) -> None:
    if event.ours and event.by != "rewind":
        for change in event.changes:
            if any(v and v.kind != "folder" for v in (change.before, change.after)):
                _touch(state, f"{state.workspace}/{change.path}")
    if event.changes and event.by == "job" and state.running:
        # What the Directors approved of is no longer what is there.
        state.direction.next = len(state.direction.stack) - 1


def _touch(state: State, path: str) -> None:
    state.changed.pop(path, None)
    state.changed[path] = None


def on_facts(state: State, event: e.Learned) -> None:
    _learn(state, event.facts)


def _learn(state: State, learned: tuple[facts.Fact, ...]) -> None:
    for fact in learned:
        match fact:
            case facts.Seen():
                state.seen[fact.path] = fact.digest
            case facts.Shown():
                state.shown[fact.path] = fact
            case facts.Changed():
                _touch(state, fact.path)
                state.seen.pop(fact.path, None)
                if fact.after:
                    state.seen[fact.path] = fact.after
            case facts.Moved():
                state.cwd = fact.cwd
            case facts.Planned():
                state.todos = fact.items
            case facts.Backgrounded():
                state.jobs[fact.job] = Job(fact, state.head or 0)
            case facts.Stored():
                values = state.stored.get(fact.scope, {}) | fact.values
                state.stored[fact.scope] = {k: values[k] for k in values if k not in fact.removed}
