"""Tasks on a healthy fleet. Services take seconds to start, so each test tells a longer story."""

import asyncio
import contextlib
import json
import shutil
import signal
import ssl
import textwrap

import pytest
import trustme
from temporalio.client import Client

from tests.support.cli import KEY, bash, say, until
from tests.support.terminal import CHOOSING, ESC, IDLE, Terminal

pytestmark = pytest.mark.system


def test_a_task_runs_once_on_the_commit_that_was_pinned(fleet, redea):
    script = [bash("git log --format=%H; git status -s; echo more >> notes.txt"), say("Added.")]
    fleet.serve([*script, bash("cat notes.txt > copy.txt"), say("Copied.")])
    pinned = fleet.git("rev-parse", "HEAD")
    words = "submit", "--repo", fleet.repo.as_uri(), "--ref", "main", "--session", "s"
    assert redea(*words, "Add a private line.").stdout == "s\n"
    fleet.commit({"later.txt": "later\n"})
    assert "exists" in redea(*words, "Something else.").stderr
    (row,) = json.loads(redea("sessions", "--json").stdout)
    assert (row["status"], row["prompt"]) == ("queued", "Add a private line.")

    worker = fleet.worker()
    waited = redea("wait", "s")
    assert waited.stdout == "Added.\n" and "git log" in waited.stderr
    assert fleet.events("s", "tool_result")[0]["text"].strip() == pinned
    assert fleet.result("s")["notes.txt"] == "first\nmore\n"
    assert redea("wait", "s", "--json").stdout == redea("log", "s", "--json").stdout
    assert len(redea.turns) == 2

    assert redea("resume", "s", "Copy it.").stdout == "Copied.\n"
    assert fleet.result("s")["copy.txt"] == "first\nmore\n"
    assert all(turn.common_prefix_bytes == turn.previous_prompt_bytes for turn in redea.turns)
    redea("replay", "s")

    assert "-C DIR" in redea("fork", "s", status=2).stderr
    redea("fork", "s", "--session", "here", "-C", redea.root / "copy")
    assert (redea.root / "copy/copy.txt").read_text() == "first\nmore\n"
    redea("export", "s", "-o", redea.root / "s.redea")
    redea("import", redea.root / "s.redea", "--session", "brought")
    repos = {row["id"]: row["repo"] for row in json.loads(redea("sessions", "--json").stdout)}
    assert repos == {"s": fleet.repo.as_uri(), "here": None, "brought": None}
    redea("rewind", "s", fleet.events("s", "run_ended")[0]["seq"], "--yes")
    assert "copy.txt" not in fleet.result("s")
    redea("resume", "s", "Copy it after all.")
    assert fleet.result("s")["copy.txt"] == "first\nmore\n"

    async def histories():
        client = await Client.connect(fleet.temporal.address)
        runs = [run async for run in client.list_workflows("WorkflowId = 's'")]
        handles = [client.get_workflow_handle("s", run_id=run.run_id) for run in runs]
        events = [event for one in handles for event in (await one.fetch_history()).events]
        return b"".join(event.SerializeToString() for event in events)

    seen = until(lambda: fleet.call(histories()), pause=0.2)
    assert b"redea.drive" in seen
    assert not [
        w for w in ("private", "Added", "notes", KEY, str(fleet.repo)) if w.encode() in seen
    ]
    worker.terminate()
    assert worker.wait() == 143
    assert list(fleet.folder.iterdir()) == []
    fleet.assert_healthy()


