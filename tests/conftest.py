import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.cli import Redea  # noqa: E402
from tests.support.postgres import postgres  # noqa: E402, F401
from tests.support.program import program  # noqa: E402, F401


@pytest.fixture
def redea(tmp_path):
    runner = Redea(tmp_path)
    with runner.stack:
        yield runner
