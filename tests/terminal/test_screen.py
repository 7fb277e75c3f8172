import re
import signal
import subprocess
import sys
import termios

import pytest

from tests.support.cli import bash, call, processes_with, say, until
from tests.support.terminal import CHOOSING, ENTER, IDLE

pytestmark = pytest.mark.slow

NUMBERS = "\n".join(f"line {n}." for n in range(1, 101))


def test_finished_output_is_printed_once_into_normal_scrollback(redea, launch):
    terminal = launch([{"text": NUMBERS, "chunk_delay": 0.01}, say("Second answer.")], rows=24)
    terminal.send("Count.")
    terminal.expect("line 100.", IDLE)
    printed = len(terminal.raw)
    terminal.send("Again.")
    terminal.expect("Second answer.", IDLE)
    assert re.findall(r"line (\d+)\.", terminal.text) == [str(n) for n in range(1, 101)]
    assert b"line " not in terminal.raw[printed:]
    assert "─" not in "".join(terminal.screen.scrollback)
    assert not re.search(rb"\x1b\[(\?1049h|[23]J)", terminal.raw)
    terminal.press("\x04")
    assert terminal.ended() == 0
    assert terminal.visible.endswith("redea -r s")
    assert termios.tcgetattr(terminal.slave) == terminal.modes_before
    redea.assert_healthy()


def test_calls_show_live_output_diffs_and_todos_and_can_be_unfolded(redea, launch):
    redea.write("a.txt", "one\ntwo\n")
    script = [
        call("todo", items=[{"text": "Count sheep", "status": "doing"}]),
        bash("seq 1001 1040; until [ -e go ]; do sleep 0.05; done"),
        call("todo", items=[{"text": "Count sheep", "status": "done"}]),
        {"thinking": "Secret musings.", **call("edit", path="a.txt", old="two", new="2")},
        say("Done."),
    ]
    terminal = launch(script, "Go.", "--set", "model.price={input=3,output=15}", ready="1040")
    terminal.expect("1040", "Count sheep", "esc to interrupt")
    redea.write("go", "")
    terminal.expect("35 more lines", "☑ Count sheep", "Thought", "2 - two", "2 + 2", "Done.", IDLE)
    assert re.search(r"auto mode .* scripted · \d+% context · \$0.\d+ · \d+% cached", terminal.text)
    assert "\x1b[31mtwo" in terminal.raw.decode() and "\x1b[32m2" in terminal.raw.decode()
    assert "1020" not in terminal.text and "musings" not in terminal.text
    terminal.press("\x0f\x0f\x0f")
    terminal.expect("Secret musings.", "1020")


def test_a_subagent_shows_its_calls_and_its_requests(redea, launch):
    child = [bash("sleep 1"), say("Nothing here.")]
    script = {"Go.": [call("task", prompt="CHILD looks."), say("Done.")], "CHILD": child}
    terminal = launch(script, "Go.", "--set", "policy.ask=sleep", ready="enter to choose")
    terminal.answer("y")
    terminal.expect("approved", "Task CHILD looks.", "└ bash sleep 1")
    terminal.expect("● Task CHILD looks.", "Nothing here.", "Done.", IDLE)


def test_a_narrow_window_without_colour_keeps_codes_as_text(redea, launch):
    redea.env["NO_COLOR"] = "1"
    text = "宽字符" * 12 + " [red]x[/red] \x1b]0;title\x07 &#27;[2J `code`"
    script = [bash(r"printf 'a\033Pb\a\n'"), say(text)]
    terminal = launch(script, "Go.", columns=32, rows=10, ready="code")
    terminal.expect("code", IDLE)
    shown = "".join(terminal.text.split())
    assert "宽字符" * 12 + r"[red]x[/red]\x1b]0;title\x07" in shown and r"a\x1bPb\x07" in shown
    assert not re.search(rb"\x1b[]P]|\x1b\[2J|\x1b\[(\d+;)*[349][0-7](;\d+)*m", terminal.raw)
    assert "─" not in "".join(terminal.screen.scrollback)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal_and_ends_the_command(redea, launch, how):
    marker = f"{redea.root}/sleeper"
    terminal = launch([bash(f"touch began; exec -a {marker} sleep 99")], "Go.", ready="Bash")
    redea.await_file("began")
    terminal.process.send_signal(how)
    assert terminal.ended() == 0
    assert termios.tcgetattr(terminal.slave) == terminal.modes_before
    assert terminal.raw.rfind(b"\x1b[?2004l") > terminal.raw.rfind(b"\x1b[?2004h")
    assert not terminal.screen.cursor.hidden
    assert redea.events()[-1]["outcome"] == "interrupted"
    until(lambda: not processes_with(marker))


