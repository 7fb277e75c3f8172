"""What the engine asks of a session's extension files."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from redea.directors.contract import Turn
from redea.session.events import Frame, Hook, Ruling
from redea.session.facts import Fact
from redea.session.messages import Call
from redea.tools.contract import Context, Outcome, Tool


class Offer(Struct):
    """What the files provide."""

    digests: Mapping[str, str]  # of each file as it was loaded, by path
    tools: Sequence[Tool]
    directors: Sequence[Frame]  # to put on the stack, outermost first
    classes: frozenset[str]  # the names of the Director classes that `consult` knows
    commands: Mapping[str, str]  # each slash command's description
    warnings: Sequence[str] = ()  # for the user


class Extensions(Protocol):
    async def load(self) -> Offer:
        """Raises UsageError for a file that cannot be loaded, or a bad value of its settings."""

    async def before_call(self, ctx: Context, call: Call) -> tuple[str | None, tuple[Fact, ...]]:
        """A reason to refuse the call, if a hook has one or fails, and changes to `ctx.state`."""

    async def after_call(self, ctx: Context, call: Call, outcome: Outcome) -> Outcome:
        """The outcome as the hooks leave it. A hook that fails only adds an alert."""

    async def consult(self, frame: Frame, hook: Hook, turn: Turn) -> Ruling:
        """Raises RedeaError if it fails. Whatever `turn` raises here passes through unchanged."""

    async def command(self, ctx: Context, name: str, argument: str) -> Outcome:
        """Run a slash command. Its text is a prompt for the model, and its alerts are shown."""

    async def close(self) -> None: ...
