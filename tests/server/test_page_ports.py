"""A dev server's port on the web page, in Chromium."""

import pytest

from tests.doors import test_ports
from tests.support.browser import DESKTOP, press
from tests.support.cli import say

pytestmark = pytest.mark.system


def test_a_port_is_offered_and_then_linked(serve, redea, visit):
    redea.write("index.html", "Hello")
    server = serve([test_ports.dev_server(test_ports.free_port()), say("It runs.")])
    server.begin()
    page = visit(f"{server.url}/#token={server.driver}&session=s", DESKTOP)
    press(page, "Publish")
    address = page.get_by_role("link", name="http://localhost:").get_attribute("href")
    assert test_ports.page(address) == b"Hello"
    assert page.get_by_role("button", name="Publish").count() == 0
