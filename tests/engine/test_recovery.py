import json
import os
import signal
import uuid

import pytest

from tests.support.cli import APIS, bash, call, processes_with, say, together, until


def stuck(marker=""):
    return bash(
        f"echo partial; echo x >> ledger; sleep 0.2; touch ready; exec -a s{marker} sleep 300"
    )


def crash(redea, script, *flags, **options):
    process = redea.start(script, *flags, **options)
    redea.await_file("ready")
    process.kill()
    process.wait()


@pytest.mark.parametrize("api", APIS)
def test_a_command_cut_by_a_crash_is_unknown_and_never_runs_again(redea, api):
    marker = uuid.uuid4().hex
    crash(
        redea,
        [together(bash("echo a >> first"), stuck(marker), bash("touch last")), say("Done.")],
        api=api,
    )
    until(lambda: not processes_with(marker))
    assert json.loads(redea("sessions", "--json").stdout)[0]["status"] == "crashed"

    done = redea("resume", "s")
    assert (redea.read("first"), redea.read("ledger"), redea.read("last")) == ("a\n", "x\n", "")
    assert redea.statuses() == ["ok", "unknown", "ok"]
    assert "Its output so far:\npartial" in redea.results()[1]["text"]
    (report,) = redea.events("recovered")
    assert [len(report[key]) for key in ("reused", "repeated", "verified", "unknown")] == [
        1,
        0,
        0,
        1,
    ]
    assert "unknown, and not run again" in done.stderr and "redea settle s" in done.stderr
    assert not list((redea.home / "spool").iterdir())
    redea.assert_healthy()


def test_opening_an_unfinished_session_does_nothing(redea):
    crash(redea, [stuck(), say("Done.")])
    before = redea.events()
    for command in ("show", "log", "stats", "replay", "interrupt"):
        redea(command, "s")
    assert redea.events() == before and len(redea.model.requests) == 1


def test_a_person_settles_an_unknown_outcome(redea):
    crash(redea, [stuck(), say("Unsure."), say("Good.")])
    redea("resume", "s")
    redea("settle", "s", "happened", "--note", "I saw the ledger.")
    assert "unknown outcome" in redea("settle", "s", "happened", status=1).stderr
    assert "Still unknown" not in redea("resume", "s", "And now?").stderr
    assert "did take effect" in redea.sent() and "I saw the ledger." in redea.sent()
    redea.assert_healthy()


def test_each_call_has_a_key_of_its_own(redea):
    key = bash("echo $REDEA_IDEMPOTENCY_KEY")
    redea.run([together(key, key), key, say("ok")])
    keys = [result["text"] for result in redea.results()]
    assert keys == [started["key"] for started in redea.events("tool_started")]
    assert len(set(keys)) == 3


def test_a_job_lost_in_a_crash_is_reported_with_its_output(redea):
    crash(
        redea,
        [
            bash("echo serving; sleep 300", background=True),
            stuck(),
            call("job", action="list"),
            say("ok"),
        ],
    )
    redea("resume", "s")
    assert "serving" in redea.events("job_ended")[0]["text"]
    assert "crashed" in redea.results()[-1]["text"]
    redea.assert_healthy()


@pytest.mark.parametrize("how", ["signal", "command"])
def test_an_interrupt_ends_the_tree_and_gives_each_call_one_result(redea, how):
    marker = uuid.uuid4().hex
    tree = bash(
        f"setsid bash -c 'exec -a d{marker} sleep 300' & echo partial; touch ready; sleep 300"
    )
    process = redea.start([together(tree, bash("touch never")), say("Fine.")])
    redea.await_file("ready")
    process.send_signal(signal.SIGINT) if how == "signal" else redea("interrupt", "s")
    assert process.wait() == 130
    assert not processes_with(marker)
    assert redea.statuses() == ["cancelled", "cancelled"]
    assert "partial" in redea.results()[0]["text"]
    assert redea("resume", "s", "Do something else.").stdout == "Fine.\n"
    assert not (redea.workspace / "never").exists()
    redea.assert_healthy()


