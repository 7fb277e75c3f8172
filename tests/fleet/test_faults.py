"""Workers that die, pause and leave, and services that restart."""

import asyncio
import contextlib
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from tests.support import chaos
from tests.support.cli import bash, call, processes_with, say, until

pytestmark = pytest.mark.system


def test_a_successor_rebuilds_the_files_and_says_what_it_could_not(fleet, redea, outside):
    made = (
        "mkdir -p build a/b; touch build/CACHEDIR.TAG; echo two >> notes.txt; echo run > a/b/tool; "
        "chmod 755 a/b/tool; ln -s a/b/tool link; head -c 70000000 /dev/zero > big"
    )
    fleet.serve(
        {
            "alone": [
                bash(made),
                bash("git commit -qam Mine; echo 3 >> notes.txt; git stash -q; git switch -c on"),
                bash("sleep 987654", background=True),
                bash(f"echo lost > half.txt; {outside.touch('hold/alone')}"),
                bash("cat notes.txt link; stat -c %a a/b/tool; ls"),
                bash("git log --format=%s%d; git status -s notes.txt; git stash pop -q; git diff"),
                say("Done."),
            ],
            "parent": [call("task", prompt="child"), say("Merged.")],
            "child": [
                call("write", path="early.txt", content="early\n"),
                bash(outside.touch("hold/child")),
                bash("cp early.txt late.txt"),
                say("Finished."),
            ],
            "backlog": [bash(outside.touch("hold/backlog")), say("Done.")],
        }
    )
    first = fleet.worker(*outside.allowed, slots=2)
    fleet.submit("alone", "parent")
    until(lambda: outside.hits["hold/alone"] and outside.hits["hold/child"])
    first.kill()
    fleet.worker(*outside.allowed, slots=2)
    redea("wait", "alone", "parent")

    assert outside.hits == {"hold/alone": 1, "hold/child": 1} and not processes_with("987654")
    results = fleet.events("alone", "tool_result")
    assert [result["status"] for result in results] == ["ok", "ok", "ok", "unknown", "ok", "ok"]
    assert results[-1]["text"].startswith("Mine (HEAD -> on, redea)\nA change\ndiff --git")
    assert results[-1]["text"].endswith("+3")
    assert results[-2]["text"].split() == ["first", "two", "run", "755", "a", "link", "notes.txt"]
    (news,) = [e["text"] for e in fleet.events("alone", "notice") if e["topic"] == "rebuilt"]
    assert "git" not in news
    for lost in ("build", "changes to big", "sleep 987654", "half.txt"):
        assert lost in news and lost in fleet.told("alone").split("was rebuilt")[1]
    assert all(turn.common_prefix_bytes == turn.previous_prompt_bytes for turn in redea.turns)
    files = fleet.result("parent")
    assert (files["early.txt"], files["late.txt"]) == ("early\n", "early\n")
    fleet.assert_healthy()


def test_a_worker_that_wakes_from_a_pause_can_do_nothing_more(fleet, redea, outside):
    late = f"{outside.touch('hold/first')}; echo stale > stale.txt; {outside.touch('ended')}"
    fleet.serve([bash(late), bash(f"{outside.touch('second')}; ls"), say("Done.")])
    first = fleet.worker(*outside.allowed, slots=1)
    fleet.submit("s")
    until(lambda: outside.hits["hold/first"])
    with fleet.paused(first):
        second = fleet.worker(*outside.allowed)
        redea("wait", "s")
        log = fleet.events("s")
        outside.released.set()
    until(lambda: "taken over" in first.said())
    assert fleet.events("s") == log and fleet.owner("s") is second
    assert (outside.hits["hold/first"], outside.hits["second"]) == (1, 1)
    assert "stale.txt" not in fleet.result("s")

    second.terminate()
    second.wait()
    fleet.submit("next")
    redea("wait", "next")
    assert fleet.owner("next") is first
    fleet.assert_healthy()


def test_sigterm_lets_the_step_finish_and_hands_over_ahead_of_new_tasks(fleet, redea, outside):
    step = f"{outside.touch('hold/step')}; echo finished > step.txt"
    fleet.serve({"moved": [bash(step), bash("cat step.txt"), say("Done.")], "new": [say("Hi.")]})
    first = fleet.worker(*outside.allowed, slots=1)
    fleet.submit("moved")
    waiting = redea.spawn("wait", "moved")
    until(lambda: outside.hits["hold/step"])
    backlog = [f"new-{number}" for number in range(8)]
    fleet.submit(*backlog)
    first.terminate()
    until(lambda: "Stopping" in first.said())
    outside.released.set()
    assert first.wait() == 143
    fleet.worker(*outside.allowed, slots=1)
    assert waiting.communicate()[0] == "Done.\n" and waiting.returncode == 0
    assert [e["text"] for e in fleet.events("moved", "tool_result")][-1].strip() == "finished"
    assert not fleet.events("moved", "recovered")
    redea("wait", *backlog)
    moved = fleet.events("moved", "placed")[-1]["time"]
    assert any(fleet.events(name, "placed")[0]["time"] > moved for name in backlog)
    fleet.assert_healthy()


def test_a_task_that_keeps_killing_its_worker_fails(fleet, redea, outside):
    fleet.serve([{**bash(outside.touch("hold/{i}")), "repeat": 99}])
    fleet.submit("s")
    waiting = redea.spawn("wait", "s")
    while waiting.poll() is None:  # as the system would kill a worker that runs out of memory
        worker, calls = fleet.worker(*outside.allowed), len(outside.hits)
        until(lambda calls=calls: len(outside.hits) > calls or waiting.poll() is not None)
        worker.kill()
    assert waiting.returncode == 1 and "5 workers in a row died" in waiting.stderr.read()
    assert len(fleet.events("s", "placed")) == 5


