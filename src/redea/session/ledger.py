"""The ledger: what a session has spent and done, which no rewind takes back.

The state follows one branch of the log. The ledger follows every event, in `seq` order.
"""

from msgspec import Struct, field

from redea.session import events as e
from redea.session.changes import Change
from redea.session.messages import Usage
from redea.session.state import State

UNMADE = "It could not be written, or was changed during the merge. Merge again."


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


class Received(Struct, frozen=True):
    """The latest merge of another session's work into this one's files."""

    merge: int  # as in its `files_planned`
    conflicts: dict[str, str]  # what happened, by path
    left: dict[str, str]  # why a change was not made, by path


class Ledger(Struct):
    seq: int = 0
    time: float = 0.0
    running: bool = False
    awaits_person: bool = False  # as the state said after the latest event; the clock stands still
    spent: Spent = field(default_factory=Spent)
    finished_calls: int = 0
    messages: dict[str, int] = field(default_factory=dict)  # each one's `seq`, by its command's id
    name: str = ""  # as a person gave it
    source: str = ""  # the session that this is a fork of
    started: dict[str, e.ToolStarted] = field(default_factory=dict)  # with no result yet
    unknown: dict[int, e.ToolStarted] = field(default_factory=dict)  # by `seq`
    children: dict[str, tuple[int, float]] = field(default_factory=dict)  # steps and cost
    relayed: set[e.Relay] = field(default_factory=set)  # subagents' requests that were shown here
    stopped: dict[str, e.SubagentStopped] = field(default_factory=dict)  # by session
    acted: set[str] = field(default_factory=set)  # children with calls beyond the sandbox
    revoked: set[str] = field(default_factory=set)  # rules, until an approval allows them again
    merged: dict[str, Received] = field(default_factory=dict)  # by source
    rewinds: list[tuple[int, int]] = field(default_factory=list)  # each one's `seq` and target
    # Each `seq` from which the files had another attempt's work, and its name, or "" for none.
    picks: list[tuple[int, str]] = field(default_factory=list)
    placement: int = 0  # the `seq` of the latest `placed` event
    setup: e.SetupEnded | None = None  # the latest in the present files
    has_been_set_up: bool = False  # in any files

    # Of a task of the fleet.
    task: e.Submitted | None = None
    placement_times: list[float] = field(default_factory=list)  # since a worker last let go
    outage_since: float | None = None  # when it was first put off, if it has had no reply since
    handed_back: list[e.HandedBack] = field(default_factory=list)  # since it last got any further
    commits: e.CommitsSaved | None = None
    pushed: e.Pushed | None = None
    branch_commit: str = ""  # the latest that its branch has, or may have after a crash
    owes_push: bool = False
    check: e.Checked | None = None  # the latest, unless the user has spoken since
    size: e.Size | None = None
    # By key, when each of its batch's limits last changed here, and to what.
    batch_limits: dict[str, tuple[float, float]] = field(default_factory=dict)

    # The files as they are, whichever branch the conversation is on.
    manifest: str | None = None  # the digest of the latest baseline's list of files
    amendments: dict[str, Change] = field(default_factory=dict)  # the changes since, by path
    file_change_count: int = 0  # of events that changed files
    unfinished_changes: e.FilesPlanned | None = None  # of a rewind or merge
    git: tuple[str, str] | None = None  # the `root` and `state` of the latest `git_changed`

    # Of a session that works in a copy.
    copied_at: int = 0  # the `seq` of the fork that made the copy
    last_merge: e.Merged | None = None  # into the real folder
    branches: dict[str, e.Merged] = field(default_factory=dict)  # the latest merge to each
    unfinished_merge: e.MergeStarted | None = None

    @property
    def merged_upto(self) -> int:
        """The event after which a copy's changes are not in the real folder."""
        return max(self.copied_at, self.last_merge.upto if self.last_merge else 0)

    def picked(self, seq: int | None = None) -> str:
        """The attempt of the latest round whose work is in the files, now or after an event."""
        return next((name for at, name in reversed(self.picks) if at <= (seq or self.seq)), "")

    def unrevoked(self, grants: list[str]) -> list[str]:
        return [rule for rule in grants if rule not in self.revoked]

    def path(self, end: int) -> list[range]:
        """The ranges of `seq` that make up the branch from the first event to `end`."""
        parts = []
        for seq, target in reversed(self.rewinds):
            if seq <= end:
                parts.append(range(seq, end + 1))
                end = target
        return [range(1, end + 1), *reversed(parts)]

    def elapsed(self, now: float) -> float:
        """Running time up to `now`, during a run."""
        return self.spent.seconds + (0.0 if self.awaits_person else max(now - self.time, 0.0))


