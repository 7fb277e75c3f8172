"""Where a session stands, as a client's status line and prompts need it."""

from msgspec import Struct

from redea.session.events import ApprovalRequested
from redea.session.facts import Todo
from redea.session.ledger import Ledger
from redea.session.messages import Json
from redea.session.state import State

# Clients offer planning as a mode, beside the three of the setting.
MODES = {
    "auto": "Work freely inside the sandbox",
    "ask": "Ask before each edit and command",
    "plan": "Change nothing until a plan is approved",
    "read-only": "Change nothing",
}


class JobRow(Struct, frozen=True):
    number: int
    command: str
    ending: str  # empty while it runs


class Status(Struct, frozen=True):
    workspace: str
    model: str
    mode: str  # as chosen; plan mode is read-only whatever this says
    planning: bool
    sandbox: str
    window: int
    busy: bool = False  # a run, or a person's own command, is under way
    running: bool = False
    waiting: bool = False  # the run has ended for want of an answer, which would resume it
    afar: bool = False  # a server or the fleet runs it, and saves no rule for good
    watching: bool = False  # whoever looks can change nothing
    seq: int = 0  # zero until the session has begun
    tokens: int = 0
    cost: float = 0.0
    goal: str = ""
    todos: tuple[Todo, ...] = ()
    jobs: tuple[JobRow, ...] = ()
    approvals: tuple[ApprovalRequested, ...] = ()
    unknown: dict[int, str] = {}  # calls whose outcome nobody knows, by the `seq` of their start

    @property
    def named_mode(self) -> str:
        return "plan" if self.planning else self.mode


def progress(state: State, ledger: Ledger) -> dict[str, object]:
    """The fields of a `Status` that come from the log alone."""
    jobs = state.jobs.items()
    goals = (frame.state.get("goal", "") for frame in state.direction.stack if frame.name == "Goal")
    return {
        "seq": ledger.seq,
        "running": state.running,
        "waiting": state.outcome == "waiting",
        "planning": state.direction.read_only,
        "tokens": state.history.tokens(),
        "cost": ledger.spent.cost,
        "goal": next(goals, ""),
        "todos": state.todos,
        "jobs": tuple(JobRow(n, j.origin.command, j.end.ending if j.end else "") for n, j in jobs),
        "approvals": tuple(state.approvals.values()),
        "unknown": {seq: started.summary for seq, started in ledger.unknown.items()},
    }


def changes_for(mode: str) -> list[Json]:
    """The settings that put a session in one of `MODES`, to be sent one after another."""
    if mode == "plan":  # a plan that was approved stays finished for as long as the setting is on
        return [{"plan": False}, {"plan": True}]
    return [{"plan": False, "mode": mode}]
