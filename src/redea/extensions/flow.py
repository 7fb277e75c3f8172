"""The public interface of workflows, which `engine/workflows.py` runs.

A workflow's coroutine is not run by asyncio. Awaiting a step yields a tuple of steps to the engine,
which sends back a list of their results.
"""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

from msgspec import Struct

from redea.errors import RedeaError, UsageError

P = ParamSpec("P")
T = TypeVar("T")


class StepFailed(RedeaError):
    """A workflow's step failed, its gate did not pass, or its approval was denied."""


class FlowStep(Struct, Generic[T], frozen=True, eq=False):
    """One step of a workflow. Nothing happens until it is awaited, alone or in `parallel`."""

    kind: Literal["step", "gate", "approve", "agent", "sleep"]
    function: Callable[..., Any] | None = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = {}

    def __await__(self) -> Generator[Any, Any, T]:
        value: T = (yield (self,))[0]
        return value


class _ParallelSteps(Struct, frozen=True):
    steps: tuple[FlowStep[Any], ...]

    def __await__(self) -> Generator[Any, Any, list[Any]]:
        return list((yield self.steps)) if self.steps else []


class Flow:
    """Makes the steps that a workflow may await. Each is recorded, and is not done twice."""

    def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FlowStep[Any]:
        """Call a function. `@redea.tool` gives it an effect class; without one it is opaque."""
        return FlowStep("step", function, args, kwargs)

    def gate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FlowStep[Any]:
        """Call a function, and fail unless it returns something true.

        It is called again if a file that it got as a `Path` changes before the next ordinary step.
        """
        return FlowStep("gate", function, args, kwargs)

    def approve(self, question: str, *artifacts: str | os.PathLike[str]) -> FlowStep[list[str]]:
        """Wait for a person to approve these files, and return the SHA-256 of each.

        The approval lapses if one changes before the next ordinary step.
        """
        files = [os.fspath(artifact) for artifact in artifacts]
        return FlowStep("approve", kwargs={"question": question, "artifacts": files})

    def agent(self, prompt: str, *, agent: str = "") -> FlowStep[str]:
        """Have a subagent do a task, merge its changes, and return its answer."""
        return FlowStep("agent", kwargs={"prompt": prompt, "agent": agent})

    def sleep(self, seconds: float) -> FlowStep[None]:
        """Wait. A long wait ends the run as `waiting`, so run it again when the time has come."""
        return FlowStep("sleep", kwargs={"seconds": seconds})

    def parallel(self, *steps: FlowStep[Any]) -> Awaitable[list[Any]]:
        """Run these steps at once. All finish before the first failure is raised."""
        if not all(isinstance(step, FlowStep) for step in steps):
            raise UsageError("`parallel` takes what flow.step, flow.agent and the like return.")
        return _ParallelSteps(steps)


class Workflow(Struct, frozen=True):
    """A workflow with its arguments, ready for `redea.run`."""

    name: str
    start: Callable[[Flow], Coroutine[Any, Any, Any]]


def workflow(
    function: Callable[Concatenate[Flow, P], Coroutine[Any, Any, Any]],
) -> Callable[P, Workflow]:
    """Mark an async function, whose first parameter is a `Flow`, as a workflow.

    On resume it runs again from the top, so each side effect must be a step.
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
