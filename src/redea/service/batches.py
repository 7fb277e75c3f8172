"""Reads, stops and retries the tasks of a batch together. A batch is the tasks that name it."""

import asyncio
import contextlib
from collections.abc import Mapping

from redea.engine.log import load, waiting_commands
from redea.errors import UsageError
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session.commands import Interrupt, Set
from redea.session.summary import Summary
from redea.text import abridged
from redea.views.batches import STOPPED, UNDER_WAY, Batch, TaskRow, batch_of, task_row

_AT_ONCE = 16  # interrupts, each of which may have to own its session for a moment


class Batches:
    """The batches of one store. A task's log is read again only if something has changed."""

    def __init__(self, client: LocalClient) -> None:
        self._client, self._store = client, client.services.store
        self._rows: dict[str, tuple[object, TaskRow]] = {}  # each with what it was made from

    async def _members(self, name: str) -> list[Summary]:
        found = await self._store.sessions()
        if members := [summary for summary in found if name and summary.batch == name]:
            return members
        names = list(dict.fromkeys(summary.batch for summary in reversed(found) if summary.batch))
        known = f"There are: {', '.join(abridged(names, 10))}." if names else "`submit` makes one."
        raise UsageError(f"There is no batch {name}. {known}")

    async def tasks(self, name: str) -> list[str]:
        """The sessions of a batch, in the order in which they were submitted."""
        return [summary.id for summary in await self._members(name)]

    async def read(self, name: str) -> Batch:
        pending, rows = await self._store.pending_inboxes(), []
        for member in await self._members(name):
            version = member.seq, member.owner, pending.get(member.id)
            if member.id not in self._rows or self._rows[member.id][0] != version:
                inbox = await waiting_commands(self._store, member.id)
                found = await load(self._store, member.id)
                row = task_row(
                    member.id, found.state, found.ledger, inbox, is_owned=bool(member.owner)
                )
                self._rows[member.id] = version, row
            rows.append(self._rows[member.id][1])
        return batch_of(name, rows)

    async def interrupt(self, name: str, actor: str, seconds: float) -> list[str]:
        """Stop every task that is not over, and return them."""
        tasks = [x.id for x in (await self.read(name)).tasks if x.status in (*UNDER_WAY, "waiting")]
        stop = Interrupt(id=self._client.services.new_id(), actor=actor)
        await stop_together(self._client, dict.fromkeys(tasks, stop), seconds)
        return tasks

    async def retry(self, name: str, start: Start, actor: str) -> tuple[list[str], list[str]]:
        """Resume the tasks that have stopped. Any new settings also reach those under way.

        Returns the tasks that were resumed, and those that were left, as a safety stop ended them.
        """
        client, resumed, left = self._client, list[str](), list[str]()
        for task in (await self.read(name)).tasks:
            if task.status in STOPPED:
                ended = (await load(self._store, task.id)).state.ended
                (left if ended and ended.cause == "refusal" else resumed).append(task.id)
            elif task.status != "done" and (values := start.values):
                await client.enqueue(task.id, Set(values, id=client.services.new_id(), actor=actor))
        for session in resumed:
            await client.start(session, start)
        return resumed, left


async def stop_together(
    client: LocalClient, interrupts: Mapping[str, Interrupt], seconds: float
) -> None:
    """Interrupt sessions so that none takes the slot that another frees.

    Waits up to `seconds` for each session's owner to take its interrupt.
    """
    owned = {session for session in interrupts if await client.owner(session)}
    for session in sorted(interrupts, key=owned.__contains__):
        with contextlib.suppress(UsageError):  # it has been purged
            await client.enqueue(session, interrupts[session])
    turn = asyncio.Semaphore(_AT_ONCE)

    async def apply(session: str) -> None:
        async with turn:
            with contextlib.suppress(UsageError):
                await client.apply_without_run(session, interrupts[session], seconds)

    await asyncio.gather(*map(apply, interrupts))