def test_a_stalled_checkout_can_be_interrupted(fleet, redea, outside):
    fleet.serve([say("Done.")])
    fleet.submit("stalled")
    redea.write(
        "../home/.gitconfig", f'[url "http://{outside.address}/hold"]\ninsteadOf = {fleet.repo}\n'
    )
    fleet.worker(slots=1)
    until(lambda: outside.hits)
    assert "Interrupted" in redea("interrupt", "stalled").stderr
    redea("wait", "stalled", status=130)
    assert not processes_with(f"{outside.address}/hold")


def test_a_session_goes_on_though_temporal_has_forgotten_it(fleet, redea, outside):
    fleet.serve([bash(outside.touch("hold/it")), say("Done.")])
    first = fleet.worker(*outside.allowed)
    fleet.submit("s")
    until(lambda: outside.hits)
    first.kill()
    fleet.temporal.stop(signal.SIGKILL)
    for path in fleet.temporal.folder.glob("temporal.db*"):
        path.unlink()
    fleet.temporal.start()
    fleet.worker(*outside.allowed)
    assert redea("wait", "s").stdout == "Done.\n" and outside.hits["hold/it"] == 1


def test_a_task_that_an_operator_stops_in_temporal_is_interrupted(fleet, redea, outside):
    def temporal(verb, name):
        words = ["temporal", "workflow", verb, "-w", name, "--address", fleet.temporal.address]
        return subprocess.run([*words, "-o", "json"], env=redea.env, capture_output=True, text=True)

    stops = {"running": "cancel", "killed": "terminate", "queued": "cancel", "lost": "terminate"}
    held = [bash(outside.touch("hold/it")), say("Done.")]
    fleet.serve(dict.fromkeys(stops, held) | {"next": [say("Done.")]})
    worker = fleet.worker(*outside.allowed, slots=2)
    fleet.submit("running", "killed")
    until(lambda: outside.hits["hold/it"] == 2)
    fleet.submit("queued", "lost", "next")
    for name, verb in reversed(stops.items()):
        until(lambda name=name, verb=verb: temporal(verb, name).returncode == 0)
    assert redea("wait", "next").stdout == "Done.\n"
    for name in stops:
        assert fleet.await_event(name, "run_ended")["outcome"] == "interrupted"
    assert outside.hits["hold/it"] == 2 and not fleet.events("queued", "placed")
    assert "STATUS_CANCELED" in temporal("describe", "queued").stdout
    assert "Session lost: its workflow was stopped" in worker.said()
    outside.released.set()
    assert redea("resume", "lost").stdout == "Done.\n"
    fleet.assert_healthy()


def test_an_outage_of_the_store_is_reported_and_waited_out(fleet, redea, outside):
    fleet.serve([bash(outside.touch("hold/it")), say("Done.")])
    worker = fleet.worker(*outside.allowed)
    fleet.submit("s")
    waiting = redea.spawn("wait", "s")
    until(lambda: "hold/it" in waiting.stderr.readline())
    until(lambda: outside.hits)
    fleet.postgres.stop(signal.SIGQUIT)
    until(lambda: "Waiting for it" in waiting.stderr.readline())
    until(lambda: "Waiting for it" in worker.said())
    fleet.postgres.start()
    outside.released.set()
    assert waiting.stdout.read() == "Done.\n" and waiting.wait() == 0
    assert "answers again" in worker.said() and outside.hits["hold/it"] == 1


def test_a_worker_that_is_cut_off_from_the_store_loses_its_task(fleet, redea, outside):
    port, is_cut = fleet.postgres.port, threading.Event()

    async def pour(source, target):
        with contextlib.suppress(OSError), contextlib.closing(target):
            while data := await source.read(65536):
                if not is_cut.is_set():
                    target.write(data)

    async def relay(reader, writer):
        behind, back = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pour(reader, back), pour(behind, writer))

    front = fleet.call(asyncio.start_server(relay, "127.0.0.1", 0)).sockets[0].getsockname()[1]
    fleet.serve([bash(outside.touch("hold/it")), say("Done.")])
    store = fleet.postgres.url.replace(f":{port}/", f":{front}/")
    fleet.worker(*outside.allowed, env={"REDEA_STORE": store})
    fleet.submit("s")
    until(lambda: outside.hits)
    is_cut.set()
    second = fleet.worker(*outside.allowed)
    assert redea("wait", "s").stdout == "Done.\n"
    assert fleet.owner("s") is second and outside.hits["hold/it"] == 1


def test_chaos(fleet):
    tally = chaos.run(fleet, 16, 2, chaos.FAULTS[:5], every=1, pace=0.5)
    assert tally["tasks"] == 16 and tally["moves"] > 0
    assert all(tally[fault] for fault in chaos.FAULTS[:5])


def test_one_command_brings_up_a_trial(redea):
    data = Path(tempfile.mkdtemp(prefix="redea-trial-"))
    redea.stack.callback(shutil.rmtree, data)
    flags = redea.serve([say("Hello.")])
    trial = redea.spawn(
        "fleet", "--workers", 1, "--data", data / "x", *flags, "--set", f"fleet.folder={data}/work"
    )
    data.chmod(0o711)
    redea.env["REDEA_STORE"] = trial.stdout.readline().strip().removeprefix("export REDEA_STORE=")
    repository = Path(__file__).parents[2]
    session = redea("submit", "--repo", repository, "Say hello.").stdout.strip()
    assert redea("wait", session).stdout == "Hello.\n"
    trial.send_signal(signal.SIGINT)
    assert trial.wait() == 130 and not processes_with(str(data))
