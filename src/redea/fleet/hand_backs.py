"""Hands back the tasks for which this worker lacks something, such as a key or a program.

A task that is handed back returns to Temporal's queue, since another worker may have what it needs.
It fails only when `fleet.patience` has passed, and every live worker has handed it back since then.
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


class Obstacle(NamedTuple):
    """Why this worker cannot run a task."""

    fault: Fault | None  # none if it is the worker's settings that refuse the task
    text: str


def _scopes(log: Log) -> dict[Fault | None, tuple[str, ...]]:
    """For each fault that affects only some tasks, a key that all the affected tasks share.

    A failed fetch, for example, affects the tasks of one repository.
    """
    task, setup = log.ledger.task, log.state.requested_settings.get(SETUP.key, "")
    assert task
    scopes: dict[Fault | None, tuple[str, ...]] = {
        "fetch": ("fetch", task.repo),
        "program": ("program", task.repo, str(setup)),
    }
    if task.branch:
        scopes["push"] = "push", task.repo
    return scopes


class HandBacks:
    """Hands tasks back, and remembers each obstacle so that similar tasks go back untried."""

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
        self._known: dict[tuple[str, ...], tuple[Obstacle, float]] = {}  # by scope, with its expiry

    def note(self, log: Log, fault: Fault, text: str) -> Obstacle:
        """Remember that this worker could not run a task, and so cannot run those like it."""
        obstacle, kind = Obstacle(fault, text), _scopes(log).get(fault)
        if kind not in self._known:
            self._report(f"This worker hands back tasks like {log.session}. {one_line(text, 600)}")
        if kind:
            self._known[kind] = obstacle, time.monotonic() + _REMEMBERED_FOR
        return obstacle

    def known_for(self, log: Log) -> Obstacle | None:
        """What this worker is known to lack for a task. A task that someone resumes is tried."""
        now, is_retried = time.monotonic(), log.state.outcome == "failed"
        self._known = {kind: found for kind, found in self._known.items() if found[1] > now}
        found = (self._known[kind][0] for kind in _scopes(log).values() if kind in self._known)
        return None if is_retried else next(found, None)

    async def hand_back(self, log: Log, obstacle: Obstacle, now: float) -> None:
        """Leave a task to the other workers. Raises RedeaError if none of them can run it."""
        self._slots.close_for(_PACE)
        earlier, patience = log.ledger.handed_back, self._patience if obstacle.fault else 0.0
        deadline = (earlier[0].time if earlier else now) + patience
        own = [event.time for event in earlier if event.worker == self._worker]
        # A task comes back many times. Record only a real try, this worker's first hand-back, and
        # its first after the deadline.
        if log.ledger.placement_times or not own or own[-1] < deadline <= now:
            log.record(HandedBack(self._worker, obstacle.text))
            await log.commit()
        # Without a key or room a worker can run nothing, so such tasks wait until that is mended.
        if now >= deadline and obstacle.fault not in ("key", "disk"):
            unable = {event.worker for event in log.ledger.handed_back if event.time >= deadline}
            if (live := await self._live_workers()) and live <= unable:
                raise RedeaError(f"No worker can run this task. {obstacle.text} Then resume it.")
