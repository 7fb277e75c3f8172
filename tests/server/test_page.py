"""The web page, in Chromium."""

import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, PHONE, audit, go_to, look, press
from tests.support.cli import bash, call, say, until
from tests.support.repositories import git, git_state, new_repository

pytestmark = pytest.mark.system

PRICE = ("--set", "model.price={input = 3, output = 15}")


def plan(*statuses):
    texts = ("Find why the last page is lost", "Fix it and run the tests", "Publish the fix")
    return call(
        "todo", items=[{"text": t, "status": s} for t, s in zip(texts, statuses, strict=True)]
    )


def test_a_driver_and_a_spectator_through_an_approval_and_a_rewind(serve, redea, visit):
    before = "def pages(total, size):\n    return total // size\n"
    redea.write("paging.py", before)
    redea.write("check.py", "from paging import pages\nassert pages(41, 20) == 3\nprint('ok')\n")
    found = "`pages` rounds **down**, so a last page that is not full is lost."
    script = [
        plan("doing", "open", "open") | {"thinking": "Private musings."},
        call("read", path="paging.py"),
        call(
            "edit",
            path="paging.py",
            old=before,
            new=before.replace("total // size", "-(-total // size)"),
        )
        | say(found),
        bash("python3 -B check.py"),
        plan("done", "done", "doing"),
        bash("touch published") | say("The check passes, so I will publish it."),
        plan("done", "done", "done"),
        call("ask", question="Add a note to the changelog?", choices=["Yes", "Later"]),
        say("Fixed.\n\n| Items | Before | After |\n|---|---|---|\n| 41 | 2 | 3 |"),
    ]
    server = serve(script, *PRICE, "--set", 'policy.ask=["touch"]')
    driver = visit(f"{server.url}/#token={server.driver}", DESKTOP)
    driver.get_by_label("Describe the task").fill("The last page of results is missing. Fix it.")
    look(driver, "desktop-home")
    driver.keyboard.press("Enter")
    expect(driver.get_by_role("region", name="Request")).to_contain_text("touch published")
    assert "token" not in driver.url
    expect(driver.locator(".diff .added")).to_contain_text("-(-total // size)")
    expect(driver.get_by_role("navigation", name="Sessions")).to_contain_text("waiting")
    expect(driver.get_by_text("6 steps")).to_be_visible()
    expect(driver.locator("figure")).to_have_count(3)
    audit(driver, "desktop-approval")

    press(driver, "Share")
    press(driver, "Make a link")
    spectator = visit(driver.get_by_label("Spectator link").input_value(), PHONE, "dark")
    look(driver, "desktop-share")
    driver.keyboard.press("Escape")
    expect(spectator.get_by_role("region", name="Request")).to_contain_text("touch published")
    expect(spectator.get_by_role("button")).to_have_count(0)
    expect(driver.get_by_text("Reasoning")).to_be_visible()
    expect(spectator.get_by_text("Reasoning")).to_have_count(0)
    look(spectator, "phone-spectator")

    press(driver, "Approve")
    press(driver, "Later")
    for page in (driver, spectator):
        expect(page.get_by_role("cell", name="41")).to_be_visible()
    expect(driver.locator(".bar .badge")).to_have_text("done")
    assert "Later" in redea.sent()

    driver.emulate_media(color_scheme="dark")
    driver.locator(".user").get_by_role("button", name="Rewind").click()
    expect(driver.get_by_role("dialog")).to_contain_text("restore paging.py")
    look(driver, "desktop-rewind")
    assert redea.read("paging.py") != before
    driver.get_by_role("dialog").get_by_role("button", name="Rewind").click()
    for page in (driver, spectator):
        expect(page.get_by_role("log")).to_contain_text("ana rewound")
        expect(page.locator(".reply")).to_have_count(0)
    until(lambda: redea.read("paging.py") == before)
    expect(driver.locator(".branch")).to_have_count(2)
    go_to(spectator, "Details")
    expect(spectator.get_by_text("Cache hits")).to_be_visible()
    look(spectator, "phone-details")

    press(driver, "Share")
    press(driver, "Revoke")
    expect(spectator.get_by_role("button", name="Sign in")).to_be_visible()
    look(spectator, "phone-signed-out")


