import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import cli  # noqa: E402
from tests.support.box_refusing import refusing  # noqa: E402
from tests.support.browser import chromium, visit  # noqa: E402, F401
from tests.support.cli import Redea  # noqa: E402
from tests.support.fork_server import ForkServer  # noqa: E402
from tests.support.postgres import postgres  # noqa: E402, F401
from tests.support.program import program  # noqa: E402, F401
from tests.support.sshd import ssh  # noqa: E402, F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m "not slow"` also leaves out the tests that need other programs or a download."""
    for item in items:
        if item.get_closest_marker("system") or item.get_closest_marker("hub"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def fork_server():
    server = ForkServer({"LANG": "C.UTF-8"})
    yield server
    server.close()


@pytest.fixture
def redea(tmp_path, fork_server):
    runner = Redea(tmp_path, fork_server)
    with runner.stack:
        yield runner


@pytest.fixture(params=["namespaces", "landlock"])
def both_boxes(request, monkeypatch):
    if request.param == "landlock":
        monkeypatch.setattr(cli, "REDEA", refusing("docker", *cli.REDEA))
    return request.param
