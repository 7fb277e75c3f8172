"""The fold: how each event changes the state.

The fold never fails, and reads nothing but its arguments. It tolerates an event whose predecessors
are missing, so one damaged record does not make the rest of a session unreadable.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from msgspec import json
from msgspec.structs import replace

from redea.session import changes, history
from redea.session import events as e
from redea.session.answer import Report, final_answer
from redea.session.cache import Cache
from redea.session.messages import (
    Assistant,
    Call,
    Message,
    Result,
    Results,
    ResultStatus,
    Text,
    User,
)
from redea.session.state import (
    Attempts,
    CallState,
    DirectorState,
    Job,
    Replaced,
    State,
    WorkflowStep,
)
from redea.session.upgrades import explicit_grant

# Snapshots of another version are discarded. Raise it with any change to the state or the ledger.
VERSION = 28

_Handler = TypeVar("_Handler", bound=Callable[[State, Any], None])
_HANDLERS: dict[type, Callable[[State, Any], None]] = {}


def evolve(state: State, event: e.Event) -> None:
    """Apply one event to the state, in place."""
    state.head = event.seq
    if handler := _HANDLERS.get(type(event)):
        handler(state, event)


def _handles(handler: _Handler) -> _Handler:
    """Register a function for the type of event that its annotation names."""
    _HANDLERS[handler.__annotations__["event"]] = handler
    return handler


# Sessions and runs


_WINDOW_SETTINGS = ("context.window", "model.base_url")


@_handles
def on_session_started(state: State, event: e.SessionStarted) -> None:
    state.nonce, state.parent_session = event.nonce, event.parent_session
    state.workspace = state.cwd = event.workspace
    state.copy_of = event.copy_of


@_handles
def on_settings(state: State, event: e.Configured) -> None:
    if any(state.settings.get(key) != event.values.get(key) for key in _WINDOW_SETTINGS):
        state.learned_window = None
    keys = (key for key in (*state.settings, *event.values) if key.startswith("model."))
    if any(state.settings.get(key) != event.values.get(key) for key in keys):
        state.dropped, state.failure = {}, None  # another value or server may be accepted
    state.settings, state.requested_settings = event.values, event.requested_settings


@_handles
def on_extensions(state: State, event: e.ExtensionsLoaded) -> None:
    state.extensions = event.digests


@_handles
def on_alert(state: State, event: e.Alert) -> None:
    state.alerted.add(event.topic)


@_handles
def on_run_started(state: State, event: e.RunStarted) -> None:
    if state.running and not state.crashed:
        state.crashed, state.crashed_at = True, event.crashed_at
    state.running, state.ended, state.supervised = True, None, event.supervised
    _move_workspace(state, event.workspace)
    _drop_connection_requests(state)


@_handles
def on_run_ended(state: State, event: e.RunEnded) -> None:
    _stop_running(state)
    state.ended = event
    if (attempts := state.attempts) and attempts.is_open and event.outcome == "failed":
        # A resume goes on with those that failed, as it would with one session.
        attempts.retried = set(attempts.ended) - {end.attempt for end in attempts.ranked()}


@_handles
def on_rewind(state: State, event: e.Rewound) -> None:
    _move_workspace(state, event.workspace)
    state.supervised, state.copy_of = False, event.copy_of
    if event.conversation:
        if state.attempts and state.attempts.is_open:  # their own logs do not go back
            state.attempts.is_current = False
        _stop_running(state)
        state.crashed, state.ended = False, None
        state.approvals.clear()  # their calls are closed next, and a Director will ask again
        state.directors.decisions.clear()
        state.held_answers.clear()
    state.shown.clear()
    state.unseen.update(f"{state.workspace}/{path}" for path in event.unseen)
    _tell_model(state, event.text, event.seq)


@_handles
def on_fork(state: State, event: e.Forked) -> None:
    _stop_running(state)
    _move_workspace(state, event.workspace)
    state.crashed, state.ended, state.attempts = False, None, None
    state.copy_of, state.is_attempt = event.copy_of, event.is_attempt
    state.parent_session = event.source if event.is_attempt else event.parent_session
    state.nonce, state.supervised = event.nonce or state.nonce, False
    state.approvals.clear()
    state.directors.decisions.clear()
    state.held_answers.clear()
    _tell_model(state, event.text, event.seq)


def _stop_running(state: State) -> None:
    state.running = False
    _drop_connection_requests(state)
    # A resume starts with fresh retry counters. A crash does not come through here, and keeps them.
    if state.futile_compactions:  # nothing fitted the learnt window, so that may have been wrong
        state.learned_window = None
    state.failure, state.failures, state.bad_replies, state.futile_compactions = None, 0, 0, 0
    state.set_aside, state.just_compacted, state.safety_stop = [], False, ""
    for job in state.jobs.values():  # one that outlives its run holds up no other
        job.awaited = False
    state.directors.failure, state.directors.rulings = None, 0
    if state.stop_reason == "refusal":  # a resume asks again, and does not fail on the old refusal
        state.stop_reason, state.answer = "resumed", ""


def _move_workspace(state: State, workspace: str) -> None:
    """Rewrite the paths in the state when the session goes on in another folder."""
    if workspace == state.workspace:
        return
    old = f"{state.workspace}/"

    def moved(path: str) -> str:
        return workspace + path[len(old) - 1 :] if f"{path}/".startswith(old) else path

    state.workspace, state.cwd = workspace, moved(state.cwd)
    state.variables = {
        name: value and ":".join(map(moved, value.split(":")))
        for name, value in state.variables.items()
    }
    state.seen = {moved(path): digest for path, digest in state.seen.items()}
    state.revised = {moved(path): digest for path, digest in state.revised.items()}
    state.changed = dict.fromkeys(map(moved, state.changed))
    state.unseen = set(map(moved, state.unseen))
    state.secret_sources = dict.fromkeys(map(moved, state.secret_sources))
    state.shown.clear()


def _drop_connection_requests(state: State) -> None:
    state.approvals = {n: r for n, r in state.approvals.items() if not r.is_for_running_command}


@_handles
def on_damage(state: State, event: e.Damaged) -> None:
    # The lost record may have started any open call, so none of them may be taken as not run.
    for call_state in state.open_calls:
        if call_state.started is None:
            call = call_state.call
            presumed = e.ToolStarted(call.id, call.name, call.name, "opaque", "", seq=event.seq)
            call_state.started, call_state.running = presumed, True
    if event.was == "configured":  # the lost settings may have been stricter than the defaults
        state.settings = {**state.settings, "mode": "ask"}
    if event.was in ("user_message", "assistant_message", "missing"):
        lost = "A message may have been lost here. Check what was done before you go on."
        _tell_model(state, lost, event.seq)
        state.stop_reason = None
    _rewrite(state, state.history.messages)


# Messages


def _add_message(state: State, message: User) -> None:
    """Add a message, or defer it while calls are open or the user has not yet spoken."""
    if state.workflow:
        return
    state.deferred.append(message)
    if not state.open_calls and (state.history.messages or not message.by_harness):
        _add_deferred(state)


def _add_deferred(state: State) -> None:
    live = state.history
    # An empty history must begin with the user. `seq` must never fall, since compaction cuts by it.
    for message in sorted(state.deferred, key=lambda m: m.by_harness and not live.messages):
        newest = live.messages[-1].seq if live.messages else 0
        live.append(replace(message, seq=max(message.seq, newest)))
    state.deferred = []


def _tell_model(state: State, text: str, seq: int) -> None:
    if text:
        _add_message(state, history.from_harness(text, seq))


def _rewrite(state: State, messages: list[Message]) -> None:
    """Replace the history. Even with the same messages this drops reasoning and provider data."""
    state.history.rewrite(messages)
    state.cache = replace(state.cache, requests=0)
    state.shown.clear()


@_handles
def on_user_message(state: State, event: e.UserMessage) -> None:
    _add_message(state, User(event.text, event.images, event.seq))
    state.prompt, state.stop_reason, state.answer, state.bad_replies = event.text, None, "", 0
    state.report = None
    state.unchecked += [event] * event.needs_check
    if state.attempts:
        _drop_requests_of(state, state.attempts)
        state.attempts.is_current = False
    state.directors.before_request_done, state.directors.failure = False, None
    # New words supersede what a Director asked about the last answer.
    state.approvals = {n: r for n, r in state.approvals.items() if not r.is_from_director}


@_handles
def on_message_checked(state: State, event: e.MessageChecked) -> None:
    state.unchecked = [one for one in state.unchecked if one.seq != event.message]
    if event.refusal:
        note = "[A message of the user's was refused, and is left out.]"
        messages = [
            User(note, (), one.seq)
            if isinstance(one, User) and one.seq == event.message and not one.by_harness
            else one
            for one in state.history.messages
        ]
        _rewrite(state, messages)
        state.prompt, state.directors.failure = note, event.refusal


@_handles
def on_hook(state: State, event: e.HookRan) -> None:
    state.hook_runs[event.key] = event


@_handles
def on_call_rewritten(state: State, event: e.CallRewritten) -> None:
    if call_state := state.open_call(event.call):
        call_state.call = replace(call_state.call, arguments=event.arguments, translation=None)


@_handles
def on_run_stopped(state: State, event: e.RunStopped) -> None:
    state.directors.failure = event.text
    for call_state in state.open_calls:
        if not call_state.started:
            call_state.reason_not_to_run = f"Not run. {event.text}"


@_handles
def on_notice(state: State, event: e.Notice) -> None:
    _tell_model(state, event.text, event.seq)
    if event.topic:
        state.notices[event.topic] = event
    for number in state.jobs.keys() & event.jobs:
        state.jobs[number].reminded = True
    if event.jobs:
        _send_on(state, keep_answer=True)
    elif event.wakes:
        state.stop_reason = None


def _send_on(state: State, *, keep_answer: bool) -> None:
    """The model has answered, and must reply again."""
    if state.stop_reason == "end":
        state.report = Report(state.answer) if keep_answer else None
    state.stop_reason, state.answer = None, ""


def _outdate_report(state: State) -> None:
    if state.report:
        state.report.outdated = True


@_handles
def on_epoch(state: State, event: e.Epoch) -> None:
    if state.epoch and event.reason == "mode" and event.has_same_prompt(state.epoch):
        state.epoch = event
        return
    if state.epoch is None or state.epoch.model != event.model:
        state.learned_window, state.history.counted, state.cache = None, 0, Cache()
    state.epoch, state.failure, state.failures = event, None, 0
    state.notices.pop("instructions", None)
    state.history.fixed = history.size(event.system) + len(json.encode(event.tools))
    _rewrite(state, state.history.messages)


@_handles
def on_failure(state: State, event: e.RequestFailed) -> None:
    state.failure = event
    state.failures += event.failure == "transient"
    if event.failure == "overflow":
        rejected = state.history.tokens()
        # The limit that the error names, or else a guess; never more than what was just rejected.
        state.learned_window = max(min(event.window or rejected * 9 // 10, rejected), 1)
        state.just_compacted = False


@_handles
def on_parameter_dropped(state: State, event: e.ParameterDropped) -> None:
    state.dropped.setdefault(event.model, []).append(event.name)


@_handles
def on_safety_stop(state: State, event: e.SafetyStop) -> None:
    state.safety_stop = event.text if state.running else ""


@_handles
def on_set_aside(state: State, event: e.SetAside) -> None:
    messages = state.history.messages
    if event.what == "images":
        messages = [history.without_images(m) if m.seq <= event.target else m for m in messages]
    elif event.what == "message":
        messages = [history.emptied(m) if m.seq == event.target else m for m in messages]
    state.set_aside.append(event.target if event.what == "message" else event.what)
    state.failure = None
    _rewrite(state, messages)


@_handles
def on_compaction(state: State, event: e.Compaction) -> None:
    messages = state.history.messages
    state.before_compaction = Replaced(list(messages), state.memory)
    state.compactions.append(event.seq)
    state.memory = event.memory or state.memory
    _rewrite(state, history.compacted(messages, event))
    state.failure, state.just_compacted = None, True
    state.futile_compactions = 0 if event.enough else state.futile_compactions + 1


@_handles
def on_undo(state: State, event: e.CompactionUndone) -> None:
    if (replaced := state.before_compaction) is None:
        return
    newest = replaced.messages[-1].seq if replaced.messages else 0
    since = [message for message in state.history.messages if message.seq > newest]
    state.before_compaction, state.memory, state.just_compacted = None, replaced.memory, False
    state.cache = replace(state.cache, restored=True)
    del state.compactions[-1:]
    _rewrite(state, history.joined(replaced.messages, since, f"_{event.seq}"))


@_handles
def on_cache_lifetime(state: State, event: e.CacheLifetime) -> None:
    state.cache = replace(state.cache, is_long=event.is_long)


@_handles
def on_erasure(state: State, event: e.Erased) -> None:
    _rewrite(state, state.history.messages)


# Replies and their calls


_MAX_BYTES_PER_TOKEN = 12
_CUT_OFF = (
    "Not run: your reply reached the output limit before this call was complete. "
    "Send it again, in smaller pieces if it is long."
)
_LOST = "The record of this call is damaged, so whether it took effect is unknown."


@_handles
def on_reply(state: State, event: e.AssistantMessage) -> None:
    if event.given:
        if not state.history.messages:  # providers want the user to speak first
            state.history.append(history.from_harness("The conversation begins.", event.seq))
        state.history.append(Assistant(event.blocks, event.seq))
        return
    for call_state in state.open_calls:  # only after damage
        _close_call(
            state, call_state, Result(call_state.call.id, call_state.call.name, "unknown", _LOST)
        )
    _add_deferred(state)
    _note_acceptance(state, event)
    state.hook_runs.clear()
    blocks = (Text(f"{event.text}\n[interrupted]"),) if event.interrupted else event.blocks
    calls = [block for block in blocks if isinstance(block, Call)]
    _propose(state, [call.understood for call in calls], event.seq)
    if calls or event.text.strip():
        state.history.append(Assistant(blocks, event.seq))

    if event.stop == "refusal":
        state.stop_reason, state.answer = "refusal", event.text
        for call_state in state.calls:
            call_state.reason_not_to_run = (
                "Not run: the provider refused the reply that held this call."
            )
    elif calls:
        state.stop_reason, state.answer = None, ""
        if event.stop == "length" and blocks[-1] is calls[-1]:
            state.calls[-1].reason_not_to_run = _CUT_OFF
    elif event.interrupted:
        state.stop_reason, state.answer = "interrupted", ""
    else:
        state.answer += event.text  # a reply that was cut off is continued by the next
        unanswered: Literal["thought", "empty"] = "thought" if event.stop == "length" else "empty"
        state.stop_reason = event.stop if state.answer.strip() else unanswered
        state.bad_replies = 0 if state.stop_reason == "end" else state.bad_replies + 1
        if state.stop_reason == "end":
            state.answer = final_answer(state.report, state.answer)


@_handles
def on_proposal(state: State, event: e.Proposed) -> None:
    state.workflow, state.exact_answer = event.workflow, event.exact
    if event.arguments is not None:
        state.workflow_arguments = event.arguments
    for place in event.dropped:
        state.workflow_steps.pop(place, None)
    state.workflow_steps.update(
        (place, WorkflowStep(call, event.time)) for place, call in event.calls.items()
    )
    _propose(state, list(event.calls.values()), event.seq)
    for call_state, place in zip(state.calls, event.calls, strict=True):
        call_state.index = place
    state.stop_reason, state.answer = None if event.answer is None else "end", event.answer or ""


def _propose(state: State, calls: list[Call], seq: int) -> None:
    state.calls = [CallState(call, seq, index) for index, call in enumerate(calls)]
    stack = state.directors.stack
    state.directors = DirectorState(stack, state.directors.installed, next=len(stack) - 1)


def _note_acceptance(state: State, event: e.AssistantMessage) -> None:
    """The provider accepted the last request, and its token count calibrates our estimate."""
    state.failure, state.failures, state.set_aside, state.just_compacted = None, 0, [], False
    live = state.history
    live.accepted = event.seq - 1
    if state.epoch and not event.interrupted:
        state.served_by[state.epoch.model] = event.model
    weight = live.fixed + live.weight
    # A count far below the weight comes from a server that cuts the prompt or counts nothing.
    if weight and event.usage.input * _MAX_BYTES_PER_TOKEN > weight:
        live.counted, live.counted_weight = event.usage.input, weight
    if state.epoch:
        began = event.time - event.seconds
        state.cache = state.cache.after_request(state.epoch.profile, began, live.tokens())


@_handles
def on_approval_requested(state: State, event: e.ApprovalRequested) -> None:
    state.approvals[event.seq] = event
    if not event.relay and (call_state := state.open_call(event.call)):
        call_state.request, call_state.decision = event, None


@_handles
def on_approval_decided(state: State, event: e.ApprovalDecided) -> None:
    request = state.approvals.pop(event.request, None)
    rules = (explicit_grant(rule, request.name) if request else rule for rule in event.rules)
    state.grants.extend(rule for rule in rules if rule not in state.grants)
    if request is None or request.relay:
        return
    if request.held:
        state.held_answers[request.seq] = request, event
    elif call_state := state.open_call(request.call):
        call_state.decision = event
    else:
        state.directors.decisions[request.digest] = event


@_handles
def on_held_settled(state: State, event: e.HeldSettled) -> None:
    state.held_answers.pop(event.request, None)
    _tell_model(state, event.text, event.seq)
    if event.needs_reply and state.stop_reason == "end" and state.prompt and not state.workflow:
        _send_on(state, keep_answer=True)


@_handles
def on_withdrawal(state: State, event: e.ApprovalWithdrawn) -> None:
    state.approvals.pop(event.request, None)


@_handles
def on_tool_started(state: State, event: e.ToolStarted) -> None:
    if call_state := state.open_call(event.call):
        call_state.started, call_state.running, call_state.suspended = event, True, None


@_handles
def on_suspension(state: State, event: e.ToolSuspended) -> None:
    if call_state := state.open_call(event.call):
        call_state.running, call_state.suspended = False, event


@_handles
def on_recovery(state: State, event: e.Recovered) -> None:
    state.crashed = False
    for mention in event.repeated:
        if call_state := state.open_call(mention.call):
            call_state.running = False


@_handles
def on_result(state: State, event: e.ToolResult) -> None:
    _apply_facts(state, event.facts)
    if (call_state := state.open_call(event.call)) is None:
        _tell_model(state, f"A {event.name} call ended as {event.status}:\n{event.text}", event.seq)
        return
    if not event.malformed:
        state.bad_replies = 0
    elif call_state.index == 0:  # a reply counts once, however many of its calls are malformed
        state.bad_replies += 1
    if step := state.workflow_steps.get(call_state.index):
        step.result = event
    result = Result(event.call, event.name, event.status, event.text, event.images, event.seq)
    _close_call(state, call_state, _with_files(replace(result, blocked=event.blocked), event.facts))


def _with_files(result: Result, facts: tuple[changes.Fact, ...]) -> Result:
    """Note what a result shows of files, so that a cut can keep the latest view of each."""
    of_files = [x for x in facts if isinstance(x, changes.Seen | changes.Shown | changes.Changed)]
    pages = [(x.first, x.last) for x in of_files if isinstance(x, changes.Shown)]
    files = tuple(dict.fromkeys(fact.path for fact in of_files))
    return replace(result, files=files, lines=pages[0] if pages else None)


def _close_call(state: State, call_state: CallState, result: Result) -> None:
    call_state.result, call_state.running = result, False
    if state.approvals:
        state.approvals = {n: r for n, r in state.approvals.items() if r.call != result.call}
    if not (state.open_calls or state.workflow):
        results = tuple(p.result for p in state.calls if p.result)
        # Numbered right after the reply, so that it stays ahead of the deferred messages.
        state.history.append(Results(results, call_state.proposed + 1))
        _add_deferred(state)


@_handles
def on_settlement(state: State, event: e.Settled) -> None:
    _tell_model(state, event.text, event.seq)
    for step in state.workflow_steps.values():
        if step.call.id == event.call and step.result:
            status: ResultStatus = "ok" if event.happened else "cancelled"
            step.result = replace(
                step.result, status=status, text=event.note, output=None, exact=event.exact
            )


@_handles
def on_job_end(state: State, event: e.JobEnded) -> None:
    _tell_model(state, event.text, event.seq)
    if (job := state.jobs.get(event.job)) is None:
        return
    job.end = replace(event, text="")  # the history has the text, so snapshots need not
    is_news = (job.origin.agent or job.awaited) and event.text and not state.workflow
    if is_news and state.stop_reason == "end":  # the model answered without knowing the result
        _send_on(state, keep_answer=True)
        if job.origin.agent:  # it knew that the subagent's answer would follow
            _outdate_report(state)


@_handles
def on_control(state: State, event: e.Controlled) -> None:
    if event.what == "background" and (job := state.jobs.get(event.job)):
        job.awaited = False
    elif event.what == "steer":
        state.steered.add(event.child)


@_handles
def on_files_changed(state: State, event: e.FilesChanged) -> None:
    if event.ours and event.by != "rewind":
        for change in event.unignored:
            if change.is_of_a_file:
                _note_changed(state, f"{state.workspace}/{change.path}")
    is_own = event.by == "call" and event.authorship != "uncertain"
    for change in event.changes:
        path = f"{state.workspace}/{change.path}"
        known = (state.seen.get(path), state.revised.get(path))
        if change.after is None or change.after.digest == state.seen.get(path):
            state.unseen.discard(path)
        elif event.by in ("outside", "job") and change.after.kind == "file":
            state.unseen.add(path)
        elif is_own and change.before and change.before.digest in known:
            state.revised[path] = change.after.digest
    if event.unignored and event.by == "job" and state.running:
        # What the Directors approved of is no longer what is there.
        state.directors.next = len(state.directors.stack) - 1


def _note_changed(state: State, path: str) -> None:
    state.changed.pop(path, None)
    state.changed[path] = None
    _outdate_report(state)


@_handles
def on_facts(state: State, event: e.Learned) -> None:
    _apply_facts(state, event.facts)


def _apply_facts(state: State, learned: tuple[changes.Fact, ...]) -> None:
    for fact in learned:
        match fact:
            case changes.Seen():
                state.seen[fact.path] = fact.digest
                state.revised.pop(fact.path, None)
                state.unseen.discard(fact.path)
            case changes.Shown():
                state.shown[fact.path] = fact
            case changes.Changed():
                _note_changed(state, fact.path)
                state.seen.pop(fact.path, None)
                state.revised.pop(fact.path, None)
                if fact.after:
                    state.seen[fact.path] = fact.after
            case changes.Moved():
                state.cwd = fact.cwd
            case changes.Exported():
                state.variables = fact.variables
            case changes.Delegated():
                state.delegations.append(fact)
            case changes.Planned():
                state.todos = fact.items
            case changes.Backgrounded():
                state.jobs[fact.job] = Job(fact, state.head or 0, awaited=fact.foreground)
            case changes.Labelled():
                state.labels[fact.label] = fact.fingerprint
            case changes.Displaced():
                state.displaced.add(fact.fingerprint)
            case changes.SecretsIn():
                state.secret_sources |= dict.fromkeys(fact.paths)
            case changes.Stored():
                values = state.stored.get(fact.scope, {}) | fact.values
                state.stored[fact.scope] = {k: values[k] for k in values if k not in fact.removed}


# Attempts


@_handles
def on_attempts_started(state: State, event: e.AttemptsStarted) -> None:
    state.attempts = Attempts(event)


@_handles
def on_attempt_ended(state: State, event: e.AttemptEnded) -> None:
    if state.attempts and event.attempt in state.attempts.started.sessions:
        state.attempts.ended[event.attempt] = event
        state.attempts.retried.discard(event.attempt)


@_handles
def on_attempt_chosen(state: State, event: e.AttemptChosen) -> None:
    if (attempts := state.attempts) is None:
        return
    if attempts.is_open:  # its answer stands for the reply that the model owed
        end = attempts.ended.get(event.attempt)
        answer = end.text if end and end.outcome == "done" else "The work is merged."
        state.history.append(Assistant((Text(answer),), event.seq))
        _propose(state, [], event.seq)
        state.stop_reason, state.answer = "end", answer
    attempts.chosen = event.attempt
    _drop_requests_of(state, attempts)
    _tell_model(state, event.text, event.seq)


def _drop_requests_of(state: State, attempts: Attempts) -> None:
    names = attempts.started.sessions
    state.approvals = {n: r for n, r in state.approvals.items() if r.call not in names}


# Directors


@_handles
def on_stack(state: State, event: e.Stacked) -> None:
    directors = state.directors
    directors.stack, directors.installed = list(event.frames), event.installed
    directors.next = len(event.frames) - 1 if state.history.messages else -1


@_handles
def on_ruling(state: State, event: e.Directed) -> None:
    directors, ruling, index = state.directors, event.ruling, event.index
    if index >= len(directors.stack) or directors.stack[index].name != event.name:
        return  # only after damage
    directors.stack[index] = replace(directors.stack[index], state=ruling.state)
    directors.rulings += 1
    check_failed, directors.check_failed = directors.check_failed, False
    if ruling.verdict == "fail":
        directors.failure = ruling.text or f"{event.name} failed the run."
        return
    if ruling.text:
        message = history.from_harness(ruling.text, event.seq)
        check_failed = check_failed and ruling.verdict == "continue"
        _add_message(state, replace(message, check_failed=check_failed))
    if event.hook == "before_request":
        directors.before_request_done = True
        directors.forced_reply = ruling if ruling.tool or ruling.schema else directors.forced_reply
        return
    directors.next = -1 if ruling.verdict == "yield" else index - 1
    if ruling.verdict == "done":
        del directors.stack[index]
    if ruling.pushed:
        directors.stack.append(ruling.pushed)
        directors.next = len(directors.stack) - 1
    if ruling.answer is not None:
        state.answer = ruling.answer
    if ruling.text:
        _send_on(state, keep_answer=ruling.keeps_answer)


@_handles
def on_check(state: State, event: e.Checked) -> None:
    state.directors.check_failed = not event.passed
    if event.passed:
        state.directors.passed.append(event.command)
