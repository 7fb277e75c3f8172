"""A new session from any event of an old one."""

import os

from msgspec.structs import replace

from redea.engine.changes import EARLIEST, manifest_at, since
from redea.engine.dispatching import as_history
from redea.engine.folding import Folded, load
from redea.engine.log import Log, own
from redea.engine.rewinding import close_open_work
from redea.engine.world import Services
from redea.errors import RedeaError, UsageError
from redea.journal.contract import events
from redea.session import events as e
from redea.settings.declare import Settings
from redea.workspace import manifests, restore


async def fork(
    services: Services, source: str, seq: int | None, name: str, folder: str | None
) -> list[str]:
    """Returns what the fork's files lack."""
    store = services.store
    present = await load(store, source)
    if not 1 <= (seq := present.ledger.seq if seq is None else seq) <= present.ledger.seq:
        raise UsageError(f"Session {source} has events 1 to {present.ledger.seq}.")
    if present.ledger.task and not folder:
        raise UsageError(f"Session {source} runs on the fleet, so its fork needs a folder: -C DIR.")
    seq = max(seq, EARLIEST)
    taken = UsageError(f"Session {name} exists. Choose another name.")
    if await store.head(name):
        raise taken
    async with own(services, name) as log:
        if log.ledger.seq:
            raise taken
        happened = await since(store, source, seq)
        workspace = os.path.realpath(folder) if folder else present.state.workspace
        lacks = (
            await _copy_files(services, source, seq, present.state.workspace, workspace)
            if folder
            else []
        )
        await _copy_events(services, source, seq, log)
        text = ""
        if folder:
            text = f"The work goes on in a copy at {workspace}, without .git and ignored files."
        elif happened.net_changes():
            text = "This is a fork, and the files have changed since this point. Read them again."
            lacks = ["The files stay as they are now. Pass -C DIR for a copy of them as they were."]
        log.record(e.Forked(source, workspace, text))
        close_open_work(log, happened)
        await log.commit()  # the first, so the session appears whole or not at all
    return lacks


async def _copy_events(services: Services, source: str, seq: int, log: Log) -> None:
    folded, copied = Folded(), list[e.Event]()
    async for event in events(services.store, source):
        if event.seq > seq:
            break
        if isinstance(event, e.Submitted):
            event = as_history(event)
        await folded.follow(services.store, source, event)
        if isinstance(event, e.SessionStarted):
            event = replace(event, session=log.session, parent_session="")
        elif isinstance(event, e.RunEnded):
            event = replace(event, session=log.session)
        copied.append(event)
    log.inherit(copied, folded)


async def _copy_files(services: Services, source: str, seq: int, old: str, new: str) -> list[str]:
    manifest, timely = await manifest_at(services.store, source, seq)
    if manifest is None and not os.path.isdir(old):
        raise RedeaError(f"Session {source} has no record of its files, and they are not here.")
    if manifest is None:  # the session never changed a file, so they are as they are
        async for event in events(services.store, source):
            opaque = isinstance(event, e.ToolStarted) and event.effect == "opaque"
            if opaque or isinstance(event, e.FilesChanged):
                raise RedeaError(f"Session {source} has no record of its files. Leave out -C.")
        recorder = services.recorder(services, old, Settings())
        try:
            manifest = await recorder.baseline()
        finally:
            await recorder.close()
    missing = await restore.checkout(
        await manifests.load_tree(services.store, manifest), new, services.store
    )
    lacks = [f"The copy lacks {path}, which was too large or was erased." for path in missing]
    late = "The files were first recorded later, so the copy has any changes made in between."
    return lacks if timely else [*lacks, late]
