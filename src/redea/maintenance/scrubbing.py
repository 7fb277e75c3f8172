"""Rewriting a session so that none of its records holds a secret or leads to one."""

from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from redea.config.loading import REGISTRY
from redea.engine.log import Folded
from redea.errors import UsageError
from redea.journal.contract import Lease, Record, Store, events
from redea.journal.records import pack
from redea.maintenance import references as refs
from redea.maintenance.secret import MARK, Secret, structural
from redea.session import events as e
from redea.session.commands import Command
from redea.session.files import Change, digest_of
from redea.session.messages import ResultStatus
from redea.settings.layers import Layer, merge
from redea.workspace import manifests
from redea.workspace.contract import BadRecord

T = TypeVar("T", bound=e.Event | Command)


@dataclass
class Draft:
    events: dict[int, e.Event] = field(default_factory=dict)  # those that change
    commands: list[Command] = field(default_factory=list)
    damaged: list[e.Damaged] = field(default_factory=list)  # nobody can tell what they hold

    def __bool__(self) -> bool:
        return bool(self.events or self.commands or self.damaged)


class Scrubber:
    def __init__(self, store: Store, secret: Secret) -> None:
        self._store, self._secret = store, secret
        self._verdicts: dict[str, bool] = {}
        self._trees: dict[str, list[Change] | None] = {}
        self._fresh: dict[str, bytes] = {}
        self.unreadable: set[str] = set()

    @property
    def tainted(self) -> set[str]:
        return {digest for digest, verdict in self._verdicts.items() if verdict}

    async def draft(self, session: str) -> Draft:
        """This writes nothing. A changed `Baseline` still names its old tree."""
        draft = Draft()
        async for event in events(self._store, session):
            if isinstance(event, e.Damaged):
                draft.damaged += [event] * (event.was != "missing")
            elif isinstance(event, e.Baseline):
                if await self._amendments(event.manifest) != []:
                    draft.events[event.seq] = event
            elif (clean := await self._event(event)) != event:
                draft.events[event.seq] = clean
        for entry in await self._store.inbox(session):
            if (command := await self._item(entry.command)) != entry.command:
                draft.commands.append(command)
        return draft

    async def scrub(self, lease: Lease) -> int:
        """One commit holds the rewrites and the event that tells of them. Returns how many."""
        store, session = self._store, lease.session
        draft = await self.draft(session)
        for seq, event in draft.events.items():
            if isinstance(event, e.Baseline):
                changes = await self._amendments(event.manifest)
                draft.events[seq] = (
                    replace(event, manifest=await manifests.amend(store, event.manifest, changes))
                    if changes
                    else refs.without_files(event, "was damaged, and has been erased")
                )
        await store.put(self._fresh)
        self._fresh = {}
        written = [*draft.events.values(), *await self._ending(session, draft)]
        blanks = [Record(x.seq, x.parent, x.was, b"", b"") for x in draft.damaged]
        await store.rewrite(lease, [*blanks, *(pack(session, x) for x in written)], draft.commands)
        return len(draft.events)

    async def _ending(self, session: str, draft: Draft) -> list[e.Event]:
        if not (draft.events or draft.commands):
            return []
        folded = Folded()
        await folded.catch_up(self._store, session)
        state, ledger = folded.state, folded.ledger
        ending: list[e.Event] = [e.Erased(tuple(draft.events))]
        if state.epoch:
            ending.append(replace(self._secret.out_of(state.epoch), reason="history"))
        for progress in state.open_calls:  # it would run with the mark in place of the real value
            if (call := self._secret.out_of(progress.call)) != progress.call:
                text = f"This call was stopped, because a secret in it was replaced with {MARK}."
                status: ResultStatus = "unknown" if progress.started else "cancelled"
                ending.append(e.ToolResult(call.id, call.name, status, text))
        # At the session's own time, so that it does not become the most recent one.
        numbered = enumerate(ending, ledger.seq + 1)
        return [replace(x, seq=seq, parent=seq - 1, time=ledger.time) for seq, x in numbered]

    async def _event(self, event: e.Event) -> e.Event:
        if isinstance(event, e.FilesChanged | e.FilesPlanned):
            named = [change.path for change in event.changes if self._names(change.path)]
            event = replace(event, changes=tuple(c for c in event.changes if c.path not in named))
            if isinstance(event, e.FilesChanged):  # so that a rewind still lists them
                event = replace(event, ignored=(*event.ignored, *named))
            gone = {digest for digest in refs.contents(event) if await self._holds(digest)}
            event = refs.without_contents(event, gone.__contains__)
        clean = await self._item(event)
        if isinstance(clean, e.Configured) and clean != event:
            try:
                merge(REGISTRY, [Layer("the session", clean.values)])
            except UsageError:
                raise structural("settings") from None
        return clean

    async def _item(self, item: T) -> T:
        successors = {d: refs.NOTHING for d in refs.pictures(item) if await self._holds(d)}
        for digest in refs.texts(item):
            if await self._holds(digest):
                data = self._secret.out_of_bytes(await self._store.blob(digest) or b"")
                successors[digest] = digest_of(data)
                self._fresh[successors[digest]] = data
        return refs.redirected(self._secret.out_of(item), successors)

    async def _amendments(self, manifest: str) -> list[Change] | None:
        """A file keeps its entry without its bytes. None is a tree that cannot be read."""
        if manifest not in self._trees:
            try:
                tree = await manifests.load_tree(self._store, manifest)
            except BadRecord:
                return None
            changes = []
            for path, version in tree.items():
                if self._names(path):
                    changes.append(Change(path, version, None))
                elif version.digest and version.kept and await self._holds(version.digest):
                    changes.append(Change(path, version, replace(version, kept=False)))
            self._trees[manifest] = changes
        return self._trees[manifest]

    def _names(self, path: str) -> bool:
        return self._secret.out_of_text(path) != path

    async def _holds(self, digest: str) -> bool:
        if digest not in self._verdicts:
            if (data := await self._store.blob(digest)) is None:
                self.unreadable.add(digest)
            self._verdicts[digest] = self._secret.is_in(data or b"")
        return self._verdicts[digest]
