import json
import shlex
import subprocess

import pytest

from tests.support.cli import APIS, REDEA, bash, call, say, together
from tests.support.repositories import git, new_repository


@pytest.mark.parametrize("api", APIS)
def test_a_task_changes_files_and_prints_only_its_answer(redea, api):
    redea.write("a.py", "x = 1\n")
    script = [
        call("read", path="a.py"),
        call("edit", path="a.py", old="1", new="2") | {"text": "Changing it."},
        bash("cat a.py"),
        say("It is 2 now."),
    ]
    done = redea.run(script, api=api)
    assert done.stdout == "It is 2 now.\n"
    assert "Changing it." in done.stderr and "bash cat a.py" in done.stderr
    assert redea.read("a.py") == "x = 2\n"
    redea.assert_healthy()


def test_json_prints_what_log_prints(redea):
    printed = redea.run([bash("printf 'a\\u2028b\\u0085c'"), say("ok")], "--json").stdout
    assert printed == redea("log", "s", "--json").stdout
    events = [json.loads(line) for line in printed.splitlines()]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert [event["parent"] for event in events] == [None, *range(1, len(events))]
    assert (
        events[-1] | {"kind": "run_ended", "session": "s", "outcome": "done", "text": "ok"}
        == events[-1]
    )


@pytest.mark.parametrize("api", APIS)
def test_requests_only_append_across_processes(redea, api):
    script = [
        bash("echo one") | {"thinking": "Hm."},
        say("First."),
        bash("echo two"),
        say("Second."),
    ]
    redea.run(script, api=api)
    assert redea("resume", "s", "Go on.").stdout == "Second.\n"
    assert len(redea.turns) == 4
    redea.assert_healthy()


def test_the_same_session_twice_does_the_work_once(redea):
    flags = [*redea.serve([bash("echo x >> ledger"), say("Done.")]), "--session", "s"]
    assert (
        redea("run", *flags, "Do it.").stdout == redea("run", *flags, "Do it.").stdout == "Done.\n"
    )
    assert json.loads(redea("run", *flags, "--json", "Do it.").stdout)["outcome"] == "done"
    assert redea.read("ledger") == "x\n"
    assert len(redea.turns) == 2


def test_resume_keeps_the_workspace_and_the_working_directory(redea):
    project = redea.write("project/sub/file", "").parent.parent
    redea.run([bash("cd sub"), say("Moved."), bash("pwd"), say("Here.")], "-C", project)
    redea("resume", "--last", status=2)
    redea("resume", "--last", "-C", project, "Where?")
    assert redea.results()[-1]["text"] == f"{project}/sub"


def test_the_commands_that_read_a_session_take_the_last_one_here(redea):
    assert "No session has worked" in redea("diff", "--last", status=2).stderr
    redea.run([bash("echo new > file"), say("Made.")])
    redea("run", *redea.serve([say("Elsewhere.")]), "-C", redea.root / "home", "Go.")
    for words in (["diff"], ["show"], ["log"], ["replay"], ["export", "--format", "markdown"]):
        assert redea(*words, "--last").stdout == redea(*words, "s").stdout != ""
    for words in ([], ["s", "--last"]):
        assert "either a session's ID or --last" in redea("stats", *words, status=2).stderr


def test_a_file_that_changed_since_it_was_read_in_another_process_is_refused(redea):
    redea.write("a", "one\n")
    redea.run(
        [call("read", path="a"), say("Read."), call("write", path="a", content="x"), say("ok")]
    )
    redea.write("a", "mine\n")
    redea("resume", "s", "Write it.")
    assert redea.statuses() == ["ok", "error"]
    assert redea.read("a") == "mine\n"


def test_reading_calls_run_together_and_others_in_order(redea):
    redea.write("a", "a")
    read = call("read", path="a")
    redea.run(
        [
            together(read, read, bash("echo 1 > b"), bash("echo 2 >> b"), call("read", path="b")),
            say("ok"),
        ]
    )
    order = [
        e["kind"].removeprefix("tool_") for e in redea.events() if e["kind"].startswith("tool_")
    ]
    assert order == ["started", "started", "result", "result"] + ["started", "result"] * 3
    assert "2" in redea.results()[-1]["text"]


