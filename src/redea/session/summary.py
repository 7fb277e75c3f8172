"""Folds a log into the few facts that a list of sessions needs."""

from msgspec import Struct
from msgspec.structs import replace

from redea.session import events as e

VERSION = 3  # raise it if the same log would give another summary; stored ones are then rebuilt
# Besides these kinds, only the first and the latest event count.
KINDS = (
    *("submitted", "user_message", "proposed"),
    *("run_started", "run_ended", "rewound", "forked", "renamed"),
)
_OPENING_LENGTH = 500


class Summary(Struct):
    """One session, as of the event `seq`."""

    id: str
    owner: str | None = None  # the live process that has it; this is not from the log
    seq: int = 0
    started: float = 0.0
    updated: float = 0.0
    workspace: str = ""
    prompt: str = ""  # the first of the present branch, or of the latest that had one
    # From each `seq` on, how the branch's first prompt begins. It is empty if there is none.
    openings: list[tuple[int, str]] = []
    name: str = ""  # as a person gave it
    source: str = ""  # the session that this is a fork of
    workflow: str = ""
    parent: str = ""  # of a subagent
    repo: str = ""  # of a task of the fleet
    batch: str = ""
    is_isolated: bool = False  # it works in a copy of `workspace`
    run: e.RunStarted | e.RunEnded | None = None  # the latest
    since_run: e.Rewound | e.Forked | None = None  # the latest, if it came after `run`

    @property
    def title(self) -> str:
        return self.prompt or (self.workflow and f"{self.workflow}()")

    def opening(self, seq: int) -> str:
        """How the first prompt begins, on the branch that ends at this event."""
        return next((text for since, text in reversed(self.openings) if since <= seq), "")

    def apply(self, event: e.Event) -> None:
        self.seq, self.updated = event.seq, max(self.updated, event.time)
        match event:
            case e.SessionStarted():
                self.started, self.parent = event.time, event.parent_session
                self._move(event)
            case e.Submitted():
                self.repo, self.batch = event.repo, event.batch
            case e.UserMessage() if not self.opening(event.seq):
                self._open_with(event.text)
            case e.Renamed():
                self.name = event.name
            case e.Proposed():
                self.workflow = self.workflow or event.workflow
            case e.RunStarted():
                self.run, self.since_run = event, None
                self.workspace = self.workspace if self.is_isolated else event.workspace
            case e.RunEnded():
                self.run, self.since_run = replace(event, text=""), None
            case e.Rewound(only=()) | e.Forked():
                self.since_run = replace(event, text="")
                self._move(event)
        if isinstance(event, e.Forked) and not event.imported:
            self.name, self.source = "", event.source
        is_branch = isinstance(event, e.Rewound) and event.conversation
        if is_branch and (opening := self.opening(event.parent or 0)) != self.opening(event.seq):
            self._open_with(opening)

    def _open_with(self, prompt: str) -> None:
        self.prompt = prompt or self.prompt
        self.openings.append((self.seq, prompt[:_OPENING_LENGTH]))

    def _move(self, event: e.SessionStarted | e.Rewound | e.Forked) -> None:
        self.workspace, self.is_isolated = event.copy_of or event.workspace, bool(event.copy_of)
