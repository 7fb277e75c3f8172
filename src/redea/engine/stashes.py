"""Keeps a subagent's `git stash` from removing its parent's uncommitted work.

A stash is lost with the subagent's copy. So what it set aside does not count as a change: for each
such file, the subagent is taken to have started from the committed version. The merge then gives
what `git stash pop` would have.
"""

import os
from collections.abc import Collection

from msgspec.structs import replace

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


async def without_stashed_work(
    changes: list[Change], stashed: Collection[str], parent: Sandbox, cwd: str, store: Store
) -> list[Change]:
    """Return the changes with a new `before` for the paths that changed along with the stash."""
    if not stashed:
        return changes
    tracked, modified = [
        os.fsdecode(await output_of(parent, script, cwd) or b"").split("\0")
        for script in (_TRACKED, _MODIFIED)
    ]
    clean, found = {*tracked} - {*modified}, []
    for change in changes:
        path, before = decode_path(change.path), change.before
        if change.path in stashed and path not in clean:
            data = await output_of(parent, _COMMITTED, cwd, FILE=path) if path in modified else None
            like = change.after or before
            if data is None or like is None or is_folder(like):
                before = None
            else:
                before = replace(like, digest=digest_of(data), kept=True)
                await put_missing(store, {before.digest: data})
        if before != change.after:
            found.append(Change(change.path, before, change.after))
    return found
