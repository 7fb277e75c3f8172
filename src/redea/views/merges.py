"""Merges as clients see them: the request, and the report of what one did or would do."""

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from redea.session.changes import Change
from redea.text import abridged, by_folder, count

_LISTED = 200  # items under one heading
_TOLD_TO_MODEL = 30
NEEDS_APPROVAL = "It makes programs run outside the sandbox. Read it, and then include it."


class MergeRequest(Struct, frozen=True):
    actor: str
    branch: str = ""  # make this branch, and touch no file
    resolve: bool = False  # conflicts go back to the agent, and get no markers in the real folder
    include: tuple[str, ...] = ()  # paths to merge although `MergeReport.left` would list them


class MergeReport(Struct):
    """What a merge would do, or has done."""

    into: str  # the folder
    changes: list[Change] = field(default_factory=list)  # from what was there to what is
    conflicts: dict[str, str] = field(default_factory=dict)  # what happened, by path
    left: dict[str, str] = field(default_factory=dict)  # why a change is not merged, by path
    returned: list[str] = field(default_factory=list)  # the conflicts that go back to the agent
    commits: list[str] = field(default_factory=list)  # what happened to git, in words
    lost: list[str] = field(default_factory=list)  # what no merge can bring
    notes: list[str] = field(default_factory=list)
    branch: str = ""
    is_complete: bool = True  # nothing needs a person or a model to look at it
    undo: tuple[str, int] | None = None  # once it is done, the session and event to rewind to

    @property
    def files(self) -> list[Change]:
        """The changes without those of folders."""
        return [c for c in self.changes if c.is_of_a_file]

    @property
    def is_empty(self) -> bool:
        return not (self.changes or self.commits or self.conflicts or self.left or self.returned)

    def followed_by(self, later: "MergeReport") -> "MergeReport":
        """One report for this merge and a later one, which took up what this one left."""
        changes = {change.path: change for change in (*self.changes, *later.changes)}
        return replace(
            later,
            changes=list(changes.values()),
            conflicts=self.conflicts | later.conflicts,
            returned=[*dict.fromkeys([*self.returned, *later.returned])],
            commits=[*dict.fromkeys([*self.commits, *later.commits])],
            lost=[*dict.fromkeys([*self.lost, *later.lost])],
            notes=[*dict.fromkeys([*self.notes, *later.notes])],
            is_complete=later.is_complete and not self.conflicts,
            undo=self.undo,
        )


def describe_merge(report: MergeReport, *, done: bool) -> str:
    files = report.files
    verb = "Merged" if done else "This would merge"
    if report.branch:
        lines = [f"The branch {report.branch} {'has' if done else 'would have'} the work."]
    elif report.is_empty:
        lines = ["There is nothing to merge."]
    else:
        lines = [f"{verb} {count(len(files), 'file')} into {report.into}."]
    for title, items in (
        ("Files", _listed(files)),
        ("Git", report.commits),
        ("Conflicts", _by_path(report.conflicts)),
        ("These conflicts go back to the agent", report.returned),
        ("These stay in the copy, for a later merge", _by_path(report.left)),
        ("These cannot be merged", report.lost),
    ):
        if items:
            lines += [f"{title}:", *(f"  {item}" for item in abridged(items, _LISTED))]
    return "\n".join([*lines, *report.notes])


def summarise_merge(report: MergeReport) -> str:
    """One line, for a transcript."""
    if report.branch:
        return f"The work is on the branch {report.branch}."
    conflicts = len(report.conflicts) + len(report.returned)
    clashes = f", with {count(conflicts, 'conflict')}" if conflicts else ""
    return f"Merged {count(len(report.files), 'file')} into the real folder{clashes}."


def merge_for_model(report: MergeReport) -> list[str]:
    """What the model of the receiving session must know, in a sentence or a list each."""
    extent = ", apart from conflicts" * bool(report.conflicts)
    notes = [f"Its changes are merged into your files{extent}."] if report.changes else []
    if report.conflicts:
        notes.append(f"Resolve these conflicts:{_bullets(_by_path(report.conflicts))}")
    if commits := "; ".join(abridged(report.commits, _TOLD_TO_MODEL)):
        notes.append(f"Its commits came along: {commits}.")
    left = [f"Not merged: {path}. {why}" for path, why in report.left.items()]
    notes += (*report.notes, *abridged(left, _TOLD_TO_MODEL))
    if lost := "; ".join(abridged(report.lost, _TOLD_TO_MODEL)):
        notes.append(f"Not merged, since no merge can bring them: {lost}.")
    return notes


def request_to_resolve(paths: Sequence[str]) -> str:
    """The message that has an isolated session resolve its conflicts."""
    return (
        "These files were also changed in the real folder, so they now have conflict markers. "
        f"`yours` is the user's side. Resolve them, and keep both sides' work:{_bullets(paths)}"
    )


def _listed(files: Sequence[Change]) -> list[str]:
    """A line for each file, and for each folder of a build's output, which would hide the rest."""
    lines = [f"{_action(c)} {c.path}" for c in files if not c.ignored]
    ignored = [change for change in files if change.ignored]
    for action in dict.fromkeys(map(_action, ignored)):
        paths = (change.path for change in ignored if _action(change) == action)
        lines += (f"{action} {item}  (ignored by git)" for item in by_folder(paths))
    return lines


def _action(change: Change) -> str:
    return "remove" if change.after is None else "change" if change.before else "add   "


def _by_path(reasons: dict[str, str]) -> list[str]:
    return [f"{path}: {why}" for path, why in reasons.items()]


def _bullets(items: Sequence[str]) -> str:
    return "".join(f"\n- {item}" for item in abridged(items, _TOLD_TO_MODEL))
