"""The built-in Directors, and the settings that put them on the stack."""

import itertools
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from redea.directors.contract import Continue, Director, Done, Fail, Pass, Tell, Turn, Verdict
from redea.directors.loops import LoopGuard
from redea.inference.answers import (
    answer_json,
    check_schema,
    compile_schema,
    schema_mismatch,
    unwrapped,
)
from redea.settings.declare import Setting, Settings, always, lower

VERIFY: Setting[str | None] = Setting(
    "verify.command",
    str,
    None,
    "The run is done only when this command passes in the sandbox.",
    flag="--verify",
    metavar="COMMAND",
    inherited=False,
)
ATTEMPTS: Setting[int] = Setting(
    "verify.attempts",
    Annotated[int, Meta(ge=1)],
    5,
    "How often the model may fail the command, or the judge of a goal, before the run fails.",
    guard=lower,
)
GOAL: Setting[str | None] = Setting(
    "goal",
    str,
    None,
    "The run is done only when a separate request to the model judges this to hold.",
    flag="--goal",
    metavar="TEXT",
    inherited=False,
)
PLAN: Setting[bool] = Setting(
    "plan",
    bool,
    False,
    "Change nothing until a person has approved the model's plan.",
    flag="--plan",
    inherited=False,
)
FORCE: Setting[str | None] = Setting(
    "tools.force", str, None, "The tool that the model must call first.", inherited=False
)
REMINDERS: Setting[bool] = Setting(
    "guards.todos",
    bool,
    True,
    "Remind the model once if it wants to stop with to-dos open.",
    guard=always,
)
LOOP_GUARD: Setting[bool] = Setting(
    "guards.loops",
    bool,
    True,
    "Nudge, and then stop, a run that repeats the same calls and gets no further.",
)

_MAX_TRIES = 4
# The Directors that leave the stack when they are done, by class name, each with its setting.
ONE_SHOT_SETTINGS: dict[str, Setting[Any]] = {"Plan": PLAN, "Goal": GOAL, "Force": FORCE}


def _check_schema(schema: dict[str, Any] | None) -> None:
    check_schema(unwrapped(schema or {}))


SCHEMA: Setting[dict[str, Any] | None] = Setting(
    "answer.schema",
    dict[str, Any],
    None,
    "The answer is JSON that fits this JSON Schema. The flag takes a file that holds one.",
    flag="--schema",
    metavar="FILE",
    check=_check_schema,
    inherited=False,
)


def from_settings(settings: Settings) -> tuple[list[Director], list[Director]]:
    """Return the Directors that go outside the user's own, and those that go inside them."""
    schema, command, goal = settings[SCHEMA], settings[VERIFY], settings[GOAL]
    tool, attempts = settings[FORCE], settings[ATTEMPTS]
    outer = [
        LoopGuard() if settings[LOOP_GUARD] else None,
        Schema(unwrapped(schema)) if schema is not None else None,
        Verify(command, attempts) if command else None,
        Goal(goal, attempts) if goal else None,
        Reminder() if settings[REMINDERS] else None,
    ]
    inner = [Plan() if settings[PLAN] else None, Force(tool) if tool else None]
    return [d for d in outer if d], [d for d in inner if d]


class Verify(Director):
    """Lets the run end only when a command passes."""

    def __init__(self, command: str, attempts: int) -> None:
        self.command, self.attempts, self.failures = command, attempts, 0
        self.passed_at: int | None = None

    async def on_stop(self, turn: Turn) -> Verdict:
        before = turn.changes
        ran = await turn.run(self.command)
        if ran.passed and turn.changes != before:
            # The check, or a job beside it, changed files. It must pass for the new ones too.
            ran = await turn.run(self.command)
        if ran.passed:
            self.failures, self.passed_at = 0, turn.changes
            return Pass()
        self.failures, self.passed_at = self.failures + 1, None
        if self.failures < self.attempts:
            return Continue(f"The task is done only when `{self.command}` passes:\n{ran.output}")
        self.failures = 0
        often = f" {self.attempts} times. The last time" if self.attempts > 1 else ""
        return Fail(f"`{self.command}` failed{often}:\n{ran.output}")


class Goal(Director):
    """Lets the run end only when a separate request to the model judges that a goal is met."""

    def __init__(self, goal: str, attempts: int) -> None:
        self.goal, self.attempts, self.failures, self.told = goal, attempts, 0, False

    def before_request(self, turn: Turn) -> str | None:
        told, self.told = self.told, True
        return None if told else f"Keep working until this goal is met: {self.goal}"

    async def on_stop(self, turn: Turn) -> Verdict:
        verdict = await turn.ask(
            f"The agent's goal: {self.goal}\nJudge by the evidence, and not by its own claims, "
            "whether the goal is met. Begin with YES or NO. After NO, say what is missing."
        )
        if verdict.lstrip("*#` \n").upper().startswith("YES"):
            return Done()
        self.failures += 1
        if self.failures < self.attempts:
            return Continue(f"The goal is not met yet: {self.goal}\nThe judge says: {verdict}")
        self.failures = 0
        return Fail(f"The goal is not met after {self.attempts} attempts. The judge: {verdict}")


