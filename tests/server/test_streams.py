"""A client that stops reading."""

import asyncio
import contextlib

from redea.config.options import Options
from redea.config.paths import find_paths
from redea.engine.services import Services, open_store
from redea.server import streams
from redea.server.tokens import TokenStore
from redea.service.interactive import InteractiveClient
from redea.service.manager import Start
from redea.session.commands import Prompt
from redea.settings.layers import Layer
from tests.support.cli import say


async def test_it_is_dropped_and_the_run_does_not_wait_for_it(redea, monkeypatch):
    _, model, _, url = redea.serve([say("word " * 500)])
    paths = find_paths(redea.env)
    services = Services(await open_store(paths, redea.env), paths, redea.env)
    options = Options(
        str(redea.workspace), [Layer("test", {"model": model, "model.base_url": url})]
    )
    sessions = InteractiveClient(services, options)

    async def never():
        await asyncio.Future()

    async def send(message):
        if message.get("body", b"").startswith(b"id:"):
            await never()

    with contextlib.closing(TokenStore(paths.data)) as records:
        hub = streams.Streams(sessions, records)
        response = hub.open(
            records.issue("spectator", None, None, 600)[1], "s", 0, "events", lambda seq: True
        )
        client = asyncio.create_task(response({}, never, send))
        sweeping = asyncio.create_task(hub.sweep())
        await sessions.start("s", Start(Prompt("Hi.", id="1", actor="ana")))
        assert (await sessions.wait("s")).outcome == "done"
        assert len(hub.clients) == 1
        monkeypatch.setattr(streams, "STALL", 0)
        await client
        sweeping.cancel()
    assert (hub.dropped, len(hub.clients)) == (1, 0)
    await services.store.close()
