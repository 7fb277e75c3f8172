"""Everything outside the engine. A simulation replaces these parts and nothing else."""

import os
import time
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct, field

from redea.config.paths import Paths
from redea.errors import UsageError
from redea.inference.contract import Delta, Transport
from redea.journal.contract import Store
from redea.journal.sqlite import SqliteStore
from redea.sandbox.contract import Sandbox
from redea.session.events import Event
from redea.settings.declare import Settings
from redea.workspace.contract import Recorder

if TYPE_CHECKING:
    from redea.policy.redaction import Redactor


def _http(settings: Settings, environ: Mapping[str, str]) -> Transport:
    from redea.inference.transport import HttpTransport

    return HttpTransport(settings, environ)


def _sandbox(settings: Settings, workspace: str, **options: Any) -> Sandbox:
    from redea.sandbox.client import open_sandbox

    return open_sandbox(settings, workspace, **options)


def _recorder(services: "Services", root: str, settings: Settings) -> Recorder:
    from redea.workspace.recording.recorder import open_recorder

    cache, private = services.paths.recording(root), services.paths.private
    return open_recorder(root, services.store, cache, settings, private=private)


class Services(Struct, frozen=True, eq=False):
    """What a test or another kind of host may replace has a default."""

    store: Store
    paths: Paths
    environ: Mapping[str, str]
    now: Callable[[], float] = field(default_factory=lambda: time.time)
    random: Callable[[int], bytes] = os.urandom
    transport: Callable[[Settings, Mapping[str, str]], Transport] = _http
    sandbox: Callable[..., Sandbox] = _sandbox
    recorder: Callable[["Services", str, Settings], Recorder] = _recorder

    def __repr__(self) -> str:
        return f"Services({self.store.name})"  # the environment holds keys

    def new_id(self) -> str:
        return self.random(6).hex()

    def envelope(self) -> dict[str, Any]:
        """The id and the actor of a command from this process's user."""
        return {"id": self.new_id(), "actor": local_user()}

    def redactor(self, settings: Settings | None = None, workspace: str = "") -> "Redactor":
        """It hides the secrets of the environment, and of the .env files in `workspace`."""
        from redea.inference.catalog import key_variables
        from redea.policy.redaction import Redactor
        from redea.policy.secrets import secrets_in_dotenv, secrets_in_environ
        from redea.project.dotenv import Dotenvs

        # A provider's variable holds a key whatever it is called, so it is judged as one.
        names = key_variables(settings or Settings())
        odd = {f"{n}_KEY": self.environ[n] for n in names if "KEY" not in n and n in self.environ}
        redactor = Redactor(secrets_in_environ({**odd, **self.environ}))
        for data in Dotenvs(workspace).changed(search=True) if workspace else ():
            redactor.add(secrets_in_dotenv(data))
        return redactor

    def chance(self) -> float:
        return self.random(1)[0] / 256


async def open_store(paths: Paths, environ: Mapping[str, str]) -> Store:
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
    from redea.journal.postgres.store import PostgresStore

    return await PostgresStore.open(url, paths.data, environ)


class Observer(Protocol):
    def event(self, event: Event) -> None:
        """Called once the event is durable."""

    def delta(self, delta: Delta) -> None: ...


class Unobserved:
    def event(self, event: Event) -> None:
        pass

    def delta(self, delta: Delta) -> None:
        pass


def local_user() -> str:
    """The account that this process runs as. No variable can change it."""
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
