"""What `decide` can ask the driver to do."""

from msgspec import Struct

from redea.session.events import Event, Outcome
from redea.session.state import CallState


class Record(Struct, frozen=True):
    event: Event


class Ask(Struct, frozen=True):
    """Get the next reply: from the model, or from the workflow that stands in for it."""


class Execute(Struct, frozen=True):
    """Carry these calls out, all at once."""

    calls: list[CallState]


class Recover(Struct, frozen=True):
    """Settle what started and has no result."""


class Shrink(Struct, frozen=True):
    """Compact the conversation."""


class Switch(Struct, frozen=True):
    model: str


class Sleep(Struct, frozen=True):
    until: float


class Wait(Struct, frozen=True):
    """Nothing can go on until a person answers, a subagent ends or this time comes."""

    until: float | None = None


class Direct(Struct, frozen=True):
    """Ask the Director at this place in the stack whether the model may stop."""

    index: int


class End(Struct, frozen=True):
    outcome: Outcome
    text: str
    wake_at: float | None = None


Effect = Record | Ask | Execute | Recover | Shrink | Switch | Sleep | Wait | Direct | End
