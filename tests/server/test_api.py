"""Driving and watching over HTTP."""

import signal

from tests.support.cli import bash, call, say, until
from tests.support.server import read_until

GATE = "touch began; until [ -e go ]; do sleep 0.05; done"


def seqs(messages):
    return [message.id for message in messages if message.id is not None]


def test_a_stream_holds_the_log_and_resumes_without_gap_or_repeat(serve, redea):
    server = serve([bash(GATE), say("All done. " * 20)])
    server.begin()
    first = read_until(server.stream(), "tool_started")
    again = server.stream(after=first[-1].id)
    redea.write("go", "")
    rest = read_until(again)
    assert [m.data for m in first + rest if m.id] == redea.events() == server.get("/log")
    assert seqs(first + rest) == [event["seq"] for event in redea.events()]
    deltas = [m for m in rest if m.name == "delta" and m.data["kind"] == "text"]
    assert "".join(m.data["text"] for m in deltas) == "All done. " * 20
    assert seqs(deltas) == []

    server.command("prompt", id="once", text="More.", actor="someone else")
    read_until(again)
    server.command("prompt", id="once", text="More.")
    server.begin("This is not sent, since the session exists.")
    assert not server.get()["standing"]["busy"]
    said = [(event["actor"], event["text"]) for event in redea.events("user_message")]
    assert said == [("ana", "Do the task."), ("ana", "More.")]
    assert server.get("/stats")["steps"] == len(server.get("/steps")) == 3
    redea.assert_healthy()


def test_a_late_joiner_gets_a_snapshot_and_then_the_tail(serve):
    server = serve([call("read", path="none{i}") | {"repeat": 110}, say("One."), say("Two.")])
    server.redea.write("none", "")
    server.begin(settings={"guards.todos": False})
    read_until(server.stream())
    view = server.stream("/view")
    snapshot = next(view)
    assert (snapshot.name, snapshot.id) == ("snapshot", server.get()["standing"]["seq"])
    items, until_seq = snapshot.data["items"], snapshot.data["earlier"]
    assert until_seq
    while until_seq:
        page = server.get(f"/transcript?until={until_seq}")
        items, until_seq = page["items"] + items, page["earlier"]
    assert [item["text"] for item in items if item["type"] == "user"] == ["Do the task."]
    results = [item["seq"] for item in items if item["type"] == "result"]
    assert results == [event["seq"] for event in server.redea.results()]
    server.command("prompt", text="Again.")
    tail = seqs(read_until(view))
    assert tail == list(range(snapshot.id + 1, tail[-1] + 1))


def test_approvals_and_questions_outlast_the_sandbox(serve, redea):
    question = call("ask", question="Which colour?", choices=["red", "blue"])
    server = serve(
        [bash("touch a"), question, bash("touch b"), say("Ok.")], "--mode", "ask", "--idle", "0.5s"
    )
    server.begin()
    server.await_status("waiting")
    until(lambda: server.metric("redea_sessions_held") == 0)
    assert server.ask("/v1/sessions").body["sessions"][0]["status"] == "waiting"
    server.command("approve", request=1, status=409)
    server.command("approve", scope="always", status=400)
    stream = server.stream(after=len(redea.events()))
    for _ in range(2):
        server.command("approve", id="the same")
    assert read_until(stream, "approval_requested")[-1].data["choices"] == ["red", "blue"]
    server.command("approve", answer="blue")
    read_until(stream, "approval_requested")
    server.command("deny", reason="No b.")
    server.await_status("done")
    assert redea.statuses() == ["ok", "ok", "denied"]
    assert "blue" in redea.results()[1]["text"]
    assert {event["actor"] for event in redea.events("approval_decided")} == {"ana"}


def test_steer_interrupt_resume_shell_and_set(serve, redea):
    server = serve([bash(GATE), say("Fine.")])
    server.begin()
    redea.await_file("began")
    assert server.ask("/v1/sessions/s/rewind", {"seq": 3}).status == 409
    server.command("prompt", text="Mind the tests.")
    server.command("interrupt")
    until(lambda: redea.events("run_ended"))
    server.command("resume")
    server.await_status("done")
    assert "Mind the tests." in redea.sent()
    stream = server.stream(after=len(redea.events()))
    server.command("shell", command="echo $((6 * 7))")
    assert "42" in read_until(stream, "notice")[-1].data["text"]
    server.command("set", values={"mode": "read-only"})
    until(lambda: server.get()["standing"]["mode"] == "read-only")


