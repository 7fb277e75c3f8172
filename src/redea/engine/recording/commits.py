"""Brings the commits that were made in a copy of the files into the real folder's repositories.

Git runs only in the two sandboxes, and the host passes bytes from one to the other. So nothing
arrives that the copy's commands could not read, or that the receiver's could not write. Each step
is safe to repeat.
"""

import contextlib
import os
import posixpath
import shlex
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from redea.sandbox.capture import output_of
from redea.sandbox.contract import Command, FileError, Process, Sandbox
from redea.session.changes import Change
from redea.session.git import POINTER, REPOSITORY, SYMBOLIC, GitChange, Kind, id_of
from redea.text import one_line
from redea.workspace.paths import decode_path

_BRANCH, _TAG = "refs/heads/", "refs/tags/"
_DETACHED = f"{_BRANCH}detached"  # with a label, the branch for commits that are on none
_DEADLINE = 600.0  # seconds
_LIST_REFS = "git for-each-ref --format='%(refname) %(objectname) %(worktreepath)'"
_LIST_TIPS = "git show-ref --head --hash"
_HEAD = "git symbolic-ref -q HEAD"
_FIRST_CONTAINING = 'git for-each-ref --count=1 --contains "$NEW"'
_REBASED = """cd "$(git rev-parse --git-common-dir)" &&
cat rebase-*/head-name worktrees/*/rebase-*/head-name 2>/dev/null; true"""
_IS_REBASING = 'cd "$(git rev-parse --git-dir || echo /)" && ls -d rebase-*'
_PACK = "git rev-list --objects --ignore-missing --stdin | git pack-objects -q --stdout"
_UNPACK = "git unpack-objects -q"
_IS_AHEAD = 'git merge-base --is-ancestor "$OLD" "$NEW"'
_MOVE = 'git update-ref -m "redea: merge" "$REF" "$NEW" "$OLD"'
# What the commits changed is staged too, and all else that is staged stays so.
_STAGE = 'git read-tree -m -i ${OLD:+"$OLD"} "$NEW"'
_COMMITTED = "git ls-tree -r -z --name-only HEAD"
_COMMIT = """set -e; folder=$(mktemp -d); trap 'rm -rf "$folder"' EXIT
export GIT_INDEX_FILE="$folder/index"
head=$(git rev-parse -q --verify HEAD) || head=
git read-tree ${head:---empty}
git update-index --add --remove --replace -z --stdin
tree=$(git write-tree)
[ -z "$ONTO" ] || git merge-base --is-ancestor "$ONTO" "$head" || head=$ONTO
if [ -n "$head" ] && [ "$tree" = "$(git rev-parse "$head^{tree}")" ]; then echo "$head"; exit; fi
git var GIT_AUTHOR_IDENT >/dev/null 2>&1 || export GIT_AUTHOR_NAME=redea GIT_COMMITTER_NAME=redea \
    GIT_AUTHOR_EMAIL=redea@localhost GIT_COMMITTER_EMAIL=redea@localhost
git commit-tree --no-gpg-sign ${head:+-p "$head"} -m "$MESSAGE" "$tree"
"""
_ARCHIVE = "tar -cf - -C .git ."
_EXTRACT = """test ! -e .git && draft=$(mktemp -d .git.XXXXXX) || exit
tar -xof - -C "$draft" && mv "$draft" .git || ! rm -rf "$draft"
"""


