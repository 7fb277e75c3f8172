"""Runs a session in this process, on a clock that can skip the user's pauses."""

import asyncio
import time

from redea.config.options import Options
from redea.config.paths import find_paths
from redea.engine.services import Services, open_store
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session.commands import Prompt
from redea.settings.layers import Layer


def play(redea, pauses, settings):
    """Send the session "s" a prompt after each pause, in seconds, and wait for its answer.

    `redea` must be serving a script. Each run has a client of its own, as after a restart.
    """
    values = {"model.base_url": redea.model.url, "mode": "auto", **settings}
    options = Options(str(redea.workspace), [Layer("the test", values)])

    async def run(number, skipped):
        paths = find_paths(redea.env)
        store = await open_store(paths, redea.env)
        services = Services(store, paths, redea.env, now=lambda: time.time() + skipped)
        client = LocalClient(services, options)
        try:
            await client.start("s", Start(Prompt(f"Task {number}.", id=str(number), actor="user")))
            ended = await client.wait("s")
            assert ended.outcome == "done", ended.text
        finally:
            await client.close()
            await store.close()

    for number in range(len(pauses)):
        asyncio.run(run(number, sum(pauses[: number + 1])))
