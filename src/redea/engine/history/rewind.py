"""Takes a session back to an earlier event. `plan_rewind` says what that would do."""

import contextlib
import os
from collections.abc import Collection

from msgspec.structs import replace

from redea.engine.history.changes import EARLIEST, Since, claimed_by_others, included, since
from redea.engine.history.git import plan_git
from redea.engine.log import Log, state_at
from redea.engine.recording.files import Recording
from redea.errors import RedeaError, UsageError
from redea.journal.contract import Store
from redea.session import events as e
from redea.session.changes import Change, Version
from redea.session.state import State
from redea.settings.declare import Settings
from redea.text import abridged, by_folder
from redea.views.git import describe
from redea.views.rewinds import Preview, RewindRequest, conflict_remedy
from redea.workspace import restore
from redea.workspace.contract import changes_only_mode, is_folder
from redea.workspace.disk import opened_folder
from redea.workspace.paths import decode_path, encode_path, is_within, parents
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
    unfinished = log.ledger.unfinished_changes
    await recording.finish_interrupted()
    # Learn what a crash left behind, or what a fork's new copy has.
    if log.state.running or log.state.crashed or (log.ledger.copied_at and not log.ledger.git):
        await recording.scan("outside")
    elif log.ledger.git and recording.git.repositories.can_restore:
        await recording.scan_git()
    await log.commit()
    include = included(log.ledger, request.include)
    happened = await since(store, log.session, request.to, include)
    _check_kept(request.keep, happened, recording.root)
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
    claimed = await claimed_by_others(store, log.session, log.state, happened)
    doubts = dict.fromkeys(happened.uncertain, "it may have been changed after a crash")
    doubts |= {p: f"session {other} ran a command at the same time" for p, other in claimed.items()}
    doubts = {p: f"uncertain: {why}" for p, why in doubts.items() if not request.restore_uncertain}
    if request.only:
        found.irreversible = []
        happened.narrow_to(request.only)
        branches = [c for c in happened.net_git_changes() if c.name.startswith("refs/heads/")]
        found.git_stays = describe(branches)  # their commits may hold what goes back
    else:
        await plan_git(recording.git, happened, request, doubts, found)
    if request.files:
        await _plan_files(store, recording, request, happened, doubts, found)
    found.uncertain = [path for path, why in found.conflicts.items() if why == doubts.get(path)]
    return found


def _check_kept(keep: Collection[str], happened: Since, root: str) -> None:
    """Refuse a path that names nothing, since a typing error would cost the file that was meant."""
    changed = [*happened.own, *(change.path for x in happened.git for change in x.changes)]
    for path in keep:
        exists = os.path.lexists(os.path.join(root, decode_path(path)))
        if not (exists or any(is_within(x, [path]) for x in changed)):
            raise UsageError(f"There is no {path} to keep. Check its name against the preview.")


async def _plan_files(
    store: Store,
    recording: Recording,
    request: RewindRequest,
    happened: Since,
    doubts: dict[str, str],
    found: Preview,
) -> None:
    """Add the files' part to a preview. `doubts` say, by path, why a change may not be ours."""
    root, held = recording.root, recording.held
    to_undo = {
        ours.path: ours
        for ours in happened.net_changes()
        if restore.current_version(root, ours.path, ours.before) != ours.before
    }
    rewritten = (change for change in to_undo.values() if not changes_only_mode(change))
    bulky = ((c.path, c.before) for c in rewritten if c.before and not c.before.kept)
    loses_content = not all(held.find(decode_path(path), old) for path, old in bulky)
    wanted = []
    for path, ours in to_undo.items():
        if is_within(path, request.keep):
            found.kept.append(path)
        elif loses_content and path in happened.last_copies and not happened.includes(path):
            found.left[path] = "it may hold the last copy of a file that cannot come back"
        elif ours.ignored and _is_in_use(root, ours, happened) and not happened.includes(path):
            found.left[path] = "git ignores it, and something else changes it too"
        elif await _can_restore(store, recording, ours := _from_now(root, ours)):
            wanted.append(Change(path, ours.after, ours.before))
        else:
            found.irreversible.append(f"changes to {path}, whose bytes the store does not hold")
    for path in happened.doubtful_files():
        found.left[path] = "someone else may have changed it while a job or a command ran"
    going = {change.path for change in found.git_changes if change.after is None}
    wanted = _without_full_folders(root, [*wanted, *_missing_folders(root, wanted)], going)
    found.changes = sorted(wanted, key=lambda change: change.path)
    files = {c.path for c in wanted if c.is_of_a_file}
    for folder in (c.path for c in happened.own.values() if is_folder(c.after) and not c.before):
        is_known = not {folder, f"{folder}/.git"}.isdisjoint(recording.git.state)
        if not is_known and os.path.lexists(os.path.join(root, decode_path(folder), ".git")):
            found.irreversible.append(f"changes to {folder}/.git, which stays where it is")
    ignored = {change.path for change in wanted if change.ignored}
    found.inferred = sorted(files & {path for path, _ in happened.inferred})
    found.conflicts |= {path: why for path, why in doubts.items() if path in files}
    for path in [*(happened.interleaved & files) - ignored, *restore.conflicts(root, wanted)]:
        found.conflicts[path] = found.left.pop(path, "someone else has changed it since")


