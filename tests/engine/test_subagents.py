import json
import signal

import pytest

from tests.engine.test_rewind import tree
from tests.support.cli import bash, call, say, together, until
from tests.support.repositories import commit, new_repository

MAIN = "Do the task."


def task(prompt, **more):
    return call("task", prompt=prompt, **more)


def child_results(redea, index=0):
    names = dict.fromkeys(event["child"] for event in redea.events("child_spent"))
    return redea.events("tool_result", list(names)[index])


def test_children_work_at_once_on_the_present_files_and_are_merged(redea):
    redea.write(".gitignore", "build/\n")
    redea.write("build/made", "built")
    redea.write("f", "1\n2\n3\n4\n5\n6\n7\n8\n")
    scripts = {
        MAIN: [bash("echo draft > new"), together(task("Alpha"), task("Beta")), say("Done.")],
        "Alpha": [bash("pwd; cat new build/made; sed -i s/1/one/ f"), say("Alpha did it.")],
        "Beta": [bash("sed -i s/8/eight/ f; rm new"), say("Beta did it.")],
    }
    redea.run(scripts)
    assert child_results(redea)[0]["text"] == f"{redea.workspace}\ndraft\nbuilt"
    assert (
        redea.read("f") == "one\n2\n3\n4\n5\n6\n7\neight\n"
        and not (redea.workspace / "new").exists()
    )
    assert "Alpha did it." in redea.sent() and "changed f (" in redea.sent()
    assert [row["id"] for row in json.loads(redea("sessions", "--json").stdout)] == ["s"]
    redea("rewind", "s", redea.results()[0]["seq"], "--yes")
    assert redea.read("f").startswith("1\n") and redea.read("new") == "draft\n"


def test_the_parents_later_change_neither_disturbs_the_child_nor_is_overwritten(redea):
    redea.write("f", "base\n")
    scripts = {
        MAIN: [
            task("Child", background=True),
            bash("echo parent > f"),
            say("Waiting."),
            say("Done."),
        ],
        "Child": [bash("sleep 1; cat f; echo child > f; touch extra"), say("Changed.")],
    }
    assert redea.run(scripts).stdout == "Done.\n"
    assert child_results(redea)[0]["text"] == "base"
    assert redea.read("f").startswith("<<<<<<< yours\nparent\n=======\nchild\n>>>>>>> ")
    assert (redea.workspace / "extra").exists()
    assert "conflict" in redea.sent() and "changed f" in redea.sent()


def test_explore_is_read_only_and_no_agent_gains_authority(redea):
    wide = 'agents.wide={mode = "auto", policy.allow = ["touch"], sandbox.backend = "none"}'
    scripts = {
        MAIN: [
            task("Look", agent="explore"),
            task("x", agent="missing"),
            task("Wide", agent="wide"),
        ],
        "Look": [bash("cat /dev/null > a"), say("Looked.")],
        "Wide": [bash("touch b")],
    }
    redea.run(scripts, "--mode", "ask", "--set", wide, "--set", "policy.allow=cat", status=3)
    assert redea.statuses() == ["ok", "error"] and not list(redea.workspace.iterdir())


def test_an_agent_from_a_markdown_file_has_its_own_role_and_tools(redea):
    redea.write(
        ".claude/agents/critic.md",
        "---\nname: critic\ndescription: Finds faults\n"
        "tools: Read, WebFetch, Bash\ndisallowedTools: Bash\n---\nBe harsh.",
    )
    redea.run({MAIN: [task("Review", agent="critic"), say("Done.")], "Review": [say("Bad.")]})
    (child,) = [turn.body for turn in redea.turns if turn.script == "Review"]
    assert [tool["name"] for tool in child["tools"]] == ["read", "web"]
    assert child["system"][0]["text"].startswith("Be harsh.") and "Finds faults" in redea.sent(0)


