"""Makes a change to an auto-run file a question, where it was not one before it happened.

A file tool's call is asked about like any other. What a command or a subagent changed is held back
by the sandbox. The run goes on, and waits for the answer only when nothing else is left to do.
"""

import os
import stat
from collections.abc import Sequence

from msgspec.structs import replace

from redea.engine.approval import git_warning
from redea.engine.runtime import Runtime
from redea.journal.contract import Store
from redea.sandbox.contract import FileState, ProposedChange
from redea.session.changes import Change, Version
from redea.session.events import HeldSettled
from redea.workspace.contract import is_folder, stored_content
from redea.workspace.paths import decode_path


async def settle_held_changes(runtime: Runtime) -> None:
    """Make the held changes that were approved, and tell the model of each answer."""
    log = runtime.log
    for request, decision in list(log.state.held_answers.values()):
        if decision.approved:
            await runtime.recording.scan_before_write()
            await log.commit()
            made, outcomes = zip(*runtime.sandbox.release(request.held), strict=True)
            await runtime.recording.scan("call")
            text = f"{decision.actor} approved the held change. {' '.join(outcomes)}"
            needs_reply = not all(made)
        else:
            reason = f" Their reason: {decision.reason}" if decision.reason else ""
            text = f"{decision.actor} denied the request to {request.summary}.{reason}"
            if warning := git_warning(await runtime.sandbox.describe_held(request.held)):
                text += f"\n{runtime.redactor.text(warning)}"
            needs_reply = bool(reason)
        log.record(HeldSettled(request.seq, text, needs_reply))


async def screen_merge(
    runtime: Runtime, changes: Sequence[Change]
) -> tuple[tuple[Change, ...], list[str]]:
    """Return the changes of a merge that this session could make itself, and notes on the rest."""
    workspace, store = runtime.files.path, runtime.services.store
    allowed, notes, auto_run = {}, [], {}
    for change in changes:
        path = os.path.join(os.path.realpath(workspace), decode_path(change.path))
        verdict = runtime.permissions.judge_files("task", edits=(path,))
        refusal = verdict.reason if verdict.decision == "deny" else None
        if refusal := refusal or await runtime.sandbox.refusal_to_write(path):
            notes.append(f"Not merged: {change.path}. {refusal}")
            continue
        allowed[path] = change
        is_link = change.after is not None and change.after.kind == "link"
        if await runtime.sandbox.needs_approval(path, is_link=is_link) and (
            new := await _state(store, change.path, change.after)
        ):
            auto_run[path] = ProposedChange(await _state(store, change.path, change.before), new)
    # A file that was moved stays at its old place for as long as the new one is held back.
    removed = {c.before.digest: path for path, c in allowed.items() if c.before and not c.after}
    for path, proposed in auto_run.items():
        if (after := allowed[path].after) and after.digest:
            auto_run[path] = replace(proposed, source=removed.get(after.digest, ""))
    held, held_notes = await runtime.sandbox.hold(auto_run)
    left_out = {*held, *(auto_run[path].source for path in held)}
    return tuple(allowed[path] for path in allowed if path not in left_out), [*held_notes, *notes]


async def _state(store: Store, path: str, version: Version | None) -> FileState | None:
    if version is None or is_folder(version):
        return None
    kind = stat.S_IFLNK if version.kind == "link" else stat.S_IFREG
    return FileState(kind | version.mode, await stored_content(store, path, version))
