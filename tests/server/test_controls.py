"""Work under way is controlled through the server, and spectators learn nothing from that."""

import contextlib
import json

from tests.support.cli import bash, call, say, until
from tests.support.terminal import ENTER, IDLE, UP, Terminal

WAIT = "echo begun; until [ -e go ]; do sleep 0.05; done"


def test_jobs_messages_and_the_models_input(serve, redea):
    reader = bash("read -r word; echo got ${#word}; sleep 300", background=True)
    server = serve([reader, bash(WAIT), say("Done."), say("Also done.")])
    server.begin()
    until(lambda: server.ask("/v1/sessions/s/command/output").body == "begun\n")
    watcher = server.token("spectator")

    server.command("job", job=1, action="write", input="open sesame\n")
    until(lambda: "got 11" in server.get("/jobs/1/output"))
    server.command("job", job=1, action="stop")
    until(lambda: server.get()["standing"]["jobs"][0]["ending"] == "was stopped by the user")
    assert "no job 7" in server.command("job", job=7, action="stop", status=409)["error"]
    assert (
        "no subagent"
        in server.command("subagent", subagent="s1", action="stop", status=409)["error"]
    )
    assert "No approval" in server.command("revoke", rule="ls", status=409)["error"]

    server.command("prompt", text="A typo.", id="first")
    server.command("prompt", text="Afterwards.", id="second", queue=True)
    waiting = [
        (one["id"], one["text"], one["queue"]) for one in server.get()["standing"]["messages"]
    ]
    assert waiting == [("first", "A typo.", False), ("second", "Afterwards.", True)]
    assert [one["text"] for one in server.get(token=watcher)["standing"]["messages"]] == ["", ""]

    def withdraw(message, **options):
        return server.ask("/v1/sessions/s/withdraw", {"message": message}, **options).status

    assert [withdraw("first", token=watcher), withdraw("first"), withdraw("first")] == [
        403,
        200,
        409,
    ]
    server.command("background")
    until(lambda: len(redea.events("run_ended")) == 2)
    assert withdraw("second") == 409
    assert [said["text"] for said in redea.events("user_message")] == [
        "Do the task.",
        "Afterwards.",
    ]
    assert "The user sent it to the background as job 2" in redea.sent()
    assert "takes no input" in server.command("job", job=2, action="write", status=409)["error"]
    assert "sesame" not in json.dumps(redea.events()) + redea.sent()
    assert "controlled" in {event["kind"] for event in server.get("/log", token=watcher)}

    first = server.get(f"/request?seq={server.get('/steps')[0]['seq']}")
    assert first["exact"] and json.loads(first["body"]) == redea.turns[0].body
    assert json.loads(server.get("/request")["body"]) == redea.turns[-1].body
    for path in ("request", "jobs/1/output", "command/output", "compactions/1", "names/grants"):
        assert server.ask(f"/v1/sessions/s/{path}", token=watcher).status == 403
    for path in ("request?seq=1", "request?seq=9999", "compactions/1", "command/output"):
        assert server.ask(f"/v1/sessions/s/{path}").status == 409
    redea.assert_healthy()


def test_a_subagent_that_waits_for_approval_is_stopped_and_asks_again(serve, redea):
    parent = [call("task", prompt="Make it.", background=True), *map(say, ("A.", "B.", "C.", "D."))]
    server = serve({"Do": parent, "Make": [bash("touch made"), say("Made.")]}, "--mode", "ask")
    server.begin()
    until(lambda: server.get()["standing"]["approvals"])
    server.command("job", job=1, action="stop")
    (stopped,) = server.await_status("done")["subagents"]
    assert (stopped["name"], stopped["task"], stopped["state"]) == ("s1", "Make it.", "stopped")
    assert "was stopped by the user" in redea.sent()
    server.command("subagent", subagent=stopped["id"], action="resume")
    until(lambda: server.get()["standing"]["approvals"])
    server.command("approve")
    until(lambda: len(redea.events("run_ended")) >= 2 and server.get()["status"] == "done")
    assert (redea.workspace / "made").exists()


def test_an_attached_terminal_has_the_same_controls(serve, redea):
    script = [bash(WAIT), say("Soon."), say("Still soon."), say("Mended.")]
    server = serve(script, "--set", "shell.patience=0.1")
    server.begin()
    words = ["attach", f"{server.url}/#token={server.driver}", "-r", "s"]
    with contextlib.closing(Terminal(words, redea.root, redea.env)) as terminal:
        terminal.expect("Still soon.", "ctrl-b to background")  # the run waits for job 1
        terminal.send("Latr.", "\t")
        terminal.expect("queued: Latr.")
        terminal.press(UP)
        terminal.expect("ana took back a waiting message", "❯ Latr.")
        terminal.press("\x03")
        terminal.until(lambda: "Latr." not in terminal.visible)
        terminal.press("\x02")
        terminal.expect("ana sent job 1 to the background", IDLE)
        for line, answer in {
            "/jobs 1": "Job 1 is running:\nbegun",
            "/set --save mode=ask": "its clients cannot save any",
            "/compact": "The model has this instead",
            "/request": "which step?",
        }.items():
            terminal.send(line)
            terminal.expect(line, answer)
        terminal.press(ENTER)
        terminal.expect("The request to anthropic/scripted")
    assert len(redea.events("user_message")) == 1
