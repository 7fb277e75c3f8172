"""Hands back the tasks for which this worker lacks something, and remembers what it lacks.

A task that was handed back returns to Temporal's queue. It fails only once every live worker has
had it for long enough that the lack is unlikely to be one worker's own.
"""

import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from redea.config.declarations import SETUP
from redea.engine.log import Log
from redea.errors import Fault, RedeaError
from redea.fleet.slots import Slots
from redea.session.events import HandedBack
from redea.text import one_line

_REMEMBERED_FOR = 60.0  # seconds, after which one such task is tried again
_PACE = 0.5  # seconds between two tasks that are handed back, so that a long queue does not spin


class Lack(NamedTuple):
    fault: Fault | None  # none if it is the worker's settings that refuse the task
    text: str


def _kinds(log: Log) -> dict[Fault | None, tuple[str, ...]]:
    """For each fault that concerns only some tasks, what those like this one have in common."""
    task, setup = log.ledger.task, log.state.requested_settings.get(SETUP.key, "")
    assert task
    pushing: dict[Fault | None, tuple[str, ...]] = {"push": ("push", task.repo)}
    return {
        "fetch": ("fetch", task.repo),
        "program": ("program", task.repo, str(setup)),
        **(pushing if task.branch else {}),
    }


class Lacks:
    """What one worker has found that it lacks."""

    def __init__(
        self,
        worker: str,
        slots: Slots,
        patience: float,
        live_workers: Callable[[], Awaitable[set[str]]],
        report: Callable[[str], None],
    ) -> None:
        self._worker, self._slots, self._patience = worker, slots, patience
        self._live_workers, self._report = live_workers, report
        self._known: dict[tuple[str, ...], tuple[Lack, float]] = {}  # each until a time, by kind

    def note(self, log: Log, fault: Fault, text: str) -> Lack:
        """Remember that this worker could not run a task, and so cannot run those like it."""
        lack, kind = Lack(fault, text), _kinds(log).get(fault)
        if kind not in self._known:
            self._report(f"This worker hands back tasks like {log.session}. {one_line(text, 600)}")
        if kind:
            self._known[kind] = lack, time.monotonic() + _REMEMBERED_FOR
        return lack

    def known_for(self, log: Log) -> Lack | None:
        """What this worker is known to lack for a task. A task that someone resumes is tried."""
        now, is_retried = time.monotonic(), log.state.outcome == "failed"
        self._known = {kind: found for kind, found in self._known.items() if found[1] > now}
        found = (self._known[kind][0] for kind in _kinds(log).values() if kind in self._known)
        return None if is_retried else next(found, None)

    async def hand_back(self, log: Log, lack: Lack, now: float) -> None:
        """Leave a task to the other workers. Raises RedeaError if none of them can run it."""
        self._slots.close_for(_PACE)
        earlier, patience = log.ledger.handed_back, self._patience if lack.fault else 0.0
        deadline = (earlier[0].time if earlier else now) + patience
        own = [event.time for event in earlier if event.worker == self._worker]
        if log.ledger.placement_times or not own or own[-1] < deadline <= now:
            log.record(HandedBack(self._worker, lack.text))
            await log.commit()
        # Without a key or room a worker can run nothing, so such tasks wait until that is mended.
        if now >= deadline and lack.fault not in ("key", "disk"):
            unable = {event.worker for event in log.ledger.handed_back if event.time >= deadline}
            if (live := await self._live_workers()) and live <= unable:
                raise RedeaError(f"No worker can run this task. {lack.text} Then resume it.")
