"""Going back to an earlier event: first what that would do, and then doing it."""

import contextlib
import os
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from redea.engine import listing
from redea.engine.changes import EARLIEST, Since, manifest_at, since
from redea.engine.folding import state_at
from redea.engine.log import Log, own
from redea.engine.opening import Options, settings_of, workspace_of
from redea.engine.recording import Recording
from redea.engine.world import Observer, Services
from redea.errors import RedeaError, UsageError
from redea.journal.contract import events
from redea.session import events as e
from redea.session.files import Change, Version
from redea.session.state import State
from redea.views.rewinds import Preview
from redea.workspace import disk, manifests, restore
from redea.workspace.contract import restorable
from redea.workspace.paths import decode_path

_LISTED = 30
REMEDY = (
    "Leave a file as it is with --keep PATH, restore the uncertain ones with "
    "--restore-uncertain, or leave all files alone with --conversation-only."
)


@dataclass(frozen=True)
class Wish:
    to: int
    actor: str
    conversation: bool = True
    files: bool = True
    keep: Collection[str] = ()  # paths to leave as they are
    restore_uncertain: bool = False


async def plan_rewind(services: Services, log: Log, recording: Recording, wish: Wish) -> Preview:
    if not 1 <= wish.to <= log.ledger.seq:
        raise UsageError(
            f"Session {log.session} has events 1 to {log.ledger.seq}. "
            f"`redea show {log.session}` numbers them."
        )
    if unfinished := log.ledger.plan:
        await recording.carry_out(unfinished)
    if log.state.running or log.state.crashed:  # learn what the crash left behind
        await recording.look("outside")
    await log.commit()
    happened = await since(services.store, log.session, wish.to)
    found = Preview(max(wish.to, EARLIEST), irreversible=[loss.text for loss in happened.lost])
    unknown = [*log.ledger.unknown.values(), *log.ledger.started.values()]
    found.irreversible += [
        f"whatever else `{started.summary}` did, since its outcome is unknown"
        for started in unknown
        if started.seq > wish.to and started.effect != "read" and started.edits is None
    ]
    found.finished_first = unfinished.by if unfinished else ""
    if wish.conversation:
        found.cancelled = [request.summary for request in log.state.approvals.values()]
    if not recording.enabled and happened.started:
        found.irreversible.append("changes to files, since recording is off")
    if wish.files:
        await _plan_files(services, log, recording.root, wish, happened, found)
    return found


async def _plan_files(
    services: Services, log: Log, root: str, wish: Wish, happened: Since, found: Preview
) -> None:
    kept = tuple(f"{path.rstrip('/')}/" for path in wish.keep)
    wanted = []
    for path, ours in happened.own.items():
        if ours.before == ours.after or restore.current_version(root, path) == ours.before:
            continue
        if f"{path}/".startswith(kept):
            found.irreversible.append(f"changes to {path}, which was kept as it is")
        elif await _is_held(services, ours):
            wanted.append(Change(path, ours.after, ours.before))
        else:
            found.irreversible.append(f"changes to {path}, whose bytes the store does not hold")
    found.changes = sorted(wanted, key=lambda change: change.path)
    files = {c.path for c in wanted if any(v and v.kind != "folder" for v in (c.before, c.after))}
    for folder in (
        c.path for c in wanted if c.before and c.before.kind == "folder" and not c.after
    ):
        if os.path.lexists(os.path.join(root, decode_path(folder), ".git")):
            found.irreversible.append(f"changes to {folder}/.git, which stays where it is")
    found.inferred = sorted(files & {path for path, _ in happened.inferred})
    if not wish.restore_uncertain:
        doubts = dict.fromkeys(happened.uncertain, "it may have been changed after a crash")
        doubts |= await _claimed_by_others(services, log, happened) if found.inferred else {}
        found.conflicts = {p: f"uncertain: {why}" for p, why in doubts.items() if p in files}
    for path in [*(happened.interleaved & files), *restore.conflicts(root, wanted)]:
        found.conflicts[path] = "someone else has changed it since"


async def _is_held(services: Services, change: Change) -> bool:
    if not restorable(change):
        return False
    old = change.before
    return not old or old.kind == "folder" or await services.store.blob(old.digest) is not None


async def _claimed_by_others(services: Services, log: Log, happened: Since) -> dict[str, str]:
    """Changes that another session in this folder also takes for its own."""
    claimed = {}
    for other in (await listing.rows(services.store)).values():
        busy = other.owner or other.updated >= happened.began
        if other.id == log.session or other.workspace != log.state.workspace or not busy:
            continue
        claims = set[tuple[str, Version | None]]()
        async for event in events(services.store, other.id):
            if isinstance(event, e.Forked):
                claims.clear()  # those were its source's
            elif isinstance(event, e.FilesChanged) and event.by in ("call", "job", "merge"):
                recent = event.time >= happened.began
                claims.update((change.path, change.after) for change in event.changes if recent)
        for path, _ in claims & happened.inferred if not other.parent else ():
            claimed[path] = f"session {other.id} ran a command at the same time"
    return claimed


