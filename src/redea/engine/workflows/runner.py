"""Runs a workflow in place of the model: it proposes calls, and reads their results.

The driver does the rest, so steps get recovery, approvals and subagents as any call does. The
workflow's coroutine is only a cache. It is run again from the top, on recorded results, when in
doubt.
"""

import contextlib
import inspect
import itertools
import os
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from msgspec.structs import replace

from redea.directors.builtin import ONE_SHOT_SETTINGS, VERIFY
from redea.directors.hosting import frame_of
from redea.engine.call_context import PROGRAM
from redea.engine.calls import exact_for_workflow
from redea.engine.runtime import Runtime
from redea.engine.workflows.checks import Checks, Digests
from redea.errors import RedeaError, UsageError
from redea.extensions.adapter import as_tool, returned_value
from redea.extensions.flow import Flow, FlowStep, StepFailed, Workflow
from redea.extensions.values import to_text
from redea.redaction.marks import ANY_ORIGIN, could_be
from redea.session.effects import End
from redea.session.events import Proposed
from redea.session.limits import exhausted
from redea.session.messages import Call, Json, ToolSpec, map_json
from redea.session.settings import MAX_STEPS
from redea.session.upgrades import answer_length
from redea.settings.declare import Setting
from redea.tools.catalog import describe
from redea.tools.contract import Action, Context, Outcome, Postponed, Refused, Suspended, Tool

# These act on a model's replies, so in a workflow they would come after every effect.
_LATE_CHECKS: dict[str, Setting[Any]] = {"Verify": VERIFY, **ONE_SHOT_SETTINGS}
_MAX_GATE_REPEATS = 3  # with no ordinary step between them


