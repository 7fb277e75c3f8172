"""The engine's replaceable dependencies: the store, the clock, randomness, HTTP and the sandbox."""

import os
import time
from collections.abc import Callable, Mapping
from importlib.util import find_spec

from msgspec import Struct, field

from redea.config.paths import Paths
from redea.errors import UsageError
from redea.inference.catalog import key_variables
from redea.inference.contract import Transport
from redea.inference.transport import HttpTransport
from redea.journal.contract import Store
from redea.journal.sqlite import SqliteStore
from redea.policy.redaction import Redactor
from redea.policy.secrets import secrets_in_dotenv, secrets_in_environ
from redea.project.dotenv import Dotenvs
from redea.sandbox.client import open_sandbox
from redea.sandbox.contract import Sandbox
from redea.sandbox.hidden import HiddenPaths
from redea.settings.declare import Settings
from redea.workspace.contract import Recorder
from redea.workspace.recording.recorder import open_recorder


class Services(Struct, frozen=True, eq=False):
    """The store, the environment, the clock, and factories for whatever else does I/O."""

    store: Store
    paths: Paths
    environ: Mapping[str, str]
    now: Callable[[], float] = field(default_factory=lambda: time.time)
    random: Callable[[int], bytes] = os.urandom
    transport: Callable[[Settings, Mapping[str, str]], Transport] = HttpTransport
    sandbox: Callable[..., Sandbox] = open_sandbox

    def __repr__(self) -> str:
        return f"Services({self.store.name})"  # the environment holds keys

    def new_id(self) -> str:
        return self.random(6).hex()

    def recorder(self, root: str, settings: Settings) -> Recorder:
        """Starts to watch the files in a folder."""
        cache, private = self.paths.recording(root), self.paths.private
        hides = self.hidden(settings, root).names
        return open_recorder(root, self.store, cache, settings, private=private, hides=hides)

    def hidden(self, settings: Settings, workspace: str) -> HiddenPaths:
        """What the sandbox hides from a session in this folder."""
        return HiddenPaths(settings, workspace, str(self.paths.home), self.paths.private)

    def redactor(self, settings: Settings | None = None, workspace: str = "") -> Redactor:
        """A redactor for the secrets of the environment, and of the .env files in `workspace`."""
        redactor = Redactor(secrets_in_environ(self.secret_variables(settings or Settings())))
        for data in Dotenvs(workspace).changed(search=True) if workspace else ():
            redactor.add(secrets_in_dotenv(data))
        return redactor

    def secret_variables(self, settings: Settings) -> dict[str, str]:
        """The environment, and a copy of each provider's key variable as NAME_KEY.

        The redactor recognises a secret by its variable's name, which may not say that it is one.
        """
        names = (name for name in key_variables(settings) if "KEY" not in name)
        return {f"{n}_KEY": self.environ[n] for n in names if n in self.environ} | {**self.environ}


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
