"""A session's limits: its budgets for steps, cost and time, and its context window."""

from redea.session.effects import End
from redea.session.history import BYTES_PER_TOKEN
from redea.session.ledger import Ledger
from redea.session.settings import DEADLINE, MAX_COST, MAX_STEPS, WINDOW
from redea.session.state import State
from redea.settings.declare import Settings
from redea.text import count

_LISTED_FILES = 20


def time_left(ledger: Ledger, settings: Settings, now: float) -> float | None:
    deadline = settings[DEADLINE]
    return None if deadline is None else deadline - ledger.elapsed(now)


def out_of_time(state: State, ledger: Ledger, settings: Settings, now: float) -> End | None:
    if (left := time_left(ledger, settings, now)) is None or left > 0:
        return None
    return _limit(state, ledger, f"{settings[DEADLINE]:g} seconds", "--deadline")


def exhausted(state: State, ledger: Ledger, settings: Settings, now: float) -> End | None:
    """How the run ends if any budget is used up, or else None."""
    if (steps := settings[MAX_STEPS]) is not None and ledger.spent.steps >= steps:
        return _limit(state, ledger, count(steps, "step"), "--max-steps")
    if (cost := settings[MAX_COST]) is not None and ledger.spent.cost >= cost:
        return _limit(state, ledger, f"${cost:g} (${ledger.spent.cost:.4f} spent)", "--max-cost")
    return out_of_time(state, ledger, settings, now)


def _limit(state: State, ledger: Ledger, limit: str, flag: str) -> End:
    finished = [f"{count(ledger.spent.steps, 'step')} and {count(ledger.finished_calls, 'call')}"]
    finished += [todo.text for todo in state.todos if todo.status == "done"]
    paths = [
        path.removeprefix(f"{state.workspace}/") for path in list(state.changed)[-_LISTED_FILES:]
    ]
    finished += [f"changed {', '.join(paths)}"] if paths else []
    remaining = [todo.text for todo in state.todos if todo.status != "done"]
    remaining += [
        f"a {call_state.call.name} call that has not run" for call_state in state.open_calls
    ]
    remaining += [f"unknown outcome of {call.summary}" for call in ledger.unknown.values()]
    advice = f" Resume with a larger {flag} to go on."
    return End(
        "limit",
        f"The session reached its limit of {limit}.{advice}\n"
        f"Finished: {'; '.join(finished)}.\n"
        f"Open: {'; '.join([*remaining, 'the final answer'])}.",
        advice=advice,
    )


DEFAULT_WINDOW = 128_000
COMPACT_AT = 0.75  # of the window


def window(state: State, settings: Settings) -> int:
    """The context window in tokens, lowered to what the provider has shown that it accepts."""
    known = state.epoch.profile.get("window") if state.epoch else None
    stated: int = settings[WINDOW] or known or DEFAULT_WINDOW
    return min(stated, state.learned_window or stated)


def output_budget(tokens: int) -> int:
    """The bytes of one tool's output that reach the model, in a window of this many tokens."""
    return min(max(tokens // 16, 1500), 8000) * BYTES_PER_TOKEN
