"""A terminal beside other processes, which own its session, command it or move its files."""

import shutil
import time

import pytest

from tests.support.cli import bash, say, until
from tests.support.terminal import CHOOSING, IDLE

ASKING = ("--mode", "ask", "--set", "run.attended=true")


@pytest.mark.parametrize("dies", [False, True])
def test_an_approval_reaches_the_owner_or_takes_over_from_it(redea, launch, dies):
    owner = redea.start([bash("touch a"), say("Done.")], *ASKING)
    until(lambda: redea.model.requests and redea.events("approval_requested"))
    terminal = launch(None, "-r", "s", ready=CHOOSING)
    if dies:
        owner.kill()
        owner.wait()
    terminal.answer("y")
    terminal.expect("approved", "Done.", IDLE)
    assert redea.statuses() == ["ok"] and "Traceback" not in terminal.text


def test_a_watcher_is_told_when_the_owner_dies(redea, launch):
    owner = redea.start([bash("touch began; sleep 99"), say("Carried on.")])
    redea.await_file("began")
    terminal = launch(None, "-r", "s", ready="esc to interrupt")
    time.sleep(1)  # for a moment the terminal tries to own the session, and would simply take over
    owner.kill()
    terminal.expect("The run was cut off. To go on: /resume s", IDLE)
    terminal.send("/resume s")
    terminal.expect("Recovered", "Carried on.", IDLE)


def test_commands_from_outside_say_what_an_idle_terminal_made_of_them(redea, launch):
    terminal = launch([say("Done.")], "Go.", ready="Done.")
    terminal.expect("Done.", IDLE)
    assert "is not running, though" in redea("interrupt", "s").stderr
    assert "ompact" in redea("compact", "s").stderr
    assert "until you leave it" in redea("purge", "s", "--yes", status=1).stderr


@pytest.mark.parametrize("away", ["moved", "removed"])
def test_work_follows_a_workspace_that_was_replaced(redea, launch, away):
    script = [bash("echo 1 > first"), say("One."), bash("ls; echo 2 > second"), say("Two.")]
    terminal = launch(script, "Go.", ready="One.")
    terminal.expect("One.", IDLE)
    if away == "moved":
        redea.workspace.rename(redea.root / "old")
    else:
        shutil.rmtree(redea.workspace)
    redea.write("cloned", "")
    terminal.send("Again.")
    terminal.expect("replaced.", "Two.", IDLE)
    assert redea.texts()[-1] == "cloned" and redea.read("second") == "2\n"
    changed = [(e["by"], c["path"]) for e in redea.events("files_changed") for c in e["changes"]]
    assert changed[1:] == [("outside", "cloned"), ("outside", "first"), ("call", "second")]


def test_the_diff_names_every_file_and_shows_no_binary_data(redea, launch):
    redea.write("run me", "x\n")
    redea.write("old", "y\n")
    script = [bash(r"touch é; printf '\0\1' > bin; chmod +x run*; rm old"), say("Made.")]
    terminal = launch(script, "Go.", ready="Made.")
    terminal.send("/diff")
    terminal.expect("bin (new)", "Binary contents", "old (removed)", "run me", "755", "é (new)")
    assert "literal" not in terminal.text and terminal.text.count("old (removed)") == 1
