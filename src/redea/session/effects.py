"""What `decide` can ask the driver to do. These are not a tool's `EffectClass`."""

from typing import get_args

from msgspec import Struct

from redea.errors import Fault
from redea.session.events import Cause, Event, Outcome
from redea.session.state import CallState


class Record(Struct, frozen=True):
    """Append this event to the log."""

    event: Event


class RequestReply(Struct, frozen=True):
    """Get the next reply: from the model, or from the workflow that stands in for it."""


class StartAttempts(Struct, frozen=True):
    """Begin a round of attempts at the reply that is owed."""


class RunAttempts(Struct, frozen=True):
    """Run these attempts, all at once, until each has ended or has to wait."""

    attempts: list[str]


class MergeAttempt(Struct, frozen=True):
    attempt: str


class Execute(Struct, frozen=True):
    """Run these calls, all at once."""

    calls: list[CallState]


class Recover(Struct, frozen=True):
    """Find out what became of the calls that started and have no result."""


class CompactHistory(Struct, frozen=True):
    """Compact the conversation."""


class SwitchModel(Struct, frozen=True):
    """Use this model for the rest of the run."""

    model: str


class Sleep(Struct, frozen=True):
    """Wait until a failed request may be tried again."""

    until: float


class Wait(Struct, frozen=True):
    """Nothing can go on until a person answers, a subagent ends or this time comes."""

    until: float | None = None


class AwaitCommand(Struct, frozen=True):
    """Wait for this job's command, which the end of the run would cut short."""

    job: int


class ConsultDirector(Struct, frozen=True):
    """Ask the Director at this place in the stack whether the model may stop."""

    index: int


class Push(Struct, frozen=True):
    """Bring a task's work to its branch."""


class End(Struct, frozen=True):
    """End the run."""

    outcome: Outcome
    text: str
    wake_at: float | None = None
    shutdown: bool = False
    cause: Cause | None = None
    advice: str = ""  # the part of `text` that only helps on a command line

    @property
    def is_environment_fault(self) -> bool:
        return self.cause in get_args(Fault)


INTERRUPTED = End("interrupted", "The run was interrupted.")
PAUSED_FOR_SETTINGS = End("limit", "It goes on under its parent's new settings.", cause="settings")
SHUT_DOWN = End("interrupted", "The run was told to stop.", shutdown=True)

Effect = (
    Record
    | RequestReply
    | StartAttempts
    | RunAttempts
    | MergeAttempt
    | Execute
    | Recover
    | CompactHistory
    | SwitchModel
    | Sleep
    | Wait
    | AwaitCommand
    | ConsultDirector
    | Push
    | End
)
