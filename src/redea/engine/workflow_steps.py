"""A workflow's steps as tools and calls."""

import inspect
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from redea.engine.bench import Bench
from redea.errors import UsageError
from redea.extensions.flow import Step, StepFailed
from redea.extensions.functions import as_tool, returned_value
from redea.extensions.values import to_text
from redea.session.messages import Json, ToolSpec
from redea.tools.contract import Action, Context, Outcome, Refused, Suspended, Tool

_MERGE_NOTES = re.compile(r"\n\n\[(?:Its changes are merged|Not merged)")


class Steps:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._tools: dict[tuple[Callable[..., Any], bool], Tool] = {}
        self._paths: dict[str, set[str]] = {}  # by tool, the arguments that came as a Path

    def forget(self) -> None:
        """Names are given in the order of first use, so each run from the top starts afresh."""
        self._tools.clear()

    def spell(self, step: Step[Any]) -> tuple[str, str]:
        """The name and arguments of its call. From here on the driver knows its tool."""
        if step.kind == "agent":
            return "task", to_text(step.kwargs)
        if step.function is None:
            plan = self._plan_approval if step.kind == "approve" else self._plan_sleep
            tool = Tool(ToolSpec(step.kind, "", {}), dict, plan, "read", durable=True)
            arguments = step.kwargs
        else:
            tool = self._tool(step.function, gate=step.kind == "gate")
            arguments = _named(step, tool)
            paths = [os.fspath(v) for v in arguments.values() if isinstance(v, os.PathLike)]
            self._paths[tool.spec.name] = {*self._paths.get(tool.spec.name, ()), *paths}
        self._bench.tools[tool.spec.name] = tool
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
        steps = self._bench.log.state.steps.values()
        due = next(step.time for step in steps if step.call.id == ctx.call) + arguments["seconds"]

        async def run() -> Outcome:
            if self._bench.services.now() < due:
                raise Suspended(due)
            return Outcome("null")

        return Action(run)

    async def _digests(self, paths: Sequence[str]) -> dict[str, str | None]:
        return {path: (await self._bench.sandbox.look(path)).digest for path in paths}

    async def stale(self) -> tuple[int, ...]:
        """The gates and approvals since the last ordinary step whose files have changed, with
        whatever was refused after them."""
        steps = self._bench.log.state.steps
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

    async def value(self, step: Step[Any], place: int) -> Any:
        recorded = self._bench.log.state.steps[place]
        assert recorded.result is not None
        whole = (
            await self._bench.log.fetch(recorded.result.output) if recorded.result.output else None
        )
        text = whole.decode() if whole else recorded.result.text
        if recorded.result.status != "ok":
            return StepFailed(f"Step {place + 1}, `{recorded.call.name}`: {text}")
        if (recorded.result.view or {}).get("string"):
            return text
        if step.function:
            return returned_value(step.function, text)
        return _MERGE_NOTES.split(text)[0] if step.kind == "agent" else msgspec.json.decode(text)


def _labelled(outcome: Outcome, files: dict[str, str | None] | None) -> Outcome:
    """With what the log must know to give the value back. A gate has `files`, and fails closed."""
    view: Json = {"string": True} if outcome.string else {}
    if files is not None:
        view |= {"type": "bound", "files": files}
        falsy = ("",) if outcome.string else ("", "false", "null", "0", "0.0", "[]", "{}")
        if outcome.status == "ok" and outcome.text in falsy:
            text = f"The gate did not pass: it returned {outcome.text or 'nothing'}."
            outcome = replace(outcome, status="error", text=text)
    return replace(outcome, view=(outcome.view or {}) | view or None)


def _named(step: Step[Any], tool: Tool) -> Json:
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
