"""Functions that are passed to the library, and run in the caller's process."""

import asyncio
import collections
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from redea.errors import RedeaError, UsageError
from redea.extensions.adapter import GRACE, Attendant, adapt
from redea.extensions.calling import perform
from redea.extensions.declare import Declaration, declaration_of, refuse_while_loading
from redea.extensions.messages import Answer, Detach, Finished, Invoke, Progress
from redea.extensions.remote import blocks_on_remote
from redea.extensions.shapes import Shape, from_json
from redea.extensions.signatures import Callee, Declared
from redea.tools.contract import Tool

SCOPE = "functions"
_BACKLOG = 1000
# The keys of the calls that still run. A thread outlives the session that started it.
_running: list[str] = []


def as_tool(function: Callable[..., Any]) -> Tool:
    refuse_while_loading()
    declared = Declared(function)
    if (kind := declared.declaration.kind) != "tool":
        raise UsageError(f"`{declared.name}` is no tool. Put a @redea.{kind} in an extension file.")
    return adapt(declared.describe(SCOPE), _Here(declared))


def returned_value(function: Callable[..., Any], text: str) -> Any:
    """A result's text as what the function returned, as far as its annotation tells."""
    try:
        kind = Callee(function, (declaration_of(function) or Declaration()).names).returns
        Shape(kind)
    except (UsageError, TypeError, NameError):
        kind = Any
    # A returned string is never quoted, so a text that decodes to one is the string itself.
    with contextlib.suppress(ValueError):
        if type(value := from_json(kind, text)) is not str:
            return value
    with contextlib.suppress(ValueError):
        return Shape(kind).convert(text, strict=True)
    with contextlib.suppress(ValueError):  # the function broke its annotation's promise
        return from_json(Any, text)
    return text


class _Here:
    killable = False

    def __init__(self, declared: Declared) -> None:
        self._declared = declared

    async def __call__(self, invoke: Invoke, attendant: Attendant) -> Finished:
        if invoke.role == "reconcile" and invoke.key in _running:
            raise RedeaError(f"`{invoke.name}` is still running, so it may yet take effect.")
        line = _Thread(self._declared, invoke, attendant)
        try:
            return await line.follow()
        except asyncio.CancelledError:
            line.cancel()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(line.follow(), GRACE)
            raise


class _Thread:
    """Runs one call. An async function's thread only waits, while the caller's loop runs it."""

    def __init__(self, declared: Declared, invoke: Invoke, attendant: Attendant) -> None:
        self.cancelled = False
        self._declared, self._invoke, self._attendant = declared, invoke, attendant
        self._loop, self._home = asyncio.get_running_loop(), threading.get_ident()
        self._progress = collections.deque[Progress](maxlen=_BACKLOG)
        self._detach: Detach | None = None
        self._end: Finished | BaseException | None = None
        self._wake, self._woken = asyncio.Event(), False
        self._tasks: set[asyncio.Task[Any]] = set()
        if invoke.role == "run":
            _running.append(invoke.key)
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._work], name=invoke.name, daemon=True).start()

    def _work(self) -> None:
        end: Finished | BaseException
        try:
            end = perform(self._declared, self._invoke, self)
        except BaseException as error:
            end = error
        if self._invoke.role == "run":
            _running.remove(self._invoke.key)
        self._end = end
        self._signal()

    def _signal(self) -> None:
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody listens
                self._loop.call_soon_threadsafe(self._wake.set)

    async def follow(self) -> Finished:
        while True:
            self._wake.clear()
            self._woken, end = False, self._end
            if self._detach and not self._attendant.detached.done():
                await self._attendant.hear(self._detach)
            for _ in range(len(self._progress)):
                await self._attendant.hear(self._progress.popleft())
            if isinstance(end, BaseException):
                raise end
            if end is not None:
                return end
            await self._wake.wait()

    def cancel(self) -> None:
        self.cancelled = True
        for task in list(self._tasks):
            with contextlib.suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def tell(self, news: Progress | Detach) -> None:
        if isinstance(news, Detach):
            self._detach = news
        else:
            self._progress.append(news)
        self._signal()

    def remote(self, program: str) -> Answer:
        if threading.get_ident() == self._home:
            raise UsageError(
                "This call of a @redea.remote function would block the event loop that has to "
                "serve it. Make the function `async def`, or call it with asyncio.to_thread."
            )
        answer: Answer = self._on_loop(self._attendant.remote(program))
        return answer

    def settle(self, awaitable: Awaitable[Any]) -> Any:
        declared = self._declared
        callees = filter(None, (declared.callee, declared.reconcile, declared.key))
        if any(blocks_on_remote(callee.function) for callee in callees):
            return _unpacked(asyncio.run(self._guarded(awaitable)))
        return self._on_loop(awaitable)

    def _on_loop(self, awaitable: Awaitable[Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(self._guarded(awaitable), self._loop)
        return _unpacked(future.result())

    async def _guarded(self, awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        """Exceptions travel as values, since SystemExit in a task would stop the whole loop."""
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


def _unpacked(pair: tuple[Any, BaseException | None]) -> Any:
    value, error = pair
    if error is not None:
        raise error
    return value
