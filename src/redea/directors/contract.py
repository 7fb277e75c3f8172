"""The public interface of Directors. It imports nothing of redea, so `import redea` is quick."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from msgspec import Struct


class Pass(Struct, frozen=True):
    """No objection. This Director stays on the stack, and the next one out is asked.

    `answer`, if given, replaces the model's answer.
    """

    answer: str | None = None


class Continue(Struct, frozen=True):
    """The model must continue, and is told this message."""

    message: str


class Yield(Struct, frozen=True):
    """The run ends now, without asking the others. This Director stays."""


class Push(Struct, frozen=True):
    """Another Director goes on top of the stack and takes its turn."""

    director: "Director"


class Done(Struct, frozen=True):
    """This Director leaves the stack, and the next one out is asked.

    With `message`, the model continues instead, and is told it.
    """

    message: str | None = None


class Fail(Struct, frozen=True):
    """The run ends as failed."""

    reason: str


Verdict = Pass | Continue | Yield | Push | Done | Fail


class Tell(Struct, frozen=True):
    """What a Director adds to the next request."""

    message: str = ""
    tool: str | None = None  # the reply must call this, where the model can be made to
    schema: Mapping[str, Any] | None = None  # the reply must be JSON that fits this schema


class FinishedCall(Struct, frozen=True):
    """A call and its result."""

    name: str
    arguments: str
    status: str
    text: str


class CheckResult(Struct, frozen=True):
    """What `Turn.run` returns."""

    passed: bool
    output: str


class ApprovalAnswer(Struct, frozen=True):
    """What `Turn.approve` returns."""

    approved: bool
    actor: str
    reason: str


class Turn(Protocol):
    """The session as a Director sees it."""

    @property
    def prompt(self) -> str:
        """The user's latest message."""

    @property
    def answer(self) -> str:
        """What the model said when it wanted to stop.

        If a hook reads this and then returns `Continue`, the next answer replaces it entirely.
        """

    @property
    def steps(self) -> int:
        """How many replies the model has made so far."""

    @property
    def todos(self) -> Sequence[tuple[str, str]]:
        """The text and status of each to-do."""

    @property
    def jobs(self) -> Sequence[str]:
        """The command of each job that is running."""

    @property
    def changes(self) -> int:
        """A number that rises whenever a file of the workspace is seen to change."""

    def recent(self) -> Iterator[Sequence[FinishedCall]]:
        """Yield the calls of each reply since the user's last message, newest reply first.

        It stops at what has been compacted.
        """

    async def run(self, command: str) -> CheckResult:
        """Run a check in the sandbox, from the workspace's root. A crash may repeat it."""

    async def ask(self, question: str) -> str:
        """Ask the model in a separate request, which sees the end of the transcript."""

    async def approve(self, summary: str, text: str) -> ApprovalAnswer:
        """Ask a person to approve exactly this text.

        The run waits until they answer, and then the hook is called again from its start.
        """


class Director:
    """Behaviour that spans turns.

    An instance's attributes are its state. They must be JSON, and are kept in the log, so they
    resume, rewind and fork. Either hook may be sync or async.
    """

    read_only: ClassVar[bool] = False  # nothing may be changed while this is on the stack

    def before_request(self, turn: Turn) -> Any:
        """Return None, a message, a `Tell` or a `Fail`."""
        return None

    def on_stop(self, turn: Turn) -> Any:
        """Return a verdict."""
        return Pass()
