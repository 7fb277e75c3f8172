"""The `Client` for front ends that a person works in: the terminal, the page and editors.

It adds drafts, reports and completion to `LocalClient`. A draft is a new session that is not stored
until it has something to do, so that opening a terminal and leaving it leaves nothing behind.
"""

import asyncio
import contextlib
import io
import os
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence

import msgspec

from redea.checkouts import read_text
from redea.config import trust
from redea.config.declarations import FOREIGN_FILES, ISOLATE
from redea.config.loading import REGISTRY, check_attempts, mode_of, refuse_removals
from redea.config.options import Options, check_workspace
from redea.config.paths import Paths
from redea.config.saving import save_setting
from redea.config.servers import declared_servers
from redea.engine.access.network_approval import granted_hosts
from redea.engine.controls import check_control, check_revocation, grants_of
from redea.engine.history.review import picture_of, review_of
from redea.engine.log import Folded
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.globs import IgnoreFile, is_ignored, parse_ignore_file
from redea.inference import catalog
from redea.inference.contract import Delta
from redea.inference.settings import MODEL
from redea.maintenance.exporting import export
from redea.policy.settings import ALLOW, ASK, DENY
from redea.project.commands import find_commands
from redea.sandbox.settings import BACKEND, NETWORK_ALLOW
from redea.service.client import NOT_BEGUN, Forked, Names, Report
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session.commands import Command, Interrupt, Prompt, Revoke, Set, WorkControl
from redea.session.events import Event
from redea.session.ledger import Ledger
from redea.session.messages import Image
from redea.session.state import State
from redea.settings.declare import Settings
from redea.settings.layers import Layer
from redea.text import one_line, table
from redea.views.merges import MergeReport, MergeRequest
from redea.views.review import Review
from redea.views.rewinds import draw
from redea.views.status import Row, Status, status_of

_MAX_FILE_NAMES = 200_000
_UNLISTED = {".git", "node_modules", ".venv", "__pycache__"}