def test_a_phone_outlasts_a_restart_and_hostile_text(serve, redea, visit):
    hostile = (
        "<script>window.ran = 1</script> <img src=/fetched onerror='window.ran = 1'>\n\n"
        "![picture](/fetched) [link](javascript:window.ran=1) <iframe src=/fetched></iframe>\n\n"
        f"\u202eturned {'wide' * 60}"
    )
    redea.write("hostile.txt", hostile)
    cut = say("A reply that is cut off in the middle. " * 9) | {
        "fault": {"hang": True, "cut_after": 6}
    }
    script = [bash("cat hostile.txt # <b>bold</b>") | say(hostile), cut]
    server = serve(script, "--mode", "ask")
    server.begin(hostile)
    phone = visit(f"{server.url}/#token={server.driver}", PHONE)
    expect(phone.get_by_role("navigation", name="Sessions").get_by_role("link")).to_contain_text(
        "waiting"
    )
    look(phone, "phone-home")
    phone.get_by_role("link", name="<script>").tap()
    expect(phone.get_by_role("region", name="Request")).to_contain_text("<b>bold</b>")
    look(phone, "phone-approval")
    press(phone, "Approve")
    expect(phone.locator(".live")).to_contain_text("A reply that is cut off")

    server.stop(signal.SIGKILL)
    expect(phone.get_by_text("Reconnecting…")).to_be_visible()
    phone.get_by_label("Message").fill("Typed while it was away.")
    server.start()
    expect(phone.locator(".bar .badge")).to_have_text("done")
    expect(phone.locator(".reply", has_text="cut off")).to_have_text([cut["text"].strip()])
    press(phone, "Send")
    expect(phone.locator(".user")).to_have_count(2)

    phone.locator(".call summary").tap()
    for part in (".user p", ".reply", ".output"):
        expect(phone.locator(part).first).to_contain_text("<script>window.ran = 1</script>")
        expect(phone.locator(part).first).to_contain_text("\\u{202e}turned")
    expect(phone.get_by_role("log").locator("script, img, iframe, a")).to_have_count(0)
    assert phone.evaluate("window.ran") is None
    look(phone, "phone-hostile")


def test_a_rewind_offers_git(serve, redea, visit):
    before = git_state(new_repository(redea.workspace))
    server = serve([bash("git checkout -qb new"), say("Switched.")])
    page = visit(f"{server.url}/#token={server.driver}", DESKTOP)
    page.get_by_label("Describe the task").fill("Switch.")
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation", name="Sessions")).to_contain_text("done")
    page.locator(".user").get_by_role("button", name="Rewind").click()
    expect(dialog := page.get_by_role("dialog")).to_contain_text("git's own data stay")
    expect(dialog).not_to_contain_text("cannot be undone")
    dialog.get_by_label("What goes back").select_option("git")
    expect(dialog).to_contain_text("These changes to git would be undone")
    dialog.get_by_role("button", name="Rewind").click()
    expect(page.get_by_role("log")).to_contain_text("ana rewound")
    until(lambda: git_state(redea.workspace) == before)


def test_a_rewind_takes_git_and_the_files_that_are_picked(serve, redea, visit):
    new_repository(redea.workspace)
    wait = "touch began; until [ -e go ]; do sleep 0.05; done"
    server = serve([bash(f"echo two > a.txt; git commit -qam Two; {wait}"), say("Committed.")])
    page = visit(f"{server.url}/#token={server.driver}", DESKTOP)
    page.get_by_label("Describe the task").fill("Commit.")
    page.keyboard.press("Enter")
    redea.await_file("began")
    for name in ("picked", "spared", "go"):
        redea.write(name, "mine")
    expect(page.get_by_role("log")).to_contain_text("Committed.")
    until(lambda: "done" in redea("sessions").stdout)
    page.locator(".user").get_by_role("button", name="Rewind").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("What goes back").select_option("git")
    dialog.get_by_label("picked:").check()
    expect(dialog).to_contain_text("remove picked")
    dialog.get_by_role("button", name="Rewind").click()
    expect(page.get_by_role("log")).to_contain_text("rewound")
    until(
        lambda: (
            git(redea.workspace, "status", "--porcelain").split() == ["??", "go", "??", "spared"]
        )
    )
    until(lambda: git(redea.workspace, "rev-list", "--count", "HEAD") == "1")
