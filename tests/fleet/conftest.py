import pytest

from tests.support.chaos import Outside
from tests.support.fleet import Fleet


@pytest.fixture
def fleet(redea):
    return Fleet(redea)


@pytest.fixture
def outside(redea):
    return Outside(redea.stack)
