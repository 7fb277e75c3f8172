"""One call of a user's function, on the side where the function lives. It blocks its thread."""

import copy
import inspect
import json
import os
from collections.abc import Awaitable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from redea.errors import UsageError
from redea.extensions import failures
from redea.extensions.leaks import changed_globals, snapshot_globals
from redea.extensions.messages import Answer, Detach, Finished, Invoke, Progress
from redea.extensions.options import Values
from redea.extensions.signatures import Callee, Declared
from redea.extensions.values import require_json, to_text, with_paths
from redea.session.messages import valid

_PROGRESS = 2000
_STATE = 1 << 20
_VIEW = 1 << 18


class Line(Protocol):
    """The way back to the session. Any thread may use it."""

    cancelled: bool

    def tell(self, news: Progress | Detach) -> None: ...

    def remote(self, program: str) -> Answer: ...

    def settle(self, awaitable: Awaitable[Any]) -> Any:
        """Wait for what an async function returned."""


LINE: ContextVar[Line] = ContextVar("line")


class LiveContext:
    def __init__(self, invoke: Invoke, line: Line) -> None:
        self.key, self.session, self.workspace = invoke.key, invoke.session, invoke.workspace
        self.state = copy.deepcopy(invoke.state)
        self.settings = Values(invoke.settings)
        self._invoke, self._line = invoke, line
        self._committed = invoke.state
        self._view: dict[str, Any] | None = None
        self._detached = False

    @property
    def cancelled(self) -> bool:
        return self._line.cancelled

    def progress(self, text: str) -> None:
        self._line.tell(Progress(valid(str(text)[:_PROGRESS])))

    def view(self, type: str, **content: Any) -> None:
        self._view = _bounded({"type": type, **content}, "the view", _VIEW)

    def background(self, message: str = "") -> None:
        if self._invoke.role != "run":
            raise UsageError("Only a tool can go on as a job.")
        if not self._detached:
            result = self._changes(valid(message))
            self._detached, self._committed = True, copy.deepcopy(self.state)
            self._line.tell(Detach(result))

    def _changes(self, text: str | None) -> Finished:
        old, new = self._committed, _bounded(self.state, "ctx.state", _STATE)
        # Compared as JSON, since Python holds that 1 equals True.
        values = {k: v for k, v in new.items() if k not in old or to_json(v) != to_json(old[k])}
        return Finished(text, None, values, tuple(k for k in old if k not in new), self._view)

    def _result(self, text: str | None) -> Finished:
        try:
            result = self._changes(text)
        except ValueError as error:
            lost = f"It ran to its end, but its changes to ctx.state were dropped: {error}."
            return Finished(f"{lost} It returned: {text}", "error")
        if self._detached and (result.values or result.removed):
            return Finished(f"{text}\n[Changes to ctx.state after ctx.background() are not kept.]")
        return result


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _bounded(value: Any, where: str, limit: int) -> dict[str, Any]:
    """A copy, which a thread that runs on cannot change."""
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a dict")
    try:
        require_json(value, where)
    except RecursionError:
        raise ValueError(f"{where} must be JSON, but contains itself") from None
    except ValueError as error:
        raise ValueError(f"{where} must be JSON, but {error}") from None
    text = to_json(value)
    if len(text.encode()) > limit:
        raise ValueError(f"{where} must stay within {limit >> 10} KiB")
    return dict(json.loads(text))


def perform(declared: Declared, invoke: Invoke, line: Line) -> Finished:
    functions = [declared.callee.function]
    before = snapshot_globals(functions) if invoke.watch else None
    token = LINE.set(line)
    try:
        finished = _Call(declared, invoke, line).perform()
    except (Exception, SystemExit) as error:
        finished = Finished(failures.explain(error), failures.classify(error))
    finally:
        LINE.reset(token)
    if before is not None:
        finished.leaks = tuple(changed_globals(before, snapshot_globals(functions)))
    return finished


class _Call:
    def __init__(self, declared: Declared, invoke: Invoke, line: Line) -> None:
        self.declared, self.invoke, self.line = declared, invoke, line
        self.ctx = LiveContext(invoke, line)
        self.paths = dict(invoke.paths)

    def perform(self) -> Finished:
        callee, role, given = self.declared.callee, self.invoke.role, self.invoke.arguments
        if role == "plan":
            return self._plan()
        if role == "run":
            value = self._call(callee, self._arguments(callee))
            return self._result(to_text(value), value)
        if role == "reconcile":
            assert self.declared.reconcile
            value = self._call(self.declared.reconcile, self._arguments(self.declared.reconcile))
            if value is False:  # it could be the result, or mean that there is none
                raise UsageError("`reconcile` must return the result or None, not False.")
        else:
            if role == "command":
                given = dict.fromkeys(callee.parameters, given["text"])
            value = self._call(callee, given)
            if not isinstance(value, str | None):
                raise UsageError(f"It must return text or None, not {value!r:.100}.")
        return self._result(None if value is None else to_text(value), value)

    def _result(self, text: str | None, value: object) -> Finished:
        finished = self.ctx._result(text)
        finished.string = type(value) is str
        return finished

    def _plan(self) -> Finished:
        declared = self.declared
        try:
            values = self._arguments(declared.callee)
        except ValueError as error:
            return Finished(valid(f"Bad arguments: {error}"), "error")
        plan = Finished(paths=self.paths, approval=declared.declaration.approval is True)
        if declared.approval:
            plan.approval = bool(self._call(declared.approval, values))
        if declared.key:
            if (key := self._call(declared.key, values)) is None or key == "":
                raise UsageError(f"The `key` of `{declared.name}` returned nothing.")
            plan.key = to_text(key)
        return plan

    def _arguments(self, callee: Callee) -> dict[str, Any]:
        given = self.invoke.arguments
        values = self.declared.convert(given, callee.parameters)
        # A default belongs to the function, and may be anything: only a bare path is replaced.
        return {
            name: with_paths(value, self._locate)
            if name in given or isinstance(value, os.PathLike)
            else value
            for name, value in values.items()
        }

    def _locate(self, path: str) -> str:
        """Once, so that the file which is used is the one which rules and people judged."""
        if path not in self.paths:
            self.paths[path] = os.path.realpath(os.path.join(self.invoke.cwd, path))
        return self.paths[path]

    def _call(self, callee: Callee, values: Mapping[str, Any]) -> Any:
        value = callee(self.ctx, values)
        return self.line.settle(value) if inspect.isawaitable(value) else value