class WorkflowRunner:
    """Steps a workflow's coroutine, and turns what it awaits into calls."""

    def __init__(self, workflow: Workflow, runtime: Runtime) -> None:
        self._workflow, self._runtime, self._log = workflow, runtime, runtime.log
        self._checks = Checks(runtime)
        self._steps = _StepTools(runtime, self._checks)
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self._waiting: dict[int, FlowStep[Any]] = {}  # what the coroutine awaits, by place
        self._next = 0
        self._repeats = Counter[int]()
        self.refuse_late_checks()

    def refuse_late_checks(self) -> None:
        """Refuse a new Director that could judge the workflow only once its effects are done."""
        settings, own = self._runtime.settings, map(frame_of, self._runtime.options.directors)
        late = {
            name: f"`{setting.key}`, which {settings.origin(setting).label} sets,"
            for name, setting in _LATE_CHECKS.items()
            if settings[setting]
        }
        late |= {f.name: f"The Director {f.name}" for f in own if "on_stop" in f.hooks}
        # A session of version 0.1.0 may have one already, and must still resume.
        for name in sorted(late.keys() - self._log.state.directors.installed.keys()):
            raise UsageError(
                f"{late[name]} would judge the workflow `{self._workflow.name}` only after its "
                "steps had taken effect. Put a `flow.gate` or `flow.approve` before those steps, "
                "and leave it out or set it to an empty value for this run."
            )

    async def catch_up(self) -> None:
        """Replay up to the open steps, so that recovery knows their tools."""
        state = self._log.state
        approved = any(step.call.name == "approve" for step in state.workflow_steps.values())
        mismatch = self._workflow.mismatch(state.workflow_arguments, state.nonce)
        if mismatch and (approved or any(call.request for call in state.open_calls)):
            raise UsageError(
                f"{mismatch} The approval was for other arguments. Pass those again, or start a "
                "new session. Read what may change meanwhile, such as a token, inside a step."
            )
        self.close()
        self._repeats.clear()
        await self._replay()

    async def advance(self) -> End | None:
        """Propose the next calls or the answer, or end the run if the workflow cannot go on."""
        ending = await self._replay()
        recorded, redact = self._log.state.workflow_steps, self._runtime.redactor.text
        if isinstance(ending, Exception):
            # The next run tries the failed steps again, unless later ones were built on them.
            last = isinstance(ending, StepFailed) and max(recorded, default=0) < self._next
            failed = [p for p in self._waiting if (r := recorded[p].result) and r.status != "ok"]
            self._propose(dropped=tuple(failed) if last else ())
            cause = (
                ending if isinstance(ending, RedeaError) else f"{type(ending).__name__}: {ending}"
            )
            return End(
                "failed", f"The workflow `{self._workflow.name}` failed. {redact(str(cause))}"
            )
        if ending is not None:
            if (stale := await self._checks.first_stale(None)) and self._checks.can_drop(stale[0]):
                return self._check_again(*stale)
            self._propose(answer=redact(ending), exact=exact_for_workflow(self._runtime, ending))
            return None
        calls = {}
        for place, step in self._waiting.items():
            if place not in recorded:
                calls[place] = self._new_call(place, *self._steps.to_call(step))
            elif (result := recorded[place].result) and result.status == "cancelled":
                calls[place] = recorded[place].call  # the same id, and so the same key
            if place in calls and (stale := await self._checks.first_stale(step)):
                return self._check_again(*stale)
        if calls:
            return self._propose_within_budget(calls)
        unknown = ", ".join(
            describe(recorded[p].call) for p in self._waiting if not self._is_known(p)
        )
        return End("waiting", f"Waiting to learn whether this took effect: {unknown}")

    def _check_again(self, place: int, path: str) -> End | None:
        """Repeat the gate or the approval at this place, because `path` has changed."""
        recorded, failed = self._log.state.workflow_steps, f"The workflow `{self._workflow.name}`"
        call, changed = recorded[place].call, f"{failed} failed. {path} has changed since step"
        again = recorded[~place].result if ~place in recorded else None
        if again and again.status not in ("ok", "cancelled"):
            self._propose(dropped=(~place,))  # so that the next run tries again
            return End("failed", f"{changed} {place + 1}, `{call.name}`. {again.text}")
        self._repeats[place] += call.name != "approve"
        if self._repeats[place] > _MAX_GATE_REPEATS:
            remedy = "Stop what writes there, or give the gate only the files that it checks."
            return End("failed", f"{changed} {place + 1}, `{call.name}`, each time. {remedy}")
        if not self._checks.can_drop(place):
            again_call = self._new_call(~place, call.name, call.arguments)
            return self._propose_within_budget({~place: again_call})
        self._propose(dropped=tuple(p for p in recorded if max(p, ~p) >= place))
        self.close()
        return None

    def _new_call(self, place: int, name: str, arguments: str) -> Call:
        return Call(f"step{max(place, ~place)}_{self._log.next_seq}", name, arguments)

    def _propose_within_budget(self, calls: dict[int, Call]) -> End | None:
        """Propose as many of these calls as the budgets allow. Each counts as a step."""
        log, settings = self._log, self._runtime.settings
        if spent := exhausted(log.state, log.ledger, settings, self._runtime.services.now()):
            return spent
        left = None if (most := settings[MAX_STEPS]) is None else most - log.ledger.spent.steps
        self._propose(calls=dict(itertools.islice(calls.items(), left)))
        if any(self._waiting[p].kind in ("step", "agent") for p in calls if p >= 0):
            self._repeats.clear()
        return None

    def _propose(self, **fields: Any) -> None:
        state = self._log.state
        if (arguments := self._workflow.digests(state.nonce)) != state.workflow_arguments:
            fields["arguments"] = arguments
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
                self._steps.note(place, step)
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
    """Whether two calls' arguments are equal. Each process may know other secrets to redact."""
    one, other = (
        msgspec.json.encode(msgspec.json.decode(x), order="sorted").decode() for x in (one, other)
    )
    return (
        msgspec.json.decode(one) == msgspec.json.decode(other)
        or could_be(one, other)
        or could_be(other, one)
    )


