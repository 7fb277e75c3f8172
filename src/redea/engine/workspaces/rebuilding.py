"""Makes a session's recorded changes again in a new copy of the files that it began with.

That is needed when a task moves to another worker, or a subagent's copy has been removed.
"""

from collections.abc import Iterator, Sequence
from typing import Self

from msgspec.structs import replace

from redea.engine.history.changes import whole_events
from redea.engine.log import Log
from redea.journal.contract import Store
from redea.session import events as e
from redea.session.changes import Change, Version
from redea.session.git import POINTER, GitChange, Kind
from redea.session.state import State
from redea.text import abridged
from redea.views.git import as_losses, own_changes
from redea.views.rewinds import losses
from redea.workspace import restore

_REBUILT = "rebuilt"  # the topic of the notice
_LISTED_LOSSES = 30


class FileHistory:
    """The latest version of each file that a session changed, and what cannot be rebuilt."""

    def __init__(self) -> None:
        self.versions: dict[str, Version | None] = {}
        self.lost: dict[str, None] = {}  # since the last rebuild
        self.git: list[e.GitChanged] = []  # likewise
        self.worked = False  # a call that can write has run since the last rebuild

    @classmethod
    async def read(cls, store: Store, session: str, after: int = 0) -> Self:
        history = cls()
        async for event in whole_events(store, session, after):
            history._add(event)
        return history

    def _add(self, event: e.Event) -> None:
        match event:
            case e.FilesChanged():
                self.versions.update((change.path, change.after) for change in event.changes)
                self.lost.update((f"{path}, which is not recorded", None) for path in event.ignored)
            case e.ToolStarted():
                self.worked = self.worked or event.effect != "read"
                if event.git:
                    self.lost[f"what `{event.summary}` did to git's own data"] = None
            case e.GitChanged():
                self.git.append(event)
            case e.CommitsSaved() if event.pack:
                self.git = [replace(x, changes=_unsaved(x.changes)) for x in self.git]
            case e.RecordingFailed() | e.Damaged():
                self.lost.update((loss.text, None) for loss in losses(event))
            case e.Notice() if event.topic == _REBUILT:
                self.lost, self.git, self.worked = {}, [], False

    @property
    def unstored(self) -> list[str]:
        """The changed files whose bytes the journal does not hold, as they were too large."""
        return sorted(
            path for path, last in self.versions.items() if last and not (last.kept or last.ignored)
        )


def _unsaved(changes: Sequence[GitChange]) -> tuple[GitChange, ...]:
    """The changes to git that restoring the saved commits does not make up for.

    Those bring back the top repository's refs, and with them its reflogs and what was staged.
    """
    with_refs = (Kind.INDEX, Kind.REFLOG)
    return tuple(
        c
        for c in changes
        if not (c.is_of_top_refs or (c.folder == POINTER and c.kind in with_refs))
    )


async def rebuild(
    log: Log, store: Store, root: str, past: FileHistory, also_lost: Sequence[str] = ()
) -> None:
    """Give each file at `root` its latest version, and tell the model what could not be rebuilt."""
    changes = [Change(path, None, last) for path, last in past.versions.items()]
    left = await restore.overwrite(root, changes, store)
    if not past.worked:
        return
    too_large = [f"changes to {path}, which is too large or was erased" for path in sorted(left)]
    unfinished, in_git = _unfinished_work(log.state), as_losses(own_changes(past.git))
    lost = abridged([*unfinished, *too_large, *also_lost, *in_git, *past.lost], _LISTED_LOSSES)
    listed = "".join(
        f"\n- {item}" for item in [*lost, "whatever was in /tmp and in package caches"]
    )
    text = (
        "The workspace was rebuilt from the record of your changes. These could not be rebuilt, "
        f"so make them again if you need them:{listed}"
    )
    log.record(e.Notice(text, _REBUILT, shown=True))


def _unfinished_work(state: State) -> Iterator[str]:
    """The commands that were running, whose latest changes were never recorded."""
    for started in state.running_calls:
        if started.effect == "opaque" and started.name != "job":
            yield f"any changes to files by `{started.summary}`"
    for job in state.jobs.values():
        if not (job.end or job.origin.agent):
            yield f"job {job.origin.job} (`{job.origin.command[:200]}`), and its latest changes"
