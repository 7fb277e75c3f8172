"""Reads the files that a session changed, for `views.review` to compare."""

import asyncio

from redea.engine.history.changes import in_copy
from redea.engine.history.patches import own_changes
from redea.engine.history.secrets import redactor_for_logs
from redea.engine.log import load
from redea.engine.services import Services
from redea.errors import UsageError
from redea.redaction.redactor import Redactor
from redea.session.changes import Change, Version
from redea.tools.images import is_image
from redea.views.review import FileDiff, Review, compare
from redea.workspace.contract import restorable, stored_content
from redea.workspace.patch import file_changes, renames

_LINES_AT_ONCE = 2000  # the lines of further files must be asked for
_HAS_SECRETS = "Secrets are shown as marks, so the patch cannot be applied."


async def review_of(services: Services, session: str, path: str | None = None) -> Review:
    """Every file that the session changed, or only one, which then has its lines at any size."""
    changes, warnings = await _files(services, session)
    moved = renames([change for change in changes if restorable(change)])
    gone = set(moved.values())
    changes = [c for c in changes if path in (None, c.path) and c.path not in gone]
    if not changes:
        return Review([], warnings)
    redactor = await redactor_for_logs(services, [session])
    files, room = [], _LINES_AT_ONCE
    for change in changes:
        if change.path in moved:
            files.append(FileDiff(change.path, "renamed", "text", 0, 0, lines=[]))
            files[-1].renamed_from = moved[change.path]
        else:
            files.append(await _diff(services, change, redactor, room if path is None else None))
            room -= len(files[-1].lines or ())
    return Review(files, warnings, await _is_merged(services, session))


async def _is_merged(services: Services, session: str) -> bool:
    """Whether the latest merge into the real folder left nothing, and nothing has changed since."""
    ledger = (await load(services.store, session)).ledger
    last = ledger.last_merge
    if not (last and last.upto) or last.left or last.git_left or ledger.unfinished_merge:
        return False
    since = await in_copy(services.store, session, ledger, last.upto)
    return not (since.net_changes() or since.net_git_changes())


async def picture_of(services: Services, session: str, path: str, *, before: bool) -> bytes:
    """One version of a picture that the session changed.

    It is not redacted, so any other file is refused, even a text that begins like a picture.
    """
    for change in (await _files(services, session))[0]:
        version = change.before if before else change.after
        if change.path == path and version and version.kept:
            data = await stored_content(services.store, path, version)
            if is_image(data) and b"\0" in data:
                return data
    raise UsageError("The session's changes have no such picture.")


async def _files(services: Services, session: str) -> tuple[list[Change], list[str]]:
    folded = await load(services.store, session)
    changes, warnings = await own_changes(services.store, session, folded)
    return file_changes(changes), warnings


async def _diff(
    services: Services, change: Change, redactor: Redactor, room: int | None
) -> FileDiff:
    path, before, after = change.path, change.before, change.after
    if not restorable(change):
        found = compare(path, b"" if before else None, b"" if after else None, room)
        found.form = "unrecorded"
        return found
    exact = [
        await stored_content(services.store, path, version) if version else None
        for version in (before, after)
    ]

    def redact_and_compare() -> FileDiff:
        old, new = shown = [data and _redacted(redactor, data) for data in exact]
        found = compare(path, old, new, room)
        notes = found.note, _mode_note(before, after), _HAS_SECRETS * (shown != exact)
        found.note = " ".join(filter(None, notes))
        return found

    return await asyncio.to_thread(redact_and_compare)


def _redacted(redactor: Redactor, data: bytes) -> bytes:
    if b"\0" in data:  # none of it is shown
        return data
    return redactor.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _mode_note(before: Version | None, after: Version | None) -> str:
    if after and after.kind == "link":
        return "It is a symbolic link."
    is_executable, was = (bool(version and version.mode & 0o100) for version in (after, before))
    if after and is_executable != was:
        return "It is now executable." if is_executable else "It is no longer executable."
    return ""
