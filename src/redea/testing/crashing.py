"""Crashing an agent before and after each of its writes to the journal."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redea.api.blocking import block_on
from redea.api.harness import Harness, Result, Task
from redea.config.paths import find_paths
from redea.engine.world import Services
from redea.journal.contract import Batch, Lease, StoreError
from redea.journal.sqlite import SqliteStore


class _Crashed(StoreError):
    pass


class Crash:
    """One place at which to crash, and a store of its own."""

    def __init__(self, point: int, home: str) -> None:
        self._point, self._home = point, home
        self._passed = 0
        self.place: str | None = None  # where it crashed, once it has

    def __repr__(self) -> str:
        return f"<crash {self.place or 'that never came'}>"

    def run(
        self, prompt: Task, *, session: str = "test", approve: bool = False, **options: Any
    ) -> Result:
        """As `redea.run`. If the crash comes, the session is resumed as a new process would.

        With `approve`, every request for approval is granted.
        """

        async def attempt() -> Result:
            async with _Doomed(self, **options) as harness:
                started = await harness.start(prompt, session=session)
                result = await started.wait()
                while approve and (await harness._host.folded(session)).state.approvals:
                    await started.decide(True)
                    result = await started.wait()
                return result

        try:
            return block_on(attempt())
        except _Crashed:
            return block_on(attempt())

    def _pass(self, place: str) -> bool:
        self._passed += 1
        if self._passed == self._point:
            self.place = place
        return self._passed == self._point


class _DyingStore(SqliteStore):
    """Nothing is written after the crash, and the driver acts only on what is written."""

    crash: Crash
    dead = False

    async def append(self, lease: Lease, batch: Batch) -> None:
        kinds = ", ".join(record.kind for record in batch.records)
        self._risk(f"before writing {kinds}")
        await super().append(lease, batch)
        self._risk(f"after writing {kinds}")

    def _risk(self, place: str) -> None:
        if self.dead or self.crash._pass(place):
            self.dead = True
            raise _Crashed(f"A simulated crash {self.crash.place}.")


class _Doomed(Harness):
    def __init__(self, crash: Crash, **options: Any) -> None:
        super().__init__(**options)
        self._crash = crash

    async def _services(self) -> Services:
        environ = {**os.environ, "REDEA_HOME": self._crash._home}
        store = await _DyingStore.open(Path(self._crash._home))
        store.crash = self._crash
        return Services(store, find_paths(environ), environ)


def crashes() -> Iterator[Crash]:
    """Each place at which a run can crash, in turn. The last is a run that does not crash.

    Set the outside world up afresh in the loop's body, call `run`, and check the world.
    """
    for point in itertools.count(1):
        with tempfile.TemporaryDirectory() as home:
            yield (crash := Crash(point, home))
        if crash.place is None:
            return