class _Draft:
    """The settings chosen for a session that is not stored yet."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.stored = asyncio.Event()


class InteractiveClient(LocalClient):
    """Implements `Client`, which describes each method."""

    def __init__(self, services: Services, options: Options, *, linger: float = 0.0) -> None:
        super().__init__(services, options, linger=linger)
        self._drafts: dict[str, _Draft] = {}
        self._storing_draft = asyncio.Lock()

    async def new(self, name: str | None = None) -> str:
        self._drafts[session := name or self.services.new_id()] = _Draft()
        return session

    async def open(self, session: str) -> None:
        await self._require(session)
        await (await self._scheduler(session)).wake(session)

    async def leave(self, session: str) -> None:
        self._drafts.pop(session, None)
        await self._manager.release(session)

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes] = {}) -> None:
        before = await self._settings(session) if type(command) is Set else None
        if not (session in self._drafts and await self._send_to_draft(session, command, blobs)):
            await super().send(session, command, blobs)
        # Only now: `before` has the entries that were just saved in a file, which the run lacks.
        if before and isinstance(command, Set):
            refuse_removals(before, command.values)

    async def _send_to_draft(
        self, session: str, command: Command, blobs: Mapping[str, bytes]
    ) -> bool:
        """Change a draft's settings, or store it. Returns whether the command is dealt with."""
        async with self._storing_draft:  # or two commands could both begin the session
            if (draft := self._drafts.get(session)) is None:
                return False
            if isinstance(command, Set):
                layers = [*draft.layers, Layer("The change", command.values, "other")]
                self._draft_settings(layers)  # a bad change is refused here
                draft.layers = layers
            if isinstance(command, Revoke):  # a draft has only the project's saved rules
                paths, folder = self.services.paths, self._own_workspace()
                check_revocation(paths, folder, State(), Ledger(), command.rule)
                trust.remove_rule(paths, folder, command.rule)
            elif isinstance(command, WorkControl):
                check_control(State(), Ledger(), command)
            if isinstance(command, Set | Interrupt | Revoke):
                return True
            prompt = command if isinstance(command, Prompt) else None
            draft.stored.set()
            await self._manager.start(session, Start(prompt, blobs, layers=draft.layers))
            del self._drafts[session]
            return prompt is not None

    async def watch(self, session: str, after: int) -> AsyncGenerator[Event | Delta]:
        if draft := self._drafts.get(session):
            await draft.stored.wait()
        async with contextlib.aclosing(super().watch(session, after)) as items:
            async for item in items:
                yield item

    async def status(self, session: str) -> Status:
        if draft := self._drafts.get(session):
            settings, workspace = self._draft_settings(draft.layers), self._own_workspace()
            state = State(workspace=workspace, copy_of=workspace * settings[ISOLATE])
            return status_of(state, Ledger(), settings)
        return await super().status(session)

    async def fork(
        self,
        session: str,
        seq: int | None = None,
        name: str | None = None,
        folder: str | None = None,
        *,
        isolate: bool = False,
    ) -> Forked:
        if session in self._drafts:
            raise RedeaError(NOT_BEGUN)
        return await super().fork(session, seq, name, folder, isolate=isolate)

    async def merge(self, session: str, request: MergeRequest, *, preview: bool) -> MergeReport:
        if session in self._drafts:
            raise RedeaError(NOT_BEGUN)
        return await super().merge(session, request, preview=preview)

    async def report(self, session: str, topic: Report) -> str:
        state, paths = (await self._folded(session)).state, self.services.paths
        if topic == "permissions":
            grants = await self.names(session, "grants")
            return _permissions(await self._settings(session), state, grants)
        if topic == "mcp":
            return _servers(paths, await self._settings(session), self._workspace(state))
        if topic == "settings":
            return _changed_settings(await self._settings(session))
        if session in self._drafts:
            raise RedeaError(NOT_BEGUN)
        if topic == "tree":
            return draw(await self.branches(session))
        if topic == "diff":
            patch = await self.diff(session)
            text = patch.data.decode(errors="backslashreplace")
            return "\n".join([*patch.warnings, text]).strip("\n")
        await export(self.services, session, document := io.BytesIO(), topic)
        return document.getvalue().decode()

    async def names(self, session: str, kind: Names) -> dict[str, str]:
        if kind == "settings":
            return {key: setting.description for key, setting in sorted(REGISTRY.items())}
        if kind == "models":
            return _models(await self._settings(session), self.services.environ)
        folded, paths = await self._folded(session), self.services.paths
        workspace = self._workspace(folded.state)
        if kind == "grants":
            return grants_of(paths, workspace, folded.state, folded.ledger)
        if kind == "files":
            return await asyncio.to_thread(_file_names, workspace)
        foreign = (await self._settings(session))[FOREIGN_FILES]
        files = find_commands(workspace, paths.home, paths.config, foreign=foreign)
        described = {name: command.description for name, command in files.items()}
        return described | dict(self._manager.extension_commands(session))

    async def save_setting(self, session: str, key: str, text: str, *, project: bool) -> list[str]:
        if await self.is_remote(session):
            raise RedeaError("This session runs on the fleet, whose workers have their own files.")
        services, workspace = self.services, self._workspace((await self._folded(session)).state)
        return save_setting(services.paths, services.environ, workspace, key, text, project=project)

    def live_text(self, session: str) -> list[Delta]:
        """The live text with which `watch` would begin."""
        return self._manager.watchers.live_text(session)

    async def review(self, session: str, path: str | None = None) -> Review:
        """The session's own changes, file by file. With `path`, that file at any size."""
        await self._record_copy(session)
        return await review_of(self.services, session, path)

    async def picture(self, session: str, path: str, *, before: bool) -> bytes:
        return await picture_of(self.services, session, path, before=before)

    async def image_data(self, images: Sequence[Image]) -> list[bytes | None]:
        """The bytes of each image, or None for one that is no longer stored."""
        return [await self._store.blob(image.blob) for image in images]

    async def recent_sessions(self) -> list[Row]:
        workspace = self._own_workspace()
        return [row for row in await self.sessions(workspace) if row.workspace == workspace]

    async def _folded(self, session: str) -> Folded:
        return Folded() if session in self._drafts else await super()._folded(session)

    async def _settings(self, session: str) -> Settings:
        if draft := self._drafts.get(session):
            return self._draft_settings(draft.layers)
        return (await self._scheduler(session)).settings((await self._folded(session)).state)

    def _draft_settings(self, layers: Sequence[Layer]) -> Settings:
        options, services = self._manager.options, self.services
        place = services.paths, services.environ, self._own_workspace()
        settings = options.configuration(*place, State(), [*options.layers, *layers]).settings
        catalog.resolve(settings[MODEL] or "", settings, self.services.environ)
        check_attempts(settings, self.services.paths, self.services.environ)
        return settings

    def _own_workspace(self) -> str:
        return check_workspace(self._manager.options.workspace)

    def _workspace(self, state: State) -> str:
        return state.folder or self._own_workspace()


