"""Adding the sessions of an archive that anyone may have written."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from redea.config.options import check_session_id
from redea.engine.log import Folded
from redea.engine.services import Services
from redea.errors import UsageError
from redea.journal.contract import Record, Store
from redea.journal.records import pack
from redea.maintenance import references as refs
from redea.maintenance.archive import MB, TOTAL, BadArchive, Reader, reading
from redea.maintenance.disarming import Destination, disarmed
from redea.maintenance.kin import held
from redea.session import events as e
from redea.session import fold
from redea.session.state import State
from redea.workspace import manifests, restore
from redea.workspace.contract import BadRecord, Tree
from redea.workspace.disk import empty_folder

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")  # with a dot it could be a subagent's
_REFOLDED = 2_000_000  # events, since each rewind is folded again from the start
_WALKED = 20_000_000  # blobs, over all of the trees


@dataclass(frozen=True)
class Imported:
    session: str
    notes: list[str]


async def import_archive(
    services: Services, path: str, name: str | None = None, folder: str | None = None
) -> Imported:
    """A new or empty `folder` gets the session's files. Any other is only named its workspace."""
    store = services.store
    with reading(path) as archive:
        sessions = archive.sessions()
        name = await _name(services, name, next(iter(sessions)))
        workspace = os.path.realpath(folder or services.paths.data / "no-workspace" / name)
        if not workspace.isprintable() or os.path.isfile(workspace):
            raise UsageError(f"{workspace!a} cannot be a workspace. Name a folder with -C.")
        logs = _adopted(services, sessions, name, workspace)
        packed = {session: _packed(session, log) for session, log in logs.items()}
        needed = await _verified(archive, (event for log in logs.values() for event in log))
        fill = folder and not (os.path.isdir(workspace) and os.listdir(workspace))
        async with held(store, name):
            notes = await _check_out(archive, logs[name], workspace) if fill else []
            try:
                await _copy(archive, needed, store)
                await store.create(packed)
            except BaseException:
                if fill:
                    empty_folder(workspace)
                raise
    if not folder:
        notes.append(
            f"It has no workspace here. `redea fork {name} -C NEW` writes its files out, and "
            f"`redea resume {name} -C DIR` goes on in a folder of yours."
        )
    return Imported(name, notes)


async def _name(services: Services, chosen: str | None, own: str) -> str:
    if chosen is None:
        free = _PLAIN_NAME.fullmatch(own) and not await services.store.head(own)
        return own if free else services.new_id()
    if await services.store.head(check_session_id(chosen)):
        raise UsageError(f"Session {chosen} exists. Choose another name with --session.")
    return chosen


def _adopted(
    services: Services, sessions: dict[str, list[e.Event]], root: str, workspace: str
) -> dict[str, list[e.Event]]:
    # No `task` call makes such a name, so none can take a planted session for its own subagent.
    salt = services.new_id()
    names = {old: f"{root[:110]}.{salt[:6]}-{n}" if n else root for n, old in enumerate(sessions)}
    rewinds = (x.seq for log in sessions.values() for x in log if isinstance(x, e.Rewound))
    if sum(map(abs, rewinds)) > _REFOLDED:
        raise BadArchive("the archive has more rewinds than can be followed")
    logs: dict[str, list[e.Event]] = {}
    for old, log in sessions.items():
        first = log[0] if log else None
        parent = names.get(first.parent_session, "") if isinstance(first, e.SessionStarted) else ""
        parent = "" if not logs else parent if parent in logs else root
        here = Destination(names[old], parent, workspace, names, salt)
        text = f"This session was imported. The work goes on in {workspace}. Read files again."
        arrival = e.Forked(old[:128], workspace, text, imported=True, nonce=services.new_id())
        try:
            logs[here.session] = _closed(
                _ordered(log, here, services.now()), arrival, services.now()
            )
        except (msgspec.MsgspecError, ArithmeticError, LookupError, RecursionError) as error:
            raise BadArchive(f"its events make no sense ({str(error)[:200]})") from None
    return logs


