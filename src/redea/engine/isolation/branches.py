"""Makes a branch in the real repository from a copy's commits and its uncommitted work.

As in `commits`, git runs only in the two sandboxes. Neither side's files or index change.
"""

from collections.abc import Sequence
from typing import NamedTuple

from redea.engine.recording.commits import Place, send_objects
from redea.errors import UsageError
from redea.session.changes import Change
from redea.text import one_line

_CHECK_NAME = 'git check-ref-format "refs/heads/$NAME" && git check-ref-format --branch "$NAME"'
_LOOK_UP = "git for-each-ref --format='%(refname) %(objectname) %(worktreepath)' \"$REF\""
_LOG = 'git log -n 200 --format="%h %s" --ignore-missing "$NEW" ${BASE:+"^$BASE"}'
_MOVE = 'git update-ref -m "redea: merge" "$REF" "$NEW" "$OLD"'


class Branch(NamedTuple):
    name: str
    earlier: str  # the commit at which an earlier merge of the same session left it, if one did
    prompt: str  # for the last commit's message
    time: float  # of the last commit, so that it gets the same id if it is made again after a crash


async def make_branch(
    branch: Branch, changes: Sequence[Change], copy: Place, real: Place, *, preview: bool
) -> tuple[str, dict[str, str]]:
    """Return the branch's commit, and the subjects of those that the real HEAD lacks, by short id.

    `changes` are the session's own, so the user's other uncommitted work stays out.
    """
    ref = f"refs/heads/{branch.name}"
    for place, where in ((real, real.folder), (copy, "The copy")):
        if not await place.succeeds("git rev-parse --git-dir"):
            raise UsageError(
                f"{where} is in no git repository, so it can have no branch. Merge into the folder."
            )
    if not await real.succeeds(_CHECK_NAME, NAME=branch.name):
        raise UsageError(f"Git does not take `{one_line(branch.name, 80)}` as a branch's name.")
    if not (new := await copy.commit_files(changes, branch.prompt, branch.time)):
        raise UsageError("Git could not commit the copy's files. Try that in `redea shell`.")
    # Git also lists the refs below this name. The spaces stand in for fields that are empty.
    listed = (await real.run(_LOOK_UP, REF=ref) or "").splitlines()
    rows = (f"{line}  ".split(" ", 2) for line in listed)
    old, checked_out = next(((row[1], row[2].strip()) for row in rows if row[0] == ref), ("", ""))
    if old not in ("", new) and (old != branch.earlier or checked_out):
        raise UsageError(f"The branch {branch.name} exists. Choose another name.")
    base = await real.run("git rev-parse -q --verify HEAD") or ""
    lines = (await copy.run(_LOG, NEW=new, BASE=base) or "").splitlines()
    if not (preview or old == new):
        arrived = await send_objects(copy, real, [new])
        if not (arrived and await real.succeeds(_MOVE, REF=ref, NEW=new, OLD=old)):
            raise UsageError(f"Git could not make the branch {branch.name}. Try another name.")
    return new, dict(line.partition(" ")[::2] for line in lines)
