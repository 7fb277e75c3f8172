"""What a caller chooses for a session, and the settings that follow from that."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from redea.config.loading import Configuration, configure_session
from redea.config.paths import Paths
from redea.directors.contract import Director
from redea.errors import UsageError
from redea.extensions.flow import Workflow
from redea.mcp.settings import Server
from redea.session.state import State
from redea.settings.layers import Layer
from redea.tools.contract import Tool

SESSION_ID = r"[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,127}"


class Options(Struct, frozen=True, eq=False):
    """What the process that runs a session supplies. Only the layers' values are recorded."""

    workspace: str | None = None  # for a new session, or to move one
    layers: Sequence[Layer] = ()
    tools: Sequence[Tool] = ()
    directors: Sequence[Director] = ()
    workflow: Workflow | None = None
    mcp_servers: Mapping[str, Server] | None = None  # an editor's, which may hold secrets
    keep_jobs: bool = False  # jobs outlive a run, until the session is closed
    approval_wait: float = 0.0  # seconds that a run waits for a person before it ends as waiting
    supervised: bool = False  # a server runs it, and goes on with it after a restart
    hostile_project: bool = False  # load none of the project's code, and grant no host
    # A fault of the provider or the machine ends a run as waiting, for a worker to go on with.
    puts_off_faults: bool = False
    check_machine: Callable[[], None] | None = None  # before each request; raises EnvironmentFault
    needs_model: bool = True  # False if it is opened only to work on its files
    # Replaces the usual layering where a server, a worker or a parent limits the settings.
    configure: Callable[[State, Sequence[Layer]], Configuration] | None = None

    @property
    def has_remote_users(self) -> bool:
        """Whether those who drive the session may be others than the user who runs the process."""
        return self.supervised or self.hostile_project

    def configuration(
        self,
        paths: Paths,
        environ: Mapping[str, str],
        folder: str,
        state: State,
        layers: Sequence[Layer],
    ) -> Configuration:
        """The settings of a session in this state and folder, with these layers on top."""
        if self.configure:
            return self.configure(state, layers)
        return configure_session(paths, environ, folder, state.settings, layers)

    def __repr__(self) -> str:
        return f"Options({self.workspace})"  # layers and servers may hold secrets


def check_session_id(session: str) -> str:
    if not re.fullmatch(SESSION_ID, session):
        raise UsageError(
            f"`{session[:60]}` cannot name a session. Use up to 128 letters, digits and _.:@+-."
        )
    return session


def check_workspace(given: str | None) -> str:
    """The real path of a workspace, which is the current folder by default."""
    workspace = os.path.realpath(given or ".")
    if not os.path.isdir(workspace):
        raise UsageError(
            f"The workspace {workspace} is not a folder. Put it back, or run or resume with -C DIR."
        )
    if not workspace.isprintable():
        raise UsageError(f"The workspace's path {workspace!a} is not plain text. Rename it.")
    return workspace
