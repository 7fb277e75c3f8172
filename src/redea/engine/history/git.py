"""Works out what a rewind does to git's own data, and what it leaves.

A repository that the session deleted comes back with the files, as it was at that moment. All else
goes back only with `git`, and only if nobody else has changed it since.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from redea.engine.history.changes import Since, is_doubtful
from redea.engine.recording.git import GitRecording
from redea.session.events import GitChanged
from redea.session.git import (
    POINTER,
    REPOSITORY,
    SYMBOLIC,
    Entries,
    GitChange,
    GitState,
    Kind,
    commit_of,
    common_folder,
    differences,
    id_of,
)
from redea.text import abridged, count
from redea.views.git import IN_GIT, describe, is_minor, net, reverse
from redea.views.rewinds import Preview, RewindRequest
from redea.workspace.disk import run_in_thread
from redea.workspace.git.program import GitError
from redea.workspace.git.reading import setup_id
from redea.workspace.git.refs import PACKED, TABLES
from redea.workspace.git.writing import objects_named
from redea.workspace.paths import decode_path, is_within, join

_REMOTE = "refs/remotes/"
_WORK = (Kind.REF, Kind.STASH, Kind.INDEX)
_MOVED = "someone else has changed it since"


class _Step(NamedTuple):
    event: GitChanged
    change: GitChange
    is_own: bool


async def plan_git(
    git: GitRecording,
    happened: Since,
    request: RewindRequest,
    doubts: Mapping[str, str],
    found: Preview,
) -> None:
    """Add git's part to a preview. `doubts` say, by path, why a change may not be the session's."""
    steps, doubtful = _sort_out(happened.git, happened.includes)
    planner = _Planner(git, request, found, steps, doubts)
    own = {step.change.path for step in steps if step.is_own}
    for change in (change for change in net(doubtful) if not is_minor(change)):
        again = " another time" if change.path in own else ""
        for text in describe([change]):
            found.left[change.path] = f"{text}{again}, perhaps by someone else"
    for folder in sorted({step.change.folder for step in steps if step.is_own}):
        planner.plan_folder(folder, [step for step in steps if step.change.folder == folder])
    blobs = await git.contents(planner.changes)
    if steps:
        await run_in_thread(planner.finish, blobs, happened.began)


def _sort_out(
    history: Sequence[GitChanged], includes: Callable[[str], bool]
) -> tuple[list[_Step], list[GitChange]]:
    """Return every change with whether it is the session's own, and a list of the doubtful ones."""
    steps, doubtful, own, unsure = [], [], set(), set()
    for event in history:
        may_be_ours = is_doubtful(event)
        for change in event.changes:
            path = change.path
            is_own = includes(path) if may_be_ours else event.ours
            if event.by == "rewind" and path in unsure and path not in own:
                is_own = False  # it took a doubtful change back
            if is_own:
                own.add(path)
            elif may_be_ours or event.ours:
                unsure.add(path)
                doubtful.append(change)
            steps.append(_Step(event, change, is_own))
    return steps, doubtful


