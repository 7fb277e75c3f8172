"""Forks, merges and attempts on the web page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import plans
from tests.support.browser import DESKTOP, go_to, look, press
from tests.support.cli import bash, say, until
from tests.support.plans import sh
from tests.support.repositories import new_repository
from tests.support.terminal import IDLE, Terminal

pytestmark = pytest.mark.system


def test_a_fork_has_its_own_files_and_is_merged(serve, redea, visit):
    server = serve([bash("echo 1 > a"), say("Made a."), bash("echo 2 > b"), say("Made b.")])
    server.begin()
    server.await_status("done")
    server.command("prompt", text="Make b.")
    until(lambda: len(redea.events("run_ended")) == 2)
    page = visit(f"{server.url}/#token={server.driver}&session=s", DESKTOP)
    page.get_by_role("button", name="Make b.").click()
    press(page, "Fork from here")
    expect(page.get_by_role("link", name="fork of s")).to_have_attribute("href", "#session=s")
    fork = page.url.rpartition("=")[2]
    server.command("shell", session=fork, command="ls > seen")
    expect(page.get_by_text("The user ran")).to_be_visible()
    go_to(page, "Changes")
    press(page, "Take back a")
    expect(page.get_by_role("heading", name="1 file changed")).to_be_visible()
    assert redea.read("a") == "1\n"  # only the copy has changed
    press(page, "Undo")
    expect(page.get_by_role("heading", name="2 files changed")).to_be_visible()
    press(page, "Merge")
    expect(page.get_by_text("add seen")).to_be_visible()
    look(page, "merge")
    page.get_by_role("dialog").get_by_role("button", name="Merge", exact=True).click()
    expect(page.get_by_text("Merged into")).to_be_visible()
    assert (redea.read("seen"), redea.read("b")) == ("a\nseen\n", "2\n")
    press(page, "Close")
    expect(page.get_by_text("All of this is merged.")).to_be_visible()
    expect(merge := page.get_by_role("button", name="Merge", exact=True)).to_be_hidden()
    server.command("shell", session=fork, command="touch more")
    expect(merge).to_be_visible()


def test_a_server_says_what_it_cannot_do_with_commits(serve, redea, visit):
    new_repository(redea.workspace)
    commit = "echo 1 > a; git add a; git -c user.name=A -c user.email=a@b commit -qm A"
    server = serve([bash(commit), say("Committed.")])
    server.begin()
    server.await_status("done")
    assert "sandbox.git_login=true" in redea.sent(0)
    page = visit(f"{server.url}/#token={server.driver}&session=s", DESKTOP)
    go_to(page, "Changes")
    press(page, "Take back a")
    expect(page.get_by_text("The session's commits stay as they are")).to_be_visible()


def test_the_page_says_where_to_merge_a_session_that_a_terminal_has(serve, redea, visit):
    server = serve([])
    flags = redea.serve([bash("echo 1 > a"), say("Made a.")])
    terminal = Terminal([*flags, "--isolate", "Make a."], redea.workspace, redea.env)
    redea.stack.callback(terminal.close)
    terminal.expect("Made a.", IDLE)
    page = visit(f"{server.url}/#token={server.driver}", DESKTOP)
    page.get_by_text("Make a.").first.click()
    go_to(page, "Changes")
    expect(page.get_by_text("Use /merge there")).to_be_visible()


def test_attempts_stand_side_by_side_and_one_is_picked(serve, redea, visit):
    model = plans.serve(redea, {"m1": [sh("echo short > a")], "m2": [sh("seq 3 > a")]})
    models = [f"--attempt-model=openai-chat/{name}" for name in model.plans]
    server = serve([], *model.flags, "--isolate", "--attempts=2", *models, "--verify=test -s a")
    server.begin()
    server.await_status("done")
    page = visit(f"{server.url}/#token={server.driver}&session=s", DESKTOP)
    press(page, "Attempts")
    first, second = (page.get_by_role("region", name=f"s.attempt-{n}") for n in (1, 2))
    expect(first).to_contain_text("merged")
    expect(second).to_contain_text("+3")
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    look(page, "attempts")
    press(page, "Use this one")
    page.get_by_role("dialog").get_by_role("button", name="Merge", exact=True).click()
    expect(page.get_by_text("Merged into")).to_be_visible()
    assert not (redea.workspace / "a").exists()
    assert server.ask("/v1/sessions/s/merge", {"preview": False}).status == 200
    assert redea.read("a") == "1\n2\n3\n"
