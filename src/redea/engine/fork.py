"""Starts a new session from any event of an old one."""

import os

from msgspec.structs import replace

from redea.config.loading import configure_session
from redea.engine.history.changes import EARLIEST, Since, manifest_at, since
from redea.engine.history.rewind import close_open_work
from redea.engine.log import Folded, Log, acquire_log, load
from redea.engine.services import Services
from redea.engine.workspaces.copies import ChildCopy, Isolated
from redea.engine.workspaces.places import Workspace
from redea.errors import RedeaError, UsageError
from redea.journal.contract import events
from redea.session import events as e
from redea.session.changes import digest_of
from redea.workspace import manifests
from redea.workspace.contract import without_ignored
from redea.workspace.filling import FolderFilling
from redea.workspace.settings import ENABLED


async def fork(
    services: Services,
    source: str,
    seq: int | None,
    name: str,
    folder: str | None,
    copy: Isolated | None = None,
) -> list[str]:
    """Copy a session up to an event, by default its latest. Returns warnings about the files.

    With `folder` or `copy`, the fork gets the files there as they were. Otherwise it shares its
    source's folder.
    """
    store, asked = services.store, seq
    present = await load(store, source)
    if not 1 <= (seq := present.ledger.seq if seq is None else seq) <= present.ledger.seq:
        raise UsageError(f"Session {source} has events 1 to {present.ledger.seq}.")
    seq = max(seq, EARLIEST)
    taken = UsageError(f"Session {name} exists. Choose another name.")
    workspace = os.path.realpath(folder) if folder else present.state.workspace
    source_id = digest_of(f"{present.state.nonce} {seq}".encode())
    filling = FolderFilling(workspace, source_id) if folder else None
    if await store.head(name):
        if not (filling and filling.was_begun_for(name)):
            raise taken
        filling.finish()  # the same fork was killed at the very end
        return []
    async with acquire_log(services, name) as log:
        if log.ledger.seq:
            raise taken
        happened = await since(store, source, seq)
        warnings = list[str]()
        if filling:
            manifest, warnings = await _files_at(services, source, seq, present.state.folder)
            warnings += await _fill(services, filling, name, manifest)
        if copy:
            workspace, warnings = await copy.fork_from(source, present.state, asked and seq)
        await _copy_events(services, source, seq, log)
        text = ""
        if copy:
            text = " ".join(warnings)
        elif folder:
            text = f"The work goes on in a copy at {workspace}, without .git and ignored files."
        elif happened.net_changes():
            text = "This is a fork, and the files have changed since this point. Read them again."
            warnings = [
                "The files stay as they are now. For a copy as they were: --isolate or -C DIR."
            ]
        log.record(e.Forked(source, workspace, text, copy_of=copy.folder if copy else ""))
        close_open_work(log, happened)
        await log.commit()  # the first, so the session appears whole or not at all
        if filling:
            filling.finish()
    return warnings


async def fork_attempt(
    services: Services, parent: str, started: e.AttemptsStarted, attempt: e.Attempt, copy: ChildCopy
) -> None:
    """Make an attempt's session and its copy of the parent's files, unless they exist."""
    async with acquire_log(services, attempt.session) as log:
        if log.ledger.seq:
            if log.state.parent_session != parent:
                raise RedeaError(f"An attempt needs the name {log.session}, which a session has.")
            return
        async with copy.open() as files:
            await _copy_events(services, parent, started.fork_at, log, parent)
            log.record(e.Forked(parent, files.path, "", is_attempt=True))
        close_open_work(log, Since())
        await log.commit()


async def fork_subagent(
    services: Services, parent: str, source: str, name: str, files: Workspace, prompt: str
) -> None:
    """Make the session in which a subagent answers a further message, unless it exists.

    Its earlier session stays as it is, for the case that the parent is rewound to before this.
    """
    async with acquire_log(services, name) as log:
        if log.ledger.seq:
            return
        earlier, text = await load(services.store, source), ""
        if isinstance(files, ChildCopy):
            text = "Your files are now a new copy of the parent's, which may have changed."
            text += (
                "" if earlier.state.outcome == "done" else " Your earlier changes are not in it."
            )
        async with files.open(log) as opened:
            await _copy_events(services, source, earlier.ledger.seq, log, parent)
            log.record(e.Forked(source, opened.path, text, parent_session=parent))
        close_open_work(log, Since())
        log.record(e.UserMessage(prompt, actor="parent"))
        await log.commit()


def as_ordinary(event: e.Event) -> e.Event:
    """The event as a copy of a session should hold it. A copy is never a task for the fleet."""
    if not isinstance(event, e.Submitted):
        return event
    text = f"It began as a task of a fleet, on {event.repo} at {event.commit[:12]}."
    return e.Alert(text, seq=event.seq, parent=event.parent, time=event.time)


async def _copy_events(
    services: Services, source: str, seq: int, log: Log, parent: str = ""
) -> None:
    folded, copied = Folded(), list[e.Event]()
    async for event in events(services.store, source):
        if event.seq > seq:
            break
        event = as_ordinary(event)
        await folded.apply_stored(services.store, source, event)
        if isinstance(event, e.SessionStarted):
            event = replace(event, session=log.session, parent_session=parent)
        elif isinstance(event, e.RunEnded):
            event = replace(event, session=log.session)
        copied.append(event)
    log.inherit(copied, folded)


async def _files_at(services: Services, source: str, seq: int, old: str) -> tuple[str, list[str]]:
    """The manifest of the source's files as they were at an event, and any warning about it."""
    manifest, exact = await manifest_at(services.store, source, seq)
    if manifest is None and not os.path.isdir(old):
        raise RedeaError(f"Session {source} has no record of its files, and they are not here.")
    if manifest is None:  # the session never changed a file, so they are as they are
        async for event in events(services.store, source):
            opaque = isinstance(event, e.ToolStarted) and event.effect == "opaque"
            if opaque or isinstance(event, e.FilesChanged):
                raise RedeaError(f"Session {source} has no record of its files. Leave out -C.")
        recorded = (await load(services.store, source)).state.settings
        settings = configure_session(services.paths, services.environ, old, recorded, ()).settings
        recorder = services.recorder(old, settings.replaced({ENABLED.key: True}), watch=False)
        try:
            manifest = await recorder.baseline()
        finally:
            await recorder.close()
    late = "The files were first recorded later, so the copy has any changes made in between."
    return manifest, [] if exact else [late]


async def _fill(services: Services, filling: FolderFilling, name: str, manifest: str) -> list[str]:
    """Write the fork's files. Returns warnings about those that it lacks."""
    if not filling.is_due:
        raise RedeaError(
            "The folder for the fork is not empty. Name a new or an empty one with -C."
        )
    tree = without_ignored(await manifests.load_tree(services.store, manifest))
    tree = await services.tracked_files.stored_tree(services.store, tree)
    await filling.fill(name, tree, services.store)
    missing = sorted(path for path, version in tree.items() if not version.kept)
    return [f"The copy lacks {path}, which was too large or was erased." for path in missing]
