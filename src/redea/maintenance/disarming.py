"""A stranger's events, with the story left in and the authority taken out.

Each event is disarmed where it stands, because a rewind or a fork can make any of them the latest.
Nothing that goes into a request changes, so `replay` still matches.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from redea.engine.history.fork import as_ordinary
from redea.inference.profile import Profile
from redea.session import events as e
from redea.session.events import Frame
from redea.session.facts import Backgrounded, Fact, Planned
from redea.session.files import digest_of

_TAG = " (imported)"  # no class, tool or workflow here has such a name
_NO_LOOK_UP = ("bash", "todo")  # views know these by name


@dataclass(frozen=True)
class Destination:
    session: str
    parent: str
    workspace: str
    names: Mapping[str, str]  # the new name of each session in the archive
    salt: str

    def key(self, old: str) -> str:
        return digest_of(f"{self.salt} {self.session} {old}".encode())[:32]

    def child(self, old: str) -> str:
        return self.names.get(old) or _foreign(old)


def disarmed(event: e.Event, here: Destination) -> e.Event:
    return _placed(_powerless(event, here), here)


def _placed(event: e.Event, here: Destination) -> e.Event:
    """It names no folder and no session of the archive's choosing."""
    match event:
        case e.SessionStarted():
            event = replace(event, session=here.session, parent_session=here.parent)
            return replace(event, workspace=here.workspace, parent_call="", root_nonce="")
        case e.RunStarted() | e.Rewound():
            return replace(event, workspace=here.workspace)
        case e.Forked():
            return replace(event, workspace=here.workspace, imported=True)
        case e.RunEnded():
            return replace(event, session=here.session, wake_at=None)
        case e.ChildSpent() | e.ChildActed():
            return replace(event, child=here.child(event.child))
    return event


def _powerless(event: e.Event, here: Destination) -> e.Event:
    match event:
        case e.Submitted():
            return as_ordinary(event)
        case e.Configured():
            return replace(event, values={}, wishes={})
        case e.Epoch():
            msgspec.convert(event.profile, Profile)
            # It fits no run and names no provider, so the next run begins an epoch of its own.
            model = e.IMPORTED + event.model.removeprefix(e.IMPORTED)
            return replace(event, model=model, profile={**event.profile, "base_url": ""})
        case e.Alert():  # a topic that was raised is never raised again
            return replace(event, topic="")
        case e.ExtensionsLoaded():
            return replace(event, digests={})
        case e.ApprovalRequested():
            return replace(event, digest="", rules=(), relay=None)
        case e.ApprovalDecided():
            return replace(event, scope="once", rules=())
        case e.ToolStarted():  # an unknown outcome is looked up by the tool of this name
            name = event.name if event.name in _NO_LOOK_UP else _foreign(event.name)
            return replace(event, name=name, key=here.key(event.key), intent={})
        case e.ToolResult() | e.Learned():
            facts = (_fact(fact, here) for fact in event.facts)
            return replace(event, facts=tuple(fact for fact in facts if fact))
        case e.Proposed():  # a program would take its steps, approvals included, as done
            return replace(event, workflow=event.workflow and _foreign(event.workflow))
        case e.Stacked():
            frames = tuple(map(_inert, event.frames))
            return replace(event, frames=frames, installed={frame.name: "" for frame in frames})
        case e.Directed():
            pushed = event.ruling.pushed and _inert(event.ruling.pushed)
            ruling = replace(event.ruling, state={}, pushed=pushed)
            return replace(event, name=_foreign(event.name), ruling=ruling)
        case e.FilesPlanned():
            return replace(event, changes=(), source=event.source and here.child(event.source))
    return event


def _fact(fact: Fact, here: Destination) -> Fact | None:
    """The others name paths, or are what an extension believes."""
    if isinstance(fact, Backgrounded):
        return replace(fact, key=here.key(fact.key), agent="")
    return fact if isinstance(fact, Planned) else None


def _inert(frame: Frame) -> Frame:
    return Frame(_foreign(frame.name), {}, ())


def _foreign(name: str) -> str:
    return name.removesuffix(_TAG) + _TAG
