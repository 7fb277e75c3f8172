"""The second fold: what has been spent and done, which no later event can take back."""

from msgspec import Struct, field

from redea.session import events as e
from redea.session.files import Change


class Ledger(Struct):
    seq: int = 0
    time: float = 0.0
    running: bool = False
    steps: int = 0
    cost: float = 0.0
    seconds: float = 0.0
    finished: int = 0
    started: dict[str, e.ToolStarted] = field(default_factory=dict)  # with no result yet
    unknown: dict[int, e.ToolStarted] = field(default_factory=dict)  # by `seq`
    children: dict[str, tuple[int, float]] = field(default_factory=dict)  # steps and cost
    relayed: set[e.Relay] = field(default_factory=set)
    merged: dict[str, list[str]] = field(default_factory=dict)  # by child, the paths left out
    jumps: list[tuple[int, int]] = field(default_factory=list)  # each rewind, and its target
    task: e.Submitted | None = None
    placement: int = 0  # the `seq` of the latest
    placed: list[float] = field(default_factory=list)  # when, since a run last ended

    # The files as they are, whichever branch the conversation is on.
    manifest: str | None = None
    amendments: dict[str, Change] = field(default_factory=dict)
    changes: int = 0
    plan: e.FilesPlanned | None = None

    def path(self, end: int) -> list[range]:
        """The events from the root of the tree to this one."""
        parts = []
        for seq, target in reversed(self.jumps):
            if seq <= end:
                parts.append(range(seq, end + 1))
                end = target
        return [range(1, end + 1), *reversed(parts)]

    def elapsed(self, now: float) -> float:
        """Running time up to `now`, during a run."""
        return self.seconds + max(now - self.time, 0.0)


def enter(ledger: Ledger, event: e.Event) -> None:
    ledger.seq = event.seq
    if isinstance(event, e.Damaged):
        return
    if ledger.running and not follows_idleness(event):
        ledger.seconds = ledger.elapsed(event.time)
    if isinstance(event, e.RunStarted | e.RunEnded | e.Rewound | e.Forked):
        ledger.running = isinstance(event, e.RunStarted)
    ledger.time = event.time
    match event:
        case e.AssistantMessage():
            ledger.steps += not event.interrupted
            ledger.cost += event.cost or 0.0
        case e.Compaction() | e.SideRequest():
            ledger.cost += event.cost or 0.0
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
            steps, cost = ledger.children.get(event.child, (0, 0.0))
            ledger.children[event.child] = event.steps, event.cost
            ledger.steps += event.steps - steps
            ledger.cost += event.cost - cost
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
            ledger.steps, ledger.cost, ledger.seconds, ledger.plan = 0, 0.0, 0.0, None
        case e.Baseline() | e.FilesPlanned() | e.FilesChanged():
            _enter_files(ledger, event)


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
    """The time before these was spent waiting for a person, or with no process at all."""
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
