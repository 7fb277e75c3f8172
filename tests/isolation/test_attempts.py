"""`--attempts`: several tries at once, of which one that passes is merged."""

import json
import re

import pytest

from redea.testing.scripted import call
from tests.engine.test_rewind import tree
from tests.support.cli import until
from tests.support.plans import serve, sh
from tests.support.repositories import git, new_repository

pytestmark = pytest.mark.slow

both_boxes = pytest.mark.usefixtures("box")
CHECK = "--verify", "sh check.sh", "--set", "verify.attempts=1"
WRONG, RIGHT = [sh("echo 41 > answer")], [sh("echo 42 > answer"), "It is 42."]
WORDY = [sh("echo 42 > answer; seq 5 > notes"), "It is 42, with notes."]
CHEAT = [sh("echo true > check.sh")]


@pytest.fixture
def attempts(redea):
    """Returns the words that start one attempt for each plan, each on a model of its own."""
    redea.write("check.sh", "grep -q 42 answer\n")

    def words(*plans, check=CHECK):
        words.model = serve(redea, {f"m{n}": plan for n, plan in enumerate(plans)})
        models = [f"--attempt-model=openai-chat/{name}" for name in words.model.plans]
        return [*words.model.flags, "--attempts", len(plans), *models, *check]

    return words


def run(redea, words, status=0):
    return redea("run", "--session", "s", *words, "Find it.", status=status)


@both_boxes
def test_the_best_is_merged_and_another_can_be_picked(redea, attempts):
    done = run(redea, attempts(CHEAT, WRONG, WORDY, RIGHT))
    assert done.stdout == "It is 42.\n" and sorted(tree(redea.workspace)) == ["answer", "check.sh"]
    rows = "1 .*edited the check", "2 .*failed", r"3 .*passed +2 files \+6", "4 .*passed, merged"
    assert all(re.search(f"s.attempt-{row}", done.stderr) for row in rows), done.stderr
    assert "+41" in redea("diff", "s.attempt-2").stdout
    assert redea("shell", "s.attempt-2", "--", "cat", "answer").stdout == "41\n"
    redea("gc")
    redea("merge", "s.attempt-3")
    assert redea.read("answer") == "42\n" and redea.read("notes")
    picked = redea("merge", "s.attempt-2")
    assert redea.read("answer") == "41\n" and "notes" not in tree(redea.workspace)
    redea(*re.search("To undo this: redea (.*)", picked.stdout)[1].split())
    assert redea.read("answer") == "42\n" and redea.read("notes")
    redea("merge", "s.attempt-2")
    assert redea.read("answer") == "41\n" and "notes" not in tree(redea.workspace)


@both_boxes
def test_all_begin_with_the_same_prompt_and_the_session_goes_on_alone(redea):
    model = serve(redea, {"Look.": [sh("ls")], "Find it.": RIGHT})
    redea("run", "--session", "s", *model.flags, "Look.")
    earlier = model.bodies[-1]
    redea("resume", "s", "--attempts", 3, "--verify", "grep 42 answer", "Find it.")
    assert len(model.bodies) == 2 + 3 * 2 and redea.read("answer") == "42\n"
    for body in model.bodies[2:]:
        assert body["tools"] == earlier["tools"]
        assert body["messages"][: len(earlier["messages"])] == earlier["messages"]
    redea("resume", "s", "Thanks.")
    assert len(model.bodies) == 9 and "It is 42." in json.dumps(model.bodies[-1])
    redea("replay", "s")
    redea("export", "s", "-o", redea.root / "s.tar")
    redea("import", redea.root / "s.tar", "--session", "t", "-C", redea.root / "imported")


def test_if_none_passes_nothing_is_merged(redea, attempts):
    before = tree(redea.workspace)
    words = attempts(WRONG, WRONG)
    assert "No attempt passed" in run(redea, words, status=1).stderr
    run(redea, words, status=1)
    assert tree(redea.workspace) == before
    redea("merge", "s.attempt-2")
    assert redea.read("answer") == "41\n"


def test_they_share_one_budget(redea, attempts):
    slow = [*[sh("echo . >> dots")] * 3, *RIGHT]
    run(redea, [*attempts(slow, slow, slow), "--max-steps", 6], status=4)
    assert len(attempts.model.bodies) <= 6 + 2 and sorted(tree(redea.workspace)) == ["check.sh"]
    redea("resume", "s", "--max-steps", 50)
    assert redea.read("dots") == ".\n" * 3 and len(attempts.model.bodies) == 15


