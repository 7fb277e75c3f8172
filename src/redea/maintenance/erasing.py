"""Rewrites a session's events, commands and recorded trees so that none of them holds a secret."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from redea.config.loading import REGISTRY
from redea.engine.log import Folded
from redea.errors import UsageError
from redea.journal.contract import Lease, Store, events
from redea.journal.records import pack
from redea.maintenance import blobs
from redea.maintenance.secret import MARK, Secret, cannot_erase
from redea.session import events as e
from redea.session.changes import Change, digest_of
from redea.session.commands import Command
from redea.session.messages import ResultStatus
from redea.settings.layers import Layer, merge
from redea.workspace import manifests
from redea.workspace.contract import BadRecord


@dataclass
class _ErasePlan:
    """What has to be rewritten in one session. It is false if nothing does."""

    events: dict[int, e.Event] = field(default_factory=dict)  # by `seq`
    commands: list[Command] = field(default_factory=list)
    damaged: list[e.Damaged] = field(default_factory=list)  # nobody can tell what these hold

    def __bool__(self) -> bool:
        return bool(self.events or self.commands or self.damaged)


class LogEraser:
    """Rewrites sessions so that no record holds the secret, or refers to a blob that does."""

    def __init__(self, store: Store, secret: Secret) -> None:
        self._store, self._secret = store, secret
        self.secret_blobs: set[str] = set()
        self.unreadable_blobs: set[str] = set()
        self._searched_blobs: set[str] = set()
        self._new_blobs: dict[str, bytes] = {}  # clean texts, until they are stored
        self._changes_by_manifest: dict[str, list[Change]] = {}

    async def plan(self, session: str) -> _ErasePlan:
        """Work out the rewrites, and write nothing. Its events still name their old trees."""
        plan = _ErasePlan()
        async for event in events(self._store, session):
            if isinstance(event, e.Damaged):
                if not event.accepted:
                    plan.damaged.append(event)
                continue
            trees = [await self._tree_changes(x) for x in blobs.manifests_of(event)]
            clean = await self._clean_event(event)
            if clean != event or any(changes != [] for changes in trees):
                plan.events[event.seq] = clean
        for entry in await self._store.inbox(session):
            if (command := await self._clean(entry.command)) != entry.command:
                plan.commands.append(command)
        return plan

    async def erase(self, lease: Lease) -> int:
        """Rewrite a session in one commit. Returns how many of its events changed."""
        store, session = self._store, lease.session
        plan = await self.plan(session)  # again, now that nobody else can append
        for seq, event in plan.events.items():
            for manifest in blobs.manifests_of(event):
                if (changes := await self._tree_changes(manifest)) is None:
                    event = blobs.without_files(event, "was damaged, and has been erased")
                elif changes:
                    amended = await manifests.amend(store, manifest, changes)
                    event = blobs.with_replaced_blobs(event, {manifest: amended})
            plan.events[seq] = event
        await store.put(self._new_blobs)
        self._new_blobs = {}
        written = [*plan.events.values(), *await self._closing_events(session, plan)]
        written += (replace(event, accepted=True) for event in plan.damaged)
        await store.rewrite(lease, [pack(session, event) for event in written], plan.commands)
        return len(plan.events)

    async def _closing_events(self, session: str, plan: _ErasePlan) -> list[e.Event]:
        """Return the events that record the erasure, start a new epoch and stop changed calls."""
        if not (plan.events or plan.commands):
            return []
        folded = Folded()
        await folded.catch_up(self._store, session)
        state, ledger = folded.state, folded.ledger
        closing: list[e.Event] = [e.Erased(tuple(plan.events))]
        if state.epoch:
            closing.append(replace(self._secret.erase(state.epoch), reason="history"))
        for open_call in state.open_calls:  # it would run with the mark in place of the real value
            if (call := self._secret.erase(open_call.call)) != open_call.call:
                text = f"This call was stopped, because a secret in it was replaced with {MARK}."
                status: ResultStatus = "unknown" if open_call.started else "cancelled"
                closing.append(e.ToolResult(call.id, call.name, status, text))
        # They get the session's own time, so that it does not become the most recent one.
        numbered = enumerate(closing, ledger.seq + 1)
        return [replace(x, seq=seq, parent=seq - 1, time=ledger.time) for seq, x in numbered]

    async def _clean_event(self, event: e.Event) -> e.Event:
        if isinstance(event, e.FilesChanged | e.FilesPlanned):
            named = [c.path for c in event.changes if self._secret.erase(c.path) != c.path]
            event = replace(event, changes=tuple(c for c in event.changes if c.path not in named))
            if isinstance(event, e.FilesChanged):  # so that a rewind still lists them
                event = replace(event, ignored=(*event.ignored, *named))
        if gone := {x for x in blobs.file_blobs(event) if await self._is_in_blob(x)}:
            event = blobs.without_file_blobs(event, gone.__contains__)
        clean = await self._clean(event)
        if isinstance(clean, e.Configured) and clean != event:
            try:
                merge(REGISTRY, [Layer("the session", clean.values)])
            except UsageError:
                raise cannot_erase("settings") from None
        if isinstance(event, e.ToolResult) and event.value_length and clean != event:
            assert isinstance(clean, e.ToolResult)
            # The value has a new length. It still ends where the notes after it begin.
            notes = self._secret.erase((await self._whole_text(event))[event.value_length :])
            length = len(await self._whole_text(clean)) - len(notes)
            clean = replace(clean, value_length=max(length, 0))
        return clean

    async def _whole_text(self, result: e.ToolResult) -> str:
        """Return the text that `value_length` counts in, which is a blob if `text` was cut."""
        digest = result.output
        data = digest and (self._new_blobs.get(digest) or await self._store.blob(digest))
        return data.decode(errors="replace") if data else result.text

    async def _clean(self, item: blobs.Item) -> blobs.Item:
        """Erase the secret from fields and from text blobs, and drop the images that hold it."""
        images = blobs.data_blobs(item)
        replacements = {image: blobs.NO_BLOB for image in images if await self._is_in_blob(image)}
        for digest in blobs.text_blobs(item):
            if await self._is_in_blob(digest):
                data = self._secret.erase_bytes(await self._store.blob(digest) or b"")
                replacements[digest] = digest_of(data)
                self._new_blobs[replacements[digest]] = data
        return blobs.with_replaced_blobs(self._secret.erase(item), replacements)

    async def _tree_changes(self, manifest: str) -> list[Change] | None:
        """Return the changes that take the secret out of a tree, or None if it cannot be read."""
        if manifest not in self._changes_by_manifest:
            try:
                tree = await manifests.load_tree(self._store, manifest)
            except BadRecord:
                return None
            changes = []
            for path, version in tree.items():
                if self._secret.erase(path) != path:
                    changes.append(Change(path, version, None))
                elif version.digest and version.kept and await self._is_in_blob(version.digest):
                    changes.append(Change(path, version, replace(version, kept=False)))
            self._changes_by_manifest[manifest] = changes
        return self._changes_by_manifest[manifest]

    async def _is_in_blob(self, digest: str) -> bool:
        if digest not in self._searched_blobs:
            self._searched_blobs.add(digest)
            search = self._secret.search()
            if not await self._store.read_blob(digest, search.feed):
                self.unreadable_blobs.add(digest)
            elif search.found:
                self.secret_blobs.add(digest)
        return digest in self.secret_blobs