async def rewind(services: Services, log: Log, recording: Recording, wish: Wish) -> Preview:
    found = await plan_rewind(services, log, recording, wish)
    if found.conflicts:
        listed = "".join(f"\n  {path}: {why}" for path, why in found.conflicts.items())
        raise RedeaError(f"Nothing was changed, because of these files:{listed}\n{REMEDY}")
    await recording.last_look("outside")
    happened = await since(services.store, log.session, found.to)
    workspace, before = log.state.workspace, log.state
    text = _for_the_model(wish, found)
    event = e.Rewound(found.to, wish.conversation, wish.files, workspace, text, wish.actor)
    if wish.conversation:
        await log.commit()
        log.branch(await state_at(services.store, log.session, log.ledger, found.to), event)
        close_open_work(log, happened, before)
    else:
        log.record(event)
    if found.changes:
        await recording.carry_out(log.record(e.FilesPlanned("rewind", tuple(found.changes))))
    await log.commit()
    return found


def close_open_work(log: Log, happened: Since, present: State | None = None) -> None:
    """Calls that were open at the target never run again. They get the outcome that is known."""
    for progress in log.state.open_calls:
        call = progress.call
        if known := happened.results.get(call.id):
            text = f"[It ran before the session went back to just before its result.]\n{known.text}"
            ran = call.id in happened.started or progress.started
            log.record(e.ToolResult(call.id, call.name, known.status, text if ran else known.text))
        elif progress.suspended:
            text = "Stopped partway, since the user went back. Nothing of it was merged."
            log.record(e.ToolResult(call.id, call.name, "cancelled", text))
        elif progress.started or call.id in happened.started:
            text = "This call started, and its outcome is unknown. It was not run again."
            log.record(e.ToolResult(call.id, call.name, "unknown", text))
        else:
            log.record(
                e.ToolResult(call.id, call.name, "cancelled", "Not run: the user went back.")
            )
    for number, job in log.state.jobs.items():
        now = present.jobs.get(number) if present and not present.running else None
        alive = now and not now.end and now.origin == job.origin and not job.origin.agent
        if not (job.end or alive):
            how = "is no longer running"
            log.record(
                e.JobEnded(number, how, f"Job {number} (`{job.origin.command[:200]}`) {how}.")
            )


def _for_the_model(wish: Wish, found: Preview) -> str:
    parts = []
    if not wish.files:
        parts.append(
            "The conversation was rewound to here, but the files were not. Read them again."
        )
    elif not wish.conversation:
        restored = ", ".join(change.path for change in found.changes[:_LISTED]) or "none"
        parts.append(f"The user put files back as they were at an earlier point: {restored}.")
    if found.irreversible:
        listed = "".join(f"\n- {item}" for item in found.irreversible[:_LISTED])
        parts.append(f"The user rewound this session. These could not be undone:{listed}")
    return "\n".join(parts)


async def rewind_unowned(
    services: Services, session: str, wish: Wish, observer: Observer, *, preview: bool
) -> Preview:
    async with own(services, session, observer) as log:
        if log.state.parent_session:
            raise UsageError(f"{session} is a subagent. Rewind {log.state.parent_session} instead.")
        async with _files_of(services, log) as root:
            settings = settings_of(services, log.state, log.state.workspace, Options()).settings
            recording = Recording(services, log, settings, root)
            try:
                act = plan_rewind if preview else rewind
                return await act(services, log, recording, wish)
            finally:
                await recording.close()


@contextlib.asynccontextmanager
async def _files_of(services: Services, log: Log) -> AsyncIterator[str]:
    """A session of the fleet has its files in the journal alone, so a copy stands in for them."""
    if log.ledger.task is None:
        yield workspace_of(log.state, Options())
        return
    if log.state.running:
        raise RedeaError(f"Session {log.session} is between workers. Interrupt it first.")
    copy = services.paths.tmp(f"{log.session} {services.new_id()}")
    copy.mkdir(mode=0o700, parents=True)
    try:
        if manifest := (await manifest_at(services.store, log.session, log.ledger.seq))[0]:
            await restore.checkout(
                await manifests.load_tree(services.store, manifest), copy, services.store
            )
        yield str(copy)
    finally:
        disk.remove_folder(copy)
