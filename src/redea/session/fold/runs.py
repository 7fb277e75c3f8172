"""Events that begin, end, move or damage a session's runs."""

from redea.session import events as e
from redea.session.fold.conversation import rewrite, tell
from redea.session.state import State

_SIZES_THE_WINDOW = ("context.window", "model.base_url")


def on_session(state: State, event: e.SessionStarted) -> None:
    state.nonce, state.parent_session = event.nonce, event.parent_session
    state.workspace = state.cwd = event.workspace


def on_settings(state: State, event: e.Configured) -> None:
    if any(state.settings.get(key) != event.values.get(key) for key in _SIZES_THE_WINDOW):
        state.learned_window = None
    state.settings, state.wishes = event.values, event.wishes


def on_extensions(state: State, event: e.ExtensionsLoaded) -> None:
    state.extensions = event.digests


def on_alert(state: State, event: e.Alert) -> None:
    state.alerted.add(event.topic)


def on_run(state: State, event: e.RunStarted) -> None:
    if state.running and not state.crashed:
        state.crashed, state.crashed_at = True, event.crashed_at
    state.running, state.ended = True, None
    _move(state, event.workspace)
    _drop_connection_requests(state)


def on_end(state: State, event: e.RunEnded) -> None:
    _rest(state)
    state.ended = event


def on_rewind(state: State, event: e.Rewound) -> None:
    _move(state, event.workspace)
    if event.conversation:
        _rest(state)
        state.crashed, state.ended = False, None
        state.approvals.clear()  # their calls are closed next, and a Director will ask again
        state.direction.decisions.clear()
    state.shown.clear()
    tell(state, event.text, event.seq)


def on_fork(state: State, event: e.Forked) -> None:
    _rest(state)
    _move(state, event.workspace)
    state.crashed, state.ended, state.parent_session = False, None, ""
    state.nonce = event.nonce or state.nonce
    state.approvals.clear()
    state.direction.decisions.clear()
    tell(state, event.text, event.seq)


def _rest(state: State) -> None:
    state.running = False
    _drop_connection_requests(state)
    # Whoever resumes a run that ended asks for a fresh try. A crash gives none.
    if state.futile:  # nothing fitted the window that was learnt, so that may have been wrong
        state.learned_window = None
    state.failure, state.failures, state.strikes, state.futile = None, 0, 0, 0
    state.set_aside, state.just_compacted = [], False
    state.direction.failure, state.direction.rulings = None, 0
    if state.stop == "refusal":
        state.stop = "interrupted"


def _move(state: State, workspace: str) -> None:
    if workspace == state.workspace:
        return
    old = f"{state.workspace}/"

    def moved(path: str) -> str:
        return workspace + path[len(old) - 1 :] if f"{path}/".startswith(old) else path

    state.workspace, state.cwd = workspace, moved(state.cwd)
    state.seen = {moved(path): digest for path, digest in state.seen.items()}
    state.changed = dict.fromkeys(map(moved, state.changed))
    state.shown.clear()


def _drop_connection_requests(state: State) -> None:
    state.approvals = {n: r for n, r in state.approvals.items() if r.name != "network"}


def on_damage(state: State, event: e.Damaged) -> None:
    # The lost record may have started any open call, so none of them may be taken as not run.
    for progress in state.open_calls:
        if progress.started is None:
            call = progress.call
            presumed = e.ToolStarted(call.id, call.name, call.name, "opaque", "", seq=event.seq)
            progress.started, progress.running = presumed, True
    if event.was == "configured":  # the lost settings may have been stricter than the defaults
        state.settings = {**state.settings, "mode": "ask"}
    if event.was in ("user_message", "assistant_message", "missing"):
        lost = "A message may have been lost here. Check what was done before you go on."
        tell(state, lost, event.seq)
        state.stop = None
    rewrite(state, state.history.messages)
