"""Work that the release left unfinished goes on, and nothing is done twice."""

import json
import subprocess
import sys

import pytest

from tests.support.cli import bash, say
from tests.support.fleet import Fleet
from tests.support.released import SCRIPTS, TOKEN
from tests.support.server import Server


class AnasServer(Server):
    def token(self, role, name):
        return TOKEN


def test_a_waiting_request_can_be_approved(store, redea):
    store.enter("asking")
    redea("approve", "asking")
    assert store.resume("asking") == "Approved."
    assert redea.read("notes.txt") == "once\n"
    assert "Count 2" in redea.sent(), "the extension kept its state"


def test_a_waiting_subagent_goes_on_with_its_files(store, redea):
    store.enter("delegating")
    redea("approve", "delegating")
    assert store.resume("delegating") == "Delegated."
    assert redea.read("link") == "early\n"


def test_a_command_that_a_crash_cut_off_is_not_run_again(store, redea):
    assert store.resume_elsewhere("crashed") == "Recovered."
    assert redea.read("ran") == "once\n"
    (result,) = redea.events("tool_result", "crashed")
    assert result["status"] == "unknown" and "so far" in result["text"]


def test_a_message_in_the_inbox_is_answered(store, redea):
    assert store.resume_elsewhere("inbox") == "Second."
    assert redea.sent().count("Here is the message.") == 1


def test_the_model_still_sees_a_persons_own_command(store, redea):
    store.enter("served")
    redea("resume", "shell", *redea.serve([bash("pwd"), say("Here.")]), "Where are you?")
    assert "tee typed" in redea.sent(0)
    (result,) = redea.events("tool_result", "shell")
    assert result["text"].strip() == str(redea.workspace / "docs")


def test_a_workflow_gets_the_same_answer_from_its_finished_agent(store, redea):
    store.enter("workflow")
    redea("approve", "workflow")
    program = [sys.executable, "../release.py", *redea.serve(SCRIPTS)[1::2]]
    said = subprocess.check_output(program, cwd=redea.workspace, env=redea.env, text=True)
    assert said == "done A draft.\n" and redea.model.requests == []
    assert redea.read("notes.txt") == "A draft.\nPublished 1.0.\n"
    assert redea.read("draft.txt") == "draft\n"


def test_a_rewind_restores_files_and_says_that_a_commit_stays(store, redea):
    store.enter("committed")
    start = next(e["seq"] for e in store.printed["committed"]["log"] if e["kind"] == "user_message")
    (stays,) = json.loads(redea("rewind", "committed", start, "--json").stdout)["irreversible"]
    assert "git commit" in stays and "git's own data" in stays
    redea("rewind", "committed", start, "--yes")
    assert redea.read("notes.txt") == "one\n" and not (redea.workspace / "new.txt").exists()


def test_a_rewind_can_be_rewound(store, redea):
    store.enter("story")
    rewound = next(e["seq"] for e in store.printed["story"]["log"] if e["kind"] == "rewound")
    redea("rewind", "story", rewound - 1, "--yes")
    assert not (redea.workspace / "notes.txt").exists() and redea.read("child.txt") == "child\n"


def test_trust_and_saved_rules_hold(store, redea):
    store.enter("trusted")
    script = [bash("mkdir by-project"), bash("touch saved.txt"), bash("rm saved.txt")]
    (redea.workspace / "saved.txt").unlink()
    redea.run(script, status=3)
    assert (redea.workspace / "by-project").is_dir() and redea.read("saved.txt") == ""
    (request,) = redea.events("approval_requested")
    assert "rm saved.txt" in request["summary"]


def test_the_token_signs_in_and_the_next_server_goes_on_with_the_run(store, redea):
    store.enter("served")
    server = AnasServer(redea, SCRIPTS)
    server.await_status("done", "served")
    assert redea.read("ran") == "once\n"
    assert redea.events("run_ended", "served")[-1]["text"] == "Outlasted."
    server.begin("Take a message.")
    server.await_status("done")
    assert redea.events("user_message")[0]["actor"] == "ana"
    assert server.ask("/v1/sessions", token=f"{TOKEN}x").status == 401


@pytest.mark.system
@pytest.mark.parametrize("store", ["postgres-1"], indirect=True)
def test_a_worker_runs_the_queued_task_and_the_waiting_one(store, redea):
    fleet = Fleet(redea)
    redea.env["REDEA_STORE"] = store.url
    store.enter("fleet")
    fleet.repo, fleet.folder = redea.workspace, redea.workspace.with_name("worker")
    fleet.serve(SCRIPTS)
    fleet.worker()
    redea("approve", "paused")
    for task, answer, files in [
        ("queued", "Dequeued.", {"notes.txt": "first\nqueued\n"}),
        ("paused", "Went on.", {"early.txt": "early\n", "late.txt": "early\n"}),
        ("finished", "Finished.", {"notes.txt": "first\nfinished\n"}),
    ]:
        assert redea("wait", task).stdout == f"{answer}\n"
        assert files.items() <= fleet.result(task).items()
    assert "Finish the task." not in {turn.script for turn in redea.turns}
    fleet.assert_healthy()
