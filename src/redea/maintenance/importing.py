"""`redea import`: adds the sessions of an archive, which anyone may have written.

The conversation and the recorded files are kept. Whatever could make redea act is taken out:
settings, approvals, open calls, timers, and the names of paths and of other sessions.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from redea.config.options import check_session_id
from redea.engine.fork import as_ordinary
from redea.engine.log import Folded
from redea.engine.services import Services
from redea.errors import UsageError
from redea.inference.profile import Profile
from redea.journal.chunks import MAX_CHUNK_BYTES
from redea.journal.contract import Store
from redea.journal.records import pack
from redea.maintenance import blobs
from redea.maintenance.archive import MAX_TOTAL_BYTES, MB, ArchiveReader, BadArchive, open_archive
from redea.maintenance.sessions import owning
from redea.session import events as e
from redea.session import fold
from redea.session.changes import Backgrounded, Change, Planned, digest_of
from redea.session.events import Frame
from redea.session.fields import Field, Role, map_fields, structs_in
from redea.session.state import State
from redea.workspace import manifests
from redea.workspace.contract import BadRecord, Tree
from redea.workspace.filling import FolderFilling

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")  # with a dot it could be a subagent's
_MAX_REFOLDED_EVENTS = 2_000_000  # each rewind is folded again from the start
_MAX_WALKED_BLOBS = 20_000_000  # over all recorded trees
_IMPORTED_TAG = " (imported)"  # no Director, tool or workflow here has a name that ends so
_UNTAGGED_TOOLS = ("bash", "todo")  # screens know these by name, and recovery looks neither up


@dataclass(frozen=True)
class Imported:
    """The name of the new session, and notes about it for the user."""

    session: str
    notes: list[str]


async def import_archive(
    services: Services, path: str, name: str | None = None, folder: str | None = None
) -> Imported:
    """Import an archive, with `folder` as its workspace. A new or empty one gets its files."""
    store = services.store
    with open_archive(path) as archive:
        sessions = archive.sessions()
        filling = FolderFilling(os.path.realpath(folder), archive.id) if folder else None
        if filling and (earlier := name or filling.session) and filling.was_begun_for(earlier):
            if await store.head(check_session_id(earlier)):  # it was killed at the very end
                filling.finish()
                return Imported(earlier, [])
            name = earlier
        name = await _choose_name(services, name, next(iter(sessions)))
        workspace = os.path.realpath(folder or services.paths.data / "no-workspace" / name)
        if not workspace.isprintable() or os.path.isfile(workspace):
            raise UsageError(f"{workspace!a} cannot be a workspace. Name a folder with -C.")
        logs = _sanitized_logs(services, sessions, name, workspace)
        packed = {session: [pack(session, x) for x in log] for session, log in logs.items()}
        needed = await _verify_blobs(archive, (event for log in logs.values() for event in log))
        filling = filling if filling and filling.is_due else None
        tree, notes = await _latest_files(archive, logs[name], workspace) if filling else ({}, [])
        async with owning(store, name):
            await _copy_blobs(archive, needed, store)
            if filling:
                await filling.fill(name, tree, archive)
            await store.create(packed)
            if filling:
                filling.finish()
    if not folder:
        notes.append(
            f"It has no workspace here. `redea fork {name} -C NEW` writes its files out, and "
            f"`redea resume {name} -C DIR` goes on in a folder of yours."
        )
    return Imported(name, notes)


async def _choose_name(services: Services, chosen: str | None, own: str) -> str:
    """Return the name that the user chose, or the archive's own if it is free, or a new one."""
    if chosen is None:
        free = _PLAIN_NAME.fullmatch(own) and not await services.store.head(own)
        return own if free else services.new_id()
    if await services.store.head(check_session_id(chosen)):
        raise UsageError(f"Session {chosen} exists. Choose another name with --session.")
    return chosen


