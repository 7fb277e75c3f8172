"""Claude Code's settings, hooks, instructions and flags have the effects that they have there."""

import pytest

from tests.setup.cases import CASES, observe, prepare

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CASES)
def test_a_set_up_works(redea, name):
    script, flags = prepare(redea, CASES[name])
    redea("trust")
    done = redea("-p", *redea.serve(script), *flags, status=None)
    assert observe(redea, done.returncode).summary == CASES[name].expected, done.stderr