class Plan(Director):
    """Keeps the session read-only until a person approves the model's plan."""

    read_only: ClassVar[bool] = True

    def __init__(self) -> None:
        self.told = False

    def before_request(self, turn: Turn) -> str | None:
        told, self.told = self.told, True
        return None if told else "Plan mode: investigate, then answer with your plan for approval."

    async def on_stop(self, turn: Turn) -> Verdict:
        if not self.told:  # plan mode began after this answer, which is therefore no plan
            return Pass()
        decision = await turn.approve("carry out this plan", turn.answer)
        if decision.approved:
            return Done("The plan is approved, and you can change files now. Carry it out.")
        return Continue(f"The plan was not approved. Revise it. {decision.reason}")


class Schema(Director):
    """Lets the run end only with an answer that fits a JSON schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema, self.misses = schema, 0
        self.told_for: str | None = None

    async def before_request(self, turn: Turn) -> Tell | None:
        if self.told_for is None:
            await compile_schema(self.schema)
        if self.told_for != turn.prompt[:200]:
            self.told_for = turn.prompt[:200]
            return Tell(f"Your final answer must be JSON alone, and fit this schema:\n{self._text}")
        # On most servers a schema rules out calls, so it waits until the model has tried to answer.
        return Tell(schema=self.schema) if self.misses else None

    async def on_stop(self, turn: Turn) -> Verdict:
        misses, self.misses = self.misses + 1, 0
        if (fault := await schema_mismatch(turn.answer, self.schema)) is None:
            return Pass(answer_json(turn.answer))
        if misses >= _MAX_TRIES:
            return Fail(f"The model was asked {_MAX_TRIES} times. {fault}")
        self.misses = misses
        return Continue(f"{fault}\nAnswer again, with JSON alone. The schema:\n{self._text}")

    @property
    def _text(self) -> str:
        return msgspec.json.encode(self.schema).decode()


class Force(Director):
    """Makes the model call one tool before anything else."""

    def __init__(self, tool: str) -> None:
        self.tool, self.asked, self.called = tool, 0, False

    def before_request(self, turn: Turn) -> Tell | Fail | None:
        latest = next(turn.recent(), ()) if self.asked else ()
        self.called = self.called or any(step.name == self.tool for step in latest)
        if self.called:
            return None
        self.asked += 1
        if self.asked > _MAX_TRIES:
            self.asked = 0
            return Fail(
                f"The model was asked {_MAX_TRIES} times to call `{self.tool}`, and did not."
            )
        return Tell(tool=self.tool)

    def on_stop(self, turn: Turn) -> Verdict:
        return Done() if self.called else Continue(f"You have not called `{self.tool}` yet.")


class Reminder(Director):
    """Reminds the model of its open to-dos when it wants to stop, once for each.

    It passes over those that were open when the user last spoke or a call was denied, since the
    user may no longer want them. A list that has gone stale is mentioned with a request that is
    made anyway, so that the model ticks off what is done before it stops.
    """

    STALE_AFTER: ClassVar[int] = 8  # replies

    def __init__(self) -> None:
        self.reminded: list[str] = []

    def before_request(self, turn: Turn) -> str | None:
        remaining = _open_todos(turn)
        if set(remaining) <= set(self.reminded):
            return None
        latest = next(turn.recent(), None)
        if latest is None or any(c.status == "denied" or c.name == "ask" for c in latest):
            self.reminded = remaining
        elif _replies_since_todo(turn, self.STALE_AFTER + 1) == self.STALE_AFTER:
            return "If some of your to-dos are done, update the list along with your next call."
        return None

    def on_stop(self, turn: Turn) -> Verdict:
        remaining = _open_todos(turn)
        # The last item, which the model has worked on since it began it, ends with the answer.
        is_last = [status for _, status in turn.todos if status != "done"] == ["doing"]
        if is_last and any(c.name != "todo" for c in next(turn.recent(), ())):
            return Pass()
        if not (listed := "".join(f"\n- {t}" for t in remaining if t not in self.reminded)):
            return Pass()
        self.reminded = remaining
        return Continue(
            f"These to-dos are open:{listed}\nFinish those that the user still wants, or say why "
            "not. If that changes your report, give all of it again."
        )


def _replies_since_todo(turn: Turn, limit: int) -> int | None:
    recent = enumerate(itertools.islice(turn.recent(), limit))
    return next((age for age, calls in recent if any(c.name == "todo" for c in calls)), None)


def _open_todos(turn: Turn) -> list[str]:
    return [text for text, status in turn.todos if status != "done"]