def _sanitized_logs(
    services: Services, sessions: dict[str, list[e.Event]], root: str, workspace: str
) -> dict[str, list[e.Event]]:
    """Return the logs to store, by their new names."""
    # No `task` call makes such a name, so none can take a planted session for its own subagent.
    salt = services.new_id()
    names = {old: f"{root[:110]}.{salt[:6]}-{n}" if n else root for n, old in enumerate(sessions)}
    rewinds = (x.seq for log in sessions.values() for x in log if isinstance(x, e.Rewound))
    if sum(map(abs, rewinds)) > _MAX_REFOLDED_EVENTS:
        raise BadArchive("the archive has more rewinds than can be followed")
    logs: dict[str, list[e.Event]] = {}
    for old, log in sessions.items():
        first = log[0] if log else None
        parent = names.get(first.parent_session, "") if isinstance(first, e.SessionStarted) else ""
        parent = "" if not logs else parent if parent in logs else root
        to = _Destination(names[old], parent, workspace, names, salt)
        text = f"This session was imported. The work goes on in {workspace}. Read files again."
        arrival = e.Forked(old[:128], workspace, text, imported=True, nonce=services.new_id())
        try:
            logs[to.session] = _with_work_closed(
                _sanitized_log(log, to, services.now()), arrival, services.now()
            )
        except (msgspec.MsgspecError, ArithmeticError, LookupError, RecursionError) as error:
            raise BadArchive(f"its events make no sense ({str(error)[:200]})") from None
    return logs


def _sanitized_log(log: Sequence[e.Event], to: "_Destination", now: float) -> list[e.Event]:
    """Check the order of a log, and sanitize each of its events."""
    if not (log and isinstance(log[0], e.SessionStarted)):
        raise BadArchive("a session in it has no beginning")
    found: list[e.Event] = []
    for seq, event in enumerate(log, 1):
        if event.seq != seq or (isinstance(event, e.Rewound) and not 0 < event.to < seq):
            raise BadArchive(f"event {seq} of a session in it is out of place")
        parent = event.to if isinstance(event, e.Rewound) and event.conversation else seq - 1
        event = e.Damaged("missing", True, seq=seq) if isinstance(event, e.Damaged) else event
        event = replace(event, parent=parent or None, time=min(max(event.time, 0.0), now))
        found.append(_sanitized(event, to))
    msgspec.msgpack.encode(found)  # raises at a number that is too large for a snapshot
    return found


def _with_work_closed(log: list[e.Event], arrival: e.Forked, now: float) -> list[e.Event]:
    """Append `arrival`, and end each open call and job, so that none of them runs here."""
    folded = Folded()
    for event in log:
        if isinstance(event, e.Rewound) and event.conversation:
            folded.state = State()
            for seq in (seq for part in folded.ledger.path(event.to) for seq in part):
                fold.evolve(folded.state, log[seq - 1])
        folded.apply(event)
    closing: list[e.Event] = [arrival]
    for open_call in folded.state.open_calls:
        text = "This call was open when the session was exported. It was not run here."
        closing.append(e.ToolResult(open_call.call.id, open_call.call.name, "unknown", text))
    for number, job in folded.state.jobs.items():
        if not job.end:
            how = "does not run here"
            closing.append(e.JobEnded(number, how, f"Job {number} {how}."))
    numbered = enumerate(closing, len(log) + 1)
    return log + [replace(event, seq=seq, parent=seq - 1, time=now) for seq, event in numbered]


async def _verify_blobs(archive: ArchiveReader, log: Iterable[e.Event]) -> set[str]:
    """Check and return the blobs that the events need.

    All must be in the archive. Otherwise its author could read a blob of this store by its digest.
    """
    needed, checked, walked = set[str](), set[str](), 0
    try:
        for event in log:
            needed.update(blobs.direct_blobs(event))
            for change in (x for x in structs_in(event) if isinstance(x, Change)):
                manifests.check(change.path, change.before)
                manifests.check(change.path, change.after)
            for manifest in set(blobs.manifests_of(event)) - checked:
                checked.add(manifest)
                needed |= (tree := await manifests.reachable(archive, manifest))
                if (walked := walked + len(tree)) > _MAX_WALKED_BLOBS:
                    raise BadArchive("the archive has more recorded trees than can be checked")
    except BadRecord as error:
        raise BadArchive(f"a record of files in it is forged: {str(error).rstrip('.')}") from None
    needed.discard(blobs.NO_BLOB)
    for digest in needed:
        await archive.read_blob(digest, lambda _: None)
    return needed


async def _latest_files(
    archive: ArchiveReader, log: Sequence[e.Event], folder: str
) -> tuple[Tree, list[str]]:
    """Return the session's latest tree, and notes about any files that it lacks."""
    starts = [event for event in log if isinstance(event, e.Baseline)]
    if not starts:
        return {}, [f"The archive has no record of the files, so {folder} is empty."]
    tree: Tree = await manifests.load_tree(archive, starts[-1].manifest)
    for event in log[starts[-1].seq :]:
        for change in event.changes if isinstance(event, e.FilesChanged) else ():
            tree.pop(change.path, None)
            tree.update({change.path: change.after} if change.after else {})
    if sum(archive.size_of(version.digest) for version in tree.values()) > MAX_TOTAL_BYTES:
        raise BadArchive(f"its files add up to more than {MAX_TOTAL_BYTES // MB:,} MB")
    lacking = sorted(path for path, version in tree.items() if not version.kept)
    return tree, [f"The archive does not hold the bytes of {path}." for path in lacking]


