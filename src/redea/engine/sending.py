"""Sending a command to a session from any process."""

import asyncio

from redea.engine import dispatching, inbox
from redea.engine.compactor import Compactor
from redea.engine.log import Log, own
from redea.engine.models import Models
from redea.engine.opening import Options, settings_of
from redea.engine.world import Observer, Services
from redea.journal.contract import Owned
from redea.session.commands import Approve, Command, Compact, Deny, Settle

_POLL = 0.02


async def deliver(
    services: Services,
    session: str,
    command: Command,
    observer: Observer,
    options: Options,
    patience: float,
) -> bool:
    """Whether the command was applied in time. If not, it waits in the inbox for the owner.

    A session with no owner is taken just long enough to apply it, and no call runs.
    """
    if await dispatching.is_submitted(services.store, session):
        await dispatching.post(services, session, command, {})
    else:
        await services.store.send(session, command, {})
    for _ in range(int(patience / _POLL) + 1):
        if await services.store.owner(session) is None:
            try:
                async with own(services, session, observer) as log:
                    await _tend(services, log, options, command)
            except Owned:
                continue
        if all(letter.command.id != command.id for letter in await services.store.inbox(session)):
            return True
        await asyncio.sleep(_POLL)
    return False


async def _tend(services: Services, log: Log, options: Options, sent: Command) -> None:
    if log.ledger.task:
        await dispatching.heed_interrupt(services, log)
    for letter in await inbox.letters(services, log):
        command = letter.command
        if isinstance(command, Approve | Deny | Settle):
            await inbox.apply(services, log, command)
        elif log.ledger.task:
            continue  # the rest is for a worker, which has the keys
        elif command.id == sent.id and isinstance(command, Compact):
            settings = settings_of(services, log.state, log.state.workspace, options).settings
            models = Models(services, settings)
            try:
                await Compactor(services, log, settings, models).obey(command)
            finally:
                await models.close()
        elif command.id == sent.id:
            log.take(command.id)  # an interrupt, and the run has ended by itself
    await log.commit()