def test_people_steer_from_anywhere_and_a_waiting_session_holds_no_slot(fleet, redea, outside):
    fleet.serve(
        {
            "asks": [bash("mkdir build; echo kept > build/x"), bash("tac build/x"), say("Asked.")],
            "denied": [bash("tac notes.txt"), say("Understood.")],
            "slow": [bash(outside.touch("hold/slow")), say("Late.")],
            "steered": [bash(outside.touch("hold/steered")), say("Heard.")],
            "unwanted": [say("Never.")],
        }
    )
    fleet.worker("--set", "policy.ask=tac", *outside.allowed, slots=1)
    fleet.submit("asks", "denied")
    assert "redea approve asks" in redea("wait", "asks", status=3).stderr
    redea("wait", "denied", status=3)
    redea("deny", "denied", "--reason", "No.")
    assert redea("wait", "denied").stdout == "Understood.\n"
    redea("approve", "asks")
    assert redea("wait", "asks").stdout == "Asked.\n"
    assert fleet.events("asks", "tool_result")[1]["text"].strip() == "kept"

    fleet.submit("slow")
    until(lambda: outside.hits["hold/slow"])
    fleet.submit("unwanted", "steered")
    redea("interrupt", "unwanted")
    assert "under way" in redea.spawn("resume", "slow").stderr.readline()
    redea("interrupt", "slow")
    until(lambda: outside.hits["hold/steered"])
    redea("send", "steered", "Mind the gap.")
    assert "under way" in redea.spawn("resume", "steered", "--max-steps", 9999).stderr.readline()
    outside.released.set()
    lines = redea("wait", "steered", "slow", "unwanted", status=130).stdout.splitlines()
    assert sorted(line.split()[:2] for line in lines) == [
        ["slow", "interrupted"],
        ["steered", "done"],
        ["unwanted", "interrupted"],
    ]
    assert "Mind the gap." in fleet.told("steered")
    assert "asks for budget.steps = 9999" in fleet.events("steered", "alert")[-1]["text"]
    assert not fleet.events("unwanted", "placed")
    assert redea("resume", "slow").stdout == "Late.\n"
    assert outside.hits["hold/slow"] == 1
    assert "at the next step" in redea("send", "unwanted", "Do it after all.").stderr
    assert redea("wait", "unwanted").stdout == "Never.\n"
    fleet.assert_healthy()


def test_neither_a_task_nor_its_repository_gains_anything_on_the_worker(fleet, redea, outside):
    secret, ran = redea.root / "secret.md", redea.root / "ran"
    secret.write_text("the worker's own words")
    for name in ("AGENTS.md", "link"):
        (fleet.repo / name).symlink_to(secret)
    (redea.root / "home/.gitconfig").write_text(f'[filter "x"]\nsmudge = touch {ran}\n')
    fleet.commit(
        {
            ".redea/config.toml": "not even = = TOML",
            ".redea/extensions/x.py": f"open({str(ran)!r}, 'w')",
            ".mcp.json": json.dumps(
                {"mcpServers": {"x": {"command": "touch", "args": [str(ran)]}}}
            ),
            ".gitattributes": "* filter=x\n",
        }
    )
    probe = f"cat link; ls {fleet.folder}/*/repo -d; env; touch {ran}; {outside.touch('out')}"
    steps = [{**bash("echo {i}"), "repeat": 9}, say("Done.")]
    fleet.serve({"asks": [bash("tac link")], "greedy": [bash(probe), *steps], "modest": steps})
    fleet.worker("--max-steps", 5, "--set", "policy.ask=tac", "--set", f"fleet.repos={fleet.repo}*")
    fleet.submit("asks")
    redea("wait", "asks", status=3)  # its files stay on the worker
    assert "scope `session`" in redea("approve", "asks", "--scope", "always", status=2).stderr
    redea("interrupt", "asks")
    assert "redea resume" in redea("approve", "asks").stderr
    redea("wait", "asks", status=130)
    fleet.submit("checks", settings={"verify.command": "tac link"})
    assert "not allow the task's --verify" in redea("wait", "checks", status=1).stderr
    requested_settings = {
        "sandbox": "none",
        "sandbox.env": ["ANTHROPIC_API_KEY"],
        "network.allow": [outside.address],
        "model.base_url": f"http://{outside.address}",
        "budget.steps": 100,
        "extensions": [".redea/extensions/x.py"],
    }
    fleet.submit("greedy", settings=requested_settings)
    fleet.submit("modest", settings={"budget.steps": 2})
    said = redea("wait", "greedy", status=4).stderr
    assert all(key in said for key in requested_settings) and "limit of 5 steps" in said
    assert "raise it on the workers" in said
    printed = fleet.events("greedy", "tool_result")[0]["text"]
    assert "HTTP_PROXY" in printed and "API_KEY" not in printed and "REDEA_STORE" not in printed
    assert (
        len([line for line in printed.splitlines() if line.endswith("/repo") and "=" not in line])
        == 1
    )
    assert "own words" not in fleet.told("greedy")
    assert not ran.exists() and not outside.hits
    assert "limit of 2 steps" in redea("wait", "modest", status=4).stderr
    assert "limit of 5 steps" in redea("resume", "modest", "--max-steps", 5, status=4).stderr

    fleet.git("clone", "-q", ".", str(redea.root / "other"))
    fleet.submit("elsewhere", repo=str(redea.root / "other"))
    assert "fleet.repos does not allow" in redea("wait", "elsewhere", status=1).stderr

    tree = fleet.git("rev-parse", "HEAD^{tree}")
    for _ in range(8):  # a hundred million files, in eight small objects
        tree = fleet.git("mktree", data="".join(f"040000 tree {tree}\t{n}\n" for n in range(10)))
    fleet.git("branch", "bomb", fleet.git("commit-tree", "-m", "Bomb", tree))
    fleet.submit("bomb", ref="bomb")
    assert "recording.max_files" in redea("wait", "bomb", status=1).stderr

    fleet.workers[0].terminate()
    fleet.workers[0].wait()
    redea("purge", "asks", "--yes")
    fleet.worker("--max-steps", 7)
    assert "limit of 7 steps" in redea("resume", "greedy", status=4).stderr
    assert not [path for path in fleet.folder.glob("*/stamp") if "asks" in path.read_text()]
    fleet.assert_healthy()