class Place(NamedTuple):
    """A folder and a sandbox, in which redea runs scripts of its own, mostly for git."""

    sandbox: Sandbox
    folder: str

    def inside(self, path: str) -> "Place":
        return Place(self.sandbox, os.path.normpath(os.path.join(self.folder, decode_path(path))))

    async def run(self, script: str, given: bytes | None = None, **variables: str) -> str | None:
        """Return a script's output, or None if it fails. `given` is its standard input."""
        with contextlib.suppress(FileError):  # the folder is gone
            output = await output_of(self.sandbox, script, self.folder, given, **variables)
            return None if output is None else os.fsdecode(output).strip()
        return None

    async def succeeds(self, script: str, **variables: str) -> bool:
        return await self.run(script, None, **variables) is not None

    async def paths(self, script: str) -> list[str]:
        """Return the paths that a script prints, each ended by a NUL. None at all if it fails."""
        # The leading NUL keeps `run` from stripping spaces off the first path.
        return (await self.run(rf"printf '\0'; {script}") or "").split("\0")[1:-1]

    async def is_rebasing(self) -> bool:
        return await self.succeeds(_IS_REBASING)

    async def commit_files(
        self, changes: Iterable[Change], prompt: str, time: float, onto: str = ""
    ) -> str | None:
        """Return a commit of HEAD's tree with these files as they are now. No ref or file changes.

        It follows HEAD, or `onto` if HEAD does not lead back to that. If it would change nothing,
        that commit is returned itself.
        """
        # A file in HEAD counts even if git ignores it, or if it was made and then removed again.
        committed = set(await self.paths(_COMMITTED))
        counts = {decode_path(x.path): x.is_of_a_file and not x.ignored for x in changes}
        return await self.run(
            _COMMIT,
            b"".join(os.fsencode(x) + b"\0" for x in counts if counts[x] or x in committed),
            MESSAGE=one_line(prompt.strip().partition("\n")[0], 72) or "The rest of the work",
            ONTO=onto,
            **dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"@{int(time)} +0000"),
        )


class GitOutcome(NamedTuple):
    """Which of a copy's changes to git a merge has made in the target."""

    made: list[GitChange]
    left: list[GitChange]  # these stay in the copy
    diverted: Sequence[GitChange] = ()  # those of `made` whose ref got another name

    def advice(self) -> list[str]:
        """What to do about commits that are not on this branch, whose files are here already."""
        arrived = {(change.folder, SYMBOLIC + change.name) for change in self.made}
        followed = (
            c for c in self.left if c.name == "HEAD" and (c.folder, id_of(c.after)) in arrived
        )
        beside = [
            f"{change.name.removeprefix('refs/').partition('/')[2]} has its commits, since "
            "your own ref has moved on or is in use, or they were on none. Their changes to your "
            "files are uncommitted."
            for change in self.diverted
        ]
        return beside + [
            f"You are still on your own branch in {change.folder}, where its work is uncommitted. "
            "To move to its branch and keep the files: git symbolic-ref HEAD "
            f"{shlex.quote(id_of(change.after).removeprefix(SYMBOLIC))} && git reset -q"
            for change in followed
        ]


def can_travel(change: GitChange) -> bool:
    """Whether a merge should bring this change: a new repository, or a branch's or tag's commit."""
    is_plain = posixpath.basename(change.folder) == POINTER
    if change.name == REPOSITORY:
        return bool(is_plain and change.after and not (change.before or _is_outside(change.folder)))
    is_reachable = is_plain or _is_outside(change.folder) or _is_submodule(change.folder)
    return is_reachable and _is_commit(change) and change.name.startswith((_BRANCH, _TAG))


def has_commits(change: GitChange) -> bool:
    """Whether `bring_commits` has anything to do for this change, as for a detached HEAD."""
    return can_travel(change) or (change.name == "HEAD" and _is_commit(change))


def _is_commit(change: GitChange) -> bool:
    """Whether a ref now names an object, as opposed to another ref or nothing."""
    return id_of(change.after).isalnum()


def _is_submodule(folder: str) -> bool:
    return f"/{POINTER}/modules/" in f"/{folder}"


def _is_outside(folder: str) -> bool:
    """Whether this is the git folder of a workspace that is a subfolder or a linked work tree."""
    return folder.startswith("../")


def _where_git_runs(folder: str) -> str:
    """The folder from which git finds this git folder."""
    if _is_outside(folder):
        return ""
    return folder if _is_submodule(folder) else posixpath.dirname(folder)


async def bring_commits(
    changes: Sequence[GitChange], source: Place, target: Place, label: str
) -> GitOutcome:
    """Make a copy's net changes to git in the target, whose files have been merged already.

    No commit of the target's is ever dropped. A branch that cannot simply advance arrives beside
    the target's own, with `label` added to its name.
    """
    made, left, diverted = list[GitChange](), list[GitChange](), list[GitChange]()
    for folder in sorted({change.folder for change in changes}):
        here = [change for change in changes if change.folder == folder]
        travelling = list(filter(has_commits, here))
        top = _where_git_runs(folder)
        places = source.inside(top), target.inside(top)
        if travelling and all(change.name != REPOSITORY for change in travelling):
            arrived = await _bring_refs(travelling, *places, label)
            made += filter(None, arrived.values())
            diverted += (c for name, c in arrived.items() if c and c.name != name)
            # Committing changes the index too, which is no loss of its own.
            left += (c for c in here if not (c.name in arrived or c.kind is Kind.INDEX))
        elif travelling and await _pipe(*places, _ARCHIVE, _EXTRACT):
            made += here
        else:
            left += (change for change in here if change.kind is not Kind.INDEX or not made)
    return GitOutcome(made, left, diverted)


