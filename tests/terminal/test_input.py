import time

import pytest
from PIL import Image

from tests.support.cli import bash, call, say
from tests.support.repositories import git, git_state, new_repository
from tests.support.terminal import CHOOSING, DOWN, ENTER, ESC, IDLE, SHIFT_TAB, TAB, UP

pytestmark = pytest.mark.slow

WAIT = "touch began; until [ -e go ]; do sleep 0.05; done"


def said(redea):
    return [event["text"] for event in redea.events("user_message")]


def test_pastes_new_lines_history_and_the_editor(redea, launch):
    editor = redea.write("../editor", '#!/bin/sh\necho " edited" >> "$1"\n')
    editor.chmod(0o755)
    redea.env |= {"EDITOR": str(editor), "MY_TOKEN": "hunter2-abcdef"}
    terminal = launch([say(f"Answer {n}.") for n in range(4)])
    terminal.press("\x1b[200~one\r/two\r\n!three\r\x1b[201~")
    terminal.expect("one", "/two", "!three")
    terminal.press("four\x1b\rfive\nsix\rseven")
    terminal.expect("seven")
    assert not redea.model.requests
    time.sleep(0.06)
    terminal.press(ENTER)
    terminal.expect("Answer 0.", IDLE)
    long = "\n".join(f"row {n}" for n in range(500))
    terminal.press(f"hunter2-abcdef \x1b[200~{long}\x1b[201~")
    terminal.expect("[Paste 1: 500 lines]")
    terminal.press(ENTER)
    terminal.expect("Answer 1.", IDLE)
    assert said(redea)[0] == "one\n/two\n!three\nfour\nfive\nsix\nseven"
    assert said(redea)[1].endswith(long) and b"hunter2" not in redea.stored()

    terminal = launch(None, "-r", "s")
    terminal.press("\x12seve")
    terminal.expect("search history: seve")
    assert IDLE not in terminal.visible
    terminal.press(ENTER)
    terminal.until(lambda: "search history" not in terminal.visible)
    terminal.press("\x07")
    terminal.expect("seven edited")
    terminal.press(ENTER)
    terminal.expect("Answer 2.", IDLE)
    assert said(redea)[2] == said(redea)[0] + " edited"
    terminal.press(UP)
    terminal.until(lambda: terminal.text.count("seven edited") == 2)


def test_files_complete_images_attach_and_commands_run(redea, launch):
    redea.write("src/parser.py", "")
    redea.write("broken.png", "no picture")
    Image.new("RGB", (8, 8)).save(redea.workspace / "my shot.png")
    terminal = launch([say("Seen.")])
    terminal.send("!echo $((6 * 7))")
    terminal.expect("! echo", "└ 42", IDLE)
    terminal.send("!cd src")
    terminal.expect("The working directory is now", IDLE)
    terminal.send("!ls")
    terminal.expect("└ parser.py", IDLE)
    terminal.send("!echo $((7 * 7)); sleep 99")
    terminal.expect("└ 49", "esc to interrupt")
    terminal.press(ESC)
    terminal.expect("sleep 99", "└ Interrupted.", IDLE)
    terminal.press("See @broken.png ")
    terminal.expect("@broken.png")
    terminal.press(ENTER)
    terminal.expect("Cannot attach broken.png", "❯ See @broken.png")
    terminal.press("\x03Compare @pars")
    terminal.expect("src/parser.py")
    terminal.press(f"{TAB}with @shot")
    terminal.expect("my shot.png")
    terminal.press(ENTER)
    terminal.expect('@"my shot.png"')
    terminal.press(ENTER)
    terminal.expect("[1 image]", "Seen.")
    assert said(redea) == ['Compare @src/parser.py with @"my shot.png"']
    assert "image/png" in redea.sent() and "42" in redea.sent()


def test_steering_queueing_and_interrupting(redea, launch):
    script = [bash(WAIT), say("First done."), bash("sleep 99"), bash("sleep 98"), say("Changed.")]
    terminal = launch(script, "Go.", ready="Bash")
    terminal.send("Afterwards.", TAB)
    terminal.send("Now.")
    terminal.expect("queued: Afterwards.", "next: Now.")
    redea.write("go", "")
    terminal.expect("❯ Now.", "First done.", "❯ Afterwards.", "sleep 99")
    terminal.press(ESC)
    terminal.expect("Interrupted", IDLE)
    terminal.send("On.")
    terminal.expect("sleep 98")
    terminal.send("Instead.")
    terminal.expect("next: Instead.")
    terminal.press(ESC)
    terminal.expect("Interrupted", "Interrupted", "❯ Instead.", "Changed.", IDLE)
    assert "↳" not in terminal.text
    redea.assert_healthy()