def test_the_result_is_whole_and_the_checkout_holds_only_its_own_history(fleet, redea):
    redea.write("build/tracked", "one\n")
    fleet.git("add", "-f", "build")
    old = fleet.commit({".gitattributes": "*.id ident\n", "a.id": "$Id$\n"})
    new = fleet.commit({"answer.txt": "42\n"})
    work = f"echo two | tee -a build/tracked a.id; git fsck; git cat-file -e {new} || echo absent"
    large = bash("head -c 70000000 /dev/zero > large")
    fleet.serve({"new": [large, say("Done.")], "old": [bash(work), say("Done.")]})
    fleet.worker("--verify", "echo worker >> checks")
    fleet.submit("new")
    assert "kept on the worker for a day: large" in redea("wait", "new").stderr
    fleet.submit("old", ref=old, settings={"verify.command": "echo task >> checks"})
    redea("wait", "old")
    assert fleet.events("old", "tool_result")[0]["text"].split() == ["two", "absent"]
    files = fleet.result("old")
    assert files["build/tracked"] == "one\ntwo\n" and files["checks"].startswith("worker\ntask\n")
    assert files["a.id"].endswith("$\ntwo\n") and list(fleet.folder.glob("*/repo/large"))


def test_the_workers_own_rules_for_git_do_not_shape_a_task(fleet, redea):
    fleet.serve([bash("wc -c < notes.txt > size; git status --short"), say("Done.")])
    fleet.submit("s")
    theirs = redea.root / "theirs/git"
    theirs.mkdir(parents=True)
    (theirs / "attributes").write_text("* text eol=crlf\n")
    (theirs / "ignore").write_text("size\n")
    fleet.keys |= {"XDG_CONFIG_HOME": str(theirs.parent)}
    fleet.keys |= {"GIT_CONFIG_PARAMETERS": "'core.autocrlf=true'"}
    fleet.worker()
    redea("wait", "s")
    assert fleet.events("s", "tool_result")[0]["text"].strip() == "?? size"
    assert fleet.result("s")["size"] == "6\n"


def test_the_result_has_the_hash_and_the_line_ends_of_its_repository(fleet, redea):
    shutil.rmtree(fleet.repo / ".git")
    fleet.git("init", "-q", "--object-format=sha256")
    fleet.commit({"legacy.txt": "one\r\n", "picture": b"\0one"})
    fleet.commit({".gitattributes": "* text=auto\n*.bat eol=crlf\n", "a.bat": "one\r\n"})
    fleet.serve([bash(r"printf 'two\r\n' | tee -a legacy.txt a.bat picture"), say("Done.")])
    fleet.submit("s")
    fleet.worker()
    redea("wait", "s")
    fleet.git("apply", "--index", data=redea("diff", "s").stdout)
    for name in ("legacy.txt", "a.bat", "picture"):
        assert (fleet.repo / name).read_bytes().endswith(b"two\r\n")
    assert fleet.git("ls-files", "--format=%(eolinfo:index)", "*.bat", "legacy.txt") == "lf\ncrlf"


