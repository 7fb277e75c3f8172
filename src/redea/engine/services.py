"""The engine's replaceable dependencies: the store, the clock, randomness, HTTP and the sandbox."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from msgspec import Struct, field

from redea.checkouts import GitRules
from redea.config.options import check_session_id
from redea.config.paths import Paths, host_path
from redea.errors import UsageError
from redea.inference.auth.key import Key
from redea.inference.catalog import key_variables
from redea.inference.contract import Transport
from redea.inference.transport import HttpTransport
from redea.journal.contract import Store
from redea.journal.records import map_strings
from redea.journal.sqlite import SqliteStore
from redea.redaction.finding import secrets_in_environ
from redea.redaction.marks import Marks
from redea.redaction.redactor import Redactor
from redea.redaction.shapes import Secret, named_secret
from redea.sandbox.client import SandboxClient
from redea.sandbox.contract import Sandbox, SandboxOptions
from redea.sandbox.git.access import file_rules
from redea.sandbox.hidden import HiddenPaths
from redea.sandbox.settings import ADD_DIRS
from redea.session.commands import Command
from redea.settings.declare import Settings
from redea.workspace.copies.manager import Copies
from redea.workspace.git.program import Git
from redea.workspace.held import HeldFiles
from redea.workspace.recording.recorder import Recorder
from redea.workspace.tracked import TrackedFiles


class Services(Struct, frozen=True, eq=False):
    """The store, the environment, the clock, and factories for whatever else does I/O."""

    store: Store
    paths: Paths
    environ: Mapping[str, str]
    now: Callable[[], float] = field(default_factory=lambda: time.time)
    random: Callable[[int], bytes] = os.urandom
    transport: Callable[[Settings, Mapping[str, str]], Transport] = HttpTransport
    sandbox: Callable[[SandboxOptions], Sandbox] = SandboxClient
    in_thread: Callable[..., Awaitable[Any]] = asyncio.to_thread
    # The secrets that users have sent through this process, by session and mark. None is stored.
    typed: dict[str, dict[str, Secret]] = field(default_factory=dict)
    fetched_keys: dict[tuple[str, ...], Key] = field(default_factory=dict)  # see `Keys`

    def __repr__(self) -> str:
        return f"Services({self.store.name})"  # the environment holds keys

    def new_id(self) -> str:
        return self.random(6).hex()

    def session_name(self, given: str | None) -> str:
        """The given name if it is valid, or else a new one if none is given."""
        return self.new_id() if given is None else check_session_id(given)

    @property
    def held_files(self) -> HeldFiles:
        return HeldFiles(self.paths.held / "files")

    @property
    def tracked_files(self) -> TrackedFiles:
        is_local = isinstance(self.store, SqliteStore) and not self.paths.scratch
        return TrackedFiles(self.paths.held, str(self.paths.home), is_wanted=is_local)

    def recorder(self, root: str, settings: Settings, *, watch: bool = True) -> Recorder:
        """Starts to record the files in a folder. Only for a baseline, it need not `watch`."""
        cache, private = self.paths.recording(root), self.paths.private
        hides = self.hidden(settings, root).hides
        return Recorder(
            root,
            self.store,
            cache,
            settings,
            held=self.held_files,
            private=private,
            hides=hides,
            tracked=self.tracked_files,
            watch=watch,
            git_rules=partial(self.git_rules, root, settings[ADD_DIRS]),
        )

    def copies(self, workspace: str) -> Copies:
        """The copies of a real folder."""
        paths = self.paths
        return Copies(
            workspace, paths.copies(workspace), self.store, paths.private, self.tracked_files
        )

    def host_git(self, workspace: str, added: Iterable[str]) -> Git:
        """A git that no command can have replaced, if it can write to these folders."""
        path = host_path(self.paths, self.environ, workspace, added)
        return Git(self.paths.held / "scratch", path)

    def git_rules(self, workspace: str, added: Iterable[str]) -> GitRules:
        """What git's config says about a workspace's files. This waits for git."""
        environ = {**self.environ, "PATH": host_path(self.paths, self.environ, workspace, added)}
        return file_rules(workspace, str(self.paths.home), environ)

    def hidden(self, settings: Settings, workspace: str) -> HiddenPaths:
        """What the sandbox hides from a session in this folder."""
        return HiddenPaths(settings, workspace, str(self.paths.home), self.paths.private)

    def redactor(self) -> Redactor:
        """A redactor that knows only the secrets of the environment."""
        return Redactor(self.secrets(Settings()))

    def redacted(self, session: str, command: Command) -> Command:
        """A command as it may be stored. Its secrets are kept in `typed`, for a run here to use."""
        known = self.secrets(Settings())
        marks, typed = Marks.in_memory(known), self.typed.get(session, {})

        def mark(secret: Secret) -> str:
            found = next((mark for mark in typed if typed[mark].value == secret.value), "")
            if not (found or secret.hashed or secret.value in (x.value for x in known)):
                # Only the session knows which labels are free, so this one must be like no other.
                found = f"[redacted:{secret.name}:{self.new_id()}]"
            typed[found := found or marks.mark(secret)] = secret
            self.typed[session] = typed
            return found

        return map_strings(command, Redactor(known, mark).text)

    def secrets(self, settings: Settings) -> list[Secret]:
        """The secrets of the environment, and each provider's key, whatever its name or source."""
        names = (name for name in key_variables(settings) if "KEY" not in name)
        keys = [named_secret(name, self.environ[name]) for name in names if name in self.environ]
        fetched = (secret for key in list(self.fetched_keys.values()) for secret in key.secrets)
        return [*secrets_in_environ(self.environ), *keys, *fetched]


async def open_store(paths: Paths, environ: Mapping[str, str]) -> Store:
    """Open the PostgreSQL store that REDEA_STORE names, or else the local SQLite store."""
    if not (url := environ.get("REDEA_STORE", "").strip()):
        if environ.get("REDEA_BLOBS"):
            raise UsageError("REDEA_BLOBS needs a PostgreSQL store. Set REDEA_STORE, or unset it.")
        return await SqliteStore.open(paths.data)
    if not url.startswith(("postgresql://", "postgres://")):
        raise UsageError(
            "REDEA_STORE must be a URL such as postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
            "Unset it to use the local store."
        )
    if not all(map(find_spec, ("psycopg", "psycopg_pool", "obstore"))):
        raise UsageError(
            "REDEA_STORE needs redea[fleet]. From a clone: uv tool install '.[fleet]'. "
            "Or unset it to use the local store."
        )
    from redea.journal.postgres.store import PostgresStore  # loads psycopg, an optional extra

    return await PostgresStore.open(url, paths.data, environ)