def test_approvals(redea, launch):
    redea.write("a.txt", "one\n")
    script = [
        {**call("edit", path="a.txt", old="one", new="uno"), "chunk_delay": 0.02},
        bash("touch b\ntouch c"),
        bash("touch d"),
        bash("touch e"),
        call("ask", question="Which colour?", choices=["Red", "Blue"]),
        call("ask", question="Your name?"),
        say("Done."),
    ]
    terminal = launch(script, "--mode", "ask")
    terminal.send("Go.")
    typed = 0
    while typed < 8:  # the request appears in the midst of typing
        terminal.press("y1")
        terminal.read(0.1)
        time.sleep(0.05)
        typed += "Make this change?" in terminal.visible
    terminal.expect("1 - one", "1 + uno", "always allow in this project: edit(", "↓ to answer")
    assert not redea.events("approval_decided") and b"\a" in terminal.raw
    terminal.press(DOWN)
    terminal.expect(CHOOSING)
    terminal.answer("y")
    terminal.expect("approved", "│ touch b", "│ touch c", "Run this command?", "❯ y1y1")
    terminal.press("\x03")
    terminal.expect("Run this command?", CHOOSING)
    for key in "you, why":  # a message that is typed at the menu does not answer it with a `y`
        terminal.press(key)
        terminal.read(0.05)
    terminal.expect("Run this command?", "❯ you, why")
    terminal.press("\x03")
    terminal.expect("Run this command?", CHOOSING)
    terminal.answer("5")
    terminal.expect("What should it do instead?")
    terminal.send("Make d.")
    terminal.expect("denied: Make d.", "touch d", CHOOSING)
    redea("approve", "s")
    terminal.expect("touch e", CHOOSING)
    terminal.answer("3")
    terminal.expect("for good", "Which colour?", "2. Blue", CHOOSING)
    terminal.press(DOWN)
    terminal.expect("❯ 2. Blue")
    terminal.press(ENTER)
    terminal.expect("Your name?", CHOOSING)
    terminal.answer("1")
    terminal.expect("Your answer")
    terminal.send("Ada")
    terminal.expect("Done.", IDLE)
    assert redea.statuses() == ["ok", "denied", "ok", "ok", "ok", "ok"]
    assert all(text in redea.sent() for text in ("Make d.", "answered: Blue", "answered: Ada"))
    terminal.send("/permissions")
    terminal.expect("Allowed for good", "touch")


def test_a_message_that_is_typed_with_pauses_never_answers_a_request(redea, launch):
    terminal = launch([bash("touch a"), say("Done.")], "--mode", "ask", "Go.", ready=CHOOSING)
    for part, shown in (("y", "enter to confirm"), ("ou should not", "❯ you should not")):
        terminal.press(part)
        terminal.expect(shown)
        time.sleep(2)
    terminal.press(ENTER)
    terminal.expect(CHOOSING)
    assert not redea.events("approval_decided")
    terminal.answer("n")
    terminal.expect("Done.")
    assert redea.statuses() == ["denied"] and "you should not" in redea.sent()


def test_modes_cycle_and_a_plan_can_be_made_twice(redea, launch):
    script = [say("Plan A."), bash("touch a"), say("Did A."), say("Plan B.")]
    terminal = launch(script)
    terminal.press(SHIFT_TAB * 2)
    terminal.expect("plan mode")
    terminal.send("Go.")
    terminal.expect("Plan A.", "Go ahead?", CHOOSING)
    terminal.press(ENTER)
    terminal.expect("Did A.", IDLE, "auto mode")
    terminal.send("/plan More.")
    terminal.expect("Plan B.", "Go ahead?", CHOOSING)
    terminal.press(ESC)
    terminal.expect("Interrupted", IDLE, "plan mode")
    terminal.send("/mode ask")
    terminal.until(lambda: redea.events("epoch")[-1]["mode"] == "ask")
    terminal.send("Just talk.")
    terminal.expect("The script has ended.", IDLE, "ask mode")
    assert [e["mode"] for e in redea.events("epoch")][:3] == ["read-only", "auto", "read-only"]
    assert terminal.text.count("Plan A.") == 1