def _permissions(settings: Settings, state: State, grants: Mapping[str, str]) -> str:
    granted = granted_hosts(grants)
    hosts = ["Any"] if settings[BACKEND] == "none" else [*settings[NETWORK_ALLOW], *granted]
    rows: dict[str, Sequence[str]] = {
        "Mode": ["read-only" if state.directors.read_only else mode_of(settings)],
        "Sandbox": [settings[BACKEND]],
        "Hosts": hosts,
        "Never": settings[DENY],
        "Always ask": settings[ASK],
        "Allowed by settings": settings[ALLOW],
        "Allowed in this session": [rule for rule in grants if grants[rule] == "this session"],
        "Allowed for good": [rule for rule in grants if grants[rule] == "this project"],
    }
    listed = table([[title, ", ".join(items) or "None"] for title, items in rows.items()])
    return f"{listed}\nTo take a grant back: /permissions revoke RULE" if grants else listed


def _servers(paths: Paths, settings: Settings, workspace: str) -> str:
    usable, waiting, warnings = declared_servers(paths, settings, workspace)
    rows = [[name, "on" if entry.on else "off", entry.origin] for name, entry in usable.items()]
    rows += [[name, "needs trust", entry.origin] for name, entry in waiting.items()]
    advice = "`redea mcp add` adds a server, and `redea mcp list --check` connects to each."
    return "\n".join([table(rows) if rows else "There are no MCP servers.", *warnings, advice])


def _changed_settings(settings: Settings) -> str:
    values = sorted(settings.values.items())
    return table([[key, one_line(msgspec.json.encode(v).decode(), 200)] for key, v in values])


def _models(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """The model in use, and the default and the aliased models of each usable provider."""
    found = {settings[MODEL] or "": "in use"}
    for provider in catalog.list_providers(settings, environ):
        needs_nothing = not provider.key_env and provider.login == "none"
        if provider.default_model and (provider.key_set or provider.chosen or needs_nothing):
            why = f"{provider.key_env[0]} is set" if provider.key_set else "needs no key"
            found.setdefault(f"{provider.provider}/{provider.default_model}", why)
            for alias in catalog.aliases_of(provider.provider, settings):
                name = catalog.model_of_provider(provider.provider, alias, settings)
                found.setdefault(name or alias, why)
    return found


def _file_names(workspace: str) -> dict[str, str]:
    """The paths in a workspace, shallow ones first, each with "ignored" if it is.

    Git is not asked for them, since a repository's settings can make it run programs.
    """
    found: list[str] = []
    ignored: dict[str, None] = {}
    folders = deque([("", list[IgnoreFile]())])
    while folders and len(found) < _MAX_FILE_NAMES:
        folder, rules = folders.popleft()
        if text := read_text(os.path.join(workspace, folder, ".gitignore")):
            rules = [parse_ignore_file(os.fsencode(text), folder), *rules]
        try:
            with os.scandir(os.path.join(workspace, folder)) as listing:
                entries = sorted((x.name, x.is_dir(follow_symlinks=False)) for x in listing)
        except OSError:
            continue
        if folder and any(name in ("CACHEDIR.TAG", "pyvenv.cfg") for name, _ in entries):
            continue
        for name, is_folder in entries:
            if name not in _UNLISTED and name.isprintable():
                found.append(f"{folder}{name}/" if is_folder else f"{folder}{name}")
                folders += [(found[-1], rules)] * is_folder
                if folder in ignored or is_ignored(rules, folder + name, is_folder):
                    ignored[found[-1]] = None
    return {path: "ignored" if path in ignored else "" for path in found}