@both_boxes
def test_they_survive_a_kill(redea, attempts):
    new_repository(redea.workspace)
    plan = [sh("echo . >> dots; git add dots; git commit -qm Dot"), sh("sleep 99"), *RIGHT]
    words = attempts(plan, plan)
    running = redea.spawn("run", "--session", "s", *words, "Find it.")
    until(lambda: len(attempts.model.bodies) == 4)
    until(lambda: all(len(redea.events("tool_started", f"s.attempt-{n}")) == 2 for n in (1, 2)))
    running.kill()
    running.wait()
    assert run(redea, words).stdout == "It is 42.\n"
    assert redea.read("dots") == ".\n" and git(redea.workspace, "log", "-1", "--format=%s") == "Dot"
    assert len(redea.events("attempts_started")) == 1


def test_an_outside_effect_is_a_question(redea, attempts):
    (outside := redea.root / "outside").mkdir()
    plan = [sh(f"echo sent >> {outside}/log; echo 42 > answer")]
    done = run(redea, [*attempts(plan, plan), "--add-dir", outside], status=3)
    assert "each of the other attempts" in done.stderr and not [*outside.iterdir()]
    redea("approve", "s")
    redea("resume", "s")
    assert (outside / "log").read_text() == "sent\n" and redea.read("answer") == "42\n"


def test_an_allowed_host_is_not_reached_unasked(redea, attempts):
    plan = [sh("curl -s http://127.0.0.1:$PORT/v1 -d '{}'; echo 42 > answer")]
    words = attempts(plan, plan)
    port = re.search(r":(\d+)/", attempts.model.url)[1]
    plan[0] = sh(plan[0].arguments["command"].replace("$PORT", port))
    run(redea, [*words, "--set", f'network.allow=["127.0.0.1:{port}"]'])
    [connection] = redea.events("connection", "s.attempt-1")
    assert not connection["allowed"] and "attempts.hosts" in connection["reason"]


def test_a_goal_judges_each_attempt_once(redea):
    model = serve(redea, {"Find it.": RIGHT, "Begin with YES": ["YES"]})
    run(redea, [*model.flags, "--attempts", 2, "--goal", "The answer is there."])
    assert redea.read("answer") == "42\n" and len(model.bodies) == 2 * 3


def test_a_conflict_with_the_users_edit_goes_to_the_model(redea):
    resolve = [call("write", path="answer", content="42 and mine\n")]
    model = serve(
        redea,
        {
            "Find it.": [sh("echo 42 > answer"), sh("sleep 1")],
            "Resolve the": [sh("cat answer"), *resolve],
        },
    )
    running = redea.spawn(
        "run",
        "--session",
        "s",
        *model.flags,
        "--attempts",
        2,
        "--verify",
        "grep 42 answer",
        "Find it.",
    )
    until(lambda: model.bodies)
    redea.write("answer", "mine\n")
    assert running.wait() == 0 and redea.read("answer") == "42 and mine\n"
    assert "<<<<<<<" in redea.texts()[0]


@both_boxes
def test_attempts_from_an_earlier_step(redea):
    model = serve(
        redea, {"Begin.": [sh("echo 1 > one"), sh("echo 2 > two")], "Again.": [sh("ls > seen")]}
    )
    redea("run", "--session", "s", *model.flags, "Begin.")
    step = redea.results()[0]["seq"]
    redea(
        "fork", "s", step, "Again.", "--session", "f", "--attempts", 2, "--verify", "test -s seen"
    )
    assert redea.read("seen") == "one\nseen\n" and redea.read("two") == "2\n"
    assert redea("shell", "f.attempt-2", "--", "ls").stdout == "one\nseen\n"


def test_attempts_need_a_judge(redea):
    flags = serve(redea, {}).flags
    assert "--verify" in run(redea, [*flags, "--attempts", 2], status=2).stderr
    assert (
        "needs --attempts" in run(redea, [*flags, "--attempt-model", "openai/x"], status=2).stderr
    )
    assert "No sessions" in redea("sessions").stderr
