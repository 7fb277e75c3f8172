"""Faults of a worker or of the provider, which must not fail a task."""

import json

import pytest

from tests.support.cli import bash, call, say, until
from tests.support.fleet import NO_LOGIN, READER
from tests.support.scripted_model import ScriptedModel

pytestmark = pytest.mark.system

WORK = [bash("echo two >> notes.txt"), say("Done.")]


def test_a_worker_hands_back_what_it_lacks_something_for(fleet, redea):
    fleet.serve_git()
    fleet.serve({"task": WORK})
    bad = fleet.worker(env=NO_LOGIN)
    private = [f"task-{number}" for number in range(6)]
    fleet.submit(*private, flags=["--batch", "b", "--push"])
    fleet.submit("task-open", repo=str(fleet.repo))
    fleet.submit("task-tool", repo=str(fleet.repo), settings={"setup.command": "rare-tool"})
    redea("wait", "task-open")
    for name in private:
        assert "git login" in fleet.await_event(name, "handed_back")["text"]
    assert "rare-tool" in fleet.await_event("task-tool", "handed_back")["text"]
    assert bad.said().count("It cannot read") == 1 and not fleet.events("task-5", "placed")
    table = redea("sessions", "--batch", "b").stdout
    assert "6 queued" in table and f"It cannot read {fleet.url}" in table

    (programs := redea.root / "tools/bin").mkdir(parents=True)
    (programs / "rare-tool").symlink_to("/bin/true")
    fleet.worker("--set", "fleet.patience=0", env={"PATH": f"{programs}:{redea.env['PATH']}"})
    redea("wait", "task-tool", *private)
    assert all(fleet.branch(name)["notes.txt"] == "first\ntwo\n" for name in private)
    assert len(redea.turns) == 2 * 8

    fleet.submit("task-unpushed", ref="1" * 40)
    fleet.submit(
        "task-impossible", settings={"setup.command": "no-such-tool"}, repo=str(fleet.repo)
    )
    assert "See that it is pushed" in redea("wait", "task-unpushed", status=1).stderr
    assert "No worker can run" in redea("wait", "task-impossible", status=1).stderr
    fleet.assert_healthy()


def test_a_worker_without_a_key_room_or_the_right_to_push_leaves_the_task_whole(fleet, redea):
    fleet.serve_git()
    fleet.serve(WORK)
    said = redea("worker", status=2).stderr
    assert "no provider's key" in said and "--model local/" in said
    full = fleet.worker("--set", f"fleet.min_free_mb={1 << 40}")
    until(lambda: "takes no tasks" in full.said())
    refusing = redea.stack.enter_context(ScriptedModel([]))
    refusing.outage = 401
    keyless = fleet.worker("--base-url", refusing.url, slots=1)
    fleet.submit("s", flags=["--push"])
    assert "401" in fleet.await_event("s", "handed_back")["text"]

    fleet.worker(env=READER)
    until(lambda: "cannot push" in json.dumps(fleet.events("s", "handed_back")))
    fleet.worker()
    assert redea("wait", "s").stdout == "Done.\n"
    assert fleet.branch("s")["notes.txt"] == "first\ntwo\n" and fleet.pushes("s") == 1
    assert len(redea.turns) == 2 and len(refusing.requests) == 1
    assert "taken" not in full.said() and "one task now and then" in keyless.said()
    fleet.assert_healthy()


def test_an_outage_pauses_tasks_with_no_slot_held_and_few_requests(fleet, redea, outside):
    child = [bash("echo child > child.txt"), bash(outside.touch("hold/it")), say("Finished.")]
    parent = [call("task", prompt="child"), say("Merged.")]
    fleet.serve({"parent": parent, "child": child, "task": WORK})
    worker = fleet.worker(*outside.allowed, slots=2)
    fleet.submit("parent", flags=["--batch", "b"])
    until(lambda: outside.hits)
    redea.model.outage = 529
    outside.released.set()
    names = [f"task-{number}" for number in range(6)]
    fleet.submit(*names, flags=["--batch", "b"])
    for name in ("parent", "task-0"):
        ended = fleet.await_event(name, "run_ended")
        assert (ended["outcome"], ended["cause"]) == ("waiting", "outage")
    until(lambda: "2 paused" in (table := redea("sessions", "--batch", "b").stdout) and table)
    assert not any(task.owner for task in fleet.call(fleet.store.sessions()))
    assert not fleet.events("task-1", "placed")
    redea.model.outage = None
    assert "7 done" in redea("wait", "--batch", "b").stdout
    assert sum(request.status == 529 for request in redea.model.requests) == 6
    assert fleet.result("parent")["child.txt"] == "child\n" and outside.hits["hold/it"] == 1
    assert "The provider answers again" in worker.said()
    fleet.assert_healthy()