def test_files_that_become_ignored_stay_in_the_result(fleet, redea):
    hide = bash("echo 1 > made"), bash("echo '*' > .gitignore")
    fleet.serve([*hide, say("Hid."), bash("echo 2 | tee -a made notes.txt new"), say("Done.")])
    fleet.worker()
    fleet.submit("s")
    redea("wait", "s")
    redea("resume", "s", "Go on.")
    assert fleet.result("s") == {".gitignore": "*\n", "made": "1\n2\n", "notes.txt": "first\n2\n"}


def test_the_terminal_steers_a_task_whose_files_and_keys_are_elsewhere(fleet, redea, outside):
    script = [bash("tac notes.txt"), bash(outside.touch("hold/s")), say("Stopped."), say("More.")]
    fleet.serve(script)
    fleet.submit("s")
    terminal = Terminal(["-r", "s"], redea.workspace, redea.env)
    redea.stack.callback(terminal.close)
    terminal.expect("No model yet", "esc to interrupt")
    fleet.worker("--set", "policy.ask=tac", *outside.allowed)
    terminal.expect("for this session", CHOOSING)
    assert "always" not in terminal.text + redea("wait", "s", status=3).stderr
    terminal.answer("y")
    until(lambda: outside.hits["hold/s"])
    terminal.expect("approved", "hold/s", "esc to interrupt")
    terminal.press(ESC)
    terminal.expect("Interrupted. Say what", IDLE)
    terminal.send("Stop there.")
    terminal.expect("Stopped.", IDLE)
    until(lambda: not list(fleet.folder.glob("*/repo")))
    for command in ("/permissions", "/mcp", "/diff", "/set", "/context", "One more @no"):
        terminal.send(command)
    terminal.expect("More.", IDLE)
    assert "not a folder" not in terminal.text and "cut off" not in terminal.text


def test_a_workflow_goes_on_after_its_timer_and_its_approval_on_another_worker(fleet, redea):
    program = redea.root / "flows.py"
    program.write_text(
        textwrap.dedent("""
        from pathlib import Path
        import redea

        def stamp(ctx: redea.Context, version: str) -> str:
            Path(ctx.workspace, "VERSION").write_text(version)
            return "VERSION"

        @redea.workflow
        async def release(flow: redea.Flow, version: str) -> str:
            name = await flow.step(stamp, version)
            await flow.sleep(11)
            await flow.approve("Announce it?", name)
            return await flow.agent("announce")
        """)
    )
    fleet.serve({"announce": [bash("cp VERSION NEWS"), say("Announced.")]})
    flags = "--set", f"fleet.workflows={program}"
    first = fleet.worker(*flags, slots=1)
    arguments = '{"version": "1.0"}'
    redea(
        "submit", "--repo", ".", "--session", "s", "--workflow", "release", "--arguments", arguments
    )
    assert fleet.await_event("s", "run_ended")["wake_at"]
    fleet.submit_all(
        [{"session": "a", "workflow": "nothing"}, {"session": "b", "workflow": "release"}]
    )
    lines = sorted(redea("wait", "a", "b", status=1).stdout.splitlines())
    assert "It has: release" in lines[0] and "wrong arguments" in lines[1]
    first.send_signal(signal.SIGINT)
    assert first.wait() == 130
    fleet.folder = redea.root / "another-machine"
    fleet.worker(*flags)
    assert "Announce it?" in redea("wait", "s", status=3).stderr
    redea("approve", "s")
    assert redea("wait", "s").stdout == "Announced.\n"
    assert fleet.result("s")["NEWS"] == "1.0"
    fleet.assert_healthy()


