"""Isolation, merges and attempts, on a pseudo-terminal."""

from tests.support.cli import bash, say
from tests.support.plans import serve, sh
from tests.support.terminal import CHOOSING, DOWN, ENTER, IDLE


def test_a_second_session_is_offered_a_copy_and_merges_it(redea, launch):
    redea.start([bash("touch began; sleep 99"), say("Done.")])
    redea.await_file("began")
    redea.write(".gitignore", "out/\n")
    work = sh("echo 2 > b; mkdir out; touch out/{1..12}")
    terminal = launch(None, *serve(redea, {"Make b.": [work, "Made b."]}).flags)
    terminal.send("Make b.")
    terminal.expect("Isolate this session?", "Session s is at work", CHOOSING)
    terminal.press(ENTER)
    terminal.expect("its own copy", "Made b.", IDLE, "isolated")
    assert not (redea.workspace / "b").exists()
    terminal.send("/merge")
    terminal.expect(
        "would merge 13 files", "add    b", "add    out/ (12 files)", "Merge?", CHOOSING
    )
    terminal.press(ENTER)
    terminal.expect("Merged 13 files", "To undo this: /rewind", IDLE)
    assert redea.read("b") == "2\n"
    terminal.send("/undo")
    terminal.expect("in the real folder", "remove  b", "Rewind?", CHOOSING)
    terminal.press(ENTER)
    terminal.until(lambda: not (redea.workspace / "b").exists())


def test_attempts_are_compared_and_another_is_picked(redea, launch):
    model = serve(redea, {"m1": [sh("echo short > a")], "m2": [sh("seq 3 > a")]})
    models = 'attempts.models=["openai-chat/m1", "openai-chat/m2"]'
    (redea.home).mkdir()
    (redea.home / "config.toml").write_text(models)
    terminal = launch(None, *model.flags, columns=120)
    terminal.send("/attempts 2 Write a.")
    terminal.expect("need something that judges them")
    terminal.send("/set verify.command=test -s a")
    terminal.send("/attempts 2 Write a.")
    terminal.expect("Trying 2 times", "Merged", "attempt-1", IDLE)
    assert redea.read("a") == "short\n"
    terminal.send("/attempts")
    terminal.expect("passed, merged", "1 file +3 -0", "Look at which?", CHOOSING)
    terminal.press(DOWN + ENTER)
    terminal.expect("a (new)", "Use this one", CHOOSING)
    terminal.press(DOWN + ENTER)
    terminal.expect("change a", "Merge?", CHOOSING)
    terminal.press(ENTER)
    terminal.expect("picked", IDLE)
    assert redea.read("a") == "1\n2\n3\n"
