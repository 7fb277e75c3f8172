import pytest

from redea.settings.declare import Settings
from redea.workspace.held import HeldFiles
from redea.workspace.recording import recorder
from redea.workspace.recording.watcher import NullWatcher
from tests.support.trees import MemoryBlobs


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def blobs():
    return MemoryBlobs()


@pytest.fixture
def held(tmp_path):
    return HeldFiles(tmp_path / "held")


@pytest.fixture(params=["watching", "scanning"])
def either_way(request, monkeypatch):
    if request.param == "scanning":
        monkeypatch.setattr(recorder, "open_watcher", lambda root: NullWatcher())
    return request.param


@pytest.fixture
async def record(root, blobs, held, tmp_path):
    """Opens a recorder, up to its baseline. `look` also stores contents, as a commit does."""
    opened = []

    async def start(store=blobs, private=(), **limits):
        settings = Settings({f"recording.{key}": value for key, value in limits.items()})
        made = recorder.Recorder(
            str(root), store, tmp_path / "cache", settings, held=held, private=private
        )

        async def look(**options):
            result = await made.changes(**options)
            await store.put(result.blobs)
            return result

        made.look = look
        opened.append(made)
        await made.baseline()
        return made

    yield start
    for made in opened:
        await made.close()
