"""The project's root, trust, files as people save them, hooks' limits, and scripts."""

import codecs
import json
import sys
from pathlib import Path

import pytest

from tests.setup.cases import LOG, hook, rules
from tests.support.cli import bash, call, say
from tests.support.repositories import git

pytestmark = pytest.mark.slow

SETTINGS = ".claude/settings.json"
DONE = say("Done.")


def settings(redea, document, name=SETTINGS):
    redea.write(name, json.dumps(document))


def test_deny_needs_no_trust_and_all_else_waits_for_it(redea):
    denied = ["Read(./private.txt)", "Bash(rm:*)", "Edit(migrations/**)", "Agent(Explore)"]
    settings(redea, rules(deny=denied, allow=["Bash(touch:*)"]) | hook("PreToolUse", "touch ran"))
    redea.write("private.txt", "")
    script = [call("read", path="private.txt"), bash("rm private.txt")]
    script += [call("write", path="migrations/1.sql", content=""), bash("touch x"), DONE]
    told = redea.run(script, "--mode", "ask", status=3).stderr
    assert redea.statuses() == ["denied"] * 3 and not (redea.workspace / "ran").exists()
    assert "Not in force from" in told and "hook PreToolUse: touch ran" in told
    report = redea("doctor", status=None).stdout
    assert "used: deny Bash(rm:*)" in report and "needs trust: allow Bash(touch:*)" in report
    assert "not supported: deny Agent(Explore)" in report
    redea("trust")
    redea("approve", "s")
    assert "Not in force" not in redea("resume", "s").stderr
    assert (redea.workspace / "x").exists() and (redea.workspace / "ran").exists()


@pytest.mark.parametrize("has_git", [True, False])
def test_the_root_is_found_from_a_subfolder(redea, has_git):
    if has_git:
        git(redea.workspace, "init", "-q")
    own = 'policy.deny = ["rm", "read(packages/api/key)"]\nsandbox.env = ["STAGE=test"]'
    redea.write(".redea/config.toml", own)
    settings(redea, rules(deny=["Edit(/packages/api/gen/**)"]) | hook("Stop", "pwd >&2; exit 1"))
    redea.write(".claude/skills/ship/SKILL.md", "---\ndescription: Ships it\n---\nShip.")
    redea.write(".claude/agents/critic.md", "---\ndescription: Finds faults\n---\nBe harsh.")
    redea.write(".claude/commands/go.md", "Go on.")
    redea.write("packages/api/key", "")
    redea("trust", "-C", "packages/api")
    script = [bash("rm key"), bash("cat key"), call("write", path="gen/a", content="")]
    told = redea.run(
        [*script, bash("echo $STAGE"), DONE], "-C", "packages/api", prompt="/go"
    ).stderr
    assert redea.statuses() == ["denied"] * 3 + ["ok"] and redea.texts()[3] == "test"
    assert all(words in redea.sent() for words in ("Ships it", "Finds faults", "Go on."))
    assert f"exited with 1. {redea.workspace}\n" in told


def test_a_change_to_claudes_file_ends_only_its_own_trust(redea):
    redea.write(".redea/config.toml", 'sandbox.env = ["STAGE=test"]')
    settings(redea, {"env": {"ZONE": "eu"}})
    redea("trust")
    settings(redea, {"env": {"ZONE": "us"}})
    redea.run([bash("echo $STAGE/$ZONE"), DONE])
    assert redea.texts() == ["test/"]


DENYING = '{\r\n  // Never\r\n  "permissions": {"deny": ["Bash(rm:*)",],},\r\n}'


@pytest.mark.parametrize("data", [codecs.BOM_UTF8 + DENYING.encode(), DENYING.encode("utf-16")])
def test_settings_work_as_people_save_them(redea, data):
    redea.write(SETTINGS, data)
    redea.run([bash("rm x"), DONE])
    assert redea.statuses() == ["denied"]


@pytest.mark.parametrize("text", [DENYING[:-8], "[]", '{"permissions": {"deny": [1]}}'])
def test_a_file_that_cannot_be_understood_stops_the_run(redea, text):
    redea.write(SETTINGS, text)
    assert "may hold rules" in redea.run([DONE], status=2).stderr
    redea.write("CLAUDE.md", "Foreign words")
    redea.run([DONE], "--set", "project.foreign_files=false")
    assert "Foreign words" not in redea.sent()


def test_a_projects_hook_runs_in_the_sandbox_and_the_users_outside(redea, both_boxes):
    home = redea.root / "home"
    settings(redea, hook("SessionStart", f"touch {home}/project"))
    redea.write(
        "../redea-home/config.toml", f'hooks = [{{event = "Stop", command = "touch {home}/own"}}]'
    )
    redea("trust")
    redea.run([DONE])
    assert [path.name for path in home.iterdir()] == ["own"]


