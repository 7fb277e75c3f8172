"""Crashes an agent before and after each of its writes to the journal, and resumes it."""

import itertools
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from redea.api.arguments import History, Task
from redea.api.blocking import block_on
from redea.api.harness import Harness
from redea.api.results import Result
from redea.journal.contract import Batch, Lease, StoreError
from redea.journal.sqlite import SqliteStore
from redea.service.library import LibraryClient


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
        self,
        prompt: Task,
        *,
        session: str = "test",
        history: History = (),
        approve: bool = False,
        **options: Any,
    ) -> Result:
        """As `redea.run`. If the crash comes, the session is resumed as a new process would.

        With `approve`, every request for approval is granted.
        """
        return self._survive(
            lambda harness: harness.run(prompt, session=session, history=history), approve, options
        )

    def send(
        self,
        text: str,
        *,
        session: str = "test",
        id: str | None = None,
        history: History = (),
        approve: bool = False,
        **options: Any,
    ) -> Result:
        """As `redea.send`. If the crash comes, the message is sent again with the same id."""
        id = id or os.urandom(8).hex()
        return self._survive(
            lambda harness: harness.send(text, session=session, id=id, history=history),
            approve,
            options,
        )

    def _survive(
        self, work: Callable[[Harness], Awaitable[Result]], approve: bool, options: dict[str, Any]
    ) -> Result:
        async def attempt() -> Result:
            async with _CrashingHarness(self, **options) as harness:
                result = await work(harness)
                while approve and result.requests:
                    await (session := await harness.open(result.session)).decide(True)
                    result = await session.wait()
                return result

        try:
            return block_on(attempt())
        except _Crashed:
            return block_on(attempt())

    def _is_due(self, place: str) -> bool:
        self._passed += 1
        if self._passed == self._point:
            self.place = place
        return self._passed == self._point


class _CrashingStore(SqliteStore):
    """A store that fails at one chosen point, and writes nothing afterwards.

    The driver acts only on what is written, so that is as good as killing the process.
    """

    crash: Crash
    dead = False

    async def append(self, lease: Lease, batch: Batch) -> None:
        kinds = ", ".join(record.kind for record in batch.records)
        self._maybe_crash(f"before writing {kinds}")
        await super().append(lease, batch)
        self._maybe_crash(f"after writing {kinds}")

    def _maybe_crash(self, place: str) -> None:
        if self.dead or self.crash._is_due(place):
            self.dead = True
            raise _Crashed(f"A simulated crash {self.crash.place}.")


class _CrashingHarness(Harness):
    def __init__(self, crash: Crash, **options: Any) -> None:
        super().__init__(**options)
        self._crash = crash

    async def _connect(self) -> AbstractAsyncContextManager[LibraryClient]:
        environ = {**os.environ, "REDEA_HOME": self._crash._home}
        store = await _CrashingStore.open(Path(self._crash._home))
        store.crash = self._crash
        return LibraryClient.connect(self._options, environ=environ, store=store)


def crashes() -> Iterator[Crash]:
    """Each place at which a run can crash, in turn. The last is a run that does not crash.

    Set the outside world up afresh in the loop's body, call `run`, and check the world.
    """
    for point in itertools.count(1):
        with tempfile.TemporaryDirectory() as home:
            yield (crash := Crash(point, home))
        if crash.place is None:
            return
