"""Files as people really save them are read, or refused with the cause."""

import json

import pytest

from tests.support.cli import bash, call, say

SENTENCES = {
    "shift_jis": "コミットする前に必ずテストを実行してください。",
    "cp1251": "Перед коммитом всегда запускай тесты.",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_instructions_and_piped_input_in_a_legacy_encoding(redea, encoding):
    sentence = SENTENCES[encoding]
    redea.write("AGENTS.md", f"1. {sentence}".encode(encoding))
    redea("run", *redea.serve([say("Done.")]), "-", stdin=f"2. {sentence}".encode(encoding))
    assert f"1. {sentence}" in redea.sent() and f"2. {sentence}" in redea.sent()


def test_names_in_another_case_are_used(redea):
    redea.write("agents.md", "Root rule.")
    redea.write("Claude.md", "Second rule.")
    redea.write("api/claude.md", "Nested rule.")
    redea.write("api/a.py", "pass\n")
    redea.write(".claude/skills/pdf/skill.md", "Fills forms.")
    redea.write(".claude/commands/go.MD", "Expanded: $ARGUMENTS")
    redea.run([call("read", path="api/a.py"), say("Done.")], prompt="/go\nnow")
    for text in (
        "Root rule.",
        "Second rule.",
        "Nested rule.",
        "pdf: Fills forms.",
        "Expanded: now",
    ):
        assert text in redea.sent()


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('model = "a/b"\nmodel.effort = "high"', "model.name"),
        ('model.effort = "high"\nmodel = "a/b"', "model.name"),
        ('model = "a/b"\n[model.providers.x]\napi = "chat"', "model.name"),
        ('sandbox = "none"\n[sandbox]\nhide = []', "sandbox.backend"),
    ],
)
def test_a_short_key_beside_its_table_is_explained(redea, text, advice):
    redea.write(".redea/config.toml", text)
    assert f"Write `{advice} = …`" in redea("config", status=2).stderr


def test_an_mcp_server_that_is_not_enabled_is_off(redea):
    entries = {"old": {"command": "old", "enabled": False}, "bare": {"enabled": "false"}}
    entries["kept"] = {"command": "kept", "enabled": True}
    redea.write("../redea-home/mcp.json", json.dumps({"mcpServers": entries}))
    done = redea.run([say("Done.")], "--set", 'mcp.servers.set={command="set", enabled=false}')
    [listed] = [e["text"] for e in redea.events("notice") if e["topic"] == "MCP servers"]
    assert "kept" in listed and not any(f"- {name}" in listed for name in ("old", "bare", "set"))
    assert "left out" not in done.stderr


def test_too_many_commands_are_refused_and_not_dropped(redea):
    for number in range(5001):
        redea.write(f".claude/commands/c{number}.md", "Do it.")
    assert "over 5,000 commands" in redea.run([], prompt="/c999", status=2).stderr


def test_a_schema_may_have_comments_and_trailing_commas(redea):
    path = redea.write("s.json", '// Why\n{"const": "a//b", /* only this */}\n')
    assert redea.run([say('"a"'), say('"a//b"')], "--schema", path).stdout == '"a//b"\n'


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.json", '/* a\nb */ {\n"type": "object"\n"required": []}', "',' delimiter: line 4"),
        ("s.json", '{"maximum": NaN}', "NaN is not a JSON value"),
        ("s.json", "{\u201ctype\u201d: 1}", "left double quotation mark"),
        (".redea/config.toml", "\nbudget.steps =\xa05", "no-break space"),
    ],
)
def test_a_mistake_in_a_file_is_named(redea, name, text, cause):
    redea.write("s.json", "{}")
    redea.write(name, text)
    assert cause in redea.run([], "--schema", "s.json", status=2).stderr


@pytest.mark.parametrize(("count", "words"), [(200, 40), (900, 2)])
def test_many_skills_fit_a_small_window(redea, count, words):
    for number in range(count):
        redea.write(f".agents/skills/s{number:03}/SKILL.md", "Does one of many things. " * words)
    done = redea.run([bash("true"), say("Done.")], "--set", "context.window=32000")
    assert f"The list of {count} skills is too long" in done.stderr
    assert "s000: Does one" in redea.sent() and not redea.events("compaction")
    assert "s199: Does one" in redea.sent() or "more, in " in redea.sent()


def test_a_command_over_the_limit_is_refused(redea):
    redea.write(".claude/commands/big.md", "Do this. " * 8000)
    redea.write("../home/.claude/commands/big.md", "Another command.")
    assert "over the limit of 64 KB" in redea.run([], prompt="/big", status=2).stderr
    assert not redea.model.requests
    redea.run([say("Done.")])
    assert "over the limit of 64 KB" in redea("resume", "s", "/big", status=1).stderr
    assert len(redea.turns) == 1


def test_an_argument_is_never_printed_raw(redea):
    error = redea("sessions", "\x1b[2J", status=2).stderr
    assert "\x1b" not in error and r"\x1b[2J" in error


def test_a_list_that_fills_the_window_is_named(redea):
    for number in range(40):
        redea.write(f".claude/agents/a{number}.md", "Reviews one of many things. " * 30)
    script = [bash("echo {i}") | {"repeat": 30}]
    error = redea.run(script, "--set", "context.window=9000", status=1).stderr
    assert "the text about agents" in error and "AGENTS.md" not in error