@pytest.mark.parametrize("api", APIS)
def test_an_interrupted_reply_is_kept_and_marked(redea, api):
    text = "word " * 100
    process = redea.start([say(text) | {"fault": {"cut_after": 8, "hang": True}}], api=api)
    until(lambda: redea.model.requests and redea.model.requests[0].error)
    redea("interrupt", "s")
    assert process.wait() == 130
    (reply,) = redea.events("assistant_message")
    assert reply["interrupted"] and reply["text"] and text.startswith(reply["text"])
    redea("resume", "s")
    assert "[interrupted]" in redea.sent()
    redea.assert_healthy()


def test_a_second_interrupt_is_just_a_crash(redea):
    process = redea.start([stuck(), say("Done.")])
    redea.await_file("ready")
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
    assert process.returncode in (130, -signal.SIGINT)
    redea("resume", "s")
    assert redea.read("ledger") == "x\n"
    redea.assert_healthy()


def test_sigterm_lets_the_running_call_finish_and_starts_no_other(redea):
    slow = bash("touch ready; sleep 1; touch finished")
    process = redea.start([together(slow, bash("touch second")), say("Done.")])
    redea.await_file("ready")
    process.terminate()
    assert process.wait() == 143
    assert sorted(path.name for path in redea.workspace.iterdir()) == ["finished", "ready"]
    redea("resume", "s")
    assert redea.statuses() == ["ok", "ok"]
    redea.assert_healthy()


def test_sigterm_waits_only_for_the_grace_period(redea):
    process = redea.start([stuck()], "--set", "run.grace=0.1")
    redea.await_file("ready")
    process.terminate()
    assert process.wait() == 143
    assert redea.statuses() == ["cancelled"]


def test_messages_steer_at_the_next_step_or_wait_for_the_end(redea):
    gate = bash("touch ready; until [ -e go ]; do sleep 0.02; done")
    process = redea.start([gate, say("First."), say("Second.")])
    redea.await_file("ready")
    redea("send", "s", "--queue", "Afterwards.")
    redea("send", "s", "Right now.")
    redea.write("go", "")
    assert process.communicate()[0] == "Second.\n"
    assert "Right now." in redea.sent(1) and "Afterwards." not in redea.sent(1)
    assert "Afterwards." in redea.sent(2)
    assert [event["text"] for event in redea.events("run_ended")] == ["First.", "Second."]
    redea.assert_healthy()


def test_a_second_owner_is_refused_by_name(redea):
    process = redea.start([stuck(), say("Done.")])
    redea.await_file("ready")
    assert f"process {process.pid}" in redea("resume", "s", status=1).stderr
    assert json.loads(redea("sessions", "--json").stdout)[0]["status"] == "running"


def test_a_stale_owner_records_and_starts_nothing(redea):
    gate = bash("touch ready; until [ -e go ]; do sleep 0.02; done")
    stale = redea.start([gate, bash("echo x >> ledger"), say("Done.")])
    redea.await_file("ready")
    for lock in (redea.home / "locks").iterdir():
        lock.unlink()
    redea("resume", "s")
    redea.write("go", "")
    assert "taken over" in stale.communicate()[1] and stale.returncode == 1
    assert redea.read("ledger") == "x\n"
    assert redea.statuses() == ["unknown", "ok"]


def test_a_closed_standard_error_does_not_end_the_run(redea):
    process = redea.start([bash("echo a") | {"repeat": 3}, say("Done.")])
    process.stderr.close()
    assert process.stdout.read() == "Done.\n"
    assert process.wait() == 0


def test_a_prompt_on_resume_outranks_the_calls_that_had_not_started(redea):
    crash(redea, [together(stuck(), bash("touch deployed")), say("Stopped.")])
    redea("resume", "s", "Do not deploy.")
    assert sorted(redea.statuses()) == ["cancelled", "unknown"]
    assert not (redea.workspace / "deployed").exists()
    redea.assert_healthy()


def test_a_crash_is_never_dated_before_the_last_event(redea):
    process = redea.start([bash("touch made; sleep 300"), say("Done.")])
    redea.await_file("made")
    process.kill()
    process.wait()
    for lock in (redea.home / "locks").iterdir():
        os.utime(lock, (1, 1))
    redea("resume", "s")
    started = redea.events("tool_started")[0]
    assert redea.events("run_started")[-1]["crashed_at"] >= started["time"]
