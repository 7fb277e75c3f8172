"""Opens the web page in Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

DESKTOP = {"viewport": {"width": 1360, "height": 860}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


@pytest.fixture
def visit():
    """Opens pages. None may raise an error, break its policy or ask another site for anything."""
    faults = []

    def open_page(url, device, scheme="light"):
        page = browser.new_context(
            **device, color_scheme=scheme, reduced_motion="reduce"
        ).new_page()
        ours = re.match(r"http://[^/]+/", url)[0] + "(v1/|static/|$|#)"
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.on("request", lambda r: re.match(ours, r.url) or faults.append(r.url))
        page.goto(url)
        return page

    program = shutil.which("chromium")
    assert program, "these tests need chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield open_page
        browser.close()
    assert faults == []


def look(page, name):
    """Nothing sticks out sideways. With SCREENSHOTS set to a folder, keep a picture there."""
    assert page.evaluate(
        "[...document.querySelectorAll('html, .transcript')]"
        ".every(box => box.scrollWidth <= box.clientWidth)"
    )
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()
