import json

import pytest

import redea as lib
from redea.config.options import Options
from redea.engine.inspecting import replay
from redea.errors import UsageError
from redea.maintenance.secret import MARK, Secret
from redea.service.local import LocalClient
from redea.session import events as e
from redea.session.commands import Shell
from redea.session.messages import Call
from tests.support.cli import APIS, bash, call, say, until

SECRET = 'plum"é/quince-7731'
PART = b"quince-7731"


def everything(redea):
    logs = [redea.events(session=row["id"]) for row in listed(redea)]
    return redea.stored() + json.dumps(logs).encode()


def listed(redea):
    return json.loads(redea("sessions", "--all", "--json").stdout)


def test_a_secret_leaves_every_place_and_the_session_goes_on(redea):
    redea.write("config", f"key = {SECRET}\n")
    redea.write("plain", "old\n")
    scripts = {
        "Do the task.": [
            bash("seq 9000; cat config; seq 9000; echo new > plain; rm config"),
            call("write", path="copy", content=SECRET) | {"thinking": f"It is {SECRET}."},
            call("task", prompt=f"Child, use {SECRET}"),
            say("Done."),
            say("Again."),
        ],
        "Child": [call("read", path="copy"), say("Read.")],
    }
    redea.run(scripts, "--set", f"ext={{{json.dumps(SECRET)} = 1}}")
    redea("fork", "s", "--session", "f")
    assert PART in everything(redea)
    (redea.workspace / "copy").unlink()
    assert "of f." in redea("purge", "s", "--secret", "-", stdin=f"{SECRET}\n".encode()).stdout
    assert PART not in everything(redea)
    redea("resume", "s", "More.")
    assert "quince" not in redea.sent() and not [r for r in redea.model.requests if r.error]
    verdicts = [check.verdict for check in redea._collect(replay, "s")]
    assert verdicts[0] == verdicts[-1] == "matches" and set(verdicts) == {"matches", "erased"}
    assert "config, whose bytes" in redea("rewind", "s", 4, "--yes").stdout
    assert {path.name: path.read_text() for path in redea.workspace.iterdir()} == {"plain": "old\n"}
    assert "config" in redea("fork", "s", 4, "-C", redea.root / "fork").stderr
    assert PART not in everything(redea)


def test_spools_the_inbox_and_file_names_too_but_not_while_it_runs(redea):
    redea.write("quince-7731.txt", "")
    process = redea.start([bash("ls; seq 500; touch ready; sleep 300"), say("Done.")])
    redea.await_file("ready")
    until(lambda: any(PART in path.read_bytes() for path in (redea.home / "spool").iterdir()))
    redea("send", "s", "Use quince-7731.")
    for words in (("--secret", PART.decode()), ("s", "--yes")):
        assert "is owned by" in redea("purge", *words, status=1).stderr
    process.kill()
    process.wait()
    (redea.workspace / "quince-7731.txt").unlink()
    redea("purge", "--secret", PART.decode())
    assert PART not in redea.stored()
    redea("resume", "s")
    assert f"Use {MARK}." in redea.sent() and f"{MARK}.txt" in redea.sent()


def test_a_waiting_call_never_runs_with_the_mark(redea):
    redea.run([bash("echo quince-7731 > out"), say("Done.")], "--mode", "ask", status=3)
    redea("purge", "--secret", PART.decode())
    redea("resume", "s")
    assert redea.statuses() == ["cancelled"] and not (redea.workspace / "out").exists()


async def test_the_output_of_a_persons_own_command_is_erased(redea, services):
    redea.run([say("Done.")])
    redea.write("config", PART)
    client = LocalClient(services, Options(str(redea.workspace)))
    await client.send("s", Shell("cat config", id="1", actor="ana"))
    await client.wait("s")
    await client.close()
    assert redea.events("notice")[-1]["command_output"] == PART.decode()
    redea("purge", "--secret", PART.decode())
    assert redea.events("notice")[-1]["command_output"] == MARK and PART not in redea.stored()


