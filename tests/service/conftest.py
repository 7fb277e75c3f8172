import math
import time

import pytest
from msgspec.structs import replace

from redea.config.options import Options
from redea.config.paths import find_paths
from redea.engine.services import Services, open_store
from redea.service.interactive import InteractiveClient
from redea.settings.layers import Layer
from tests.support.collector import receiver  # noqa: F401


@pytest.fixture
async def client_for(redea):
    """Makes a client whose sessions linger, as the terminal's and an editor's do."""
    paths = find_paths(redea.env)
    services, clients = Services(await open_store(paths, redea.env), paths, redea.env), []

    def make(script, now=time.time, **values):
        _, model, _, url = redea.serve(script)
        values |= {"model.name": model, "model.base_url": url, "run.attended": True}
        options = Options(str(redea.workspace), [Layer("the test", values)])
        clients.append(InteractiveClient(replace(services, now=now), options, linger=math.inf))
        return clients[-1]

    yield make
    await clients[-1].close()
    await services.store.close()