class _Planner:
    """Adds to a preview what goes back in each git folder, what is in the way, and what is lost."""

    def __init__(
        self,
        git: GitRecording,
        request: RewindRequest,
        found: Preview,
        steps: list[_Step],
        doubts: Mapping[str, str],
    ) -> None:
        self._repositories, self._request, self._found = git.repositories, request, found
        self._present, self._doubts = git.state, doubts
        self._earlier: GitState = dict(git.state)  # with all the session's changes undone
        heads = {step.change.folder: step for step in steps if step.change.name == "HEAD"}
        self._checked_out = {  # the paths of the branches that others have switched to
            join(common_folder(folder), id_of(step.change.after).removeprefix(SYMBOLIC))
            for folder, step in heads.items()
            if not step.is_own or self._is_kept(step.change)
        }
        self.changes: list[GitChange] = []  # from what is there to what was

    def plan_folder(self, folder: str, steps: list[_Step]) -> None:
        present = self._present.get(folder, {})
        if not self._is_held(folder, steps):
            own = net(step.change for step in steps if step.is_own)
            self._lose(own, "and git's data from then is not held on this machine")
            return
        start = present
        if (cut := self._deletion(steps)) is not None:
            start = _undone(present, net(step.change for step in steps[cut:]))
            steps = steps[:cut]
        own = net(step.change for step in steps if step.is_own)
        own = [c for c in own if id_of(start.get(c.name)) != id_of(c.before)]
        self._earlier[folder] = _undone(start, own)
        if self._request.git:
            wanted = self._choose(folder, start, own, steps)
        else:
            wanted = start
            self._found.git_stays += describe(own)
        self.changes += differences(folder, present, wanted)

    def _is_held(self, folder: str, steps: list[_Step]) -> bool:
        """Whether this machine has the objects that the folder had at these steps."""
        repositories = self._repositories
        own = [step.event for step in steps if step.is_own]
        if not repositories.held:  # a fork's copy has the objects of its source's events too
            return repositories.can_restore
        is_here = all(event.root == repositories.identity and event.held for event in own)
        return is_here and repositories.objects(folder).folder.is_dir()

    def _deletion(self, steps: list[_Step]) -> int | None:
        """Return the first step of the event that deleted the repository, if it is to come back."""
        marks = [step for step in steps if step.change.name in (REPOSITORY, POINTER)]
        if not (marks and marks[0].change.before and (self._request.files or self._request.git)):
            return None
        event, change, is_own = marks[-1]
        if change.after or not is_own or self._is_kept(change):
            return None
        return next(index for index, step in enumerate(steps) if step.event is event)

    def _choose(
        self, folder: str, start: Entries, own: list[GitChange], steps: list[_Step]
    ) -> Entries:
        """Return the entries with the session's changes undone, and note what is in the way."""
        removes_all = any(c.name == REPOSITORY and not c.before for c in own)
        if any(c.name == REPOSITORY and c.before and c.after for c in own):
            self._lose(own, "in another of git's formats")
            return start
        moved = _moved_by_others(steps)
        fetched = {x.change.name for x in steps if x.change.after and x.event.by != "rewind"}
        chosen, kept, remote = [], [], []
        for change in own:
            if self._is_kept(change):
                kept.append(change)
            elif change.name.startswith(_REMOTE) and change.name in fetched and not removes_all:
                remote.append(change)
            elif is_minor(change):
                if change.kind is Kind.REFLOG or change.name not in moved:
                    chosen.append(change)
            else:
                chosen.append(change)
                if why := self._conflict(change, start, moved):
                    self._found.conflicts[change.path] = why
        self._found.kept += (change.path for change in kept if not is_minor(change))
        self._lose(remote, "and stays, since it says what the remote has")
        wanted = _undone(start, chosen)
        for name in (name for name in start if name.startswith("logs/refs/")):
            if name.removeprefix("logs/") in wanted:  # a branch that stays keeps its reflog
                wanted.setdefault(name, start[name])
        if REPOSITORY in start and REPOSITORY not in wanted:
            touched = moved | {change.name for change in kept}
            return self._without_repository(folder, start, wanted, touched)
        return wanted

    def _conflict(self, change: GitChange, start: Entries, moved: set[str]) -> str:
        name, head = change.name, id_of(start.get("HEAD")).removeprefix(SYMBOLIC)
        if name in moved:
            return _MOVED
        if change.kind is Kind.INDEX and moved & {"HEAD", head}:
            return "someone else has committed or switched branches since"
        if not change.before and change.path in self._checked_out:
            return "someone else has checked it out since"
        return self._doubts.get(change.path, "")

    def _without_repository(
        self, folder: str, start: Entries, wanted: Entries, touched: set[str]
    ) -> Entries:
        """Return what stays of a repository that is to go. Others' work in it is a conflict."""
        rest = differences(folder, {}, wanted)
        work = {c.name for c in rest if c.kind in _WORK and not is_minor(c)}
        if staying := ", ".join(abridged(sorted(work & touched), 5)):
            why = f"the session created it, but removing it would also remove {staying}"
            self._found.conflicts[folder] = why
        elif work:
            self._found.irreversible.append(f"the repair of the repository {folder}, which stays")
            return start
        return {c.name: c.after for c in rest if c.after and c.kind in (Kind.SETUP, Kind.FILE)}

    def finish(self, blobs: dict[str, bytes], began: float) -> None:
        """Leave out what cannot be written, look for locks, and say what the rest comes to."""
        found = self._found
        for folder in sorted({change.folder for change in self.changes}):
            changes = [change for change in self.changes if change.folder == folder]
            found.git_changes += self._restorable(folder, changes, blobs)
            files = {c.name for c in changes} | {PACKED, TABLES}
            place = self._repositories.folder(folder)
            for name in [x for x in sorted(files) if x and place.is_locked(decode_path(x))]:
                found.conflicts[join(folder, name)] = (
                    f"git is at work on it. If no git is running, remove {place.path}/{name}.lock"
                )
        found.git = describe([reverse(change) for change in found.git_changes])
        with contextlib.suppress(GitError):
            found.irreversible += self._pushed(began)
        found.irreversible += (f"{IN_GIT}{text}" for text in found.git_stays)

    def _restorable(
        self, folder: str, changes: list[GitChange], blobs: dict[str, bytes]
    ) -> Iterator[GitChange]:
        """Yield the changes whose objects and contents are still held, and note the others."""
        repositories = self._repositories
        refs = [change for change in changes if change.kind in (Kind.REF, Kind.STASH)]
        gone = repositories.missing(folder, named := objects_named(refs, {}), held=True)
        if gone and gone == named and changes[0].name == REPOSITORY:
            self._lose([reverse(changes[0])], "and its history is held no longer")
            return
        for change in changes:
            value = change.after
            if value and change.kind is Kind.SETUP:
                held = repositories.held_setup(folder, value.held)
                if not held or setup_id(held[0]) != value.id:
                    text = f"what a command wrote in {change.path}, since git may run it"
                    self._found.irreversible.append(f"the loss of {text}")
                if held:
                    yield change
            elif value and (
                ((value.blob or change.kind is Kind.INDEX) and value.blob not in blobs)
                or gone & objects_named([change], {})
            ):
                self._lose([reverse(change)], "and what it was is held no longer")
            else:
                yield change

    def _pushed(self, began: float) -> Iterator[str]:
        """Say which of the commits that the session added to its branches are on a remote."""
        for folder, entries in self._present.items():
            if not (self._repositories.held and self._earlier[folder] != entries):
                continue
            now, then = (_local_commits(state, folder) for state in (self._present, self._earlier))
            common = self._present.get(common_folder(folder), {})
            remote = {
                n: v.id for n, v in common.items() if n.startswith(_REMOTE) and v.id.isalnum()
            }
            if remote and now - then:
                commits, refs = self._repositories.pushed(folder, now - then, then, remote, began)
                if commits:
                    ids = ", ".join(abridged([commit[:7] for commit in commits], 5))
                    yield (
                        f"{count(len(commits), 'commit')} already pushed to "
                        f"{', '.join(abridged(refs, 3))}, which no rewind takes back there: {ids}"
                    )

    def _is_kept(self, change: GitChange) -> bool:
        return is_within(change.path, self._request.keep)

    def _lose(self, changes: list[GitChange], why: str) -> None:
        self._found.irreversible += (f"{IN_GIT}{text}, {why}" for text in describe(changes))


def _undone(entries: Entries, changes: Sequence[GitChange]) -> Entries:
    merged = {**entries, **{change.name: change.before for change in changes}}
    return {name: value for name, value in merged.items() if value}


def _moved_by_others(steps: Sequence[_Step]) -> set[str]:
    """Return the entries that others have changed after the session did, and not changed back.

    For an entry that the session has not changed, what counts is its first change to any entry.
    """
    own, others = set[str](), list[GitChange]()
    for _, change, is_own in steps:
        if is_own and change.name not in own:
            own.add(change.name)
            others = [other for other in others if other.name != change.name]
        elif own and not is_own:
            others.append(change)
    return {change.name for change in net(others)}


def _local_commits(state: GitState, folder: str) -> set[str]:
    names = (x for x in state.get(common_folder(folder), {}) if x.startswith("refs/heads/"))
    return {commit_of(state, folder, name) for name in ("HEAD", *names)} - {""}
