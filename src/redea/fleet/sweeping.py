"""Telling Temporal of sessions that have mail.

Senders only write to the inbox, so they need no access to Temporal, and there is no moment between
two writes for them to crash in.
"""

import asyncio
from datetime import timedelta

from temporalio.client import Client

from redea.fleet.orchestration import SESSIONS, Session
from redea.journal.contract import Store
from redea.session.events import RunEnded, RunStarted, Submitted

# How long a worker that dies while it holds a workflow's task delays that.
TASK_TIMEOUT = timedelta(seconds=4)
_AT_ONCE = 16
_PAUSE = 0.05
_SUBMITTING = 0.5


async def sweep(store: Store, client: Client) -> None:
    """For ever. Waking a session twice does no harm, so a new sweeper may know nothing."""
    known: dict[str, int] = {}
    untold: dict[str, bool] = {}  # whether each has begun
    while True:
        mail = await store.mail()
        known = {session: last for session, last in known.items() if mail.get(session) == last}
        for session in sorted(mail.keys() - known.keys(), key=mail.__getitem__):
            # A task is four events, and a fifth means that it has begun.
            if first := await store.read(session, 1, 4):
                known[session] = mail[session]
                if isinstance(first[0], Submitted):
                    untold[session] = len(first) > 3
        # An approval must not wait for thousands of new tasks to be announced.
        batch = sorted(untold, key=untold.__getitem__, reverse=True)[:_AT_ONCE]
        await asyncio.gather(*(_wake(client, session, untold.pop(session)) for session in batch))
        if not untold:
            await asyncio.sleep(_PAUSE)
            await (asyncio.sleep(_SUBMITTING) if len(known) < len(mail) else store.await_any_mail())


async def wake_unfinished(store: Store, client: Client) -> None:
    """Those that have no mail, since they were running or are waiting for a timer."""
    for listing in await store.sessions():
        if any(isinstance(event, Submitted) for event in listing.first):
            edges = [event for event in listing.last if isinstance(event, RunStarted | RunEnded)]
            if edges and (isinstance(edges[-1], RunStarted) or edges[-1].wake_at):
                await _wake(client, listing.id, True)


async def _wake(client: Client, session: str, begun: bool) -> None:
    await client.start_workflow(
        Session.run,
        begun,
        id=session,
        task_queue=SESSIONS,
        task_timeout=TASK_TIMEOUT,
        start_signal="wake",
    )
