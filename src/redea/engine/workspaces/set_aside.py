"""Stops a merge from removing the parent's uncommitted work, if a subagent only stashed it.

A stash or a branch is lost with the subagent's copy, so what went into one does not count as a
change. For a stashed file, the subagent is taken to have started from the committed version. The
merge then gives what `git stash pop` would have.
"""

import os

from msgspec.structs import replace

from redea.engine.history.changes import Since
from redea.journal.contract import Store
from redea.sandbox.capture import output_of
from redea.sandbox.contract import Sandbox
from redea.session.changes import Change, digest_of
from redea.workspace.contract import is_folder
from redea.workspace.manifests import put_missing
from redea.workspace.paths import decode_path

_TRACKED = "git ls-tree -rz --name-only HEAD"
_MODIFIED = "git --no-optional-locks diff -z --name-only --no-renames --relative HEAD"
_COMMITTED = 'git cat-file --filters "HEAD:./$FILE"'


async def changes_to_merge(
    happened: Since, parent: Sandbox, cwd: str, store: Store
) -> list[Change]:
    """Return a subagent's net changes, without the removal of what it only set aside."""
    changes, stashed = happened.net_changes(), happened.stashed()
    if not (set_aside := stashed | happened.switched()):
        return changes
    tracked, modified = [
        os.fsdecode(await output_of(parent, script, cwd) or b"").split("\0")
        for script in (_TRACKED, _MODIFIED)
    ]
    clean, found = {*tracked} - {*modified}, []
    for change in changes:
        path, before = decode_path(change.path), change.before
        if change.path in set_aside and path not in clean:
            data = await output_of(parent, _COMMITTED, cwd, FILE=path) if path in modified else None
            like = change.after or before
            if data is None or like is None or is_folder(like):
                before = None
            else:
                before = replace(like, digest=digest_of(data), kept=True)
                await put_missing(store, {before.digest: data})
        if before != change.after:
            from_committed = Change(change.path, before, change.after)
            found.append(from_committed if change.path in stashed else change)
    return found