def _ordered(log: Sequence[e.Event], here: Destination, now: float) -> list[e.Event]:
    if not (log and isinstance(log[0], e.SessionStarted)):
        raise BadArchive("a session in it has no beginning")
    found: list[e.Event] = []
    for seq, event in enumerate(log, 1):
        if event.seq != seq or (isinstance(event, e.Rewound) and not 0 < event.to < seq):
            raise BadArchive(f"event {seq} of a session in it is out of place")
        parent = event.to if isinstance(event, e.Rewound) and event.conversation else seq - 1
        event = e.Damaged("missing", seq=seq) if isinstance(event, e.Damaged) else event
        event = replace(event, parent=parent or None, time=min(max(event.time, 0.0), now))
        found.append(disarmed(event, here))
    msgspec.msgpack.encode(found)  # as a snapshot will, which has no room for huge numbers
    return found


def _closed(log: list[e.Event], arrival: e.Forked, now: float) -> list[e.Event]:
    """With an end to all that was open, so that nothing runs because the archive says so."""
    folded = Folded()
    for event in log:
        if isinstance(event, e.Rewound) and event.conversation:
            folded.state = State()
            for seq in (seq for part in folded.ledger.path(event.to) for seq in part):
                fold.evolve(folded.state, log[seq - 1])
        folded.apply(event)
    ending: list[e.Event] = [arrival]
    for progress in folded.state.open_calls:
        text = "This call was open when the session was exported. It was not run here."
        ending.append(e.ToolResult(progress.call.id, progress.call.name, "unknown", text))
    for number, job in folded.state.jobs.items():
        if not job.end:
            how = "does not run here"
            ending.append(e.JobEnded(number, how, f"Job {number} {how}."))
    numbered = enumerate(ending, len(log) + 1)
    return log + [replace(event, seq=seq, parent=seq - 1, time=now) for seq, event in numbered]


def _packed(session: str, log: Sequence[e.Event]) -> list[Record]:
    return [pack(session, event) for event in log if not isinstance(event, e.Damaged)]


async def _verified(archive: Reader, log: Iterable[e.Event]) -> set[str]:
    """The blobs that the events need. All must be in the archive: one that only this store has
    could be read by whoever knows its digest."""
    needed, checked, walked = set[str](), set[str](), 0
    try:
        for event in log:
            needed.update(refs.pictures(event), refs.texts(event), refs.contents(event))
            for change in event.changes if isinstance(event, e.FilesChanged) else ():
                manifests.check(change.path, change.before)
                manifests.check(change.path, change.after)
            if isinstance(event, e.Baseline) and event.manifest not in checked:
                checked.add(event.manifest)
                needed |= (tree := await manifests.reachable(archive, event.manifest))
                if (walked := walked + len(tree)) > _WALKED:
                    raise BadArchive("the archive has more recorded trees than can be checked")
    except BadRecord as error:
        raise BadArchive(f"a record of files in it is forged: {str(error).rstrip('.')}") from None
    needed.discard(refs.NOTHING)
    for digest in needed:
        await archive.blob(digest)
    return needed


async def _check_out(archive: Reader, log: Sequence[e.Event], folder: str) -> list[str]:
    starts = [event for event in log if isinstance(event, e.Baseline)]
    if not starts:
        await restore.checkout({}, folder, archive)
        return [f"The archive has no record of the files, so {folder} is empty."]
    tree: Tree = await manifests.load_tree(archive, starts[-1].manifest)
    for event in log[starts[-1].seq :]:
        for change in event.changes if isinstance(event, e.FilesChanged) else ():
            tree.pop(change.path, None)
            tree.update({change.path: change.after} if change.after else {})
    if sum(archive.size_of(version.digest) for version in tree.values()) > TOTAL:
        raise BadArchive(f"its files add up to more than {TOTAL // MB:,} MB")
    lacking = await restore.checkout(tree, folder, archive)
    return [f"The archive does not hold the bytes of {path}." for path in lacking]


async def _copy(archive: Reader, digests: set[str], store: Store) -> None:
    batch, size = {}, 0
    for digest in await store.missing(digests):
        batch[digest] = data = await archive.blob(digest)
        if (size := size + len(data)) >= 8 * MB:
            await store.put(batch)
            batch, size = {}, 0
    await store.put(batch)
