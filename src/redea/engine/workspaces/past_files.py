"""Takes a new copy of a workspace back to the files and commits that a session had at an event."""

import os
from functools import partial

from redea.engine.history.changes import EVERYTHING, manifest_at, since
from redea.engine.recording.git import saved_state
from redea.engine.services import Services
from redea.engine.workspaces.places import Files
from redea.journal.contract import Store, events
from redea.session.events import GitChanged
from redea.session.git import REPOSITORY, GitChange, GitState, Kind, differences
from redea.text import abridged
from redea.workspace import manifests, restore
from redea.workspace.contract import BadRecord, net
from redea.workspace.disk import run_in_thread
from redea.workspace.git.repositories import Repositories
from redea.workspace.git.writing import objects_named, write_changes

_GOES_BACK = (Kind.REF, Kind.STASH, Kind.INDEX, Kind.OPERATION)
_LISTED = 20


async def restore_to_event(
    services: Services, files: Files, present: str | None, session: str, seq: int
) -> list[str]:
    """Change an open copy, and return warnings about what it lacks.

    `present` is the manifest that it was made from. By default that is the session's latest.
    """
    store = services.store
    present = present or (await manifest_at(store, session, await store.head(session)))[0]
    try:
        wanted, is_exact = await manifest_at(store, session, seq)
        if not (present and wanted):
            raise BadRecord("none were recorded")
        found = await manifests.differences(store, present, wanted)
    except BadRecord:
        return ["The files of that step were not recorded, so the copy has the present ones."]
    # An earlier tree may have left an ignored file out, so its absence there proves nothing.
    later = (await since(store, session, seq, EVERYTHING)).own
    found = [c for c in found if c.after or not c.ignored or c.path in later]
    changes = net(await services.tracked_files.stored_changes(store, found))
    lacking = await restore.overwrite(files.root, changes, store, services.held_files)
    warnings = []
    if not is_exact:
        warnings.append(
            "The files were first recorded later, so the copy has any changes made in between."
        )
    if lacking:
        warnings.append(
            f"These could not be put as they were: {', '.join(abridged(lacking, _LISTED))}."
        )
    # A git folder outside the workspace is the user's own, unless the copy has an overlay on it.
    has_outside = files.copy and files.copy.description.git
    in_git = await _git_at(store, session, seq)
    in_git = {name: in_git[name] for name in in_git if has_outside or not name.startswith("../")}
    return warnings + await _restore_git(store, files.repositories(services, ()), in_git)


async def _git_at(store: Store, session: str, seq: int) -> GitState:
    """Git's entries just after an event, or as they were first seen if that was later."""
    digest = ""
    async for event in events(store, session):
        if digest and event.seq > seq:
            break
        if isinstance(event, GitChanged):
            digest = event.state
    blob = await store.blob(digest) if digest else None
    return saved_state(blob) if blob else {}


async def _restore_git(store: Store, repositories: Repositories, wanted: GitState) -> list[str]:
    names = [
        x for x in wanted if REPOSITORY in wanted[x] and os.path.isdir(repositories.folder(x).path)
    ]
    readings = await run_in_thread(repositories.read, names, ())
    present = {x.folder.name: x.entries for x in readings if not x.failure}
    changes, warnings = list[GitChange](), []
    for name in (name for name in names if REPOSITORY in present.get(name, {})):
        found = [c for c in differences(name, present[name], wanted[name]) if c.kind in _GOES_BACK]
        lacks_index = any(c.kind is Kind.INDEX and c.after and not c.after.blob for c in found)
        needed = objects_named(found, {})
        gone = await run_in_thread(partial(repositories.missing, name, needed, held=False))
        if lacks_index or gone:
            warnings.append(f"{name} has its present commits, since those of that step are gone.")
        else:
            changes += found
    digests = {change.after.blob for change in changes if change.after} - {""}
    blobs = {digest: data for digest in digests if (data := await store.blob(digest)) is not None}
    return warnings + await run_in_thread(write_changes, repositories, present, changes, blobs)
