"""The public interface of workflows. It is cheap to import."""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

from redea.errors import RedeaError, UsageError

P = ParamSpec("P")
T = TypeVar("T")


class StepFailed(RedeaError):
    """A workflow's step failed, its gate did not pass, or its approval was denied."""


@dataclass(frozen=True, eq=False)
class Step(Generic[T]):
    """Nothing happens until this is awaited, alone or in `parallel`."""

    kind: Literal["step", "gate", "approve", "agent", "sleep"]
    function: Callable[..., Any] | None = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __await__(self) -> Generator[Any, Any, T]:
        value: T = (yield (self,))[0]
        return value


@dataclass(frozen=True)
class _Together:
    steps: tuple[Step[Any], ...]

    def __await__(self) -> Generator[Any, Any, list[Any]]:
        return list((yield self.steps)) if self.steps else []


class Flow:
    """What a workflow may await. Each of these is recorded, and is not done twice."""

    def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Step[Any]:
        """Call a function. `@redea.tool` gives it an effect class; without one it is opaque."""
        return Step("step", function, args, kwargs)

    def gate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Step[Any]:
        """A step that fails unless it returns something true. It is done again if a file that it
        was given as a `Path` changes before the next ordinary step."""
        return Step("gate", function, args, kwargs)

    def approve(self, question: str, *artifacts: str | os.PathLike[str]) -> Step[list[str]]:
        """Wait for a person to approve these files, and return the SHA-256 of each. The approval
        lapses if one changes before the next ordinary step."""
        files = [os.fspath(artifact) for artifact in artifacts]
        return Step("approve", kwargs={"question": question, "artifacts": files})

    def agent(self, prompt: str, *, agent: str = "") -> Step[str]:
        """Have a subagent do a task, merge its changes, and return its answer."""
        return Step("agent", kwargs={"prompt": prompt, "agent": agent})

    def sleep(self, seconds: float) -> Step[None]:
        """A long timer ends the run as waiting. Run it again when the time has come."""
        return Step("sleep", kwargs={"seconds": seconds})

    def parallel(self, *steps: Step[Any]) -> Awaitable[list[Any]]:
        """Do these at once. All finish before the first failure is raised."""
        if not all(isinstance(step, Step) for step in steps):
            raise UsageError("`parallel` takes what flow.step, flow.agent and the like return.")
        return _Together(steps)


@dataclass(frozen=True)
class Workflow:
    """A workflow with its arguments, ready for `redea.run`."""

    name: str
    start: Callable[[Flow], Coroutine[Any, Any, Any]]


def workflow(
    function: Callable[Concatenate[Flow, P], Coroutine[Any, Any, Any]],
) -> Callable[P, Workflow]:
    """Mark an async function, whose first parameter is a `Flow`, as a workflow.

    On resume it runs again from the top, so all that it does to the world must be a step.
    """
    if not inspect.iscoroutinefunction(function):
        raise UsageError(f"The workflow `{function.__name__}` must be an `async def`.")

    @functools.wraps(function)
    def bind(*args: P.args, **kwargs: P.kwargs) -> Workflow:
        inspect.signature(function).bind(None, *args, **kwargs)
        return Workflow(function.__name__, lambda flow: function(flow, *args, **kwargs))

    vars(bind)["__redea_workflow__"] = True
    return bind


def is_workflow(value: object) -> bool:
    return inspect.isfunction(value) and "__redea_workflow__" in vars(value)
