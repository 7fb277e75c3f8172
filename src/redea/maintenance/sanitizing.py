"""Takes out of an archive's logs whatever could make redea act on this machine.

That is settings, approvals, open calls, timers, and the names of paths and of other sessions. Each
event is changed where it stands, because a rewind or a fork can make any of them the latest.
Nothing that goes into a request changes, so `replay` still matches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from redea.engine.fork import as_ordinary
from redea.engine.log import Folded
from redea.engine.services import Services
from redea.inference.profile import Profile
from redea.maintenance.archive import BadArchive
from redea.session import events as e
from redea.session import fold
from redea.session.changes import Backgrounded, Planned, digest_of
from redea.session.events import Frame
from redea.session.fields import Field, Role, map_fields
from redea.session.state import State

_MAX_REFOLDED_EVENTS = 2_000_000  # each rewind is folded again from the start
_IMPORTED_TAG = " (imported)"  # no Director, tool or workflow here has a name that ends so
_UNTAGGED_TOOLS = ("bash", "todo")  # screens know these by name, and recovery looks neither up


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


def sanitized_logs(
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
        if parent not in logs:  # only an earlier session can be a parent, so there is no cycle
            parent = root if logs else ""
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


def _sanitized_log(log: Sequence[e.Event], to: _Destination, now: float) -> list[e.Event]:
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
