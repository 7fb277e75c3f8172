"""A round of parallel attempts, side by side."""

from collections.abc import Sequence

from msgspec import Struct

from redea.session.events import AttemptEnded, Size
from redea.session.ledger import Ledger
from redea.session.state import State
from redea.text import count, dollars, one_line, table


class AttemptRow(Struct, frozen=True):
    id: str  # of its session
    model: str
    result: str  # "running", "waiting", "stopped", or as `result_of` says
    steps: int
    cost: float
    change: str = ""  # its size, once it has ended
    text: str = ""  # its answer, or why there is none
    merged: bool = False


def attempt_rows(state: State, ledger: Ledger) -> tuple[AttemptRow, ...]:
    """The attempts of the latest round, in the order of their numbers."""
    if not (attempts := state.attempts):
        return ()
    asking, rows = {request.call for request in state.approvals.values()}, []
    for name, model in ((one.session, one.model) for one in attempts.started.attempts):
        steps, cost = ledger.children.get(name, (0, 0.0))
        is_running = state.running and attempts.is_open and name in attempts.unfinished
        result = "waiting" if name in asking else "running" if is_running else "stopped"
        change = text = ""
        if (end := attempts.ended.get(name)) and result == "stopped":
            result, change, text = result_of(end), size_of(end), one_line(end.text, 400)
        rows.append(
            AttemptRow(name, model, result, steps, cost, change, text, name == ledger.picked())
        )
    return tuple(rows)


def result_of(end: AttemptEnded) -> str:
    if end.outcome != "done":
        return {"limit": "reached a limit"}.get(end.outcome, end.outcome)
    return "passed, but edited the check" if end.changed_checks else "passed"


def size_of(end: AttemptEnded | Size) -> str:
    return f"{count(end.files, 'file')} +{end.added} -{end.removed}" if end.files else "no change"


def attempts_table(rows: Sequence[AttemptRow]) -> str:
    cells = [
        [r.id, r.model, r.result + ", merged" * r.merged, r.change, str(r.steps), dollars(r.cost)]
        for r in rows
    ]
    return table([["ATTEMPT", "MODEL", "RESULT", "CHANGE", "STEPS", "COST"], *cells])
