"""Runs a workflow in place of the model: it proposes calls, and reads their results.

The driver does the rest, so steps get recovery, approvals and subagents as any call does. The
workflow's coroutine is only a cache. It is run again from the top, on recorded results, when in
doubt.
"""

import contextlib
import inspect
import itertools
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from redea.engine.runtime import Runtime
from redea.errors import RedeaError, UsageError
from redea.extensions.adapter import as_tool, returned_value
from redea.extensions.flow import Flow, FlowStep, StepFailed, Workflow
from redea.extensions.values import to_text
from redea.session.effects import End
from redea.session.events import Proposed
from redea.session.messages import Call, Json, ToolSpec
from redea.session.upgrades import answer_length
from redea.tools.catalog import describe
from redea.tools.contract import Action, Context, Outcome, Refused, Suspended, Tool


class WorkflowRunner:
    """Steps a workflow's coroutine, and turns what it awaits into calls."""

    def __init__(self, workflow: Workflow, runtime: Runtime) -> None:
        self._workflow, self._log = workflow, runtime.log
        self._steps = _StepTools(runtime)
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self._waiting: dict[int, FlowStep[Any]] = {}  # what the coroutine awaits, by place
        self._next = 0

    async def catch_up(self) -> None:
        """Replay up to the open steps, so that recovery knows their tools."""
        self.close()
        await self._replay()

    async def advance(self) -> End | None:
        """Propose the next calls or the answer, or end the run if the workflow cannot go on."""
        if stale := await self._steps.stale():
            self._propose(dropped=stale)
            self.close()
        ending = await self._replay()
        recorded = self._log.state.workflow_steps
        if isinstance(ending, Exception):
            # The next run tries the failed steps again, unless later ones were built on them.
            last = isinstance(ending, StepFailed) and max(recorded, default=0) < self._next
            failed = [p for p in self._waiting if (r := recorded[p].result) and r.status != "ok"]
            self._propose(dropped=tuple(failed) if last else ())
            cause = (
                ending if isinstance(ending, RedeaError) else f"{type(ending).__name__}: {ending}"
            )
            return End("failed", f"The workflow `{self._workflow.name}` failed. {cause}")
        if ending is not None:
            self._propose(answer=ending)
            return None
        calls = {}
        for place, step in self._waiting.items():
            if place not in recorded:
                identity = f"step{place}_{self._log.next_seq}"
                calls[place] = Call(identity, *self._steps.to_call(step))
            elif (result := recorded[place].result) and result.status == "cancelled":
                calls[place] = recorded[place].call  # the same id, and so the same key
        if calls:
            self._propose(calls=calls)
            return None
        unknown = ", ".join(
            describe(recorded[p].call) for p in self._waiting if not self._is_known(p)
        )
        return End("waiting", f"Waiting to learn whether this took effect: {unknown}")

    def _propose(self, **fields: Any) -> None:
        self._log.record(Proposed(self._workflow.name, **fields))

    def _is_known(self, place: int) -> bool:
        step = self._log.state.workflow_steps.get(place)
        return bool(step and step.result and step.result.status not in ("unknown", "cancelled"))

    async def _replay(self) -> str | Exception | None:
        """Feed the coroutine each known result. Returns its answer or its failure, if it ends."""
        if self._coroutine is None:
            self._steps.forget()
            self._coroutine, self._waiting, self._next = self._workflow.start(Flow()), {}, 0
        while all(map(self._is_known, self._waiting)):
            values = [await self._steps.value(step, place) for place, step in self._waiting.items()]
            failure = next((value for value in values if isinstance(value, StepFailed)), None)
            try:
                if failure:
                    awaited = self._coroutine.throw(failure)
                else:
                    awaited = self._coroutine.send(values or None)
            except StopIteration as stop:
                self._coroutine = None
                self._check(self._next, None)
                return "" if stop.value is None else to_text(stop.value)
            except Exception as error:
                self._coroutine = None
                return error
            if not isinstance(awaited, tuple):
                self.close()
                raise UsageError("A workflow may await only its flow's methods. Make that a step.")
            self._waiting = dict(enumerate(awaited, self._next))
            self._next += len(awaited)
            for place, step in self._waiting.items():
                self._check(place, Call("", *self._steps.to_call(step)))
        return None

    def _check(self, place: int, now: Call | None) -> None:
        """Fail if the step that the code takes now differs from the recorded one."""
        if (recorded := self._log.state.workflow_steps.get(place)) is None:
            return
        then = recorded.call
        if now and now.name == then.name and _same(now.arguments, then.arguments):
            return
        self.close()
        raise UsageError(
            f"The workflow `{self._workflow.name}` no longer matches its log. Step {place + 1} was "
            f"`{then.name} {then.arguments[:200]}`, but now "
            f"{f'it is `{now.name} {now.arguments[:200]}`' if now else 'it ends before that'}. "
            "Restore its code and arguments, or start a new session."
        )

    def close(self) -> None:
        coroutine, self._coroutine = self._coroutine, None
        if coroutine:
            with contextlib.suppress(RuntimeError):  # its `finally` awaits a step, which must wait
                coroutine.close()


