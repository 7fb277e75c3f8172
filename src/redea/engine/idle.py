"""Opens a session for work on its files alone, between its runs."""

import contextlib
from collections.abc import AsyncIterator

from redea.config.loading import Configuration
from redea.config.options import Options
from redea.engine.log import Log, acquire_log
from redea.engine.runtime import Runtime
from redea.engine.services import Services
from redea.engine.workspaces.places import Workspace
from redea.settings.declare import Settings


@contextlib.asynccontextmanager
async def open_for_files(
    services: Services, log: Log, workspace: Workspace, settings: Settings
) -> AsyncIterator[Runtime]:
    """A runtime that needs no model, and records no setting."""
    options = Options(needs_model=False, configure=lambda state, layers: Configuration(settings))
    async with workspace.open(log) as files:
        runtime = Runtime(services, log, options, files, None)
        try:
            yield runtime
        finally:
            await runtime.close()


async def catch_up(
    services: Services, session: str, workspace: Workspace, settings: Settings
) -> None:
    """Record what has changed in a session's copy. Raises SessionOwned."""
    async with (
        acquire_log(services, session) as log,
        open_for_files(services, log, workspace, settings) as runtime,
    ):
        await runtime.recording.catch_up()
        await log.commit()