@pytest.mark.parametrize("api", APIS)
def test_unusable_calls_run_nothing_and_become_feedback(redea, api):
    script = [
        call("teleport", to="mars"),
        call("bash", script="touch x"),
        call("write", path="x", content=["a"]),
        bash("") | {"fault": {"raw_arguments": '{"command": "touch x'}},
        bash("") | {"fault": {"raw_arguments": "[1]"}},
        bash("touch x") | {"fault": {"finish_reason": "length"}},
        say("Sorry."),
    ]
    redea.run(script, api=api)
    texts = [result["text"] for result in redea.results()]
    assert redea.statuses() == ["error"] * 6
    assert (
        "no tool `teleport`" in texts[0]
        and "takes: command" in texts[1]
        and "output limit" in texts[5]
    )
    assert not redea.events("tool_started") and not list(redea.workspace.iterdir())
    redea.assert_healthy()


def test_feedback_on_unusable_calls_is_bounded(redea):
    done = redea.run([call("teleport{i}") | {"repeat": 50}], status=1)
    assert "8 unusable replies" in done.stderr and len(redea.turns) == 8


def test_lenient_arguments(redea):
    redea.run([bash("true", timeout="5", background=None), call("todo", items='["a"]'), say("ok")])
    assert redea.statuses() == ["ok", "ok"]


@pytest.mark.parametrize(
    "data",
    [
        "Olá\r\nmundo".encode(),
        "Olá\nmundo".encode("utf-8-sig"),
        "Olá\nmundo".encode("utf-16"),
        "Olá\nmundo".encode("cp1252"),
    ],
)
def test_the_prompt_can_come_from_standard_input(redea, data):
    redea("-p", *redea.serve([say("ok")]), "--session", "s", "-", stdin=data)
    assert redea.events("user_message")[0]["text"] == "Olá\nmundo"


