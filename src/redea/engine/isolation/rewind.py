"""Takes the real folder back along with an isolated session whose work was merged into it."""

import os
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from redea.engine.history.rewind import plan_rewind, refuse_conflicts, rewind
from redea.engine.isolation.real_folder import merge_at, real_folder
from redea.engine.log import Log
from redea.engine.services import Services
from redea.session import events as e
from redea.settings.declare import Settings
from redea.views.rewinds import Preview, RewindRequest


async def rewind_with_merges(
    services: Services,
    log: Log,
    settings: Settings,
    request: RewindRequest,
    rewind_own: Callable[[bool], Awaitable[Preview]],
    *,
    preview: bool,
) -> Preview:
    """Rewind a session. If it was merged since the target, the real folder goes back too.

    `rewind_own` rewinds the session and its own files, or with True gives the preview of that.
    """
    ledger = log.ledger
    latest = max((x.seq for x in (ledger.last_merge, ledger.unfinished_merge) if x), default=0)
    if request.only or not (request.files and latest > request.to):
        return await rewind_own(preview)
    own, undo_to = await rewind_own(True), ledger.seq
    then = await merge_at(services, log, request.to) or e.Merged(0, "")
    async with real_folder(services, log, settings) as target:
        back = replace(request, to=then.receiver_seq, conversation=False)
        await target.log.commit()
        keep = [x for x in request.keep if os.path.lexists(os.path.join(target.files.root, x))]
        act = services.store, target.log, target.recording, replace(back, keep=keep)
        found = _combined(own, await plan_rewind(*act))
        if preview:
            return found
        refuse_conflicts(found)
        # This is recorded before the files go back. If a crash comes in between, the next merge
        # brings the work again, which is harmless. In the other order it would skip the work.
        text = "The real folder went back to before the merge." if not then.upto else then.text
        log.record(replace(then, text=text))
        await log.commit()
        real = await rewind(*act)
    return replace(_combined(await rewind_own(False), real), undo_to=undo_to)


def _combined(own: Preview, real: Preview) -> Preview:
    return replace(
        own,
        merged=real.changes,
        conflicts=own.conflicts
        | {path: f"in the real folder, {why}" for path, why in real.conflicts.items()},
        left=own.left | real.left,
        kept=sorted({*own.kept, *real.kept}),
        irreversible=[*own.irreversible, *real.irreversible],
        git_changes=[*own.git_changes, *real.git_changes],
        git=[*own.git, *real.git],
        git_stays=[*own.git_stays, *real.git_stays],
    )
