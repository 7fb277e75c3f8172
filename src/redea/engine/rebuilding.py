"""Bringing a fresh copy of the files up to a session's records, and saying what that leaves out."""

from redea.engine.log import Log
from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.files import Change, Version
from redea.workspace import restore
from redea.workspace.contract import restorable
from redea.workspace.disk import run_in_thread

_TOPIC = "rebuilt"
_LISTED = 30


class _Past:
    """The latest version of each file that changed, and the losses since the last rebuild."""

    def __init__(self) -> None:
        self.files: dict[str, Version | None] = {}
        self.lost: dict[str, None] = {}
        self.worked = False

    def add(self, event: e.Event) -> None:
        match event:
            case e.FilesChanged():
                self.files.update((change.path, change.after) for change in event.changes)
                self.lost.update((f"{path}, which is ignored", None) for path in event.ignored)
            case e.ToolStarted():
                self.worked = self.worked or event.effect != "read"
                if event.git:
                    self.lost[f"what `{event.summary}` did to git's own data"] = None
            case e.RecordingFailed():
                self.lost[f"changes to files that were not recorded ({event.text})"] = None
            case e.Damaged(was="files_changed" | "missing"):
                self.lost[f"any changes to files in the damaged event {event.seq}"] = None
            case e.Notice() if event.topic == _TOPIC:
                self.lost, self.worked = {}, False


async def _read(store: Store, session: str) -> _Past:
    past = _Past()
    async for event in events(store, session):
        past.add(event)
    return past


async def changed(store: Store, session: str) -> list[str]:
    return list((await _read(store, session)).files)


async def unkept(store: Store, session: str) -> list[str]:
    """The files that the session made or changed, and whose bytes the journal does not have."""
    files = (await _read(store, session)).files
    return sorted(path for path, last in files.items() if last and not last.kept)


async def rebuild(log: Log, store: Store, root: str) -> None:
    """`root` holds the files that the session began with, and nothing uses it yet."""
    past = await _read(store, log.session)
    found = await run_in_thread(
        lambda: {path: restore.current_version(root, path) for path in past.files}
    )
    changes = [Change(p, found[p], last) for p, last in past.files.items() if found[p] != last]
    left = {change.path for change in changes if not restorable(change)}
    kept = [change for change in changes if change.path not in left]
    left.update(await run_in_thread(restore.conflicts, root, kept))
    await restore.apply(root, [change for change in kept if change.path not in left], store)
    if past.worked:
        lost = [f"changes to {path}, which is too large or was erased" for path in sorted(left)]
        log.record(e.Notice(_news([*_unfinished(log), *lost, *past.lost]), _TOPIC, shown=True))


def _unfinished(log: Log) -> list[str]:
    calls = [p.started for p in log.state.calls if p.running and p.started]
    jobs = [job.origin for job in log.state.jobs.values() if not (job.end or job.origin.agent)]
    return [
        *(
            f"any changes to files by `{c.summary}`"
            for c in calls
            if c.effect == "opaque" and c.name != "job"
        ),
        *(f"job {job.job} (`{job.command[:200]}`), and its latest changes" for job in jobs),
    ]


def _news(lost: list[str]) -> str:
    more = [f"and {len(lost) - _LISTED} more"] if len(lost) > _LISTED else []
    items = [*lost[:_LISTED], *more, "whatever was in /tmp and in package caches"]
    return (
        "The workspace was rebuilt from the record of your changes. These could not be rebuilt, "
        "so make them again if you need them:" + "".join(f"\n- {item}" for item in items)
    )
