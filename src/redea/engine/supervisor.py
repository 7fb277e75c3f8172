"""Runs one effect at a time, and cuts it short for an interrupt, a stop or the deadline."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from redea.engine.log import Log
from redea.session.effects import End
from redea.session.limits import out_of_time, time_left
from redea.settings.declare import Settings

INTERRUPTED = End("interrupted", "The run was interrupted.")
STOPPED = End("interrupted", "The run was told to stop.")

Work = Callable[[], Awaitable[End | None]]


class Supervisor:
    def __init__(
        self, log: Log, settings: Callable[[], Settings], now: Callable[[], float]
    ) -> None:
        self._log, self._settings, self._now = log, settings, now
        self.halt: End | None = None  # once set, no effect starts
        self._task: asyncio.Future[End | None] | None = None
        self._idle = False  # the task only waits, so there is nothing to let finish

    def interrupt(self) -> None:
        self.halt = INTERRUPTED
        self._cancel()

    def stop(self, grace: float, end: End) -> None:
        self.halt = self.halt or end
        asyncio.get_running_loop().call_later(0 if self._idle else grace, self._cancel)

    def _cancel(self) -> None:
        task = self._task
        # A second cancellation would cut the first one's clean-up short.
        if self.halt and isinstance(task, asyncio.Task) and not task.cancelling():
            task.cancel()

    async def wait(self, until: Work, *, timed: bool) -> End | None:
        self._idle = True
        try:
            await self._log.commit()
            return await self.do(until, timed=timed)
        finally:
            self._idle = False

    async def do(self, work: Work, *, timed: bool = True) -> End | None:
        if self.halt:
            return None
        log, settings = self._log, self._settings()
        left = time_left(log.ledger, settings, self._now()) if timed else None
        self._task = task = asyncio.ensure_future(work())
        # With no time left, `decide` allows only what must precede the end, such as recovery.
        await asyncio.wait([task], timeout=left if left and left > 0 else None)
        if not task.done():
            self.halt = self.halt or out_of_time(log.state, log.ledger, settings, math.inf)
            self._cancel()
            await asyncio.wait([task])
        self._task = None
        return None if task.cancelled() else task.result()
