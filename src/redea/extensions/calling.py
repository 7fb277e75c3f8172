"""Calls a user's function, in the thread or worker where it runs, and reports how the call ended.

That report is a `Finished`: the result or the kind of failure, the changes to `ctx.state` and, in
a test, the changes to state that is kept anywhere else.
"""

import abc
import asyncio
import contextlib
import copy
import inspect
import json
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import ContextVar
from typing import Any

from redea.errors import UsageError
from redea.extensions import messages as m
from redea.extensions.declare import Callee, UserFunction
from redea.extensions.exceptions import classify_error, describe_error
from redea.extensions.leaks import changed_variables, snapshot_variables
from redea.extensions.settings import SettingValues
from redea.extensions.values import copy_as_json, map_paths, to_text
from redea.session.messages import Json, valid

_MAX_PROGRESS_CHARS = 2000
_MAX_STATE_BYTES = 1 << 20
_MAX_VIEW_BYTES = 1 << 18


class Channel(abc.ABC):
    """A running function's connection to its session. Any thread may use it."""

    def __init__(self) -> None:
        self.cancelled = False
        self._tasks: set[asyncio.Task[Any]] = set()

    @abc.abstractmethod
    def send(self, message: m.Interim) -> None: ...

    @abc.abstractmethod
    def ask(self, question: m.Interim) -> m.Answer:
        """Send a message, and block until the session answers."""

    @abc.abstractmethod
    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        """Run what an async function returned on an event loop, and block until it is done."""

    def cancel(self) -> None:
        """Set `ctx.cancelled`, and cancel whatever `wait_for` is running."""
        self.cancelled = True
        for task in list(self._tasks):
            with contextlib.suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _wait_on(
        self, run: Callable[[Coroutine[Any, Any, Any]], Any], awaitable: Awaitable[Any]
    ) -> Any:
        """Await something, so that `cancel` reaches it. `run` drives a coroutine to its end."""
        value, error = run(self._capture(awaitable))
        if error is not None:
            raise error
        return value

    async def _capture(self, awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        """Return a value or an exception. A SystemExit that left a task would stop its loop."""
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            if self.cancelled:
                if isinstance(awaitable, Coroutine):
                    awaitable.close()
                raise asyncio.CancelledError
            return await awaitable, None
        except asyncio.CancelledError:
            return None, ConnectionAbortedError("it was cancelled")
        except (Exception, SystemExit) as error:
            return None, error
        finally:
            self._tasks.discard(task)


CURRENT_CHANNEL: ContextVar[Channel] = ContextVar("channel")  # set during a call
# The library sets it while it opens a session. The session's task inherits it, and passes it on to
# its subagents' tasks and its calls' threads.
DEPS: ContextVar[Any] = ContextVar("deps", default=None)


def perform(function: UserFunction, invoke: m.Invoke, channel: Channel) -> m.Finished:
    """Carry out an `Invoke`, blocking this thread. An exception becomes a failed result."""
    before = snapshot_variables(function.callee.function) if invoke.find_leaks else None
    token = CURRENT_CHANNEL.set(channel)
    try:
        finished = _Invocation(function, invoke, channel).perform()
    except (Exception, SystemExit) as error:
        finished = m.Finished(describe_error(error), classify_error(error))
    finally:
        CURRENT_CHANNEL.reset(token)
    if before is not None:
        finished.leaks = changed_variables(function.callee.function, before)
    return finished


class _Invocation:
    """One stage of one call: converts the arguments, and calls what that stage needs."""

    def __init__(self, function: UserFunction, invoke: m.Invoke, channel: Channel) -> None:
        self._function, self._invoke, self._channel = function, invoke, channel
        self._ctx = _CallContext(invoke, channel)
        self._paths = dict(invoke.paths)

    def perform(self) -> m.Finished:
        function, invoke = self._function, self._invoke
        if invoke.stage == "plan":
            return self._plan()
        if invoke.stage == "reconcile":
            assert function.reconcile
            value = self._call(function.reconcile, self._arguments(function.reconcile))
            if value is False:  # it could be the result, or mean that there is none
                raise UsageError("`reconcile` must return the result or None, not False.")
        elif invoke.kind == "tool":
            value = self._call(function.callee, self._arguments(function.callee))
            return self._ctx.finish(to_text(value), type(value) is str)
        else:
            given = invoke.arguments
            if invoke.kind == "command":  # its one parameter may have any name
                given = dict.fromkeys(function.callee.parameters, given["text"])
            value = self._call(function.callee, given)
            if not isinstance(value, str | None):
                raise UsageError(f"It must return text or None, not {value!r:.100}.")
        return self._ctx.finish(None if value is None else to_text(value), type(value) is str)

    def _plan(self) -> m.Finished:
        """Check the arguments, resolve their paths, and call the `approval` and `key` functions."""
        function = self._function
        try:
            values = self._arguments(function.callee)
        except ValueError as error:
            return m.Finished(valid(f"Bad arguments: {error}"), "error")
        plan = m.Finished(paths=self._paths, needs_approval=function.declaration.approval is True)
        if function.approval:
            plan.needs_approval = bool(self._call(function.approval, values))
        if function.key:
            if (key := self._call(function.key, values)) is None or key == "":
                raise UsageError(f"The `key` of `{function.name}` returned nothing.")
            plan.key = to_text(key)
        return plan

    def _arguments(self, callee: Callee) -> dict[str, Any]:
        given = self._invoke.arguments
        # A default may be a shared object, which `map_paths` would modify. A bare path is safe.
        return {
            name: map_paths(value, self._resolve_path)
            if name in given or isinstance(value, os.PathLike)
            else value
            for name, value in self._function.convert(given, callee.parameters).items()
        }

    def _resolve_path(self, path: str) -> str:
        """Resolve a path only once, so that the call gets the file that was approved."""
        if path not in self._paths:
            self._paths[path] = os.path.realpath(os.path.join(self._invoke.cwd, path))
        return self._paths[path]

    def _call(self, callee: Callee, values: Mapping[str, Any]) -> Any:
        value = callee(self._ctx, values)
        return self._channel.wait_for(value) if inspect.isawaitable(value) else value


class _CallContext:
    """Implements `redea.Context`."""

    def __init__(self, invoke: m.Invoke, channel: Channel) -> None:
        self.key, self.session, self.workspace = invoke.key, invoke.session, invoke.workspace
        self.state, self.deps = copy.deepcopy(invoke.state), DEPS.get()
        self.settings = SettingValues(invoke.settings)
        self._invoke, self._channel = invoke, channel
        self._committed = invoke.state
        self._view: Json | None = None
        self._is_job = False

    @property
    def cancelled(self) -> bool:
        return self._channel.cancelled

    def progress(self, text: str) -> None:
        self._channel.send(m.ShowProgress(valid(str(text)[:_MAX_PROGRESS_CHARS])))

    def view(self, type: str, **content: Any) -> None:
        self._view = copy_as_json({"type": type, **content}, "the view", _MAX_VIEW_BYTES)

    def background(self, message: str = "") -> None:
        if (self._invoke.kind, self._invoke.stage) != ("tool", "run"):
            raise UsageError("Only a tool can go on as a job.")
        if not self._is_job:
            result = self._with_changes(valid(message))
            self._is_job, self._committed = True, copy.deepcopy(self.state)
            self._channel.send(m.BecomeJob(result))

    def finish(self, text: str | None, is_string: bool) -> m.Finished:
        """Return the call's result, together with its changes to `state`."""
        try:
            result = self._with_changes(text)
        except ValueError as error:
            lost = f"It ran to its end, but its changes to ctx.state were dropped: {error}."
            result = m.Finished(f"{lost} It returned: {text}", "error")
        if self._is_job and (result.values or result.removed):
            note = "[Changes to ctx.state after ctx.background() are not kept.]"
            result = m.Finished(f"{text}\n{note}")
        result.is_string = is_string
        return result

    def _with_changes(self, text: str | None) -> m.Finished:
        # A copy, which a thread that keeps running cannot change.
        old, new = self._committed, copy_as_json(self.state, "ctx.state", _MAX_STATE_BYTES)
        # Compared as JSON, since in Python 1 == True.
        same = {key for key in new if key in old and json.dumps(new[key]) == json.dumps(old[key])}
        values = {key: value for key, value in new.items() if key not in same}
        return m.Finished(text, None, values, tuple(k for k in old if k not in new), self._view)
