"""`redea purge`: erases a session, or erases a secret from everything that redea has kept."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_origin
from urllib.parse import quote, quote_plus

import msgspec
from msgspec.structs import replace

from redea.config.loading import REGISTRY
from redea.config.paths import Paths
from redea.engine.log import Folded, session_rows
from redea.engine.services import Services
from redea.errors import RedeaError, UsageError
from redea.files import write_settings_file
from redea.journal.contract import Lease, SessionOwned, Store, events
from redea.journal.records import pack
from redea.maintenance import blobs, held_repositories, sessions
from redea.maintenance.blobs import PieceSearch
from redea.maintenance.held_files import sweep_held_files
from redea.session import events as e
from redea.session.changes import Change, digest_of
from redea.session.commands import Command
from redea.session.fields import Role, fields_of, leaf_types
from redea.session.messages import ResultStatus
from redea.settings.layers import Layer, merge
from redea.views.status import Row
from redea.workspace import manifests
from redea.workspace.contract import BadRecord
from redea.workspace.copies.locks import CopyError
from redea.workspace.copies.manager import remove_copy
from redea.workspace.git.objects import all_held
from redea.workspace.git.program import GitError

T = TypeVar("T")

MARK = "[erased]"
MAX_SECRET_LENGTH = 65_536
_MIN_SECRET_LENGTH = 8
_MIN_LINE_LENGTH = 16  # for a line of a secret to be erased on its own
_READ_BYTES = 1 << 20
# Records find each other by the fields of other roles, so erasing from one would break a log.
_ERASABLE = (Role.PLAIN, Role.GRANT, Role.STRUCTS, Role.UNDECLARED)


@dataclass
class PurgeReport:
    """Where a secret was found."""

    sessions: dict[str, int] = field(default_factory=dict)  # how many events changed in each
    blobs: int = 0
    spools: int = 0
    folders: list[str] = field(default_factory=list)  # those that were removed
    left: list[str] = field(default_factory=list)  # what still holds the secret


async def preview_purge(services: Services, session: str) -> list[str]:
    """Return the sessions that `purge_session` would erase, or raise if it would refuse."""
    rows = await session_rows(services.store)
    if (root := sessions.root_of(rows, session)) != session:
        raise UsageError(f"{session} is a subagent. Purge {root} instead.")
    _require_unowned(rows, tree := sessions.tree_of(rows, session))
    return tree


async def purge_session(services: Services, session: str) -> list[str]:
    """Erase a session and its subagents, with all that only they use. Returns their names."""
    store, purges = services.store, UnfinishedPurges(services.paths)
    store.make_room()
    tree = [session]
    if await store.head(session) or session not in purges.all():
        tree, rows = await preview_purge(services, session), await session_rows(store)
        await blobs.require_all_objects(store)
        purges.add(session)
        in_use = {row.workspace for row in rows.values() if row.id not in tree}
        for cache in sessions.caches(services.paths, {rows[x].workspace for x in tree} - in_use):
            sessions.discard_folder(cache)
        await sessions.remove_tree(services, tree)
    for _, copies in sessions.all_copies(services):
        await copies.sweep(spare_checkouts=0)
    await blobs.sweep_blobs(store)  # first, since it stops at what cannot be read
    await sweep_held_files(services)
    await held_repositories.sweep(services)
    await purges.finish(store, [session])
    return tree


class UnfinishedPurges:
    """Notes on disk of the purges whose bytes may still be in the store's unused space.

    A note is named after its session, so the same command can finish once that is gone.
    """

    OF_A_SECRET = "a secret"  # no session has this name

    def __init__(self, paths: Paths) -> None:
        self._folder = paths.data / "purges"

    def add(self, name: str) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (self._folder / name).touch(0o600)
        except OSError as error:
            raise RedeaError(
                f"Nothing was erased, because {self._folder} cannot be written: {error.strerror}. "
                "Make its disk writable, with 1 MB free."
            ) from error

    def all(self) -> list[str]:
        return [path.name for path in self._folder.glob("*")]

    async def finish(self, store: Store, names: Collection[str]) -> None:
        store.make_room()
        await store.compact(erase=True)
        for name in names:
            (self._folder / name).unlink(missing_ok=True)


async def purge_secret(services: Services, text: str, session: str | None = None) -> PurgeReport:
    """Erase a text from all sessions, or from one session with its subagents and forks."""
    store, paths, secret, report = services.store, services.paths, Secret(text), PurgeReport()
    rows = await session_rows(store)
    scope = await _tree_and_forks(store, rows, session) if session else list(rows)
    _require_unowned(rows, scope)
    await blobs.require_all_objects(store)
    eraser, purges = _LogEraser(store, secret), UnfinishedPurges(paths)
    # Every session is planned first, so that a refusal comes before anything is written.
    holding = [name for name in scope if await eraser.plan(name)]
    store.make_room()
    purges.add(purges.OF_A_SECRET)
    for name in holding:
        async with sessions.owning(store, name) as lease:
            report.sessions[name] = await eraser.erase(lease)

    keys = set(store.spools.modified_times())
    if session:
        keys &= {key for name in scope for key in await sessions.spool_keys(store, name)}
    for spool in map(store.spools.open, keys):
        if secret.is_in(data := spool.read()):
            spool.replace(secret.erase_bytes(data))
            report.spools += 1

    copies = await sessions.copy_names(store, scope) if session else None
    await _purge_copies(services, secret, copies, report)
    in_use = sessions.caches(paths, {row.workspace for row in rows.values() if row.owner})
    caches = sessions.caches(paths, {rows[name].workspace for name in scope} if session else None)
    tmp_folders = sessions.tmp_folders(paths, scope if session else None)
    for folder in filter(secret.is_in_folder, caches + tmp_folders):
        if folder in in_use:
            report.left.append(str(folder))
        else:
            sessions.discard_folder(folder)
            report.folders.append(str(folder))
    for held in services.held_files.kept.glob("*"):
        if secret.is_in_file(str(held)):
            held.unlink()
            report.folders.append(str(held))
    for folder in filter(secret.is_in_repository, all_held(paths.held)):
        sessions.discard_folder(folder)
        report.folders.append(str(folder))
    for history in paths.config.glob("projects/*/history"):  # what was typed in terminals
        if secret.is_in(typed := history.read_bytes()):
            write_settings_file(history, secret.erase_bytes(typed), 0o600)

    deleted = await blobs.sweep_blobs(store, damaged=eraser.unreadable_blobs)
    report.blobs = len(eraser.secret_blobs & deleted.keys())
    if eraser.secret_blobs & (await store.blob_sizes()).keys():
        report.left.append("files or output that another session has recorded too")
    await purges.finish(store, [purges.OF_A_SECRET])
    return report


def _require_unowned(rows: Mapping[str, Row], names: Iterable[str]) -> None:
    for session in names:
        if owner := rows[session].owner:
            raise SessionOwned(session, owner, "Nothing was changed, because session")


async def _tree_and_forks(store: Store, rows: Mapping[str, Row], session: str) -> list[str]:
    """Return each session that this one's text can have reached: its whole tree, and all forks."""
    sources = {
        name: {
            x.source
            async for x in events(store, name)
            if isinstance(x, e.Forked) and not x.imported
        }
        for name in rows
    }
    found = sessions.tree_of(rows, sessions.root_of(rows, session))
    for member in found:
        for name in rows:
            if member in sources[name] and name not in found:
                found += [other for other in sessions.tree_of(rows, name) if other not in found]
    return found


