"""Calls as models write them after training in other harnesses."""

import json
import re

import pytest

from redea.session.messages import Call, arguments_of
from redea.tools.aliases import with_translation
from redea.tools.catalog import BY_NAME
from tests.engine.test_subagents import MAIN, child_results
from tests.support.cli import bash, call, processes_with, say, together, until


def understood(name, /, **arguments):
    found = with_translation(Call("1", name, json.dumps(arguments)), BY_NAME).understood
    return found.name, arguments_of(found)


@pytest.mark.parametrize(
    ("name", "given", "meant", "arguments"),
    [
        ("shell", {"cmd": ["bash", "-lc", "a | b"]}, "bash", {"command": "a | b"}),
        ("bash", {"command": ["echo", "a; b"]}, "bash", {"command": "echo 'a; b'"}),
        ("Bash", {"timeout": 120000, "description": "d"}, "bash", {"timeout": 120}),
        ("bash", {"timeout_ms": 1500}, "bash", {"timeout": 1.5}),
        ("bash", {"timeout": 7200}, "bash", {"timeout": 7200}),
        ("read", {"view_range": [5, 9]}, "read", {"offset": 5, "limit": 5}),
        ("read", {"start_line": 3, "end_line": 3}, "read", {"offset": 3, "limit": 1}),
        ("read", {"path": "a", "file_path": "b"}, "read", {"path": "a", "file_path": "b"}),
        ("Glob", {"pattern": "*.py"}, "search", {"glob": "*.py"}),
        ("TodoWrite", {"todos": '["a"]'}, "todo", {"items": ["a"]}),
        ("job", {"bash_id": 1, "until": "x"}, "job", {"id": 1, "until": "x", "action": "wait"}),
        ("mcp__a__b", {"x": 1}, "mcp", {"call": "a__b", "arguments": {"x": 1}}),
    ],
)
def test_a_call_is_translated_without_loss(name, given, meant, arguments):
    assert understood(name, **given) == (meant, arguments)


def test_other_names_work_and_the_provider_gets_them_back_as_written(redea):
    redea.write("sub/a.txt", "one\n")
    redea.run(
        [
            call("read", file_path="sub/a.txt"),
            call("edit", file_path="sub/a.txt", old_string="one", new_string="two"),
            call("write", file_path="b.json", content={"a": [1]}),
            bash("cat a.txt; cd ..", workdir="sub", description="Show it"),
            bash("pwd"),
            bash("sleep 600", run_in_background=True),
            bash("touch never", sandbox=False),
            bash("touch never", workdir="nowhere"),
            say("Done."),
        ]
    )
    assert redea.statuses() == ["ok"] * 6 + ["error"] * 2
    assert redea.texts()[3:5] == ["two", str(redea.workspace)] and "job 1" in redea.texts()[5]
    assert "`sandbox`" in redea.texts()[6] and not (redea.workspace / "never").exists()
    assert json.loads(redea.read("b.json")) == {"a": [1]}
    assert "old_string" in redea.sent() and "old_string" not in str(redea.turns[0].body)
    assert "edit sub/a.txt" in redea("show", "s").stdout
    redea.assert_healthy()


def test_rules_and_hooks_see_the_translation(redea):
    redea.write("private/key", "words")
    hook = redea.root / "hook.py"
    hook.write_text(
        "import redea\n@redea.before_call\ndef guard(name, arguments):\n"
        "    return 'Guarded.' if (name, arguments.get('path')) == ('write', 'x') else None\n"
        "@redea.tool\ndef size(path: str, max_depth: int) -> str:\n    return path * max_depth\n"
    )
    script = [
        call("Read", file_path="private/key"),
        bash("cat key", workdir="private"),
        call("Write", filePath="x", content=""),
        call("size", file_path="ab", maxDepth=2),
        call("size", path="ab", max_depth=2, force=True),
        say("Done."),
    ]
    rules = 'policy.deny=["read(private/**)"]'
    redea.run(script, "--set", rules, "--extension", hook)
    assert redea.statuses() == ["denied", "denied", "denied", "ok", "error"]
    assert redea.texts()[3] == "abab" and "`force`" in redea.texts()[4]


def test_subagent_type_explore_only_reads(redea):
    look = call("task", prompt="Look", subagent_type="Explore", description="Look around")
    redea.run({MAIN: [look, say("Done.")], "Look": [bash("touch x"), say("Seen.")]})
    assert child_results(redea)[0]["status"] == "error" and not (redea.workspace / "x").exists()


def test_a_failed_edit_stops_the_writing_calls_after_it(redea):
    redea.write("f", "one\n")
    reply = together(
        call("edit", path="f", old="absent", new="x"),
        bash("touch committed"),
        call("write", path="g", content=""),
        call("read", path="f"),
        bash("cat f"),
    )
    redea.run([call("read", path="f"), reply, bash("touch later"), say("Done.")])
    assert redea.statuses() == ["ok", "error", "cancelled", "cancelled", "ok", "ok", "ok"]
    assert "an earlier edit in this reply failed" in redea.texts()[2]
    assert {path.name for path in redea.workspace.iterdir()} == {"f", "later"}
    redea.assert_healthy()


def test_the_options_of_grep_are_honoured(redea):
    redea.write("a.py", "one\nhit 1\ntwo\nthree\nhit 2\nfour\n")
    redea.write("b.rs", "hit 3\n")
    wanted = [
        ({"type": "py", "-A": 1, "head_limit": 1}, "a.py:2:hit 1\n3-two\n[There are more."),
        ({"path": "a.py", "-B": 1, "offset": 1}, "4-three\na.py:5:hit 2"),
        ({"glob": "*.py, *.rs", "output_mode": "count"}, "a.py:2\nb.rs:1"),
        ({"type": "rust"}, "b.rs:1:hit 3"),
    ]
    searches = [call("Grep", pattern="hit", **options) for options, _ in wanted]
    redea.run([*searches, call("Read", file_path="a.py", offset=-1), say("Done.")])
    *found, end = redea.texts()
    assert [text.partition(" Narrow")[0] for text in found] == [text for _, text in wanted]
    assert "four" in end and "hit" not in end and "head_limit" not in str(redea.turns[0].body)


def test_a_job_that_ends_just_before_it_is_waited_for_is_not_told_twice(redea):
    def let_it_end(record):
        if record.step == 2:
            redea.write("go", "")
            until(lambda: not processes_with(marker))

    marker = f"{redea.root.name}-job"
    work = "echo 1$$; until [ -e go ]; do sleep 0.02; done; echo END$$"
    script = [
        bash(f"sh -c '{work}' {marker}", background=True),
        call("job", id=1, until="1"),
        call("job", id=1, action="wait"),
        say("Done."),
    ]
    redea.run(script, before_reply=let_it_end)
    assert redea.texts()[2].startswith("END") and len(re.findall(r"END\d", redea.sent())) == 1


def test_recall_finds_code_that_the_model_wrote(redea):
    code = 'import os\ndef like(x):\n    return "a"'
    script = [call("write", path="a.py", content=code), call("recall", query="def like"), say(".")]
    redea.run(script)
    assert 'def like(x):\n    return "a"' in redea.texts()[1]


def test_the_model_is_told_when_its_tmp_is_gone(redea):
    redea.run([bash("touch /tmp/helper"), say("Done."), say("Again.")])
    redea("resume", "s", "More.")
    assert "/tmp was emptied" in redea.sent()