def test_rewind_fork_new_and_resume(redea, launch):
    script = [bash("echo 1 > a"), say("Made a."), bash("echo 2 > b"), say("Made b.")]
    terminal = launch(script, "Make a.", ready="Made a.")
    terminal.expect(IDLE)
    terminal.send("Make b.")
    terminal.expect("Made b.", IDLE)
    terminal.press(ESC)
    terminal.expect("esc again to rewind")
    terminal.press(ESC)
    terminal.expect("before which message?", "❯ Make b.", "Make a.", CHOOSING)
    terminal.press(ENTER)
    terminal.expect("would go back", "remove  b", "Rewind?", CHOOSING)
    assert (redea.workspace / "b").exists()
    terminal.press(ENTER)
    terminal.expect("To undo this", "❯ Make b.")
    assert [path.name for path in redea.workspace.iterdir()] == ["a"]
    terminal.press("\x03")
    for line, *shown in (
        ("/tree", "(current)"),
        ("/fork", "now the fork"),
        ("/new", "redea 0", IDLE),
        ("/resume s", "❯ Make a.", "Made a.", IDLE),
        ("/undo", "remove  a", CHOOSING),
    ):
        terminal.send(line)
        terminal.expect(f"❯ {line}", *shown)
    terminal.press(ESC)
    terminal.expect("Nothing was changed.")
    terminal.send("/resume")
    terminal.expect("Resume a session", "Make a.", "forked")


def test_the_other_commands(redea, launch):
    redea.write(".agents/commands/greet.md", "---\ndescription: Say hello\n---\nGreet $ARGUMENTS.")
    script = [bash("echo new > a"), bash("sleep 99", background=True), say("Hello.")]
    terminal = launch(script)
    terminal.press("/gre")
    terminal.expect("/greet", "Say hello")
    terminal.press(f"{TAB}Ada{ENTER}")
    terminal.expect("❯ Greet Ada.", "Hello.", IDLE, "1 job")
    for line, *shown in (
        ("/help", "/rewind", "/greet", "shift-tab"),
        ("/jobs", "is running", "sleep 99"),
        ("/cost", "Tokens", "hit rate"),
        ("/set context.window=50000", IDLE),
        ("/set context.windw=1", "Did you mean `context.window`?"),
        ("/context", "of 50,000 tokens", "system prompt"),
        ("/model anthropic/other", "now anthropic/other", IDLE),
        ("/mcp", "no MCP servers"),
        ("/export out.md", "Wrote"),
        ("/export a", "Cannot write"),
        ("/copy", "clipboard"),
        ("/cmpct x", "Did you mean /compact?"),
        ("/review", "Review the uncommitted", "has ended", IDLE),
        ("/diff", "a (new)", "1 + new"),
        ("/init", "AGENTS.md", "has ended", IDLE),
        ("/compact", "ompact", IDLE),
        ("/set verify.attempts=1", IDLE),
        ("/goal It rains.", "The goal is not met", IDLE),
    ):
        terminal.send(line)
        terminal.expect(f"❯ {line}", *shown)
    assert "Hello." in redea.read("out.md") and b"\x1b]52;c;SGVsbG8u\a" in terminal.raw
    terminal.send("/quit")
    assert terminal.ended() == 0
    assert "killed when the session was closed" in redea.events("job_ended")[0]["ending"]


def test_undo_offers_git(redea, launch):
    before = git_state(new_repository(redea.workspace))
    terminal = launch([bash("git checkout -qb new"), say("Switched.")], "Go.", ready="Switched.")
    terminal.expect(IDLE)
    terminal.send("/undo")
    terminal.expect("HEAD was moved from main to new", "the files and git", CHOOSING)
    terminal.press(DOWN)
    terminal.press(ENTER)
    terminal.expect("and choose git too")
    assert git_state(redea.workspace) == before


@pytest.mark.parametrize(
    ("downs", "commits", "theirs"), [(0, "2", "mine"), (3, "1", "mine"), (4, "2", "old")]
)
def test_undo_takes_git_or_doubtful_files_only_if_they_are_chosen(
    redea, launch, downs, commits, theirs
):
    new_repository(redea.workspace)
    redea.write("theirs", "old")
    command = f"echo two > a.txt; git commit -qam Two; {WAIT}; rm began"
    terminal = launch([bash(command), say("Committed.")], "Commit.", ready="Commit.")
    redea.await_file("began")
    redea.write("theirs", "mine")
    redea.write("go", "")
    terminal.expect("Committed.", IDLE)
    terminal.send("/undo")
    terminal.expect("unless you include them", "files and git", CHOOSING)
    terminal.press(DOWN * downs + ENTER)
    terminal.expect("To undo this")
    assert git(redea.workspace, "rev-list", "--count", "HEAD") == commits
    assert (redea.read("a.txt"), redea.read("theirs")) == ("one\n", theirs)
