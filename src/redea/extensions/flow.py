"""The public interface of workflows, which `engine/workflows/runner.py` runs.

A workflow's coroutine is not run by asyncio. Awaiting a step yields a tuple of steps to the engine,
which sends back a list of their results.
"""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from hashlib import sha256
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

from msgspec import Struct

from redea.errors import RedeaError, UsageError
from redea.extensions.identity import plain_values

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

        It is called again if a file or folder that it got changes before a step that depends on it.
        """
        return FlowStep("gate", function, args, kwargs)

    def approve(
        self,
        question: str,
        *artifacts: str | os.PathLike[str],
        by: str | Sequence[str] | None = None,
    ) -> FlowStep[list[str]]:
        """Wait for a person to approve these files and folders, and return the SHA-256 of each.

        They are asked again if one changes before a step that depends on it. With `by`, only the
        people named may approve.
        """
        if wrong := [one for one in artifacts if not isinstance(one, str | os.PathLike)]:
            raise UsageError(f"`approve` takes paths after its question, not {wrong[0]!r:.100}.")
        files = [os.fspath(artifact) for artifact in artifacts]
        given: dict[str, Any] = {"question": question, "artifacts": files}
        if by is not None:
            given["by"] = names = [by] if isinstance(by, str) else sorted(by)
            if not (names and all(isinstance(name, str) and name.strip() for name in names)):
                raise UsageError("`by` must name someone. Leave it out if anyone may approve.")
        return FlowStep("approve", kwargs=given)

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
    identities: Mapping[str, bytes] = {}  # a digest of each argument, by its parameter's name

    def digests(self, salt: str) -> dict[str, str]:
        """Return a salted digest of each argument, which a session records in its place."""
        return {
            name: sha256(salt.encode() + identity).hexdigest()
            for name, identity in self.identities.items()
        }

    def mismatch(self, recorded: Mapping[str, str] | None, salt: str) -> str:
        """A sentence that names the arguments which differ from the recorded ones, if any do."""
        now = self.digests(salt)
        names = ", ".join(f"`{name}`" for name, d in (recorded or {}).items() if now.get(name) != d)
        return names and (
            f"The workflow `{self.name}` no longer matches its log: it was given another {names}."
        )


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
        bound = inspect.signature(function).bind(None, *args, **kwargs)
        bound.apply_defaults()
        # Taken now, since the steps may change the arguments.
        identities = {name: _identity(value) for name, value in [*bound.arguments.items()][1:]}
        return Workflow(function.__name__, lambda flow: function(flow, *args, **kwargs), identities)

    vars(bind)["__redea_workflow__"] = True
    return bind


def _identity(value: Any) -> bytes:
    plain = (os.fspath(one) if isinstance(one, os.PathLike) else one for one in plain_values(value))
    return sha256(ascii([*plain]).encode()).digest()


def is_workflow(value: object) -> bool:
    return inspect.isfunction(value) and "__redea_workflow__" in vars(value)