def test_mistakes_are_named_and_leave_nothing(fleet, redea):
    def refused(*words, **options):
        return redea(*words, status=2, **options).stderr

    assert "REDEA_STORE" in refused("submit", "--repo", ".", "Go.", env={"REDEA_STORE": ""})
    assert "--repo" in refused("submit", "Go.")
    assert "no commit `nope`" in refused("submit", "--repo", ".", "--ref", "nope", "Go.")
    assert "credentials" in refused("submit", "--repo", "https://me:pw@example.org/x", "Go.")
    assert "neither a folder" in refused("submit", "--repo", "ext::touch x", "Go.")
    lines = b'{"prompt": "Fine."}\n// Next\n{"prompt": "Go.", "settings": {"budget.stps": 1}}\n'
    said = refused("submit", "--repo", ".", "--tasks", "-", stdin=lines)
    assert "line 3" in said and "budget.steps" in said
    assert fleet.call(fleet.store.sessions()) == []

    tasks = redea.write("../tasks.jsonl", '{"prompt": "é"}\r\n{"prompt": "b"}\r\n'.encode("utf-16"))
    words = "submit", "-C", ".", "--tasks", tasks, "--session", "batch"
    assert redea(*words).stdout == redea(*words).stdout == "batch-1\nbatch-2\n"
    assert [e["text"] for e in fleet.events("batch-1", "user_message")] == ["é"]
    for moved in ('{"prompt": "é"}\n\n{"prompt": "b"}', '\n{"prompt": "é"}\n{"prompt": "b"}'):
        tasks.write_text(moved)
        assert redea(*words).stdout == "batch-1\nbatch-2\n"
    tasks.write_text('{"prompt": "é"}\n\n{"prompt": "b"}\n{"prompt": "b"}')
    assert redea(*words).stdout == "batch-1\nbatch-2\nbatch-4\n"
    fleet.commit({"later.txt": ""})
    for same in ((), ("--session", "listed", "--set", "policy.deny=rm", "--ref", "main")):
        assert redea(*words, *same).stdout == redea(*words, *same).stdout
    for other in (
        {"prompt": "new"},
        {"ref": "main"},
        {"repo": "/x"},
        {"settings": {"mode": "ask"}},
    ):
        tasks.write_text(json.dumps({"prompt": "é", **other}))
        assert "line 1: Session batch-1 exists with another" in refused(*words)
    assert "not used" in redea("submit", "-C", ".", "--session", "batch-1", "New.").stderr
    assert "batch-2" in redea("sessions", "-C", ".").stdout

    flags = redea.serve([])
    assert "absolute" in refused("worker", *flags, "--set", "extensions=x.py", env=fleet.keys)
    fleet.temporal.stop(signal.SIGKILL)
    own = "--set", f"fleet.engine={fleet.temporal.address}", "--set", f"fleet.folder={fleet.folder}"
    assert "Cannot use Temporal" in redea("worker", *flags, *own, env=fleet.keys, status=1).stderr


def test_a_worker_reaches_temporal_over_mutual_tls(fleet, redea):
    authority, sent = trustme.CA(), bytearray()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2"])
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("localhost").configure_cert(context)
    authority.configure_trust(context)

    async def pour(source, target):
        with contextlib.suppress(OSError), contextlib.closing(target):
            while data := await source.read(65536):
                sent.extend(data)
                target.write(data)

    async def relay(reader, writer):
        behind, back = await asyncio.open_connection("127.0.0.1", fleet.temporal.port)
        await asyncio.gather(pour(reader, back), pour(behind, writer))

    front = fleet.call(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
    client = authority.issue_cert("worker")
    for name, pem in [
        ("SERVER_CA_CERT", authority.cert_pem),
        ("CLIENT_CERT", client.cert_chain_pems[0]),
        ("CLIENT_KEY", client.private_key_pem),
    ]:
        fleet.keys[f"TEMPORAL_TLS_{name}_PATH"] = str(redea.write(f"../{name}", pem.bytes()))
    fleet.keys["TEMPORAL_API_KEY"] = "dummy-key"
    fleet.serve([say("Done.")])
    fleet.worker("--set", f"fleet.engine=localhost:{front.sockets[0].getsockname()[1]}")
    fleet.submit("s")
    assert redea("wait", "s").stdout == "Done.\n" and b"PRI * HTTP/2" in sent
