"""`run` and `send` for code that is not async. Each call opens a harness, and closes it."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from redea.api.arguments import History, StrPath, Task
from redea.api.harness import Harness
from redea.api.results import Result
from redea.directors.contract import Director

T = TypeVar("T")


def run(
    prompt: Task,
    *,
    session: str | None = None,
    model: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    workspace: StrPath | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    deps: Any = None,
    history: History = (),
    directors: Sequence[Director] = (),
    extensions: Sequence[StrPath] = (),
    role: str | None = None,
    coding_tools: bool = True,
    answer: Any = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Run a prompt or a workflow until it stops. If `session` exists, go on with it instead, or
    report how it ended."""
    harness = Harness(
        model=model,
        base_url=base_url,
        api_key=api_key,
        workspace=workspace,
        tools=tools,
        deps=deps,
        directors=directors,
        extensions=extensions,
        role=role,
        coding_tools=coding_tools,
        answer=answer,
        settings=settings,
    )
    return block_on(_within(harness, lambda: harness.run(prompt, session=session, history=history)))


def send(
    text: str,
    *,
    session: str | None = None,
    id: str | None = None,
    model: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    workspace: StrPath | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    deps: Any = None,
    history: History = (),
    directors: Sequence[Director] = (),
    extensions: Sequence[StrPath] = (),
    role: str | None = None,
    coding_tools: bool = True,
    answer: Any = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Add a turn to a conversation, which starts if need be, and wait for the answer.

    If `id` was sent before, nothing is added: that turn is finished, or reported.
    """
    harness = Harness(
        model=model,
        base_url=base_url,
        api_key=api_key,
        workspace=workspace,
        tools=tools,
        deps=deps,
        directors=directors,
        extensions=extensions,
        role=role,
        coding_tools=coding_tools,
        answer=answer,
        settings=settings,
    )
    return block_on(
        _within(harness, lambda: harness.send(text, session=session, id=id, history=history))
    )


async def _within(harness: Harness, work: Callable[[], Awaitable[Result]]) -> Result:
    async with harness:
        return await work()


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, from code that is not async."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _in_a_thread(work)
    return asyncio.run(work)


def _in_a_thread(work: Coroutine[Any, Any, T]) -> T:
    """Run it on a loop of its own, since the caller's, as in a notebook, is already running."""
    outcome: Future[T] = Future()
    started: Future[asyncio.Task[Any] | None] = Future()

    async def main() -> None:
        started.set_result(asyncio.current_task())
        try:
            outcome.set_result(await work)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[main()], name="redea")
    thread.start()
    try:
        return outcome.result()
    except KeyboardInterrupt:
        if task := started.result():
            with contextlib.suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)
        raise
    finally:
        thread.join()