def test_an_approval_surfaces_from_any_depth_and_finished_steps_are_reused(redea):
    scripts = {
        MAIN: [task("Child"), say("Done.")],
        "Child": [task("Inner"), say("Child done.")],
        "Inner": [
            bash("echo x >> ledger"),
            bash("touch risky"),
            task("Deeper"),
            say("Inner done."),
        ],
    }
    assert "touch risky" in redea.run(scripts, "--set", "policy.ask=touch", status=3).stderr
    redea("resume", "s", status=3)
    redea("approve", "s")
    assert redea("resume", "s").stdout == "Done.\n"
    assert redea.read("ledger") == "x\n" and redea.read("risky") == ""
    assert "no tool `task`" in redea.sent(-3) and len(redea.events("approval_requested")) == 1


def test_a_background_childs_approval_surfaces_too(redea):
    scripts = {
        MAIN: [task("Child", background=True), say("Waiting."), say("Done.")],
        "Child": [bash("touch risky"), say("Child done.")],
    }
    redea.run(scripts, "--set", "policy.ask=touch", status=3)
    redea("approve", "s")
    redea("resume", "s")
    assert redea.read("risky") == "" and "Child done." in redea.sent()


def start_stuck(redea):
    stuck = bash("echo x >> ledger; echo begun; sleep 300")
    process = redea.start(
        {MAIN: [task("Child"), say("Done.")], "Child": [stuck, say("Child done.")]}
    )
    spool = redea.home / "spool"
    until(lambda: any(path.read_bytes() for path in spool.glob("*")))
    return process


def test_a_child_recovers_from_a_crash_with_its_files(redea):
    process = start_stuck(redea)
    process.kill()
    process.wait()
    assert not (redea.workspace / "ledger").exists()
    redea("resume", "s")
    assert redea.read("ledger") == "x\n" and child_results(redea)[0]["status"] == "unknown"


def test_interrupting_the_parent_stops_the_child(redea):
    process = start_stuck(redea)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert redea.statuses() == [child_results(redea)[0]["status"]] == ["cancelled"]


def test_the_budget_is_shared_and_the_child_goes_on_when_it_is_raised(redea):
    scripts = {
        MAIN: [task("Child"), say("Done.")],
        "Child": [bash("echo {i} >> n") | {"repeat": 6}, say("ok")],
    }
    redea.run(scripts, "--max-steps", "4", status=4)
    assert len(redea.turns) == 4
    redea("resume", "s", "--max-steps", "20")
    assert redea.read("n").split() == list("012345")


def test_the_number_of_children_is_limited(redea):
    scripts = {
        MAIN: [task("Child {i}", agent="explore") | {"repeat": 2}, say("Done.")],
        "Child": [say("ok")],
    }
    redea.run(scripts, "--set", "task.total=1")
    assert redea.statuses() == ["ok", "error"]


def test_the_parent_is_told_what_was_not_merged(redea):
    redea.write(".gitignore", "dist/\n")
    scripts = {
        MAIN: [task("Child"), say("Done.")],
        "Child": [bash("mkdir dist; touch a dist/CACHEDIR.TAG"), say("ok")],
    }
    redea.run(scripts)
    assert "no merge can bring them: changes to dist" in redea.results()[0]["text"]


def test_a_trusted_projects_hooks_hold_for_a_child_at_a_path_of_its_own(redea):
    hook = "import redea\n@redea.before_call\ndef no(name): return 'No' * (name == 'write') or None"
    redea.write(".redea/extensions/guard.py", hook)
    redea("trust")
    child = [call("write", path="a", content=""), say("ok")]
    redea.run(
        {MAIN: [task("Child"), say("Done.")], "Child": child}, "--sandbox", "none", "--mode", "auto"
    )
    assert child_results(redea)[0]["status"] == "denied"