def apply_to_ledger(ledger: Ledger, event: e.Event, state: State) -> None:
    """Apply one event to the ledger, in place. `state` already includes the event."""
    ledger.seq = event.seq
    if isinstance(event, e.Damaged):
        return
    if ledger.running and not follows_idleness(event):
        ledger.spent.seconds = ledger.elapsed(event.time)
    if isinstance(event, e.RunStarted | e.RunEnded | e.Rewound | e.Forked):
        ledger.running = isinstance(event, e.RunStarted)
    ledger.time, ledger.awaits_person = event.time, state.awaits_person
    if ledger.task:
        _apply_to_task(ledger, ledger.task, event)
    if paid := paid_request(event):
        ledger.spent.add_request(*paid)
    match event:
        case e.UserMessage() if event.id:
            ledger.messages[event.id] = event.seq
        case e.AssistantMessage(interrupted=False, given=False):
            ledger.spent.steps += 1
        case e.Proposed():
            ledger.spent.steps += len(event.calls)
        case e.ToolStarted():
            ledger.started[event.call] = event
        case e.ToolResult():
            started = ledger.started.pop(event.call, None)
            if started and event.status == "unknown":
                ledger.unknown[started.seq] = started
            elif started:
                ledger.finished_calls += 1
        case e.Settled():
            ledger.unknown.pop(event.started, None)
        case e.ChildSpent():
            _add_child_spending(ledger, event)
        case e.ApprovalRequested(relay=e.Relay() as relay):
            ledger.relayed.add(relay)
        case e.SubagentStopped():
            ledger.stopped[event.child] = event
        case e.Controlled(what="resume" | "merge"):
            ledger.stopped.pop(event.child, None)
            # Its requests were withdrawn when it was stopped, and must be shown again.
            ledger.relayed = {one for one in ledger.relayed if one.session != event.child}
        case e.ChildActed():
            ledger.acted.add(event.child)
        case e.Revoked():
            ledger.revoked.update(event.rules)
        case e.ApprovalDecided():
            ledger.revoked.difference_update(event.rules)
        case e.Rewound():
            if event.conversation:
                ledger.rewinds.append((event.seq, event.to))
            if event.files and ledger.picks:
                ledger.picks.append((event.seq, ledger.picked(event.to)))
        case e.AttemptsStarted():
            ledger.picks.append((event.seq, ""))
        case e.AttemptChosen():
            ledger.picks.append((event.seq, event.attempt))
        case e.Submitted():
            ledger.task = event
        case e.Placed():
            ledger.placement = event.seq
            ledger.manifest, ledger.amendments, ledger.git = None, {}, None
            ledger.setup = ledger.setup if event.has_files else None
        case e.SetupEnded():
            ledger.setup = event
            ledger.has_been_set_up |= event.passed
        case e.Forked():
            _apply_fork(ledger, event)
        case e.Renamed():
            ledger.name = event.name
        case e.MergeStarted():
            ledger.unfinished_merge = event
        case e.Merged() if event.branch:
            ledger.unfinished_merge, ledger.branches[event.branch] = None, event
        case e.Merged():
            ledger.unfinished_merge, ledger.last_merge = None, event
        case e.GitChanged():
            ledger.git = event.root, event.state
        case e.Baseline() | e.FilesPlanned() | e.FilesChanged():
            _apply_file_event(ledger, event)


def paid_request(event: e.Event) -> tuple[Usage, float | None] | None:
    """The usage and cost of the request that this event reports, if one was paid for."""
    if not isinstance(event, e.AssistantMessage | e.RequestFailed | e.Compaction | e.SideRequest):
        return None
    is_reply = isinstance(event, e.AssistantMessage) and not (event.interrupted or event.given)
    return (event.usage, event.cost) if is_reply or event.usage != Usage() or event.cost else None


