"""Takes a session back to an earlier event. `plan_rewind` says what that would do."""

import os

from redea.engine.history.changes import EARLIEST, Since, since
from redea.engine.log import Log, session_rows, state_at
from redea.engine.recording import Recording
from redea.errors import RedeaError, UsageError
from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.changes import Change, Version
from redea.session.state import State
from redea.settings.declare import Settings
from redea.views.rewinds import CONFLICT_REMEDY, Preview, RewindRequest
from redea.workspace import restore
from redea.workspace.contract import restorable
from redea.workspace.paths import decode_path
from redea.workspace.settings import ENABLED

_TOLD_TO_MODEL = 30


async def plan_rewind(
    store: Store, log: Log, recording: Recording, request: RewindRequest
) -> Preview:
    """What a rewind would restore, what stands in its way, and what it cannot undo."""
    if not 1 <= request.to <= log.ledger.seq:
        raise UsageError(
            f"Session {log.session} has events 1 to {log.ledger.seq}. "
            f"`redea show {log.session}` numbers them."
        )
    if unfinished := log.ledger.unfinished_changes:
        await recording.apply(unfinished)
    if log.state.running or log.state.crashed:  # learn what the crash left behind
        await recording.scan("outside")
    await log.commit()
    happened = await since(store, log.session, request.to)
    found = Preview(max(request.to, EARLIEST), irreversible=[loss.text for loss in happened.lost])
    unknown = [*log.ledger.unknown.values(), *log.ledger.started.values()]
    found.irreversible += [
        f"whatever else `{started.summary}` did, since its outcome is unknown"
        for started in unknown
        if started.seq > request.to and started.effect != "read" and started.edits is None
    ]
    found.finished_first = unfinished.by if unfinished else ""
    if request.conversation:
        found.cancelled = [request.summary for request in log.state.approvals.values()]
    if happened.started and not recording.enabled:
        found.irreversible.append("changes to files, since recording is off")
    elif happened.started and happened.settings:
        then = (await state_at(store, log.session, log.ledger, found.to)).settings
        if not all(Settings(values)[ENABLED] for values in (then, *happened.settings)):
            found.irreversible.append("changes to files while recording was off")
    if request.files:
        await _plan_files(store, log, recording.root, request, happened, found)
    return found


async def _plan_files(
    store: Store, log: Log, root: str, request: RewindRequest, happened: Since, found: Preview
) -> None:
    kept = tuple(f"{path.rstrip('/')}/" for path in request.keep)
    wanted = []
    for path, ours in happened.own.items():
        if ours.before == ours.after or restore.current_version(root, path) == ours.before:
            continue
        if f"{path}/".startswith(kept):
            found.irreversible.append(f"changes to {path}, which was kept as it is")
        elif await _can_restore(store, ours):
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
    if not request.restore_uncertain:
        doubts = dict.fromkeys(happened.uncertain, "it may have been changed after a crash")
        doubts |= await _claimed_by_others(store, log, happened) if found.inferred else {}
        found.conflicts = {p: f"uncertain: {why}" for p, why in doubts.items() if p in files}
    for path in [*(happened.interleaved & files), *restore.conflicts(root, wanted)]:
        found.conflicts[path] = "someone else has changed it since"


async def _can_restore(store: Store, change: Change) -> bool:
    if not restorable(change):
        return False
    old = change.before
    return not old or old.kind == "folder" or await store.blob(old.digest) is not None


async def _claimed_by_others(store: Store, log: Log, happened: Since) -> dict[str, str]:
    """The changes that another session in this folder also takes for its own, and why."""
    claimed = {}
    for other in (await session_rows(store)).values():
        busy = other.owner or other.updated >= happened.began
        if other.id == log.session or other.workspace != log.state.workspace or not busy:
            continue
        claims = set[tuple[str, Version | None]]()
        async for event in events(store, other.id):
            if isinstance(event, e.Forked):
                claims.clear()  # those were its source's
            elif isinstance(event, e.FilesChanged) and event.by in ("call", "job", "merge"):
                recent = event.time >= happened.began
                claims.update((change.path, change.after) for change in event.changes if recent)
        for path, _ in claims & happened.inferred if not other.parent else ():
            claimed[path] = f"session {other.id} ran a command at the same time"
    return claimed


async def rewind(store: Store, log: Log, recording: Recording, request: RewindRequest) -> Preview:
    """Go back, unless a file is in conflict. Returns what was done."""
    found = await plan_rewind(store, log, recording, request)
    if found.conflicts:
        listed = "".join(f"\n  {path}: {why}" for path, why in found.conflicts.items())
        raise RedeaError(f"Nothing was changed, because of these files:{listed}\n{CONFLICT_REMEDY}")
    await recording.scan_if_watching()
    happened = await since(store, log.session, found.to)
    workspace, before = log.state.workspace, log.state
    text = _for_the_model(request, found)
    event = e.Rewound(found.to, request.conversation, request.files, workspace, text, request.actor)
    if request.conversation:
        await log.commit()
        log.record_rewind(await state_at(store, log.session, log.ledger, found.to), event)
        close_open_work(log, happened, before)
    else:
        log.record(event)
    if found.changes:
        await recording.apply(log.record(e.FilesPlanned("rewind", tuple(found.changes))))
    await log.commit()
    return found


def close_open_work(log: Log, happened: Since, present: State | None = None) -> None:
    """Give a result to the calls and jobs that were open at the target, so none runs again.

    `present` is the state before a rewind, in which some of those jobs may still be alive.
    """
    for call_state in log.state.open_calls:
        call = call_state.call
        if known := happened.results.get(call.id):
            text = f"[It ran before the session went back to just before its result.]\n{known.text}"
            ran = call.id in happened.started or call_state.started
            log.record(e.ToolResult(call.id, call.name, known.status, text if ran else known.text))
        elif call_state.suspended:
            text = "Stopped partway, since the user went back. Nothing of it was merged."
            log.record(e.ToolResult(call.id, call.name, "cancelled", text))
        elif call_state.started or call.id in happened.started:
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


def _for_the_model(request: RewindRequest, found: Preview) -> str:
    """What the model must be told, where the files and the conversation no longer agree."""
    parts = []
    if not request.files:
        parts.append(
            "The conversation was rewound to here, but the files were not. Read them again."
        )
    elif not request.conversation:
        restored = ", ".join(change.path for change in found.changes[:_TOLD_TO_MODEL]) or "none"
        parts.append(f"The user put files back as they were at an earlier point: {restored}.")
    if found.irreversible:
        listed = "".join(f"\n- {item}" for item in found.irreversible[:_TOLD_TO_MODEL])
        parts.append(f"The user rewound this session. These could not be undone:{listed}")
    return "\n".join(parts)
