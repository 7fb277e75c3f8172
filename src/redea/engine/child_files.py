"""A writing subagent's own view of the files, and the way back for its changes."""

import contextlib
import os
from collections.abc import AsyncIterator

from redea.engine.bench import Bench
from redea.engine.changes import since
from redea.engine.log import Log
from redea.engine.rebuilding import rebuild
from redea.errors import RedeaError
from redea.session.events import FilesPlanned, Placed
from redea.workspace import manifests
from redea.workspace.contract import restorable
from redea.workspace.copies.manager import Copies, Copy, ParentFiles
from redea.workspace.merge import merge
from redea.workspace.patch import patch


def views_of(bench: Bench) -> Copies:
    if (kin := bench.options.lineage) and kin.views:
        return kin.views
    places = bench.services.paths
    return Copies(
        bench.workspace, places.views(bench.workspace), bench.services.store, places.private
    )


@contextlib.asynccontextmanager
async def view_for(bench: Bench, name: str, child: Log | None) -> AsyncIterator[Copy]:
    """Unless it exists, it is made of the parent's present files and any work of the child's."""
    views, origin = views_of(bench), None
    if not views.exists(name):
        await bench.look_before()
        ledger, recorder = bench.log.ledger, bench.recording.start()
        if not (recorder and ledger.manifest):
            raise RedeaError('A writing subagent needs recording. Use agent "explore" instead.')
        amendments = list(ledger.amendments.values())
        manifest = await manifests.amend(bench.services.store, ledger.manifest, amendments)
        origin = ParentFiles(manifest, await recorder.unrecorded())
    mount = (await bench.sandbox.probe()).can_mount
    view = await views.open(name, origin, parent=bench.view, mount=mount)
    try:
        if origin and child and child.ledger.seq:
            child.record(Placed(os.uname().nodename))
            await rebuild(child, bench.services.store, view.root)
        yield view
    finally:
        await view.close()


async def merge_back(bench: Bench, name: str) -> tuple[bool, str]:
    """Whether the child's changes are in the parent's files now, and what to tell the model."""
    log, store = bench.log, bench.services.store
    happened = await since(store, name, 0)
    changes = happened.net_changes()
    diff = (await patch(filter(restorable, changes), store)).decode(errors="replace")
    async with bench.recording.merging:
        if changes and name not in log.ledger.merged:
            await bench.look_before([change.path for change in changes])
            merged = await merge(changes, bench.root, store)
            if merged.conflicts:
                details = "\n".join(f"{c.path}: {c.reason}\n{c.detail}" for c in merged.conflicts)
                return False, f"[Nothing was merged, because of conflicts.]\n{details}\n{diff}"
            plan = log.record(FilesPlanned("merge", merged.changes, name))
            await bench.recording.carry_out(plan)
    await views_of(bench).remove(name)
    notes = ["[Its changes are merged into your files.]"] if changes else []
    if skipped := ", ".join(log.ledger.merged.get(name, ())):
        notes.append(f"[But not these, which someone else changed during the merge: {skipped}]")
    dropped = [text for kind, text in happened.lost if kind != "outside"]
    dropped += [f"changes to {c.path}, which is too large" for c in changes if not restorable(c)]
    if dropped:
        notes.append(f"[Not merged, and gone with its copy: {'; '.join(dropped[:30])}.]")
    return not skipped, "\n".join([*notes, diff]) if notes else ""
