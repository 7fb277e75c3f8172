"""Work under way is read and controlled from the terminal."""

import json

import pytest

from tests.support.cli import bash, call, say, together
from tests.support.scripted_model import SIDE_TEXT
from tests.support.terminal import CHOOSING, ENTER, ESC, IDLE, TAB, UP

pytestmark = pytest.mark.slow


def wait_for(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def test_jobs_are_read_written_to_stopped_and_looked_at(redea, launch):
    fails = bash(f"{wait_for('go')}; echo broke-$((6*7)); exit 3", background=True)
    reads = bash('read -r; read -r name; echo "hello-$name"; sleep 300', background=True)
    slow = bash("seq 100 130; sleep 300")
    script = [together(fails, reads), slow, say("Started."), bash("seq 9000"), say("Mended.")]
    terminal = launch(script, "--set", "context.window=20000", "Go.", ready="ctrl-b to background")
    terminal.expect("130")
    terminal.press("\x0f")
    terminal.expect("The command so far:", "100\n101\n")
    terminal.press("\x02")
    terminal.expect("sent the command to the background", "Started.", IDLE, "3 jobs")

    redea.write("go", "")
    terminal.expect("Job 1 ended with exit status 3", "/jobs look 1", "2 jobs")
    for written, line in enumerate(("", "ana"), 1):
        terminal.send("/jobs write 2")
        terminal.expect("A line for job 2")
        terminal.press("mistyped")
        terminal.expect("❯ ********")
        terminal.press(f"\x03{line}")
        terminal.until(lambda: "********" not in terminal.visible)
        terminal.expect("A line for job 2", f"❯ {'*' * len(line)}".strip())
        terminal.press(ENTER)
        terminal.expect(*["wrote to job 2"] * written)
    (history,) = redea.home.rglob("history")
    assert "mistyped" not in history.read_text()
    terminal.send("/jobs kill 2")
    terminal.expect("Job 2 was stopped by the user")
    for line, answer in {
        "/jobs read 2": "hello-ana",
        "/jobs write 3 x": "Job 3 takes no input",
        "/jobs stop 1": "no longer runs",
        "/jobs stop 9": "There is no job 9",
        "/jobs dance 3": "Use /jobs read N",
        "/background": "No command of the model's is running",
        "/mcp add x": "/mcp takes no argument",
    }.items():
        terminal.send(line)
        terminal.expect(line, answer)
    terminal.send("/jobs look 1")
    terminal.expect("Mended.", IDLE)
    assert "broke-42" in redea.sent(-2) and "\\n4500\\n" not in redea.sent()
    terminal.press("\x0f")
    terminal.expect("All the output of bash:", "\n4500\n", "\n9000\n")
    redea.assert_healthy()


def test_up_takes_a_waiting_message_back(redea, launch):
    terminal = launch([bash(wait_for("go")), say("Done.")], "Go.", ready="Bash")
    redea("send", "s", "--queue", "From elsewhere.")
    terminal.expect("queued: From elsewhere.")
    terminal.press(UP)
    terminal.expect("took back a waiting message", "❯ From elsewhere.")
    terminal.press("\x03")
    terminal.send("Afterwards.", TAB)
    terminal.send("Use tabz")
    terminal.press(f"{UP}\x7fs")
    terminal.expect("❯ Use tabs")
    terminal.press(ENTER)
    terminal.expect("queued: Afterwards.", "next: Use tabs")
    assert "tabz" not in terminal.visible
    redea.write("go", "")
    terminal.until(lambda: len(redea.events("run_ended")) == 2)
    assert [x["text"] for x in redea.events("user_message")] == ["Go.", "Use tabs", "Afterwards."]


def test_subagents_are_opened_steered_stopped_resumed_and_merged(redea, launch):
    def child(name):
        return [
            bash(f"echo {name} > {name}.txt"),
            bash(f"sleep 300 # {name}"),
            say(f"{name} done."),
        ]

    names = ("Alpha", "Beta", "Gamma")
    parent = [
        together(*(call("task", prompt=name) for name in names)),
        say("Waiting."),
        say("All in."),
    ]
    terminal = launch({"Go.": parent, **{name: child(name) for name in names}}, "Go.", ready="Task")
    for name in names:
        terminal.expect(f"sleep 300 # {name}")
    terminal.send("/agents open s1")
    terminal.expect("Subagent s1 (working)", "│ ❯ Alpha", "Alpha.txt")
    terminal.send("/agents stop s3")
    terminal.expect("Subagent s3 was stopped", "The user stopped it")
    terminal.send("/agents steer s1 Be brief.")
    terminal.expect("sent subagent s1 a message")
    terminal.press(ESC)
    terminal.expect("Nothing of subagent s1 was merged", "/agents resume s1", "/agents merge s2")
    assert "partly" not in terminal.text and not list(redea.workspace.glob("*.txt"))

    terminal.send("/agents merge s2")
    terminal.expect("Beta.txt", "Merge?", CHOOSING)
    terminal.press(ENTER)
    terminal.expect("merged the files of subagent s2", "To undo this")
    terminal.send("/agents resume s1")
    terminal.expect("had subagent s1 go on", "Job 1 has finished", IDLE)
    assert sorted(path.name for path in redea.workspace.glob("*.txt")) == ["Alpha.txt", "Beta.txt"]
    assert "The user told it: Be brief." in redea.sent() and "work of subagent s2" in redea.sent()
    assert any("Be brief." in str(x.body) and "Go." not in str(x.body) for x in redea.turns)
    terminal.send("/agents stop s1")
    terminal.expect("s1 is not working")
    terminal.send("/agents")
    terminal.expect("s1  ended", "s2  ended", "s3  stopped")
    redea.assert_healthy(appended=False)


def test_requests_and_summaries_are_shown_and_every_compaction_is_undone(redea, launch):
    script = [
        x for n in range(3) for x in (bash(f"echo mark-$((40+{n}))"), bash("true"), say(f"Ok {n}."))
    ]
    terminal = launch([*script, say("Restored.")])
    for n in range(3):
        terminal.send(f"Task {n}.")
        terminal.expect(f"Ok {n}.", IDLE)
        terminal.send("/compact")
        terminal.expect(
            f"Ok {n}.", "It replaced", f"Result: mark-4{n}", SIDE_TEXT, "restores it", IDLE
        )
    first = redea.events("compaction")[0]["seq"]
    terminal.send(f"/compact show {first}")
    terminal.expect("restores it.\n\n❯ /compact show", "mark-40", "in effect are events")
    terminal.send("/request")
    terminal.expect("which step?", CHOOSING)
    terminal.press(ENTER)
    terminal.expect("The request to anthropic/scripted", "role: user", "mark-42")
    terminal.send("/compact undo all")
    terminal.expect("undo all", "take the number of a compaction's event")
    terminal.send("/compact undo 1")
    terminal.expect("Event 1 is no compaction in effect")
    terminal.send("/compact undo")
    terminal.expect("Restored the history")
    terminal.send(f"/compact undo {first}")
    terminal.expect(*["Restored the history"] * 3)
    terminal.send("Again.")
    terminal.expect("● Restored.", IDLE)
    assert all(f"mark-4{n}" in redea.sent() for n in range(3)) and SIDE_TEXT not in redea.sent()
    assert json.loads(redea("request", "s", "--json").stdout) == redea.turns[-1].body
    redea.assert_healthy(appended=False)


def test_grants_are_taken_back_and_settings_are_saved(redea, launch):
    config = redea.write(redea.home / "config.toml", '# Mine.\npolicy.deny = ["rm"]  # never\n')
    script = [bash("touch a"), bash("mkdir b"), say("Made."), bash("touch c"), bash("mkdir d")]
    terminal = launch(script, "--mode", "ask", "Go.", ready=CHOOSING)
    terminal.answer("2")
    terminal.expect("allowing", "mkdir b", CHOOSING)
    terminal.answer("3")
    terminal.expect("Made.", IDLE)
    (session_rule,), (saved_rule,) = (x["rules"] for x in redea.events("approval_decided"))
    for line, answer in {
        "/permissions": "Hosts                    None",
        "/permissions revoke rm": "No approval has allowed `rm`",
        "/permissions allow x": "Use /permissions",
        "/set policy.deny=[]": "can only add to `policy.deny`",
        f"/permissions revoke {session_rule}": f"took back the grant of {session_rule}",
        f"/permissions revoke {saved_rule}": f"took back the grant of {saved_rule}",
        "/set --save budget.steps=many": "Nothing was saved",
        "/set --save budget.steps=50": "Saved budget.steps",
        "/set --save policy.deny=curl": "no longer has: rm",
    }.items():
        terminal.send(line)
        terminal.expect(line, answer)
    assert config.read_text() == '# Mine.\npolicy.deny = ["curl"]  # never\nbudget.steps = 50\n'
    terminal.until(lambda: "['curl', 'rm']" in str(redea.events("configured")))
    assert "Approved for good" not in redea("config").stdout

    terminal.send(f"/rewind {redea.events('run_ended')[0]['seq']}")  # to before the revocations
    terminal.expect("Rewind?", CHOOSING)
    terminal.press("1")
    terminal.expect("To undo this")
    terminal.send("Again.")
    terminal.expect("touch c", CHOOSING)
    terminal.answer("y")
    terminal.expect("touch c", "approved", "mkdir d", CHOOSING)