def _missing_folders(root: str, changes: list[Change]) -> list[Change]:
    """Create the folders that the session made and removed, if another's file comes back in one."""
    needed = {folder: c for c in changes if c.after for folder in parents(c.path)}
    return [
        Change(folder, None, Version("folder", "", 0o755, ignored=needed[folder].ignored))
        for folder in needed.keys() - {change.path for change in changes}
        if not os.path.lexists(os.path.join(root, decode_path(folder)))
    ]


def _without_full_folders(root: str, changes: list[Change], going: set[str]) -> list[Change]:
    """Drop the removals of folders that hold something which stays.

    `going` are the paths that the rewind of git's data removes.
    """
    removed = going | {change.path for change in changes if change.after is None}
    for change in sorted(changes, key=lambda change: change.path, reverse=True):
        if is_folder(change.before) and change.path in removed:
            path = decode_path(change.path)
            with contextlib.suppress(OSError), opened_folder(root, path) as folder:
                inside = (f"{change.path}/{encode_path(name)}" for name in os.listdir(folder))
                if not removed.issuperset(inside):
                    removed.remove(change.path)
    return [change for change in changes if change.after or change.path in removed]


def _is_in_use(root: str, ours: Change, happened: Since) -> bool:
    """Whether another program, such as the user's server, has its own data in a file."""
    now = restore.current_version(root, ours.path, ours.after)
    return bool(
        now and not is_folder(now) and (now != ours.after or ours.path in happened.by_others)
    )


def _from_now(root: str, ours: Change) -> Change:
    """Our change to a file. For an ignored one it ends with what is there, whoever wrote that."""
    if not ours.ignored or is_folder(now := restore.current_version(root, ours.path, ours.after)):
        return ours
    return Change(ours.path, ours.before, now and replace(now, ignored=True))


async def _can_restore(store: Store, recording: Recording, change: Change) -> bool:
    path, old, new = decode_path(change.path), change.before, change.after
    if changes_only_mode(change):
        return True
    if new and not new.kept and not recording.held.can_keep(recording.root, path, new):
        return False
    if old and not old.kept:
        return recording.held.find(path, old) is not None
    return not old or old.kind == "folder" or await store.blob(old.digest) is not None


async def rewind(store: Store, log: Log, recording: Recording, request: RewindRequest) -> Preview:
    """Go back, unless a file is in conflict. Returns what was done."""
    found = await plan_rewind(store, log, recording, request)
    refuse_conflicts(found)
    await recording.scan_if_watching()
    happened = await since(store, log.session, found.to)
    workspace, before = log.state.workspace, log.state
    text = _for_the_model(request, found)
    found.undo_to = log.ledger.seq
    # Others' changes stay on disk, although the model goes back to before it heard of them.
    unseen = tuple(sorted(happened.by_others))
    what = request.conversation, request.files
    event = e.Rewound(found.to, *what, workspace, text, request.actor, unseen, before.copy_of)
    event = replace(event, only=request.only)
    if request.conversation:
        await log.commit()
        log.record_rewind(await state_at(store, log.session, log.ledger, found.to), event)
        close_open_work(log, happened, before)
    else:
        log.record(event)
    plan = e.FilesPlanned("rewind", tuple(found.changes), git=tuple(found.git_changes))
    problem = await recording.apply(log.record(plan)) if plan.changes or plan.git else ""
    if problem:
        log.record(e.Notice(f"Not all files could be put back. Read them again. {problem}"))
    await log.commit()
    if problem:
        went = (
            "The conversation went back, but not" if request.conversation else "It did not restore"
        )
        raise RedeaError(f"The rewind failed. {went} all of the files. {problem}")
    return found


def refuse_conflicts(found: Preview) -> None:
    if found.conflicts:
        listed = "".join(f"\n  {path}: {why}" for path, why in found.conflicts.items())
        remedy = conflict_remedy(found)
        raise RedeaError(f"Nothing was changed, because of these files:{listed}\n{remedy}")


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
        paths = [change.path for change in sorted(found.changes, key=lambda c: c.ignored)]
        restored = ", ".join(paths[:_TOLD_TO_MODEL]) or "none"
        parts.append(f"The user put files back as they were at an earlier point: {restored}.")
    if found.git and not request.conversation:
        parts.append(f"The user undid this in git: {'; '.join(found.git[:_TOLD_TO_MODEL])}.")
    # A file can go back in part, to a version that someone else may have written.
    if left := ", ".join(abridged(by_folder([*found.kept, *found.left]), _TOLD_TO_MODEL)):
        parts.append(f"These files did not go back, or only in part: {left}.")
    if found.irreversible:
        listed = "".join(f"\n- {item}" for item in found.irreversible[:_TOLD_TO_MODEL])
        parts.append(f"The user rewound this session. These could not be undone:{listed}")
    return "\n".join(parts)
