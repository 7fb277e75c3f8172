"""A setting that is changed in an open session takes effect, or is refused."""

import pytest

from redea.service.client import envelope
from redea.session.commands import Prompt, Set
from redea.session.settings import MAX_STEPS
from redea.settings.declare import Settings
from redea.tools.settings import DEADLINE
from redea.views.rewinds import RewindRequest
from tests.support.cli import bash, call, say, together


async def ask(client, text, session="s"):
    await client.send(session, Prompt(text, **envelope()))
    return await client.wait(session)


async def change(client, values):
    await client.send("s", Set(values, **envelope()))


@pytest.mark.parametrize("chosen_by", ["a command before the first prompt", "a flag"])
async def test_returning_to_a_session_keeps_its_narrower_mode(client_for, redea, chosen_by):
    flags = {"mode": "auto"} if chosen_by == "a flag" else {}
    client = client_for([say("One."), bash("touch made"), say("Two.")], **flags)
    await client.new("s")
    if not flags:
        await change(client, {"mode": "auto"})
    await ask(client, "Go.")
    await change(client, {"mode": "read-only"})
    await client.wait("s")
    await client.leave("s")
    await client.open("s")
    await ask(client, "Again.")
    assert (await client.status("s")).mode == "read-only"
    assert not (redea.workspace / "made").exists()


@pytest.mark.parametrize("off", [{"trace.content": False}, {"trace.endpoint": ""}])
async def test_tracing_stops_when_it_is_turned_off(client_for, receiver, off):
    on = {"trace.endpoint": receiver.url, "trace.content": True}
    client = client_for([say("One."), say("Two.")], **on)
    await ask(client, "PUBLIC", await client.new("s"))
    await change(client, off)
    await ask(client, "PRIVATE")
    await client.leave("s")
    sent = b"".join(receiver.accepted)
    assert b"PUBLIC" in sent and b"PRIVATE" not in sent


@pytest.mark.parametrize("off", [{"trace.content": False}, {"trace.endpoint": ""}])
async def test_what_was_said_while_tracing_was_off_is_not_sent_later(client_for, receiver, off):
    on = {"trace.endpoint": receiver.url, "trace.content": True}
    client = client_for([say("One."), say("PRIVATE"), say("Three.")], **on)
    await ask(client, "Go.", await client.new("s"))
    await change(client, off)
    await ask(client, "PRIVATE")
    await change(client, on)
    await ask(client, "PUBLIC")
    await client.leave("s")
    sent = b"".join(receiver.accepted)
    assert b"PUBLIC" in sent and b"PRIVATE" not in sent


async def test_tracing_starts_when_it_is_turned_on(client_for, receiver):
    client = client_for([say("One."), say("Two.")])
    await ask(client, "Go.", await client.new("s"))
    await change(client, {"trace.endpoint": receiver.url})
    await ask(client, "Again.")
    await client.leave("s")
    assert "invoke_agent redea" in {span.name for span in receiver.spans}


async def test_writes_can_be_rewound_once_recording_is_turned_on(client_for, redea):
    script = [bash("touch early"), say("One."), bash("touch late"), say("Two.")]
    client = client_for(script, **{"recording.enabled": False})
    await ask(client, "Go.", await client.new("s"))
    await change(client, {"recording.enabled": True})
    await ask(client, "Again.")
    done = await client.rewind("s", RewindRequest(3, "ana"), preview=False)
    assert [path.name for path in redea.workspace.iterdir()] == ["early"]
    assert done.irreversible == ["changes to files while recording was off"]


async def test_more_subagents_work_at_once_when_their_limit_is_raised(client_for, redea):
    (meeting := redea.root / "meeting").mkdir()

    def meet(me, other):
        wait = f"touch {meeting}/{me}; until [ -e {meeting}/{other} ]; do sleep 0.05; done"
        return [bash(wait, timeout=30), say("Met.")]

    both = together(call("task", prompt="Left"), call("task", prompt="Right"))
    scripts = {"Go.": [say("One."), both, say("Two.")], "Left": meet(1, 2), "Right": meet(2, 1)}
    client = client_for(scripts, **{"task.parallel": 1, "sandbox.add_dirs": [str(meeting)]})
    await ask(client, "Go.", await client.new("s"))
    await change(client, {"task.parallel": 2})
    await ask(client, "Again.")
    for child in (await client.status("s")).subagents:
        assert [result["status"] for result in redea.events("tool_result", child.id)] == ["ok"]
    assert [text.split()[0] for text in redea.texts()] == ["Met.", "Met."]


async def test_a_change_that_does_not_concern_the_sandbox_leaves_its_jobs(client_for):
    client = client_for([bash("sleep 300", background=True), say("One.")])
    await ask(client, "Go.", await client.new("s"))
    for values, ending in (
        ({"diagnostics.enabled": False, "recording.max_file_mb": 1, "mode": "ask"}, ""),
        ({"network.allow": ["pypi"]}, ""),
        ({"network.allow": []}, "was killed when the sandbox was set up anew"),
    ):
        await change(client, values)
        await client.wait("s")
        assert [job.ending for job in (await client.status("s")).jobs] == [ending]


@pytest.mark.parametrize(
    "values",
    [{"extensions": ["/nope.py"]}, {"sandbox.add_dirs": ["/nope"]}, {"sandbox.backend": "command"}],
)
async def test_a_change_that_the_session_cannot_run_with_is_taken_back(client_for, redea, values):
    client = client_for([say("One."), bash("true"), say("Two.")])
    await ask(client, "Go.", await client.new("s"))
    await change(client, values)
    assert (await ask(client, "Again.")).text == "Two."
    assert "taken back" in redea.events("alert")[-1]["text"]
    assert not values.keys() & (await client.recorded_settings("s")).keys()


async def test_a_change_can_mend_a_session_that_no_longer_runs(client_for, redea):
    (folder := redea.root / "extra").mkdir()
    client = client_for([say("One."), say("Two.")])
    await client.new("s")
    await change(client, {"sandbox.add_dirs": [str(folder)]})
    await ask(client, "Go.")
    await client.leave("s")
    folder.rmdir()
    await change(client, {"sandbox.add_dirs": []})
    assert (await ask(client, "Again.")).text == "Two."


async def test_a_fork_keeps_the_narrower_mode_of_its_source(client_for, redea):
    client = client_for([say("One."), bash("touch made"), say("Two.")], mode="auto")
    await ask(client, "Go.", await client.new("s"))
    await change(client, {"mode": "read-only"})
    await client.wait("s")
    await ask(client, "Again.", (await client.fork("s")).id)
    assert not (redea.workspace / "made").exists()


async def test_a_setting_of_the_process_is_refused(client_for, redea):
    client = client_for([say("One.")])
    await ask(client, "Go.", await client.new("s"))
    await change(client, {"storage.quota": "1GB", "mode": "ask"})
    await client.wait("s")
    assert "`storage.quota` is no setting of a session" in redea.events("alert")[-1]["text"]
    assert (await client.status("s")).mode == "auto"


def test_a_part_cannot_read_a_setting_that_it_has_not_declared():
    declared = Settings({MAX_STEPS.key: 3}).only([MAX_STEPS])
    assert declared[MAX_STEPS] == 3
    with pytest.raises(AssertionError, match=r"shell\.deadline"):
        declared[DEADLINE]
