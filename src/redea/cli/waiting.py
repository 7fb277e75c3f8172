"""`wait`: following a session that some other process drives, such as a worker of the fleet."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from redea.cli.command import (
    Arguments,
    argument,
    as_json,
    command,
    find_session,
    opened,
    remark,
    say,
)
from redea.cli.ending import STATUSES, report
from redea.cli.progress import Progress
from redea.engine.dispatching import is_submitted, is_unfinished
from redea.engine.folding import Folded, load
from redea.engine.inbox import commands_for
from redea.engine.rebuilding import unkept
from redea.engine.world import Observer, Services, Unobserved
from redea.errors import RedeaError
from redea.journal.contract import events
from redea.session.events import RunEnded
from redea.text import one_line
from redea.views.transcript import Line

_QUEUED_FOR = 5.0


@command(
    argument("ids", nargs="+", metavar="ID", help="with several, print a line as each one ends"),
    argument("--json", action="store_true", help="print events instead of the answer"),
)
async def wait(args: Arguments) -> int:
    async with opened() as services:
        sessions = list(dict.fromkeys([await find_session(services.store, id) for id in args.ids]))
        if len(sessions) == 1:
            return await follow(services, sessions[0], Folded(), json=args.json)
        async with _patiently(services, sessions):
            ends = (_tell_end(services, session, json=args.json) for session in sessions)
            statuses = await asyncio.gather(*ends)
    return next(filter(None, statuses), 0)


async def follow(services: Services, session: str, seen: Folded, *, json: bool) -> int:
    """Show what comes after `seen`, and end as `run` would."""
    progress, begun = Progress(session, json=json), seen.ledger.seq
    progress.on_fleet = await is_submitted(services.store, session)
    async with _patiently(services, [session]):
        ended = await _until_rest(services, session, seen, progress)
    if json and ended.seq <= begun:
        print(as_json(ended))
    if seen.ledger.task and (large := await unkept(services.store, session)):
        text = f"Too large for the diff, and kept on the worker for a day: {', '.join(large[:20])}"
        progress.show(Line("warning", text))
    report(session, seen, ended, progress, begun, json=json)
    return STATUSES[ended.outcome]


@contextlib.asynccontextmanager
async def _patiently(services: Services, sessions: list[str]) -> AsyncIterator[None]:
    """Says why nothing happens. An outage must not pass for the failure of a task."""
    store = services.store

    async def hint() -> None:
        await asyncio.sleep(_QUEUED_FOR)
        mail = await store.mail()
        owners = [await store.owner(session) for session in sessions]
        if not any(owners) and not mail.keys().isdisjoint(sessions):
            remark("Queued, until a `redea worker` has a free slot.")

    store.outlast_outages(remark)
    hinting = asyncio.create_task(hint())
    try:
        yield
    finally:
        hinting.cancel()


async def _tell_end(services: Services, session: str, *, json: bool) -> int:
    seen = await load(services.store, session)
    try:
        ended = await _until_rest(services, session, seen, Unobserved())
    except _Abandoned as error:
        ended = RunEnded(session, "failed", str(error))
    room = 100 if ended.outcome == "done" else 600  # a failure's remedy comes last
    say(as_json(ended) if json else f"{session}  {ended.outcome}  {one_line(ended.text, room)}")
    return STATUSES[ended.outcome]


class _Abandoned(RedeaError):
    pass


async def _until_rest(
    services: Services, session: str, seen: Folded, observer: Observer
) -> RunEnded:
    store = services.store
    while True:
        # The log is read last: whatever has left the inbox, or its owner, is in it by then.
        mail = await commands_for(store, session)
        owned = seen.ledger.task is None and await store.owner(session) is not None
        async for event in events(store, session, seen.ledger.seq):
            await seen.follow(store, session, event)
            observer.event(event)
        if not (seen.ledger.task and is_unfinished(seen.state, mail, services.now())):
            if seen.state.ended and not (owned and mail):
                return seen.state.ended
            if not owned:
                raise _Abandoned(
                    f"Session {session} is not running. `redea resume` goes on with it."
                )
        await store.await_events(session, seen.ledger.seq)
