"""Folds a log into the few facts that a list of sessions needs."""

from msgspec import Struct
from msgspec.structs import replace

from redea.session import events as e

VERSION = 2  # raise it if the same log would give another summary; stored ones are then rebuilt
# Besides these kinds, only the first and the latest event count.
KINDS = (
    *("submitted", "user_message", "proposed"),
    *("run_started", "run_ended", "rewound", "forked"),
)


class Summary(Struct):
    """One session, as of the event `seq`."""

    id: str
    owner: str | None = None  # the live process that has it; this is not from the log
    seq: int = 0
    started: float = 0.0
    updated: float = 0.0
    workspace: str = ""
    prompt: str = ""  # the first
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

    def apply(self, event: e.Event) -> None:
        self.seq, self.updated = event.seq, max(self.updated, event.time)
        match event:
            case e.SessionStarted():
                self.started, self.parent = event.time, event.parent_session
                self._move(event)
            case e.Submitted():
                self.repo, self.batch = event.repo, event.batch
            case e.UserMessage():
                self.prompt = self.prompt or event.text
            case e.Proposed():
                self.workflow = self.workflow or event.workflow
            case e.RunStarted():
                self.run, self.since_run = event, None
                self.workspace = self.workspace if self.is_isolated else event.workspace
            case e.RunEnded():
                self.run, self.since_run = replace(event, text=""), None
            case e.Rewound() | e.Forked():
                self.since_run = replace(event, text="")
                self._move(event)

    def _move(self, event: e.SessionStarted | e.Rewound | e.Forked) -> None:
        self.workspace, self.is_isolated = event.copy_of or event.workspace, bool(event.copy_of)
