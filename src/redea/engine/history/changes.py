"""What a session has changed: since an event, as a tree of files, and as a patch."""

import shlex
from pathlib import Path

from msgspec import Struct

from redea.engine.history.secrets import redactor_for_logs
from redea.engine.log import load
from redea.engine.services import Services
from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.changes import Change, Version
from redea.session.messages import Json
from redea.views.rewinds import Loss, losses
from redea.workspace import manifests
from redea.workspace.contract import restorable
from redea.workspace.patch import patch

EARLIEST = 3  # the last event before the first prompt, and so the furthest that one can go back


class Since:
    """A summary of what happened after some event, on all branches."""

    def __init__(self) -> None:
        self.own: dict[str, Change] = {}  # the session's changes, from first version to last
        self.interleaved: set[str] = set()  # paths that someone else changed in between
        self.inferred: set[tuple[str, Version | None]] = set()  # seen to change during a command
        self.uncertain: set[str] = set()  # paths that may have changed after a crash
        self.lost: dict[Loss, None] = {}
        self.results: dict[str, e.ToolResult] = {}  # by call
        self.started: set[str] = set()  # calls
        self.settings: list[Json] = []  # each that was recorded
        self.began = 0.0

    def net_changes(self) -> list[Change]:
        return sorted((c for c in self.own.values() if c.before != c.after), key=lambda c: c.path)

    def add(self, event: e.Event) -> None:
        self.began = self.began or event.time
        self.lost.update(dict.fromkeys(losses(event)))
        match event:
            case e.FilesChanged() if event.ours:
                self._add_changes(event)
            case e.Configured():
                self.settings.append(event.values)
            case e.ToolStarted():
                self.started.add(event.call)
            case e.ToolResult():
                self.results.setdefault(event.call, event)

    def _add_changes(self, event: e.FilesChanged) -> None:
        for change in event.changes:
            earlier = self.own.get(change.path)
            if earlier and earlier.after != change.before:
                self.interleaved.add(change.path)
            first = earlier.before if earlier else change.before
            self.own[change.path] = Change(change.path, first, change.after)
            if event.authorship == "inferred":
                self.inferred.add((change.path, change.after))
            elif event.authorship == "uncertain":
                self.uncertain.add(change.path)


async def since(store: Store, session: str, seq: int) -> Since:
    found = Since()
    async for event in events(store, session, seq):
        found.add(event)
    return found


async def manifest_at(store: Store, session: str, seq: int) -> tuple[str | None, bool]:
    """The manifest of the tree just after an event, and whether it is exact.

    If the first baseline came later, that is used, since the session changed nothing before it. It
    is not exact if it is from a later run, as someone else may have changed files in between.
    """
    manifest, changes, planned, exact = None, list[Change](), tuple[Change, ...](), True
    async for event in events(store, session):
        if event.seq > seq and manifest:
            break
        if isinstance(event, e.Baseline):
            manifest, changes = event.manifest, []
        elif isinstance(event, e.FilesPlanned):
            planned = event.changes
        elif isinstance(event, e.FilesChanged) and manifest:
            changes += event.changes
            planned = ()
        elif isinstance(event, e.RunStarted) and event.seq > max(seq, EARLIEST):
            exact = False
    if manifest is None:
        return None, False
    return await manifests.amend(store, manifest, [*changes, *planned]), exact


class Patch(Struct, frozen=True):
    data: bytes
    warnings: list[str]  # about what it lacks
    is_redacted: bool  # it shows marks, and so it cannot be applied


async def patch_of(services: Services, session: str, *, redacted: bool) -> Patch:
    """The session's own changes as a patch for `git apply`."""
    store = services.store
    happened = await since(store, session, 0)
    changes = happened.net_changes()
    workspace = Path((await load(store, session)).state.workspace)
    warnings = [f"Not in the patch: {text}." for kind, text in happened.lost if kind == "files"]
    mixed = sorted(happened.interleaved & {change.path for change in changes})
    warnings += [f"The patch of {path} also holds someone else's changes." for path in mixed]
    kept = list(filter(restorable, changes))
    warnings += [
        f"Not in the patch: {c.path}, which was too large or was erased."
        for c in set(changes) - set(kept)
    ]
    top = next((p for p in (workspace, *workspace.parents) if (p / ".git").exists()), workspace)
    if top != workspace:
        inner = shlex.quote(str(workspace.relative_to(top)))
        warnings.append(
            f"Its paths start below the repository's root: git apply --directory={inner}"
        )
    shown = exact = await patch(kept, store)
    if redacted and kept:
        shown = await patch(kept, store, (await redactor_for_logs(services, [session])).text)
    if shown != exact:
        warnings.append(
            "The changes hold secrets, so this patch shows marks and cannot be applied. For one "
            f"that has the secrets: redea diff {session} --raw"
        )
    return Patch(shown, warnings, shown != exact)
