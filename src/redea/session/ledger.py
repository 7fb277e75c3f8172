"""The ledger: what a session has spent and done, which no rewind takes back.

The state follows one branch of the log. The ledger follows every event, in `seq` order.
"""

from msgspec import Struct, field

from redea.session import events as e
from redea.session.changes import Change
from redea.session.messages import Usage


class Spent(Struct):
    """What a session has used. Budgets, status lines and statistics all read this."""

    steps: int = 0  # with its subagents'
    cost: float = 0.0  # with its subagents', as far as prices are known
    subagent_steps: int = 0
    subagent_cost: float = 0.0
    unpriced: bool = False  # the price of some request is unknown
    seconds: float = 0.0  # of running time
    usage: Usage = Usage()  # of its own requests

    @property
    def cache_hit_rate(self) -> float:
        return self.usage.cache_read / self.usage.input if self.usage.input else 0.0

    def add_request(self, usage: Usage, cost: float | None) -> None:
        self.usage += usage
        self.cost += cost or 0.0
        self.unpriced |= cost is None


class Ledger(Struct):
    seq: int = 0
    time: float = 0.0
    running: bool = False
    spent: Spent = field(default_factory=Spent)
    finished: int = 0  # calls
    started: dict[str, e.ToolStarted] = field(default_factory=dict)  # with no result yet
    unknown: dict[int, e.ToolStarted] = field(default_factory=dict)  # by `seq`
    children: dict[str, tuple[int, float]] = field(default_factory=dict)  # steps and cost
    relayed: set[e.Relay] = field(default_factory=set)
    merged: dict[str, list[str]] = field(default_factory=dict)  # by child, the paths left out
    jumps: list[tuple[int, int]] = field(default_factory=list)  # each rewind, and its target
    task: e.Submitted | None = None
    placement: int = 0  # the `seq` of the latest `placed` event
    placed: list[float] = field(default_factory=list)  # the time of each since a run last ended

    # The files as they are, whichever branch the conversation is on.
    manifest: str | None = None
    amendments: dict[str, Change] = field(default_factory=dict)
    changes: int = 0  # how many events have changed files
    plan: e.FilesPlanned | None = None  # a rewind or merge that is not finished

    def path(self, end: int) -> list[range]:
        """The ranges of `seq` that make up the branch from the first event to `end`."""
        parts = []
        for seq, target in reversed(self.jumps):
            if seq <= end:
                parts.append(range(seq, end + 1))
                end = target
        return [range(1, end + 1), *reversed(parts)]

    def elapsed(self, now: float) -> float:
        """Running time up to `now`, during a run."""
        return self.spent.seconds + max(now - self.time, 0.0)


def enter(ledger: Ledger, event: e.Event) -> None:
    """Apply one event to the ledger, in place."""
    ledger.seq = event.seq
    if isinstance(event, e.Damaged):
        return
    if ledger.running and not follows_idleness(event):
        ledger.spent.seconds = ledger.elapsed(event.time)
    if isinstance(event, e.RunStarted | e.RunEnded | e.Rewound | e.Forked):
        ledger.running = isinstance(event, e.RunStarted)
    ledger.time = event.time
    match event:
        case e.AssistantMessage(interrupted=False):
            ledger.spent.steps += 1
            ledger.spent.add_request(event.usage, event.cost)
        case e.Compaction() | e.SideRequest() if event.usage.input or event.cost:
            ledger.spent.add_request(event.usage, event.cost)
        case e.ToolStarted():
            ledger.started[event.call] = event
        case e.ToolResult():
            started = ledger.started.pop(event.call, None)
            if started and event.status == "unknown":
                ledger.unknown[started.seq] = started
            elif started:
                ledger.finished += 1
        case e.Settled():
            ledger.unknown.pop(event.started, None)
        case e.ChildSpent():
            _enter_child(ledger, event)
        case e.ApprovalRequested(relay=e.Relay() as relay):
            ledger.relayed.add(relay)
        case e.Rewound(conversation=True):
            ledger.jumps.append((event.seq, event.to))
        case e.Submitted():
            ledger.task = event
        case e.Placed():
            ledger.placement = event.seq
            ledger.placed.append(event.time)
            ledger.manifest, ledger.amendments = None, {}
        case e.RunEnded():
            ledger.placed = []
        case e.Forked():  # what was spent stays on the source's account
            ledger.spent, ledger.plan = Spent(), None
        case e.Baseline() | e.FilesPlanned() | e.FilesChanged():
            _enter_files(ledger, event)


def _enter_child(ledger: Ledger, event: e.ChildSpent) -> None:
    steps, cost = ledger.children.get(event.child, (0, 0.0))
    ledger.children[event.child] = event.steps, event.cost
    spent, steps, cost = ledger.spent, event.steps - steps, event.cost - cost
    spent.steps += steps
    spent.subagent_steps += steps
    spent.cost += cost
    spent.subagent_cost += cost


def _enter_files(ledger: Ledger, event: e.Baseline | e.FilesPlanned | e.FilesChanged) -> None:
    if isinstance(event, e.Baseline):
        ledger.manifest, ledger.amendments = event.manifest, {}
    elif isinstance(event, e.FilesPlanned):
        ledger.plan = event
    else:
        ledger.amendments.update((change.path, change) for change in event.changes)
        ledger.changes += bool(event.changes) and event.by != "adopted"
        if event.by == "merge" and ledger.plan:
            left_out = set(ledger.plan.changes) - set(event.changes)
            ledger.merged[ledger.plan.source] = sorted(change.path for change in left_out)
        if event.by in ("rewind", "merge"):
            ledger.plan = None


def follows_idleness(event: e.Event) -> bool:
    """Whether the time before this event was spent waiting for a person, or with no process."""
    if isinstance(event, e.Compaction):
        return bool(event.actor)
    return isinstance(
        event,
        e.SessionStarted
        | e.Placed
        | e.RunStarted
        | e.ApprovalDecided
        | e.Settled
        | e.CompactionUndone
        | e.Erased
        | e.Rewound
        | e.Forked
        | e.Alert,
    )
