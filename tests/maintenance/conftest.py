import pytest

from redea.config.paths import find_paths
from redea.engine.services import Services
from redea.journal.sqlite import SqliteStore
from tests.support.cli import Redea


@pytest.fixture
def other(tmp_path, fork_server):
    """Another machine."""
    (tmp_path / "other").mkdir()
    runner = Redea(tmp_path / "other", fork_server)
    with runner.stack:
        yield runner


@pytest.fixture
async def services(redea):
    store = await SqliteStore.open(redea.home)
    yield Services(store, find_paths(redea.env), redea.env)
    await store.close()
