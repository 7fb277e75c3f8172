"""Decides when a worker asks Temporal for another task.

A worker that cannot work asks for none, so the queue stays in order and no slot is held.
"""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

from redea.config.declarations import FLEET_FREE_MB
from redea.errors import EnvironmentFault
from redea.journal.contract import Store, StoreError
from redea.session import events as e
from redea.session.retries import FAULTS, QUOTA_PAUSE

# While the provider fails, the seconds between the single tasks that try it again.
_PROBE_EVERY = {"outage": 10.0, "key": 60.0}
_POLL, _STORE_SILENCE = 0.25, 4.0  # seconds


class Slots(CustomSlotSupplier):
    """A fixed number of slots, which close while the disk, the store or the provider fails."""

    def __init__(
        self, count: int, folder: Path, free_mb: int, report: Callable[[str], None]
    ) -> None:
        self._free, self._loop = asyncio.Semaphore(count), asyncio.get_running_loop()
        self._folder, self._free_mb, self._report = folder, free_mb, report
        self._closed_until = 0.0  # on the monotonic clock
        self._probe_every = 0.0  # zero while the provider answers
        self._is_full = False
        self._store_answered_at = time.monotonic()

    @property
    def reaches_store(self) -> bool:
        return time.monotonic() - self._store_answered_at < _STORE_SILENCE

    async def watch_store(self, store: Store) -> None:
        """Keep `reaches_store` true, for as long as the store answers."""
        while True:
            with contextlib.suppress(StoreError):
                await store.heads(())
                self._store_answered_at = time.monotonic()
            await asyncio.sleep(1)

    def close_for(self, seconds: float) -> None:
        self._closed_until = max(self._closed_until, time.monotonic() + seconds)

    def follow_provider(self, event: e.Event) -> None:
        """Learn from a running task's event whether the provider answers."""
        if isinstance(event, e.AssistantMessage) and self._probe_every:
            self._report("The provider answers again.")
            self._closed_until = self._probe_every = 0.0
        elif isinstance(event, e.RequestFailed) and event.failure in FAULTS:
            self.close_for(min(event.retry_at - event.time, QUOTA_PAUSE))
        elif isinstance(event, e.RunEnded) and event.cause in _PROBE_EVERY:
            if not self._probe_every:
                self._report(f"Taking one task now and then, until this passes: {event.text}")
            self._probe_every = _PROBE_EVERY[event.cause]
            self.close_for(self._probe_every)

    def check_room(self) -> None:
        """Raise EnvironmentFault if the disk is nearly full."""
        try:
            free = shutil.disk_usage(self._folder).free >> 20
        except OSError:
            free = 0
        if free < self._free_mb:
            raise EnvironmentFault(
                "disk",
                f"It has {free:,} MB free in {self._folder}, and {FLEET_FREE_MB.key} is "
                f"{self._free_mb:,}. Free some space there.",
            )

    def _is_open(self) -> bool:
        was_full, self._is_full = self._is_full, False
        try:
            self.check_room()
        except EnvironmentFault as error:
            self._is_full = True
            if not was_full:
                self._report(f"This worker takes no tasks for now. {error}")
        return self.reaches_store and not self._is_full and time.monotonic() >= self._closed_until

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        await self._free.acquire()
        try:
            while not self._is_open():
                await asyncio.sleep(_POLL)
        except asyncio.CancelledError:
            self._free.release()
            raise
        self.close_for(self._probe_every)  # while the provider fails, one task at a time tries it
        return SlotPermit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> None:
        """Give no slot for an eager activity, which would bypass the queue."""

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        """Do nothing, since a slot counts from its reservation."""

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        if not self._loop.is_closed():  # Temporal calls this from a thread of its own
            self._loop.call_soon_threadsafe(self._free.release)
