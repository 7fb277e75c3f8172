"""Rewinds as clients see them: the request, its preview, and the branches that they make."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

from redea.session import events as e
from redea.session.changes import Change
from redea.session.git import GitChange
from redea.session.ledger import Ledger
from redea.text import abridged, by_folder, one_line
from redea.views.git import IN_GIT

_LISTED = 200  # items under one heading


class Loss(NamedTuple):
    """An effect that the record of the files does not hold, so no rewind or merge covers it."""

    kind: Literal["outside", "git", "files"]  # beyond the workspace, git's own data, or within it
    text: str
    path: str = ""  # if it is a change to one path that is not recorded


def losses(event: e.Event) -> Iterator[Loss]:
    """The effects of this event that are not recorded."""
    match event:
        case e.FilesChanged() if event.ours:
            yield from (
                Loss("files", f"changes to {p}, which is not recorded", p) for p in event.ignored
            )
        case e.RecordingFailed():
            yield Loss("files", f"changes to files that were not recorded ({event.text})")
        case e.Damaged(was="files_changed" | "missing"):
            yield Loss("files", f"any changes to files in the damaged event {event.seq}")
        case e.ToolStarted(outside=True):
            yield Loss("outside", f"what `{event.summary}` did outside the workspace")
        case e.ToolStarted() if event.git:
            yield Loss("git", f"what `{event.summary}` did to git's own data")
        case e.ChildActed():
            yield Loss("outside", f"what a subagent's {event.summary} did outside the workspace")
        case e.Connection(allowed=True):
            yield Loss("outside", f"requests to {event.host}:{event.port}")


class RewindRequest(Struct, frozen=True):
    """What someone wants to go back: the conversation, the files, or both."""

    to: int  # the `seq` of the last event to keep
    actor: str
    conversation: bool = True
    files: bool = True
    keep: Collection[str] = ()  # paths to leave as they are
    restore_uncertain: bool = False
    include: Collection[str] = ()  # paths that go back although `Preview.left` would list them
    git: bool = False  # whether HEAD, the refs, the stash and the index go back too
    only: tuple[str, ...] = ()  # if any, these files go back and nothing else does


class Preview(Struct):
    """What a rewind would do, or has done."""

    to: int
    changes: list[Change] = field(default_factory=list)  # from what is there to what was
    # The same in the real folder, where an isolated session's merge is undone.
    merged: list[Change] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)  # seen to change while our command ran
    conflicts: dict[str, str] = field(default_factory=dict)  # why, by path
    left: dict[str, str] = field(default_factory=dict)  # why a file stays unless included, by path
    uncertain: list[str] = field(default_factory=list)  # conflicts that may be our own changes
    kept: list[str] = field(default_factory=list)  # the paths that stay because of `keep`
    irreversible: list[str] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)  # requests that wait for a decision now
    finished_first: str = ""  # a rewind or merge that a crash had cut short
    undo_to: int = 0  # once it is done, the event to go back to in order to undo it
    git_changes: list[GitChange] = field(default_factory=list)  # from what is there to what was
    git: list[str] = field(default_factory=list)  # what those undo, in words
    # What only `RewindRequest.git` would undo. These are listed in `irreversible` too.
    git_stays: list[str] = field(default_factory=list)


def conflict_remedy(found: Preview) -> str:
    ways = ["Leave a file as it is with --keep PATH"]
    if found.uncertain:
        ways.append("restore the uncertain ones with --restore-uncertain")
    if found.git_changes:
        ways.append("leave git's refs and index alone by omitting --git")
    return f"{', '.join(ways)}, or leave all files alone with --conversation-only."


def describe_rewind(found: Preview, *, conversation: bool, done: bool) -> str:
    what = "The conversation, settings and to-dos" if conversation else "Only the files"
    lines = [f"{what} {'went' if done else 'would go'} back to just after event {found.to}."]
    if found.finished_first:
        lines.insert(0, f"First, the {found.finished_first} that a crash cut short was finished.")
    inferred, shown = set(found.inferred), {IN_GIT + text for text in found.git_stays}
    files = [
        f"{'remove ' if change.after is None else 'restore'} {change.path}"
        + ("  (inferred: it changed while a command ran)" if change.path in inferred else "")
        for change in found.changes
    ]
    for title, items in (
        ("Files", files),
        (
            "Merged files, in the real folder",
            [f"{'restore' if c.after else 'remove '} {c.path}" for c in found.merged],
        ),
        (f"These changes to git {'were' if done else 'would be'} undone", found.git),
        ("These stay, as you asked", found.kept),
        ("These changes to git's own data stay", found.git_stays),
        ("These stay, unless you include them", _by_reason(found.left)),
        ("These cannot be undone", [text for text in found.irreversible if text not in shown]),
        ("These waiting requests are cancelled for good", found.cancelled),
        ("Conflicts", [f"{path}: {why}" for path, why in found.conflicts.items()]),
    ):
        if items:
            lines += [f"{title}:", *(f"  {item}" for item in abridged(items, _LISTED))]
    return "\n".join(lines)


def _by_reason(reasons: dict[str, str]) -> list[str]:
    return [
        f"{item}: {why}"
        for why in dict.fromkeys(reasons.values())
        for item in by_folder(path for path in reasons if reasons[path] == why)
    ]


class Branch(Struct):
    """A run of events with no rewind between them."""

    first: int
    last: int
    parent: int | None  # the event from which it grows
    current: bool
    prompts: list[tuple[int, str]]


def branches(events: Sequence[e.Event], ledger: Ledger) -> list[Branch]:
    starts = [(1, None), *ledger.rewinds]
    ends = [seq - 1 for seq, _ in ledger.rewinds] + [ledger.seq]
    return [
        Branch(
            first,
            last,
            parent,
            last == ledger.seq,
            [(x.seq, x.text) for x in events[first - 1 : last] if isinstance(x, e.UserMessage)],
        )
        for (first, parent), last in zip(starts, ends, strict=True)
    ]


def draw(tree: Sequence[Branch]) -> str:
    """The tree as indented text."""
    lines, stack = [], [(tree[0], 0)]
    while stack:
        branch, depth = stack.pop()
        indent = "  " * min(depth, 20)
        origin = f"└ from event {branch.parent}: " if branch.parent else ""
        lines.append(
            f"{indent}{origin}events {branch.first}-{branch.last}{' (current)' * branch.current}"
        )
        lines += (f"{indent}  {seq:>4} > {one_line(text, 70)}" for seq, text in branch.prompts)
        children = [b for b in tree if b.parent and branch.first <= b.parent <= branch.last]
        stack += ((child, depth + 1) for child in reversed(children))
    return "\n".join(lines)
