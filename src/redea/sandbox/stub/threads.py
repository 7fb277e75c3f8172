"""Runs work in another thread and waits for it.

Landlock and seccomp bind only the thread that enters them, and the threads and processes that it
starts. So a thread can confine commands more tightly than the stub.
"""

from __future__ import annotations

import _thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")


class Thread:
    """A thread that lasts until it is stopped."""

    def __init__(self) -> None:
        self.given, self.done = _thread.allocate_lock(), _thread.allocate_lock()
        self.given.acquire()
        self.done.acquire()
        self.work: Callable[[], Any] | None = None
        self.outcome: tuple[Any, BaseException | None] = None, None
        _thread.start_new_thread(self.serve, ())

    def serve(self) -> None:
        while self.given.acquire() and self.work:
            try:
                self.outcome = self.work(), None
            except BaseException as error:
                self.outcome = None, error
            self.done.release()

    def run(self, work: Callable[[], T]) -> T:
        self.work = work
        self.given.release()
        self.done.acquire()
        value: T
        (value, error), self.work, self.outcome = self.outcome, None, (None, None)
        if error:
            raise error
        return value

    def stop(self) -> None:
        self.given.release()


def in_thread(prepare: Callable[[], None], work: Callable[[], T]) -> T:
    """Run `prepare` and then `work` in a new thread, which then ends."""

    def both() -> T:
        prepare()
        return work()

    thread = Thread()
    try:
        return thread.run(both)
    finally:
        thread.stop()