def _same(one: str, other: str) -> bool:
    return one == other or bool(msgspec.json.decode(one) == msgspec.json.decode(other))


class _StepTools:
    """Makes a tool for each of a workflow's steps, and a value from each recorded result."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tools: dict[tuple[Callable[..., Any], bool], Tool] = {}
        self._paths: dict[str, set[str]] = {}  # by tool, the arguments that came as a Path

    def forget(self) -> None:
        """Start afresh for a replay, since tools are named in the order of their first use."""
        self._tools.clear()

    def to_call(self, step: FlowStep[Any]) -> tuple[str, str]:
        """The name and the arguments of a step's call. Its tool is registered as well."""
        if step.kind == "agent":
            return "task", to_text(step.kwargs)
        if step.function is None:
            plan = self._plan_approval if step.kind == "approve" else self._plan_sleep
            tool = Tool(ToolSpec(step.kind, "", {}), dict, plan, "read", resumable=True)
            arguments = step.kwargs
        else:
            tool = self._tool(step.function, gate=step.kind == "gate")
            arguments = _named(step, tool)
            paths = [os.fspath(v) for v in arguments.values() if isinstance(v, os.PathLike)]
            self._paths[tool.spec.name] = {*self._paths.get(tool.spec.name, ()), *paths}
        self._runtime.tools.add_workflow_step(tool)
        return tool.spec.name, to_text(arguments)

    def _tool(self, function: Callable[..., Any], *, gate: bool) -> Tool:
        if (function, gate) in self._tools:
            return self._tools[function, gate]
        inner = as_tool(function)
        # Closures, and the methods of two objects, are different functions with one name.
        taken = {"task", "approve", "sleep", *(tool.spec.name for tool in self._tools.values())}
        numbered = (f"{inner.spec.name}_{n}" for n in itertools.count(2))
        name = next(n for n in itertools.chain([inner.spec.name], numbered) if n not in taken)

        async def plan(ctx: Context, arguments: Json) -> Action:
            await self._refuse_if_stale()
            action = await inner.plan(ctx, arguments)
            given = [v for v in arguments.values() if isinstance(v, str) and v in self._paths[name]]
            paths = [*action.reads, *(os.path.join(ctx.cwd, path) for path in given)]
            files = await self._digests(paths) if gate else None

            async def run() -> Outcome:
                return _labelled(await action.run(), files)

            return replace(action, run=run)

        async def reconcile(ctx: Context, intent: Json) -> Outcome | None:
            assert inner.reconcile is not None
            return (found := await inner.reconcile(ctx, intent)) and _labelled(found, None)

        # A gate only checks, so a crash may repeat it.
        effect = "read" if gate else inner.effect
        spec = replace(inner.spec, name=name)
        tool = Tool(spec, dict, plan, effect, reconcile if inner.reconcile else None)
        self._tools[function, gate] = tool
        return tool

    async def _plan_approval(self, ctx: Context, arguments: Json) -> Action:
        await self._refuse_if_stale()
        files = await self._digests(
            [os.path.join(ctx.workspace, a) for a in arguments["artifacts"]]
        )
        if missing := [path for path, digest in files.items() if digest is None]:
            raise Refused(f"There is no file {missing[0]} to approve.")
        listed = "".join(f"\n{path}  sha256:{digest}" for path, digest in files.items())

        async def run() -> Outcome:
            return Outcome(to_text(list(files.values())), view={"type": "bound", "files": files})

        question = arguments["question"]
        return Action(
            run, reads=tuple(files), preview=lambda: question + listed, needs_approval=True
        )

    async def _plan_sleep(self, ctx: Context, arguments: Json) -> Action:
        steps = self._runtime.log.state.workflow_steps.values()
        due = next(step.time for step in steps if step.call.id == ctx.call) + arguments["seconds"]

        async def run() -> Outcome:
            if self._runtime.services.now() < due:
                raise Suspended(due)
            return Outcome("null")

        return Action(run)

    async def _digests(self, paths: Sequence[str]) -> dict[str, str | None]:
        return {path: (await self._runtime.sandbox.look(path)).digest for path in paths}

    async def stale(self) -> tuple[int, ...]:
        """The places of the steps to do again, because a file that they checked has changed.

        Those are the gates and approvals since the last ordinary step, and all that followed them.
        """
        steps = self._runtime.log.state.workflow_steps
        first = None
        for place in sorted(steps, reverse=True):
            result = steps[place].result
            view = result.view if result and result.view else {}
            bound = view["files"] if view.get("type") == "bound" else None
            if result and result.status == "unknown":
                break
            if result and result.status == "ok":
                if bound is None and steps[place].call.name != "sleep":
                    break
                if bound and await self._digests(list(bound)) != bound:
                    first = place
        return () if first is None else tuple(place for place in steps if place >= first)

    async def _refuse_if_stale(self) -> None:
        if await self.stale():
            raise Refused("Not run: a file has changed since it was checked or approved.")

    async def value(self, step: FlowStep[Any], place: int) -> Any:
        """What the workflow gets from awaiting a finished step: its value, or a `StepFailed`."""
        recorded = self._runtime.log.state.workflow_steps[place]
        result = recorded.result
        assert result is not None
        whole = await self._runtime.log.get_blob(result.output) if result.output else None
        text = whole.decode() if whole else result.text
        if result.status != "ok":
            return StepFailed(f"Step {place + 1}, `{recorded.call.name}`: {text}")
        is_old_answer = step.kind == "agent" and result.value_length is None
        text = text[: answer_length(text) if is_old_answer else result.value_length]
        if step.kind == "agent" or (result.view or {}).get("string"):
            return text
        return returned_value(step.function, text) if step.function else msgspec.json.decode(text)


def _labelled(outcome: Outcome, files: dict[str, str | None] | None) -> Outcome:
    """Add to an outcome what is needed to get its value back from the log.

    A gate passes the digests of its `files`, and fails unless it returned something true.
    """
    view: Json = {"string": True} if outcome.string else {}
    if files is not None:
        view |= {"type": "bound", "files": files}
        falsy = ("",) if outcome.string else ("", "false", "null", "0", "0.0", "[]", "{}")
        if outcome.status == "ok" and outcome.text in falsy:
            text = f"The gate did not pass: it returned {outcome.text or 'nothing'}."
            outcome = replace(outcome, status="error", text=text)
    return replace(outcome, view=(outcome.view or {}) | view or None)


def _named(step: FlowStep[Any], tool: Tool) -> Json:
    """A step's arguments by name."""
    assert step.function is not None
    known = tool.spec.schema.get("properties", {})
    signature = inspect.signature(step.function)
    own = [parameter for name, parameter in signature.parameters.items() if name in known]
    try:
        return dict(signature.replace(parameters=own).bind(*step.args, **step.kwargs).arguments)
    except TypeError as error:
        raise UsageError(
            f"The step `{tool.spec.name}` was given wrong arguments: {error}."
        ) from None