@pytest.mark.parametrize("together", [False, True])
def test_a_child_that_parks_the_users_work_on_a_branch_does_not_take_it(redea, together):
    new_repository(redea.workspace)
    mine = {"a.txt": "mine\n", "new": "mine\n"}
    for name, text in mine.items():
        redea.write(name, text)
    commands = [
        "git checkout -qb wip; git add -A; git commit -qm wip",
        "git checkout -q main; echo its > made",
    ]
    child = [*map(bash, ["; ".join(commands)] if together else commands), say("Done.")]
    redea.run({"Do the task.": [call("task", prompt="Child"), say("Done.")], "Child": child})
    assert {name: redea.read(name) for name in tree(redea.workspace)} == mine | {"made": "its\n"}


@pytest.mark.parametrize("together", [False, True])
def test_a_childs_stash_does_not_take_the_users_work(redea, together):
    new_repository(redea.workspace)
    for name in ("edited", "clean", "deleted", "doomed"):
        commit(redea.workspace, name, "1\n2\n3\n4\n")
    mine = {"a.txt": "mine\n", "edited": "mine\n2\n3\n4\n", "new/file": "mine\n"}
    for name, text in mine.items():
        redea.write(name, text)
    (redea.workspace / "deleted").unlink()
    commands = ["git stash -u", "sed -i s/4/its/ edited clean; rm doomed; echo its > made"]
    child = [*map(bash, ["; ".join(commands)] if together else commands), say("Done.")]
    redea.run({"Do the task.": [call("task", prompt="Child"), say("Done.")], "Child": child})
    merged = {"edited": "mine\n2\n3\nits\n", "clean": "1\n2\n3\nits\n", "made": "its\n"}
    found = {name: data.decode() for name, (data, _) in tree(redea.workspace).items() if data}
    assert found == mine | merged


def test_the_parent_gets_a_list_of_files_with_their_sizes(redea):
    redea.write("old", "x")
    work = bash("head -c 200000 /dev/urandom > logo.png; rm old")
    redea.run({MAIN: [task("Draw"), say("Done.")], "Draw": [work, say("Drawn.")]})
    report = redea.texts()[0]
    assert "added logo.png (200,000 bytes)\nremoved old" in report and len(report) < 200


def test_a_subagent_takes_a_further_message_and_is_rewound_with_its_parent(redea):
    more = task("Now the second.", id="s1")
    scripts = {
        MAIN: [task("Child"), bash("echo ours >> f"), more, task("x", id="s9"), say("Done.")],
        "Child": [
            bash("echo one > f"),
            say("First."),
            bash("cat f; echo two >> f"),
            say("Second."),
        ],
    }
    redea.run(scripts)
    first, _, second, unknown = redea.texts()
    assert "[Its id is s1.]" in first and second.startswith("Second.") and "s1" in unknown
    assert child_results(redea, 1)[-1]["text"] == "one\nours"
    assert redea.read("f") == "one\nours\ntwo\n"
    assert [row["id"] for row in json.loads(redea("sessions", "--json").stdout)] == ["s"]
    redea("rewind", "s", redea.results()[1]["seq"], "--yes")
    assert redea.read("f") == "one\nours\n"
    redea("resume", "s")
    assert redea.read("f") == "one\nours\ntwo\n"
    last = redea.events("child_spent")[-1]["child"]
    assert [x["text"] for x in redea.events("user_message", last)] == ["Child", "Now the second."]


def test_a_background_subagent_takes_a_message_once_it_has_answered(redea):
    scripts = {
        MAIN: [
            task("Child", background=True, agent="explore"),
            task("Too early.", id=1),
            bash("touch go"),
            say("Waiting."),
            task("More.", id=1),
            say("Done."),
        ],
        "Child": [bash("until [ -e go ]; do sleep 0.02; done; sleep 0.5"), say("A."), say("B.")],
    }
    redea.run(scripts)
    assert "s1 is still working" in redea.texts()[1] and redea.texts()[3].startswith("B.")
