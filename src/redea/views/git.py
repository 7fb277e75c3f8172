"""Changes to git's own data: whose they are, what they add up to, and how they read."""

from collections.abc import Iterable, Sequence

from redea.session import events as e
from redea.session.git import REPOSITORY, SYMBOLIC, GitChange, GitValue, Kind, id_of
from redea.text import count

IN_GIT = "a change to git's own data: "  # starts a description, in a list of other things
# Git keeps these for its own convenience. They go back with the rest, unless they have moved on.
_MINOR = ("ORIG_HEAD", "AUTO_MERGE", "MERGE_MSG", "MERGE_MODE", "MERGE_RR", "REBASE_HEAD")
_OPERATIONS = {
    "MERGE_HEAD": "merge",
    "SQUASH_MSG": "squash",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisection",
    "rebase-merge/head-name": "rebase",
    "rebase-apply/next": "rebase or `git am`",
    "sequencer/head": "series of picks or reverts",
}
_REFS = {"refs/heads/": "the branch", "refs/tags/": "the tag", "refs/remotes/": "the remote branch"}


def net(changes: Iterable[GitChange]) -> list[GitChange]:
    """Combine the changes to each entry into one, and drop those that cancel out."""
    found: dict[tuple[str, str], GitChange] = {}
    for change in changes:
        first = found.get(key := (change.folder, change.name), change)
        found[key] = GitChange(*key, first.before, change.after)
    return [c for _, c in sorted(found.items()) if id_of(c.before) != id_of(c.after)]


def reverse(change: GitChange) -> GitChange:
    return GitChange(change.folder, change.name, change.after, change.before)


def is_minor(change: GitChange) -> bool:
    """Whether this is only git's bookkeeping, such as a reflog, and not a person's work."""
    return change.kind is Kind.REFLOG or change.name in _MINOR or "sharedindex." in change.name


def describe(changes: Sequence[GitChange]) -> list[str]:
    """Say what these changes did, in one line for each that a person would ask about."""
    whole = {c.folder for c in changes if c.name == REPOSITORY and not (c.before and c.after)}
    removed = {change.path for change in changes if change.after is None}
    lines = []
    for change in changes:
        folder = change.folder
        if change.name == REPOSITORY:
            what = "linked work tree" if "/worktrees/" in folder else "repository"
            lines.append(f"the {what} {folder} was {_verb(change)}")
        elif change.name == ".git":
            lines.append(f"{change.path} was {_verb(change)}")
        elif folder not in whole and (text := _describe(change, removed)):
            lines.append(text if folder.lstrip("./") == "git" else f"{text}, in {folder}")
    return list(dict.fromkeys(lines))


def _describe(change: GitChange, removed: set[str]) -> str:
    name, before, after = change.name, change.before, change.after
    if name in _OPERATIONS:
        how = "taken further" if before and after else "begun" if after else "ended"
        return f"a {_OPERATIONS[name]} was {how}"
    if name == "rebase-merge/done" and before and after:
        return "a rebase was taken further"
    if change.kind is Kind.REFLOG:
        has_ref = f"{change.folder}/{name.removeprefix('logs/')}" not in removed
        return "the reflog lost entries" if before and has_ref else ""
    if is_minor(change) or change.kind is Kind.OPERATION:
        return ""
    if change.kind is Kind.INDEX:
        return "the index (what is staged) was changed"
    if change.kind is Kind.STASH:
        old, new = _stashes(before), _stashes(after)
        return f"the stash had {count(old, 'item')}, and then {new or 'none'}"
    if change.kind is not Kind.REF:
        return f"the file {name} was {_verb(change)}"
    start = next((start for start in _REFS if name.startswith(start)), "")
    subject = f"{_REFS[start]} {name.removeprefix(start)}" if start else name
    if before and after:
        return f"{subject} was moved from {_place(before)} to {_place(after)}"
    return f"{subject} was {_verb(change)} at {_place(before or after)}"


def _stashes(value: GitValue | None) -> int:
    """How many items a stash has, which is the last word of its id.

    An imported log may have anything there, so it is checked.
    """
    words = id_of(value).split(" ")
    return int(words[2][:9]) if len(words) == 3 and words[2].isdecimal() else 0


def _verb(change: GitChange) -> str:
    return "deleted" if not change.after else "changed" if change.before else "created"


def _place(value: GitValue | None) -> str:
    text = id_of(value)
    if text.startswith(SYMBOLIC):
        return text.removeprefix(SYMBOLIC).removeprefix("refs/heads/")
    return text[:7]


def own_changes(history: Iterable[e.GitChanged]) -> list[GitChange]:
    """What a session has done to git, in all."""
    return net(change for event in history if event.ours for change in event.changes)


def as_losses(changes: Sequence[GitChange]) -> list[str]:
    """Describe changes for a list of what is lost with a copy of the files."""
    return [IN_GIT + text for text in describe(changes)]
