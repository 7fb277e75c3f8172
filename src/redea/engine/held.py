"""Makes a change to an auto-run file a question, where it was not one before it happened.

A file tool's call is asked about like any other. What a command or a subagent changed is held back
by the sandbox. The run goes on, and waits for the answer only when nothing else is left to do.
"""

import os
import stat
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from redea.engine.access.change_approval import git_warning
from redea.engine.runtime import Runtime
from redea.engine.workspaces.merging import Receiver, Screened
from redea.journal.contract import Store
from redea.sandbox.contract import FileState, ProposedChange
from redea.session.changes import Change, Version
from redea.session.events import HeldSettled
from redea.views.merges import NEEDS_APPROVAL
from redea.workspace.contract import is_folder, stored_content
from redea.workspace.paths import decode_path, is_within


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


def holding_receiver(runtime: Runtime) -> Receiver:
    """A running session as the receiver of a merge. A change to an auto-run file is a question."""
    return _receiver(runtime, partial(_hold, runtime))


def asking_receiver(runtime: Runtime, approved: Collection[str]) -> Receiver:
    """The receiver of a person's merge. An auto-run file stays out unless it is `approved`."""

    async def refuse(screened: Screened, auto_run: dict[str, Change]) -> set[str]:
        left = {c.path for c in auto_run.values() if not is_within(c.path, approved)}
        screened.refused |= dict.fromkeys(sorted(left), NEEDS_APPROVAL)
        return left

    return _receiver(runtime, refuse)


def _receiver(
    runtime: Runtime, keep_back: Callable[[Screened, dict[str, Change]], Awaitable[set[str]]]
) -> Receiver:
    """`keep_back` gets the changes to auto-run files by full path, and returns those to omit."""

    async def screen(changes: Sequence[Change]) -> Screened:
        screened, auto_run = Screened(), {}
        for change in changes:
            path = _full_path(runtime, change)
            verdict = runtime.permissions.judge_files("task", edits=(path,))
            refusal = verdict.reason if verdict.decision == "deny" else None
            if refusal := refusal or await runtime.sandbox.refusal_to_write(path):
                screened.refused[change.path] = refusal
                continue
            screened.allowed.append(change)
            kind = change.after.kind if change.after else "folder"
            if kind != "folder" and await runtime.sandbox.needs_approval(
                path, is_link=kind == "link"
            ):
                auto_run[path] = change
        left_out = await keep_back(screened, auto_run)
        screened.allowed = [change for change in screened.allowed if change.path not in left_out]
        return screened

    return Receiver(runtime.services.store, runtime.recording, runtime.sandbox, screen)


async def _hold(runtime: Runtime, screened: Screened, auto_run: dict[str, Change]) -> set[str]:
    # A file that was moved stays at its old place for as long as the new one is held back.
    removed = {c.before.digest: c for c in screened.allowed if c.before and not c.after}
    store, proposed, paths = runtime.services.store, {}, {}
    for path, change in auto_run.items():
        old, new = [await _state(store, change.path, x) for x in (change.before, change.after)]
        assert new and change.after
        source = removed.get(change.after.digest)
        proposed[path] = ProposedChange(old, new, _full_path(runtime, source) if source else "")
        paths[path] = [change.path, *([source.path] if source else [])]
    held, screened.notes = await runtime.sandbox.hold(proposed)
    return {name for path in held for name in paths[path]}


def _full_path(runtime: Runtime, change: Change) -> str:
    return os.path.join(os.path.realpath(runtime.files.path), decode_path(change.path))


async def _state(store: Store, path: str, version: Version | None) -> FileState | None:
    if version is None or is_folder(version):
        return None
    kind = stat.S_IFLNK if version.kind == "link" else stat.S_IFREG
    return FileState(kind | version.mode, await stored_content(store, path, version))