async def _copy_blobs(archive: ArchiveReader, digests: set[str], store: Store) -> None:
    batch, size = {}, 0
    for digest in await store.missing(digests):
        if archive.size_of(digest) > MAX_CHUNK_BYTES:
            await store.put_stream(archive.pieces(digest))
            continue
        batch[digest] = data = await archive.blob(digest)
        if (size := size + len(data)) >= 8 * MB:
            await store.put(batch)
            batch, size = {}, 0
    await store.put(batch)


# Sanitizing. Each event is changed where it stands, because a rewind or a fork can make any of them
# the latest. Nothing that goes into a request changes, so `replay` still matches.


@dataclass(frozen=True)
class _Destination:
    """Where one session of the archive goes."""

    session: str
    parent: str
    workspace: str
    names: Mapping[str, str]  # the new name of each session in the archive
    salt: str

    def key(self, old: str) -> str:
        """Return a new idempotency key, since a key also names a spool in this store."""
        return digest_of(f"{self.salt} {self.session} {old}".encode())[:32]

    def child(self, old: str) -> str:
        """Return a subagent's new name. One outside the archive gets a name that no session has."""
        return self.names.get(old) or _tagged(old)


def _sanitized(event: e.Event, to: _Destination) -> e.Event:
    """Return the event without any grant, folder or session that the archive chose."""

    def sanitized(field: Field, value: Any) -> Any:
        match field.role:
            case Role.GRANT | Role.UNDECLARED:
                return _reset(field, value)
            case Role.FOLDER:
                return to.workspace
            case Role.SESSION:
                return value and to.child(value)
            case Role.KEY:
                return value and to.key(value)
        return value

    return _renamed(map_fields(as_ordinary(event), sanitized), to)


def _reset(field: Field, value: Any) -> Any:
    """Return a field's default, or else an empty value if it is a grant."""
    if field.info.default_factory is not msgspec.NODEFAULT:
        return field.info.default_factory()
    if field.info.default is not msgspec.NODEFAULT:
        return field.info.default
    if field.role is Role.UNDECLARED:
        raise BadArchive(f"this redea cannot check its field `{field.name}`. Upgrade redea")
    return type(value)()


def _renamed(event: e.Event, to: _Destination) -> e.Event:
    """Return the event with names that match no model, tool, Director or workflow here."""
    match event:
        case e.SessionStarted():
            return replace(event, session=to.session, parent_session=to.parent)
        case e.RunEnded():
            return replace(event, session=to.session)
        case e.Forked():
            return replace(event, imported=True)
        case e.Epoch():
            msgspec.convert(event.profile, Profile)  # raises if it is not a valid profile
            # This model matches no provider, so the next run begins an epoch of its own.
            model = e.IMPORTED + event.model.removeprefix(e.IMPORTED)
            return replace(event, model=model, profile={**event.profile, "base_url": ""})
        case e.ToolStarted():  # an unknown outcome is looked up by the tool of this name
            name = event.name if event.name in _UNTAGGED_TOOLS else _tagged(event.name)
            return replace(event, name=name)
        case e.ToolResult() | e.Learned():  # other facts name paths, or hold an extension's state
            facts = (fact for fact in event.facts if isinstance(fact, Backgrounded | Planned))
            return replace(event, facts=tuple(facts))
        case e.Proposed():  # a program would take its steps, approvals included, as done
            return replace(event, workflow=event.workflow and _tagged(event.workflow))
        case e.Stacked():
            frames = tuple(map(_tagged_frame, event.frames))
            return replace(event, frames=frames, installed={frame.name: "" for frame in frames})
        case e.Directed():
            pushed = event.ruling.pushed and _tagged_frame(event.ruling.pushed)
            ruling = replace(event.ruling, pushed=pushed)
            return replace(event, name=_tagged(event.name), ruling=ruling)
    return event


def _tagged_frame(frame: Frame) -> Frame:
    return replace(frame, name=_tagged(frame.name))


def _tagged(name: str) -> str:
    return name.removesuffix(_IMPORTED_TAG) + _IMPORTED_TAG
