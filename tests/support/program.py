"""A fixture for tests of the library."""

import pytest

from tests.support.cli import APIS


@pytest.fixture
def program(redea, monkeypatch):
    """Makes this process the user's program, and returns a function from a script to options."""
    for name, value in redea.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(redea.workspace)

    def options(script, api="anthropic", **more):
        redea.serve(script, api, **more)
        return {"model": f"{api}/scripted", "base_url": redea.model.url + APIS[api]}

    return options