async def _purge_copies(
    services: Services, secret: "Secret", names: Collection[str] | None, report: PurgeReport
) -> None:
    """Remove the copies, of these names or of any, that hold the secret or overlay it.

    No work is lost: a subagent's changes are in its log, from which it gets a new copy. An isolated
    session's copy stays, as the user's own folder does, since it may have commits and their edits.
    """
    isolated = [row.id for row in (await session_rows(services.store)).values() if row.isolated]
    for folder, copies in sessions.all_copies(services):
        checkouts = list(filter(secret.is_in_folder, sessions.checkouts_in(folder)))
        candidates = set(folder.glob("view-*"))
        if names is not None:
            candidates &= set(map(copies.folder_of, names))
        found = [
            copy
            for copy in candidates
            if sessions.checkout_of(copy) in [path.name for path in checkouts]
            or secret.is_in_folder(copy)
        ]
        for copy in set(found) - set(map(copies.folder_of, isolated)):
            with contextlib.suppress(CopyError, OSError):  # one that stays is reported below
                await remove_copy(copy)
        await copies.sweep(spare_checkouts=0)
        for path in checkouts + found:
            (report.left if path.exists() else report.folders).append(str(path))


class Secret:
    """Finds one secret in its usual spellings and encodings, and replaces it with `MARK`."""

    def __init__(self, text: str) -> None:
        text, low, high = text.strip(), _MIN_SECRET_LENGTH, MAX_SECRET_LENGTH
        if not low <= len(text) <= high or len(set(text)) < 3 or MARK in text:
            raise UsageError(
                f"A secret must have {low} to {high:,} characters, of at least 3 kinds. "
                "Erasing less would wreck unrelated text. Purge the whole session instead."
            )
        # Tools number and quote lines and change their endings, so each line also counts by itself.
        # The BEGIN and END lines of a PEM key are not secret.
        lines = (line.strip() for line in text.splitlines())
        parts = {text, *(x for x in lines if len(x) >= _MIN_LINE_LENGTH and x[:5] != "-----")}
        self._texts = sorted({x for part in parts for x in _spellings(part)}, key=len, reverse=True)
        self._bytes = [spelling.encode() for spelling in self._texts]
        self._bytes += [part.encode("utf-16-le")[:-1] for part in parts]
        self._bytes += [part.encode("utf-16-be")[1:] for part in parts]
        self._bytes += [part.encode("latin-1") for part in parts if max(part) <= "\xff"]

    def is_in(self, data: bytes) -> bool:
        return any(spelling in data for spelling in self._bytes)

    def is_in_folder(self, folder: Path) -> bool:
        """Search names, links and contents. What cannot be read is taken to hold the secret."""
        for path, info in sessions.walk(folder):
            try:
                if self.is_in(os.fsencode(os.path.relpath(path, folder))):
                    return True
                if stat.S_ISLNK(info.st_mode) and self.is_in(os.fsencode(os.readlink(path))):
                    return True
                if stat.S_ISREG(info.st_mode) and self.is_in_file(path):
                    return True
            except OSError:
                return True
        return False

    def is_in_file(self, path: str) -> bool:
        search = self.search()
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            while not search.found and (piece := file.read(_READ_BYTES)):
                search.feed(piece)
        return search.found

    def is_in_repository(self, folder: Path) -> bool:
        """Return whether it is in what is held of a repository, or that cannot be read."""
        search = self.search()
        try:
            for piece in held_repositories.contents(folder):
                search.feed(piece)
                if search.found:
                    break
        except (OSError, GitError):
            return True
        return search.found

    def search(self) -> PieceSearch:
        return PieceSearch(self.is_in, overlap=max(map(len, self._bytes)))

    def erase_bytes(self, data: bytes) -> bytes:
        for spelling in self._bytes:
            data = data.replace(spelling, MARK.encode())
        return data

    def erase(self, value: T) -> T:
        """Erase the secret from a text, an event or a command, at any depth.

        Raises UsageError if it is in a field that a log cannot do without.
        """
        clean: Any = value
        match value:
            case str():
                clean = self._erase_text(value)
            case dict():
                clean = {self.erase(key): self.erase(item) for key, item in value.items()}
            case list() | tuple():
                clean = type(value)(map(self.erase, value))
            case msgspec.Struct():
                clean = replace(value, **dict(self._changed_fields(value)))
        return cast(T, clean)

    def _erase_text(self, text: str) -> str:
        for spelling in self._texts:
            text = text.replace(spelling, MARK)
        if "\\u" in text and text.lstrip()[:1] in ("{", "["):  # JSON may escape any character
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(text)
                if (clean := self.erase(value)) != value:
                    return msgspec.json.encode(clean).decode()
        return text

    def _changed_fields(self, struct: msgspec.Struct) -> Iterator[tuple[str, object]]:
        for name, role, info in fields_of(type(struct)):
            old = getattr(struct, name)
            if (new := self.erase(old)) != old:
                is_choice = any(get_origin(kind) is Literal for kind in leaf_types(info.type))
                if role not in _ERASABLE or is_choice:
                    raise _cannot_erase(f"`{name}`")
                yield name, new


def _spellings(text: str) -> set[str]:
    """Return a text as it is, and as JSON and URLs escape it."""
    found = {text}
    for _ in range(2):  # a call's arguments are JSON, and may hold more of it
        found |= {json.dumps(x, ensure_ascii=only)[1:-1] for x in found for only in (True, False)}
        found |= {re.sub(r"(?<!\\)/", r"\\/", x) for x in found}
    return found | {quote(text), quote(text, safe=""), quote_plus(text)}


def _cannot_erase(what: str) -> UsageError:
    return UsageError(
        f"Nothing was erased, because the text is part of a session's {what}, without which its "
        "log cannot be read. Give more of the secret, or purge the whole session."
    )


@dataclass
class _ErasePlan:
    """What has to be rewritten in one session. It is false if nothing does."""

    events: dict[int, e.Event] = field(default_factory=dict)  # by `seq`
    commands: list[Command] = field(default_factory=list)
    damaged: list[e.Damaged] = field(default_factory=list)  # nobody can tell what these hold

    def __bool__(self) -> bool:
        return bool(self.events or self.commands or self.damaged)


class _LogEraser:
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
                raise _cannot_erase("settings") from None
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