def test_a_finished_hook_is_not_run_again_after_an_approval_or_a_kill(redea):
    slow = "test -e go || { touch began; sleep 60; }"
    handlers = [{"command": LOG}, {"command": slow}]
    settings(redea, {"hooks": {"PreToolUse": [{"hooks": handlers}]}} | rules(ask=["Bash"]))
    redea("trust")
    run = redea.start([bash("touch x"), DONE])
    redea.await_file("began")
    run.kill()
    run.wait()
    redea.write("go", "")
    redea("resume", "s", status=3)
    redea("approve", "s")
    redea("resume", "s")
    assert redea.statuses() == ["ok"] and redea.read(".hooks").count("PreToolUse") == 1
    redea.assert_healthy()


def test_the_model_can_edit_what_a_hook_has_formatted_and_a_rewind_takes_it_back(redea):
    settings(redea, hook("PostToolUse", "sed -i s/ugly/tidy/ a", "Write"))
    redea("trust")
    script = [
        call("write", path="a", content="ugly\nend\n"),
        call("edit", path="a", old="end", new=""),
    ]
    redea.run([*script, DONE])
    assert redea.statuses() == ["ok", "ok"] and redea.read("a") == "tidy\n\n"
    assert "A hook then changed a," in redea.sent(1) and redea.sent().count("A hook then") == 1
    redea("rewind", "s", redea.events("user_message")[0]["seq"], "--yes")
    assert not (redea.workspace / "a").exists()


def test_hooks_see_each_file_of_a_patch_and_a_subagents_calls(redea):
    guard = hook("PreToolUse", "! grep -q '/frozen' || exit 2", "Edit|Write")
    guard["hooks"] |= hook("SubagentStop", "exit 1")["hooks"]
    settings(redea, guard)
    redea("trust")
    patch = "*** Begin Patch\n*** Add File: a\n+x\n*** Add File: frozen\n+x\n*** End Patch"
    script = {
        "Do the task.": [call("apply_patch", input=patch), call("task", prompt="Child"), DONE],
        "Child": [call("write", path="frozen", content=""), DONE],
    }
    redea.run(script, "--set", 'model.rules=[{model="scripted", edit_format="patch"}]')
    assert redea.statuses() == ["denied", "ok"] and not (redea.workspace / "frozen").exists()


def test_a_hook_sees_that_each_of_several_edits_replaces_all(redea):
    settings(redea, hook("PreToolUse", LOG, "Edit"))
    redea.write("a.txt", "one one two")
    redea("trust")
    edits = [{"old": "one", "new": "1"}, {"old": "two", "new": "2", "all": False}]
    redea.run([call("edit", path="a.txt", all=True, edits=edits), DONE])
    seen = map(json.loads, filter(None, (redea.workspace / ".hooks").read_text().splitlines()))
    assert [given["tool_input"]["replace_all"] for given in seen] == [True, False]


def test_a_stop_hook_that_always_objects_does_not_hold_the_run_for_ever(redea):
    settings(redea, hook("Stop", "exit 2"))
    redea("trust")
    assert "8 times in a row" in redea.run([say(f"Done {n}.") for n in range(9)]).stderr


def test_hooks_run_around_a_compaction(redea):
    events = ("PreCompact", "PostCompact", "SessionStart")
    settings(
        redea, {"hooks": {name: [{"matcher": "auto|compact", "command": LOG}] for name in events}}
    )
    redea("trust")
    redea.run([bash("seq {i} 1500") | {"repeat": 12}, DONE], "--set", "context.window=12000")
    received = [json.loads(line) for line in redea.read(".hooks").splitlines()]
    assert [one["hook_event_name"] for one in received[:3]] == list(events)


def test_instructions_cannot_import_what_the_agent_may_not_read(redea):
    for name in ("../home/notes.md", "vault/a.md", "denied.md", ".env"):
        redea.write(name, "Classified")
    redea.write("AGENTS.md", "Shared. @~/notes.md @vault/a.md @denied.md @.env")
    redea.write("CLAUDE.md", "@AGENTS.md\nIts own.")
    redea.run([DONE], "--set", "sandbox.hide=vault", "--set", "policy.deny=read(denied.md)")
    assert "Classified" not in redea.sent() and redea.sent().count("Shared.") == 1
    assert "Its own." in redea.sent()


def test_only_a_commands_own_references_are_followed_and_the_rules_hold(redea):
    redea.write(".claude/commands/go.md", "!`touch a` !`rm b` @b $ARGUMENTS")
    redea.write("b", "Classified")
    redea.run([DONE], "--set", 'policy.deny=["rm", "read(b)"]', prompt="/go !`touch c`")
    assert sorted(x.name for x in redea.workspace.glob("?")) == ["a", "b"]
    assert "Classified" not in redea.sent() and "was not run" in redea.sent()


