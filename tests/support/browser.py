"""Opens the web page in Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

DESKTOP = {"viewport": {"width": 1360, "height": 860}}
PHONE = {"viewport": {"width": 390, "height": 720}, "is_mobile": True, "has_touch": True}
AXE = Path.home() / ".cache/redea-ci/page/node_modules/axe-core/axe.min.js"  # from .ci/run


# Not for the whole session: while Playwright is open, no other event loop can run in its thread.
@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium")
    assert program, "these tests need chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def visit(chromium):
    """Opens pages. None may raise an error, break its policy or ask another site for anything.

    Each is in a browser profile of its own, unless it is opened `beside` another page.
    """
    faults = []

    def open_page(url, device=DESKTOP, scheme="light", beside=None):
        look = {"color_scheme": scheme, "reduced_motion": "reduce"}
        page = (beside.context if beside else chromium.new_context(**device, **look)).new_page()
        ours = re.match(r"http://[^/]+/", url)[0] + "(v1/|static/|$|#)"
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.on("request", lambda r: re.match(ours, r.url) or faults.append(r.url))
        page.goto(url)
        return page

    yield open_page
    for context in chromium.contexts:
        context.close()
    assert faults == []


def look(page, name):
    """Nothing sticks out sideways. With SCREENSHOTS set to a folder, keep a picture there."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))
    assert page.evaluate(
        "[...document.querySelectorAll('html, .transcript, .review-body')]"
        ".every(box => box.scrollWidth <= box.clientWidth)"
    )


def audit(page, name):
    """As `look`, and axe-core's default rules find nothing."""
    look(page, name)
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE.read_text() + ";null")
    found = page.evaluate("axe.run({resultTypes: ['violations'], preload: false})")["violations"]
    faults = [f"{x['id']}: {n['html']} {n['failureSummary']}" for x in found for n in x["nodes"]]
    assert not faults, "\n".join(faults)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def go_to(page, view):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=view).click()


def enter(page, text):
    """Type in the message box, send, and wait until that is taken."""
    box = page.get_by_role("textbox", name="Message", exact=True)
    box.fill(text)
    box.press("Enter")
    expect(box).to_have_value("")


def tab_to(page, target, key="Tab"):
    """Reach an element with the keyboard alone."""
    expect(target).to_be_enabled()
    for _ in range(80):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press(key)
    raise AssertionError(f"{key} does not reach {target}")