class _StepTools:
    """Makes a tool for each of a workflow's steps, and a value from each recorded result."""

    def __init__(self, runtime: Runtime, checks: Checks) -> None:
        self._runtime, self._checks = runtime, checks
        self._tools: dict[tuple[Callable[..., Any], bool], Tool] = {}
        self._steps: dict[int, FlowStep[Any]] = {}  # by place

    def forget(self) -> None:
        """Start afresh for a replay, since tools are named in the order of their first use."""
        self._tools.clear()
        self._checks.forget()

    def note(self, place: int, step: FlowStep[Any]) -> None:
        """Take note of a step that the workflow's code has come to."""
        self._steps[place] = step
        self._checks.note(place, step)

    def to_call(self, step: FlowStep[Any]) -> tuple[str, str]:
        """The name and the arguments of a step's call. Its tool is registered as well."""
        if step.kind == "agent":
            return "task", self._redacted(step.kwargs, ANY_ORIGIN)  # which the subagent may use
        if step.function is None:
            plan = self._plan_approval if step.kind == "approve" else self._plan_sleep
            tool = Tool(ToolSpec(step.kind, "", {}), dict, plan, "read", resumable=True)
            arguments = step.kwargs
        else:
            tool = self._tool(step.function, gate=step.kind == "gate")
            arguments = _named(step, tool)
        self._runtime.tools.add_workflow_step(tool)
        return tool.spec.name, self._redacted(arguments, PROGRAM)

    def _redacted(self, arguments: Json, origin: str) -> str:
        redact = self._runtime.secrets.redactor_for(origin).text
        return to_text(map_json(msgspec.json.decode(to_text(arguments)), redact, keys=True))

    def _tool(self, function: Callable[..., Any], *, gate: bool) -> Tool:
        if (function, gate) in self._tools:
            return self._tools[function, gate]
        inner = as_tool(function)
        # Closures, and the methods of two objects, are different functions with one name.
        taken = {"task", "approve", "sleep", *(tool.spec.name for tool in self._tools.values())}
        numbered = (f"{inner.spec.name}_{n}" for n in itertools.count(2))
        name = next(n for n in itertools.chain([inner.spec.name], numbered) if n not in taken)

        async def plan(ctx: Context, arguments: Json) -> Action:
            step = await self._step_unless_stale(ctx)
            action = await inner.plan(ctx, msgspec.json.decode(to_text(_named(step, inner))))

            async def run() -> Outcome:
                if not gate:
                    return _labelled(await action.run(), None)
                return await self._run_gate(action, self._checks.files_of_gate(step, action.reads))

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

    async def _run_gate(self, action: Action, paths: list[str]) -> Outcome:
        before = await self._checks.digests(paths)
        outcome = _labelled(await action.run(), before)
        if outcome.status != "ok" or await self._checks.digests(paths) == before:
            return outcome
        # Someone changed the files meanwhile, or the gate did, as tests do that leave a cache.
        return _labelled(await action.run(), await self._checks.digests(paths))

    async def _plan_approval(self, ctx: Context, arguments: Json) -> Action:
        await self._step_unless_stale(ctx)
        paths = tuple(os.path.join(ctx.workspace, path) for path in arguments["artifacts"])
        files = await self._checks.digests(paths)
        if missing := [path for path, digest in files.items() if digest is None]:
            raise Refused(f"There is no file or folder {missing[0]} to approve.")

        async def run() -> Outcome:
            return Outcome(to_text(list(files.values())), view={"type": "bound", "files": files})

        approvers = tuple(arguments.get("by", ()))
        return Action(run, reads=paths, preview=lambda: arguments["question"], approvers=approvers)

    async def _plan_sleep(self, ctx: Context, arguments: Json) -> Action:
        steps = self._runtime.log.state.workflow_steps.values()
        due = next(step.time for step in steps if step.call.id == ctx.call) + arguments["seconds"]

        async def run() -> Outcome:
            if self._runtime.services.now() < due:
                raise Suspended(due)
            return Outcome("null")

        return Action(run)

    async def _step_unless_stale(self, ctx: Context) -> FlowStep[Any]:
        """The step of a call that is about to run. It may have been proposed days ago."""
        call_state = self._runtime.log.state.open_call(ctx.call)
        assert call_state is not None
        step = self._steps[max(call_state.index, ~call_state.index)]
        if stale := await self._checks.first_stale(step):
            raise Postponed(
                f"Not run yet: {stale[1]} has changed since it was checked or approved."
            )
        return step

    async def value(self, step: FlowStep[Any], place: int) -> Any:
        """What the workflow gets from awaiting a finished step: its value, or a `StepFailed`."""
        recorded = self._runtime.log.state.workflow_steps[place]
        result = recorded.result
        assert result is not None
        exact = result.exact if result.status == "ok" else None
        whole = await self._runtime.log.get_blob(blob) if (blob := exact or result.output) else None
        text = whole.decode() if whole else result.text
        if result.status != "ok":
            return StepFailed(f"Step {place + 1}, `{recorded.call.name}`: {text}")
        is_old_answer = step.kind == "agent" and result.value_length is None
        if not exact:
            text = text[: answer_length(text) if is_old_answer else result.value_length]
        if step.kind == "agent" or (result.view or {}).get("string"):
            return text
        return returned_value(step.function, text) if step.function else msgspec.json.decode(text)


def _labelled(outcome: Outcome, files: Digests | None) -> Outcome:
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