def test_an_agent_has_the_model_and_the_tools_that_its_author_meant(redea):
    head = "model: haiku\ntools: WebSearch, Write\npermissionMode: plan"
    redea.write(".claude/agents/scout.md", f"---\n{head}\n---\nLook.")
    redea.run(
        {"Do the task.": [call("task", prompt="Child", agent="scout"), DONE], "Child": [DONE]}
    )
    (child,) = [turn.body for turn in redea.turns if turn.script == "Child"]
    assert "haiku" in child["model"] and [tool["name"] for tool in child["tools"]] == ["web"]


def test_a_server_of_codex_with_resources_prompts_and_structured_results(redea):
    script = Path(__file__).with_name("library_server.py")
    entry = f'[mcp_servers.library]\ncommand = "{sys.executable}"\nargs = ["{script}"]'
    redea.write("../home/.codex/config.toml", f'model = "o3"\n{entry}')
    calls = [call("mcp", read=name) for name in ("library", "library__books://dune")]
    redea.run(
        [*calls, call("mcp__library__stock"), DONE], prompt="/mcp__library__summarise Dune very dry"
    )
    listed, resource, result = redea.texts()
    assert listed.startswith("library__books://dune") and resource.endswith("A desert planet.")
    text, data = result.split("\n")
    assert (text, json.loads(data)["cwd"]) == ("In stock.", str(redea.workspace))
    assert (
        json.loads(data)["meta"]["redea/idempotency-key"] == redea.events("tool_started")[2]["key"]
    )
    assert "Summarise Dune in this style: very dry" in redea.sent()
    assert "not supported: model" in redea("doctor", status=None).stdout


def test_a_script_reads_the_result_and_goes_on_with_the_session(redea):
    model = redea.serve([bash("touch x"), say("One."), say("Two."), say("Three.")])
    as_json = ["--output-format", "json"]
    first = json.loads(redea("-p", "Go.", *model, *as_json, "--allowedTools", "Read,Grep").stdout)
    assert (first["result"], first["is_error"], first["num_turns"]) == ("One.", False, 2)
    assert first["permission_denials"][0]["tool_input"] == {"command": "touch x"}
    assert redea("-p", "-r", first["session_id"], "More.").stdout == "Two.\n"
    streamed = redea("-p", "-c", "--verbose", "--output-format", "stream-json", stdin=b"Again.")
    messages = [json.loads(line) for line in streamed.stdout.splitlines()]
    assert [one["type"] for one in messages] == ["system", "assistant", "result"]
    assert messages[1]["message"]["content"] == [{"type": "text", "text": "Three."}]


@pytest.mark.parametrize(
    ("words", "way"),
    [
        (["-p", "Go.", "--max-budget-usd", "2"], "--max-cost"),
        (["-p", "--dangerously-skip-permissions", "Go."], "--mode auto"),
        (["run", "--output-format=json", "Go."], "with -p"),
        (["exec", "Go."], "redea run"),
    ],
)
def test_another_harnesss_flag_names_our_way(redea, words, way):
    assert way in redea(*words, status=2).stderr


def test_the_users_own_hooks_guard_and_change_a_copy_and_not_the_real_folder(redea, both_boxes):
    guard = hook("PreToolUse", f"! grep -q '{redea.workspace}/frozen' || exit 2")
    guard["hooks"] |= hook("PostToolUse", 'echo tidy > "$(pwd -P)/a"')["hooks"]
    settings(redea, guard, "../home/.claude/settings.json")
    script = [call("write", path=name, content="") for name in ("frozen", "a")]
    redea.run([*script, bash("cat a"), DONE], "--isolate")
    assert redea.statuses() == ["denied", "ok", "ok"] and redea.texts()[2] == "tidy"
    assert not (redea.workspace / "a").exists()


def test_a_deny_rule_covers_the_scripts_that_its_author_meant(redea):
    settings(redea, rules(deny=["Bash(npm run db:*)"]))
    redea.run([bash("npm run db:reset"), DONE])
    assert redea.statuses() == ["denied"]


def test_restrictions_that_are_not_in_force_are_named(redea):
    redea.write("../home/.codex/config.toml", 'sandbox_mode = "read-only"')
    settings(redea, hook("preToolUse", "exit 2"))
    redea.write(".claude/commands/go.md", "---\ndisallowed-tools: Bash\n---\nUse $ARGUMENTS[1].")
    told = redea.run([DONE], prompt="/go one two").stderr
    assert all(words in told for words in ("sandbox_mode", "preToolUse", "disallowed-tools"))
    assert "Use two." in redea.sent()


def test_hooks_hear_of_a_question_and_of_a_failure(redea):
    settings(
        redea, {"hooks": {name: [{"command": LOG}] for name in ("Notification", "StopFailure")}}
    )
    redea("trust")
    redea.run([bash("touch x"), DONE | {"fault": {"status": 401}}], "--mode", "ask", status=3)
    redea("approve", "s")
    redea("resume", "s", status=1)
    asked, failed = map(json.loads, redea.read(".hooks").splitlines())
    assert "touch x" in asked["message"] and failed["hook_event_name"] == "StopFailure"
