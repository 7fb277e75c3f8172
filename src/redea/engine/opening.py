"""Working out a run's settings from the user's layers and what the session recorded."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from redea.config.loading import REGISTRY, Configuration, configure
from redea.engine.world import Services
from redea.errors import UsageError
from redea.inference import catalog
from redea.inference.settings import BASE_URL, MODEL, PRICE
from redea.mcp.settings import Server
from redea.policy.settings import MODE, Mode
from redea.sandbox.settings import BACKEND
from redea.session.effects import End
from redea.session.state import State
from redea.settings.declare import Settings
from redea.settings.layers import Layer, merge
from redea.tools.contract import Tool
from redea.workspace.copies.manager import Copies, Copy

if TYPE_CHECKING:
    from redea.directors.contract import Director
    from redea.extensions.flow import Workflow

_SESSION_ID = r"[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,127}"


class Lineage(Struct, frozen=True):
    """What a subagent gets from its parent."""

    session: str
    call: str
    root_nonce: str
    project: str  # the top session's workspace, whose trust and extensions hold for the child
    settings: Settings
    grants: Callable[[], Sequence[str]]
    extensions: Mapping[str, str]  # the digests of the files as the parent loaded them
    exhausted: Callable[[], End | None]  # the budget is shared
    view: "Copy | None"  # its own files, or its parent's
    views: "Copies | None"


class Options(Struct, frozen=True, eq=False):
    """What a caller chooses for a session, beside its prompt."""

    workspace: str | None = None  # by default the session's own
    layers: Sequence[Layer] = ()
    # What only the calling program can supply:
    tools: Sequence[Tool] = ()
    directors: Sequence["Director"] = ()
    workflow: "Workflow | None" = None
    lineage: Lineage | None = None
    keep_jobs: bool = False  # they outlive a run, until the session is closed
    mcp_servers: Mapping[str, Server] | None = None  # an editor's, whose secrets are not recorded
    patience: float = 0.0  # seconds that a run waits for a person before it ends as waiting
    blank: bool = False  # it may begin without a prompt, since a person is there to give one
    # A worker's. It alone turns wishes into settings, and the project's files have no say.
    ceiling: Callable[[Settings], Configuration] | None = None

    def __repr__(self) -> str:
        return f"Options({self.workspace})"  # layers and servers may hold secrets


def check_id(session: str) -> str:
    if not re.fullmatch(_SESSION_ID, session):
        raise UsageError(
            f"`{session[:60]}` cannot name a session. Use up to 128 letters, digits and _.:@+-."
        )
    return session


def workspace_of(state: State, options: Options) -> str:
    workspace = os.path.realpath(options.workspace or state.workspace or ".")
    if not os.path.isdir(workspace):
        raise UsageError(
            f"The workspace {workspace} is not a folder. Put it back, or run or resume with -C DIR."
        )
    if not workspace.isprintable():
        raise UsageError(f"The workspace's path {workspace!a} is not plain text. Rename it.")
    return workspace


def settings_of(
    services: Services, state: State, workspace: str, options: Options
) -> Configuration:
    def layered(recorded: dict[str, object]) -> Configuration:
        return configure(services.paths, services.environ, workspace, recorded, options.layers)

    if options.lineage:
        return Configuration(options.lineage.settings, [])
    recorded = dict(state.settings)
    if options.ceiling:
        layers = [Layer("the session", state.wishes), *options.layers]
        return options.ceiling(merge(REGISTRY, layers)[0])
    found = layered(recorded)
    model = catalog.pick_model(found.settings, services.environ)
    if model != (before := recorded.get(MODEL.key, model)):
        recorded.pop(PRICE.key, None)
        if catalog.provider_of(model) != catalog.provider_of(before):
            recorded.pop(BASE_URL.key, None)  # one provider's key must not go to another's server
        found = layered(recorded)

    # What the environment chose is pinned, so that a later run in another shell finds it again.
    provider, _, name = model.partition("/")
    if name.startswith(("./", "../")):  # a model in a file
        model = f"{provider}/{os.path.abspath(name)}"
    values = {**found.settings.values, MODEL.key: model}
    pinned = Settings(values, found.settings.origins)
    if pinned[BASE_URL] is None:
        address = catalog.resolve(model, pinned, services.environ).base_url
        if address != catalog.resolve(model, pinned, {}).base_url:
            values[BASE_URL.key] = address
    return Configuration(pinned, found.warnings)


def mode_of(settings: Settings) -> Mode:
    """As chosen. A Director may make a session read-only for a while."""
    return settings[MODE] or ("ask" if settings[BACKEND] == "none" else "auto")