@pytest.mark.parametrize(
    ("words", "stdin", "says"),
    [
        (["run", "  "], b"", "empty"),
        (["run"], b"", "empty"),
        (["run", "-"], b"x" * (5 << 20), "over 4 MB"),
        (["run", "-"], b"\0\1\2", "not text"),
        (["run", "-C", "missing", "x"], b"", "not a folder"),
        (["run", "--session", "../x", "x"], b"", "cannot name a session"),
        (["run", "--max-steps", "0", "x"], b"", "budget.steps"),
        (["run", "--mode", "yolo", "x"], b"", "read-only, ask, auto"),
        (["run", "--model", "antropic/x", "x"], b"", "anthropic"),
        (["run", "--model", "groq/x", "x"], b"", "GROQ_API_KEY"),
        (["run", "--image", "missing.png", "x"], b"", "no such file"),
        (["resume", "missing"], b"", "no session missing"),
        (["show", "missing"], b"", "no session missing"),
        (["sesions"], b"", "Did you mean `sessions`"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str | bytes) else None,
)
def test_wrong_usage_says_why_and_leaves_no_session(redea, words, stdin, says):
    # Should a check ever let one through, it meets a closed port and not a provider.
    local = {"ANTHROPIC_BASE_URL": redea.serve([])[-1]}
    assert says in redea(*words, status=2, stdin=stdin, env=local).stderr
    assert redea("sessions", "--json").stdout == "[]\n"


def test_the_model_follows_the_keys_and_an_address_from_the_environment_is_kept(redea):
    url = redea.serve([say("One."), say("Two.")], api="openai")[-1]
    del redea.env["ANTHROPIC_API_KEY"]
    redea("run", "--session", "s", "Hello.", env={"OPENAI_BASE_URL": url})
    assert redea.events("configured")[0]["values"]["model.base_url"] == url
    assert redea("resume", "s", "Again.").stdout == "Two.\n"
    assert {request.path for request in redea.turns} == {"/v1/responses"}


def test_control_codes_stay_text(redea):
    hostile = "\x1b]0;title\x07\x1b[2J\u202e"
    done = redea.run(
        [bash(f"echo '{hostile}' \x1b") | {"text": hostile}, say("ok")], prompt=hostile
    )
    shown = done.stderr + "".join(
        redea(*words).stdout for words in (["show", "s"], ["log", "s"], ["sessions"])
    )
    assert not set(shown) & {"\x1b", "\x07", "\u202e"}


def test_the_fixed_prompt_is_small(redea):
    redea.run([say("ok")])
    assert redea.turns[0].prompt_bytes <= 1500 * 4
    assert str(redea.workspace) in redea.turns[0].body["system"][0]["text"]


def test_instructions_come_from_up_the_tree_and_changes_are_appended(redea):
    (redea.root / "CLAUDE.md").write_bytes("Outer règle.\r\n".encode("utf-16"))
    redea.write("AGENTS.md", "Inner rule.")
    redea.write("CLAUDE.md", "Inner rule.")
    redea.run([say("One."), say("Two.")])
    system = redea.turns[0].body["system"][0]["text"]
    assert system.index("Outer règle.") < system.index("Inner rule.") == system.rindex("Inner")
    redea.write("AGENTS.md", "New rule.")
    redea("resume", "s", "Again.")
    assert "New rule." in redea.sent()
    redea.assert_healthy()


def test_instructions_cannot_link_to_a_file_outside(redea):
    (redea.root / "home/private.md").write_text("not for the model")
    (redea.workspace / "AGENTS.md").symlink_to(redea.root / "home/private.md")
    assert "left out" in redea.run([say("ok")]).stderr
    assert "not for the model" not in redea.sent()


def test_listing_and_showing(redea):
    redea.run([bash("echo hello"), say("Done.")])
    (row,) = json.loads(redea("sessions", "--json").stdout)
    assert (row["id"], row["status"], row["prompt"]) == ("s", "done", "Do the task.")
    shown = redea("show", "s").stdout
    assert shown.index("Do the task.") < shown.index("hello") < shown.index("Done.")
    assert "2 of 2 requests" in redea("replay", "s").stdout
    assert {finding["status"] for finding in json.loads(redea("doctor", "--json").stdout)} == {"ok"}


def test_a_sandbox_that_cannot_start_spends_nothing_and_the_session_can_go_on(redea):
    broken = ["--sandbox", "command", "--set", 'sandbox.command=["false"]']
    redea.run([say("Done.")], *broken, status=1)
    assert not redea.model.requests
    assert redea("resume", "s", "--sandbox", "native").stdout == "Done.\n"


def test_a_prompt_can_name_a_markdown_command(redea):
    redea.write(".claude/commands/fix.md", "Fix bug $ARGUMENTS now.")
    redea.run([say("ok")], prompt="/fix 12")
    assert redea.events("user_message")[0]["text"] == "Fix bug 12 now."


@pytest.mark.parametrize(
    ("ending", "status"), [(">/dev/full", 1), ("--json >/dev/full", 1), ("2>&-", 0)]
)
def test_an_unusable_output_stream_costs_no_work(redea, ending, status):
    command = shlex.join([*REDEA, "run", *redea.serve([say("ok")]), "--session", "s", "Go."])
    done = subprocess.run(
        f"{command} {ending}", shell=True, cwd=redea.workspace, env=redea.env, capture_output=True
    )
    assert done.returncode == status and b"Traceback" not in done.stderr
    assert redea.events()[-1]["outcome"] == "done"


def test_a_workspace_beyond_ascii_works_in_the_c_locale(redea):
    folder = redea.write("é/AGENTS.md", "A rule.").parent
    redea.env |= {"LC_ALL": "C", "PYTHONUTF8": "0"}
    redea.run([say("ok")], "-C", folder)
    assert "A rule." in redea.sent()


def test_the_first_message_gives_the_check_the_hosts_and_gits_state(redea):
    new_repository(redea.workspace)
    redea.write("a.txt", "changed")
    redea.write("new.txt", "")
    redea.run([say("Done.")], "--verify", "true", "--set", 'network.allow=["pypi"]')
    first = redea.sent(0)
    assert "only when `true` passes" in first and "Allowed hosts: pypi." in first
    assert r"main) Write a.txt\nNot committed:\n M a.txt\n?? new.txt" in first


def test_describing_git_runs_no_filter_of_the_repositorys(redea):
    new_repository(redea.workspace)
    git(redea.workspace, "config", "filter.x.clean", "touch ran; cat")
    redea.write(".gitattributes", "* filter=x")
    redea.write("a.txt", "two\n")
    redea.run([say("Done.")], "--mode", "ask")
    assert "Write a.txt" in redea.sent(0) and not (redea.workspace / "ran").exists()


def test_a_reminder_costs_a_request_only_when_work_is_open(redea):
    def listed(*statuses):
        return call("todo", items=[{"text": f"#{n}", "status": s} for n, s in enumerate(statuses)])

    steps = [bash(f"echo {n}") for n in range(8)]
    redea.run(
        [listed("doing", "open"), *steps, listed("done", "doing"), bash("true"), say("Done.")]
    )
    assert len(redea.turns) == 12 and "These to-dos are open" not in redea.sent()
    assert "update the list" in redea.sent(9) and "update the list" not in redea.sent(8)