@pytest.mark.parametrize(
    "padding", ["", "A long line of the answer.\n" * 3000], ids=["short", "cut"]
)
def test_a_workflow_gets_its_agents_answer_without_the_secret(redea, monkeypatch, padding):
    @lib.workflow
    async def delegate(flow):
        answers.append(await flow.agent("Write it."))
        await flow.approve("Go on?")

    for name, value in redea.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(redea.workspace)
    secret = PART.decode()
    answers, answer = [], f"{padding}The key is {secret}, I think."
    redea.serve([call("write", path=f"{secret}.txt", content="x"), say(answer)])
    model = {"model": "anthropic/scripted", "base_url": redea.model.url + APIS["anthropic"]}
    assert lib.run(delegate, session="s", **model).outcome == "waiting"
    assert answers[-1] == answer and bool(redea.results()[0]["output"]) == bool(padding)
    assert f"{secret}.txt" in redea.texts()[0]  # so the notes after the answer get shorter too
    (redea.workspace / f"{secret}.txt").unlink()
    redea("purge", "--secret", secret)
    redea("approve", "s")
    assert lib.run(delegate, session="s", **model).outcome == "done"
    assert answers[-1] == answer.replace(secret, MARK)


def test_purging_a_session_spares_what_another_shares(redea):
    redea.write("shared", "both")
    redea("run", *redea.serve([bash("echo t > shared"), say("ok")]), "--session", "t", "Other.")
    redea.write("shared", "both")
    redea.write("own", PART)
    redea.run({"Do the task.": [call("task", prompt="Child")], "Child": [bash("cat own > b")]})
    assert "--yes" in redea("purge", "s").stdout and len(listed(redea)) == 3
    redea("purge", "s", "--yes")
    assert [row["id"] for row in listed(redea)] == ["t"] and PART not in redea.stored()
    assert "-both" in redea("diff", "t").stdout


@pytest.mark.parametrize("text", ["", "short", "aaaaaaaaaaaa", "   abc     ", MARK])
def test_a_text_that_would_wreck_the_log_is_refused(text):
    with pytest.raises(UsageError):
        Secret(text)


def test_structure_is_never_erased():
    assert Secret("user_message").erase(e.UserMessage("user_message")) == e.UserMessage(MARK)
    for text, event in {
        "cancelled": e.ToolResult("a", "b", "cancelled", ""),
        "my-project": e.RunStarted("/my-project"),
    }.items():
        with pytest.raises(UsageError, match="Nothing was erased"):
            Secret(text).erase(event)


@pytest.mark.parametrize(
    "spelling",
    [r"plum\"é/quince-7731", r"plum\"\u00e9\/quince-7731", r"plum\u0022\u00E9/quince-7731"],
)
def test_any_json_spelling_in_arguments(spelling):
    clean = Secret(SECRET).erase(Call("a", "bash", f'{{"{spelling}": "x {spelling}"}}'))
    assert json.loads(clean.arguments) == {MARK: f"x {MARK}"}


def test_a_waiting_subagents_copy_goes_and_its_other_work_is_still_merged(redea):
    redea.write("config", PART)
    scripts = {
        "Do the task.": [call("task", prompt="Child"), say("Done.")],
        "Child": [bash("echo work > b"), bash("touch c"), say("Did it.")],
    }
    redea.run(scripts, "--set", "policy.ask=touch", status=3)
    (redea.workspace / "config").unlink()
    assert "view-" in redea("purge", "--secret", PART.decode()).stdout
    assert PART not in redea.stored()
    redea("approve", "s")
    redea("resume", "s")
    assert redea.read("b") == "work\n" and not (redea.workspace / "config").exists()


def test_what_was_typed_in_a_terminal_is_purged_too(redea):
    history = redea.write("../redea-home/projects/p/history", '"use correct-horse-battery"\n')
    redea("purge", "--secret", "correct-horse-battery")
    assert json.loads(history.read_text()) == f"use {MARK}"