def _apply_to_task(ledger: Ledger, task: e.Submitted, event: e.Event) -> None:
    match event:
        case e.Placed():
            ledger.placement_times.append(event.time)
        case e.HandedBack():
            ledger.placement_times = []
            ledger.handed_back.append(event)
        case e.RunStarted():
            ledger.owes_push = bool(task.branch)
        case e.AssistantMessage() | e.Proposed() | e.ChildSpent():
            ledger.owes_push, ledger.outage_since, ledger.handed_back = bool(task.branch), None, []
        case e.UserMessage() | e.Checked():
            ledger.check = event if isinstance(event, e.Checked) else None
        case e.Configured():
            for key, value in event.requested_settings.items():
                earlier = ledger.batch_limits.get(key)
                if key.startswith("batch.") and value and not (earlier and earlier[1] == value):
                    ledger.batch_limits[key] = event.time, value
        case e.CommitsSaved():
            ledger.commits = event
        case e.PushStarted():
            ledger.branch_commit = event.commit
        case e.Pushed():
            ledger.pushed, ledger.branch_commit, ledger.owes_push = event, event.commit, False
        case e.RunEnded():
            ledger.placement_times, ledger.size = [], event.size or ledger.size
            if event.cause == "outage":
                ledger.outage_since = ledger.outage_since or event.time
            elif event.outcome != "waiting":
                ledger.outage_since, ledger.handed_back = None, []
            if event.outcome == "failed":  # a commit that was refused may be rewritten
                ledger.branch_commit = ledger.pushed.commit if ledger.pushed else ""


def _apply_fork(ledger: Ledger, event: e.Forked) -> None:
    if event.imported:
        # An archive may come from anyone, and a negative sum would enlarge the budgets.
        spent = ledger.spent
        spent.steps, spent.cost = max(spent.steps, 0), max(spent.cost, 0.0)
    else:  # what was spent stays on the source's account
        ledger.spent, ledger.name = Spent(), ""
    ledger.source = "" if event.imported else event.source
    ledger.unfinished_changes = ledger.unfinished_merge = ledger.last_merge = None
    ledger.copied_at, ledger.branches, ledger.setup, ledger.stopped = 0, {}, None, {}
    if event.copy_of or event.is_attempt or event.parent_session:  # recording starts afresh
        ledger.copied_at, ledger.manifest, ledger.amendments, ledger.git = event.seq, None, {}, None


def _add_child_spending(ledger: Ledger, event: e.ChildSpent) -> None:
    steps, cost = ledger.children.get(event.child, (0, 0.0))
    ledger.children[event.child] = event.steps, event.cost
    spent, steps, cost = ledger.spent, event.steps - steps, event.cost - cost
    spent.steps += steps
    spent.subagent_steps += steps
    spent.cost += cost
    spent.subagent_cost += cost


def _apply_file_event(ledger: Ledger, event: e.Baseline | e.FilesPlanned | e.FilesChanged) -> None:
    if isinstance(event, e.Baseline):
        ledger.manifest, ledger.amendments = event.manifest, {}
    elif isinstance(event, e.FilesPlanned):
        ledger.unfinished_changes = event
    else:
        if any(event.bulk):
            ledger.manifest, ledger.amendments = event.bulk[-1], {}
        ledger.amendments.update((change.path, change) for change in event.changes)
        counts = any(event.by == "rewind" or not change.ignored for change in event.changes)
        ledger.file_change_count += counts and event.by != "adopted"
        if event.by == "merge" and (plan := ledger.unfinished_changes):
            unmade = sorted(change.path for change in set(plan.changes) - set(event.changes))
            conflicts = {path: why for path, why in plan.conflicts.items() if path not in unmade}
            left = plan.left | dict.fromkeys(unmade, UNMADE)
            ledger.merged[plan.source] = Received(plan.merge, conflicts, left)
        if event.by in ("rewind", "merge"):
            ledger.unfinished_changes = None


def follows_idleness(event: e.Event) -> bool:
    """Whether the time before this event was spent waiting for a person, or with no process."""
    if isinstance(event, e.Compaction):
        return bool(event.actor)
    return isinstance(
        event,
        e.SessionStarted
        | e.Placed
        | e.HandedBack
        | e.RunStarted
        | e.ApprovalDecided
        | e.Settled
        | e.CompactionUndone
        | e.Erased
        | e.Rewound
        | e.Renamed
        | e.Forked,
    )