def test_resuming_after_a_crash_shows_the_end_and_the_recovery(redea, launch):
    script = [{"text": "Starting.", **bash("touch began; sleep 99")}, say("Carried on.")]
    crashing = redea.start(script)
    redea.await_file("began")
    crashing.kill()
    crashing.wait()
    terminal = launch(None, "-c", ready="Carried on.")
    terminal.expect("Do the task.", "Starting.", "Recovered", "not run again", "Carried on.", IDLE)
    assert redea.statuses() == ["unknown"]


def test_a_request_outlives_the_window(redea, launch):
    terminal = launch([bash("touch a"), say("Done.")], "--mode", "ask", "Go.", ready="Run this")
    terminal.process.send_signal(signal.SIGHUP)
    terminal.ended()
    terminal = launch(None, "-r", "s", ready="enter to choose")
    terminal.answer("y")
    terminal.expect("touch a", "approved", "Done.")


def test_the_first_run_explains_the_model_and_asks_about_trust(redea, launch):
    redea.write(".redea/config.toml", 'sandbox = "none"\n')
    terminal = launch(None, ready="enter to choose")
    terminal.expect('sandbox = "none"', "Trust these project files?")
    terminal.press(ENTER)
    terminal.expect("because ANTHROPIC_API_KEY is set", "native sandbox", IDLE)
    terminal = launch(None, ready="enter to choose")
    terminal.answer("y")
    terminal.expect("no sandbox", IDLE, "ask mode")
    assert "because" not in terminal.text


def test_a_task_that_is_typed_at_a_first_question_waits_for_its_answer(redea, launch):
    redea.write(".redea/config.toml", 'sandbox = "none"\n')
    terminal = launch([say("Done.")], ready=CHOOSING)
    terminal.press("yes, fix it")
    terminal.expect("❯ yes, fix it")
    terminal.press(ENTER)
    terminal.expect("Trust these project files?", CHOOSING)
    assert not redea.model.requests
    terminal.answer("y")
    terminal.expect("no sandbox", "Done.")
    assert "yes, fix it" in redea.sent()


def test_mistakes_on_the_command_line(redea, launch):
    assert "needs a terminal" in redea("fix the bug", status=2).stderr
    for words, complaint in ((["-r", "x"], "no session x"), (["--model", "a/b"], "Unknown prov")):
        terminal = launch(None, *words, ready=complaint)
        assert terminal.ended() == 2
        assert termios.tcgetattr(terminal.slave) == terminal.modes_before


@pytest.mark.system
def test_resizing_in_tmux_leaves_nothing_behind(redea, tmp_path):
    def tmux(*words):
        command = ["tmux", "-u", "-S", tmp_path / "tmux", "-f", "/dev/null", *map(str, words)]
        return subprocess.check_output(command, env=redea.env, cwd=redea.workspace, text=True)

    def shown():
        return tmux("capture-pane", "-p", "-J", "-S", "-")

    program = [sys.executable, "-m", "redea", *redea.serve([say(NUMBERS)]), "Count."]
    tmux("new-session", "-d", "-x", 100, "-y", 24, *program)
    redea.stack.callback(tmux, "kill-server")
    until(lambda: "line 100." in (text := shown()) and IDLE in text)
    for columns in (45, 120, 70):
        tmux("resize-window", "-x", columns, "-y", 24)
        rules = ["─" * (columns - 1)] * 2
        until(lambda rules=rules: re.findall("─+", shown()) == rules)
    assert re.findall(r"line (\d+)\.", shown()) == [str(n) for n in range(1, 101)]