async def _bring_refs(
    changes: Sequence[GitChange], source: Place, target: Place, label: str
) -> dict[str, GitChange | None]:
    """Return what was done in the target, by the name of each ref whose commits it has now."""
    if (listed := await target.run(_LIST_REFS)) is None:
        return {}
    rows = [(*line.split(" ", 2), "") for line in listed.splitlines()]
    present, checked_out = {row[0]: row[1] for row in rows}, {row[0] for row in rows if row[2]}
    if not await send_objects(source, target, [id_of(change.after) for change in changes]):
        return {}
    checked_out.update((await target.run(_REBASED) or "").split())
    head, source_head = await target.run(_HEAD), await source.run(_HEAD)

    async def prepare_to_advance(name: str, old: str, new: str) -> bool:
        """Whether a ref can simply move on. For the current branch, this updates the index."""
        if present.get(name, "") != old:
            return False
        if old and (
            name.startswith(_TAG) or not await target.succeeds(_IS_AHEAD, OLD=old, NEW=new)
        ):
            return False
        if name != head:
            return name not in checked_out
        # It must go on matching the files, which came from the source's HEAD.
        return name == source_head and await target.succeeds(_STAGE, OLD=old, NEW=new)

    async def has_already(change: GitChange) -> bool:
        old, new = id_of(change.before), id_of(change.after)
        if change.name == "HEAD":
            return bool(await target.run(_FIRST_CONTAINING, NEW=new))
        now = present.get(decode_path(change.name), old)
        is_branch = change.name.startswith(_BRANCH) and now not in (old, new)
        return is_branch and await target.succeeds(_IS_AHEAD, OLD=new, NEW=now)

    arrived: dict[str, GitChange | None] = {}
    for change in sorted(changes, key=lambda change: change.name == "HEAD"):
        made, name, new = change, decode_path(change.name), id_of(change.after)
        if await has_already(change):
            arrived[change.name] = None
            continue
        if name == "HEAD":
            made = GitChange(change.folder, f"{_DETACHED}-{label}-{new[:7]}", None, change.after)
        elif present.get(name) != new and not await prepare_to_advance(
            name, id_of(change.before), new
        ):
            beside = f"{change.name}-{label}"
            # An earlier merge of the same copy may have left it there.
            is_ours = change.before and present.get(decode_path(beside)) == change.before.id
            is_free = is_ours and decode_path(beside) not in checked_out
            made = GitChange(
                change.folder, beside, change.before if is_free else None, change.after
            )
        name, old = decode_path(made.name), id_of(made.before)
        if present.get(name) == new or await target.succeeds(_MOVE, REF=name, OLD=old, NEW=new):
            arrived[change.name] = made
    return arrived


async def send_objects(source: Place, target: Place, tips: Sequence[str]) -> bool:
    """Give the target's repository these commits and all that they need. False if that fails."""
    known = (await target.run(_LIST_TIPS) or "").split()
    wanted = [*tips, *(f"^{commit}" for commit in known)]
    return await _pipe(source, target, _PACK, _UNPACK, "".join(f"{x}\n" for x in wanted))


async def _pipe(source: Place, target: Place, produce: str, consume: str, given: str = "") -> bool:
    """Feed one script's output to another. Returns whether both succeeded."""

    async def discard(data: bytes) -> None:
        pass

    try:
        reader = await target.sandbox.spawn(
            Command(consume, target.folder, {}, _DEADLINE, "pipe"), discard
        )
    except FileError:
        return False

    async def feed(process: Process, data: bytes, *, close: bool = False) -> None:
        with contextlib.suppress(FileError):  # it has all that it needs, or its status says why not
            await process.write(data, close=close)

    try:
        command = Command(produce, source.folder, {}, _DEADLINE, "pipe", stderr=False)
        writer = await source.sandbox.spawn(command, partial(feed, reader))
        await feed(writer, given.encode(), close=True)
        if (await writer.exited()).status:
            return False
        await feed(reader, b"", close=True)
        return not (await reader.exited()).status
    except FileError:
        return False
    finally:
        await reader.kill()