def test_rewind_fork_diff_and_output(serve, redea):
    server = serve([call("write", path="a.txt", content="new\n"), bash("seq 30000"), say("Ok.")])
    server.begin()
    server.await_status("done")
    assert "+new" in server.get("/diff")["patch"]
    long = redea.results()[1]
    assert "\n15000\n" not in long["text"]
    assert "\n15000\n" in server.get(f"/output/{long['seq']}")
    assert server.ask("/v1/sessions/s/output/1").status == 404
    assert server.ask("/v1/sessions/s/fork", {"id": "f"}).status == 201
    assert server.get(session="f")["prompt"] == "Do the task."

    assert [c["path"] for c in server.get("/rewind", body={"seq": 3})["changes"]] == ["a.txt"]
    assert redea.read("a.txt") == "new\n"
    server.get("/rewind", body={"seq": 3, "preview": False})
    assert not (redea.workspace / "a.txt").exists()
    assert [branch["current"] for branch in server.get("/branches")] == [False, True]
    assert "user" not in [item["type"] for item in server.get("/transcript")["items"]]
    assert server.get("/log?branch=true&after=3")[0]["kind"] == "rewound"
    page = server.ask("/v1/sessions?limit=1").body
    assert (len(page["sessions"]), page["total"], page["next"]) == (1, 2, 1)


def test_a_terminals_session_appears_live_and_takes_decisions(serve, redea):
    server = serve([bash("touch a"), say("Ok.")])
    model = ["--model", "anthropic/scripted", "--base-url", redea.model.url]
    run = redea.spawn(
        "run", *model, "--session", "s", "--mode", "ask", "--set", "run.attended=true", "Go."
    )
    until(
        lambda: [s for s in server.ask("/v1/sessions").body["sessions"] if s["status"] == "waiting"]
    )
    stream = server.stream()
    server.command("approve")
    assert read_until(stream)[-1].data["outcome"] == "done"
    assert run.wait() == 0


def test_a_restart_goes_on_with_the_servers_runs_and_only_those(serve, redea):
    hang = say("Back.") | {"fault": {"hang": True}}
    server = serve({name: [hang] for name in ("ours", "theirs", "stopped", "taken")})
    model = ["--model", "anthropic/scripted", "--base-url", redea.model.url]
    theirs = redea.spawn("run", *model, "--session", "theirs", "theirs")
    for name in ("ours", "stopped", "taken"):
        server.begin(name, name)
    until(lambda: len(redea.model.requests) == 4)
    server.command("interrupt", session="stopped")
    server.await_status("interrupted", "stopped")
    theirs.kill()
    server.stop(signal.SIGKILL)
    redea("resume", "taken", "--deadline", "0.001", status=4)
    server.start()
    server.await_status("done", "ours")
    statuses = {row["id"]: row["status"] for row in server.ask("/v1/sessions").body["sessions"]}
    assert statuses == {
        "ours": "done",
        "theirs": "crashed",
        "stopped": "interrupted",
        "taken": "limit",
    }


def test_sigterm_lets_the_step_finish_and_the_next_start_goes_on(serve, redea):
    server = serve([bash(f"{GATE}; echo x >> count"), say("Ok.")])
    server.begin()
    stream = server.stream()
    redea.await_file("began")
    server.process.terminate()
    until(lambda: server.ask("/health", token="").status == 503)
    server.command("prompt", text="Too late.", status=503)
    redea.write("go", "")
    assert list(stream)[-1].data["outcome"] == "interrupted"
    assert server.process.wait() == 0
    server.start()
    server.await_status("done")
    assert (redea.statuses(), redea.read("count")) == (["ok"], "x\n")


def test_a_request_may_have_a_bom_and_its_faults_are_named(serve):
    server = serve([say("Done.")])
    assert server.ask("/v1/sessions", '{"prompt": "Go."}'.encode("utf-8-sig")).status == 201
    deep = b'{"prompt": "Go.", "settings": {"answer.schema": %s1%s}}' % (b'{"a":' * 200, b"}" * 200)
    for body, cause in ((b'{\n// Why\n"prompt": "Go."}', "line 2"), (deep, "100 levels deep")):
        answer = server.ask("/v1/sessions", body)
        assert answer.status == 400 and cause in answer.body["error"]
