"""Rules in a session: those that name its tools, and those that the release stored."""

import asyncio
import json
import re

import pytest

from redea.config.ceiling import WorkerCeiling
from redea.config.paths import find_paths
from redea.config.trust import rules_file
from redea.directors.builtin import VERIFY
from redea.engine.log import acquire_log
from redea.engine.services import Services, open_store
from redea.session import events as e
from redea.session.fold import evolve
from redea.session.state import State
from redea.settings.layers import Layer
from tests.support.cli import bash, call, say

EXTENSION = """import redea

@redea.tool(approval=%s)
def publish() -> str:
    return "out"
"""


def with_publish(redea, *, approval=False):
    (path := redea.root / "tools.py").write_text(EXTENSION % approval)
    return "--extension", path


@pytest.mark.parametrize("rule", ["tool(pubish)", "tool(mcp__nowhere)", "tool(x*)"])
def test_a_rule_for_a_tool_that_does_not_exist_is_refused_every_time(redea, rule):
    for _ in range(2):
        said = redea.run([], *with_publish(redea), "--set", f"policy.deny={rule}", status=2).stderr
        assert f"`{rule}` names no tool" in said and "publish" in said


def test_a_rule_can_name_any_tool_that_the_session_could_have(redea):
    redea("mcp", "add", "tracker", "--", "true")
    rules = '["tool(publish)", "tool(apply_patch)", "tool(mcp__tracker__close)", "tool(Bash)"]'
    script = [call("publish"), bash("true"), say("No.")]
    redea.run(script, *with_publish(redea), "--set", f"policy.deny={rules}")
    assert redea.statuses() == ["denied", "denied"]


def test_a_grant_of_a_tool_is_no_grant_of_the_program(redea):
    script = [call("publish"), call("publish"), bash("publish"), say("Done.")]
    redea.run(script, *with_publish(redea, approval=True), "--mode", "ask", status=3)
    assert "tool(publish)" in redea("approve", "s", "--scope", "always").stderr
    assert "bash(publish)" in redea("resume", "s", status=3).stderr
    assert redea.texts() == ["out", "out"]


def test_rules_that_the_release_saved_keep_their_meaning(redea):
    path = rules_file(find_paths(redea.env), str(redea.workspace))
    path.parent.mkdir(parents=True)
    path.write_text('allow = ["publish", "echo a, b", "true", "Bash", "network(example.org:443)"]')
    script = [call("publish"), bash("echo a, b; true"), bash("publish"), say("Done.")]
    redea.run(script, *with_publish(redea, approval=True), "--mode", "ask", status=3)
    assert redea.texts() == ["out", "a, b"]


@pytest.mark.parametrize(
    ("name", "rule", "meaning"),
    [
        ("bash", "publish", "bash(publish)"),
        ("job", "git push", "bash(git push)"),
        ("bash", "bash", "tool(bash)"),
        ("publish", "publish", "tool(publish)"),
        ("mcp", "mcp__a__b", "tool(mcp__a__b)"),
        ("bash", "edit(src/**)", "edit(src/**)"),
    ],
)
def test_a_grant_that_the_release_logged_names_what_was_asked_about(name, rule, meaning):
    state = State()
    evolve(state, e.ApprovalRequested("call", name, "", "", rules=(rule,), seq=1))
    evolve(state, e.ApprovalDecided(1, True, "ana", "session", rules=(rule,), seq=2))
    assert state.grants == [meaning]


def test_a_session_that_recorded_a_void_rule_resumes_and_says_so(redea):
    redea.run([say("First."), bash("touch a"), say("Second.")])
    (recorded,) = redea.events("configured")
    void = {"policy.deny": ["touch made, rm", "touch", "git\u00a0push"]}

    async def record():
        store = await open_store(paths := find_paths(redea.env), redea.env)
        async with acquire_log(Services(store, paths, redea.env), "s") as log:
            log.record(e.Configured(recorded["values"] | void))
            await log.commit()
        await store.close()

    asyncio.run(record())
    assert "touch made, rm" in redea("resume", "s", "Again.").stderr
    assert redea.statuses() == ["denied"]


def test_a_task_cannot_switch_off_its_workers_check(redea):
    own = Layer("the worker", {"model": "anthropic/scripted", "verify.command": "make test"})
    ceiling = WorkerCeiling(find_paths(redea.env), redea.env, str(redea.workspace), [own])
    task = State(requested_settings={"verify.command": ""})
    assert ceiling.configure(task, []).settings[VERIFY] == "make test"


@pytest.mark.parametrize(
    "rule", ["Edit(/src/**)", "Write(/src)", "Edit(/{top}/src)", "Edit({top})"]
)
def test_claude_codes_paths_start_at_the_project(redea, rule):
    rules = json.dumps([rule.format(top=redea.workspace)])
    script = [call("write", path="src/y", content="y"), say("Done.")]
    redea.run(script, "--set", f"policy.deny={rules}")
    assert redea.statuses() == ["denied"]


@pytest.mark.parametrize(
    "rule",
    [
        *("*.env", "package.json", "config/.env", "src/*.py", "prod.tfvars"),
        *("Makefile", "vault", "vault/key", "edit(/vault/**)", "read(/Makefile)"),
    ],
)
def test_a_rule_that_would_miss_the_file_that_it_names_is_refused(redea, rule):
    redea.write("Makefile", "")
    redea.write("vault/key", "")
    model = redea.serve([say("Done.")])
    done = redea("run", *model, "--set", f"policy.deny={json.dumps([rule])}", "Go.", status=2)
    assert repr(rule) in done.stderr and re.search(r'Write "(read|edit)\(', done.stderr)


def test_a_program_may_have_a_dot_or_the_name_of_a_folder(redea):
    redea.write("deploy.sh", "").chmod(0o755)
    for folder in ("git", "task", "etc", "helm"):
        redea.write(f"{folder}/a", "")
    rules = ["deploy.sh", "./deploy.sh", "mkfs.*", "python3.11", "git", "task", "bash(helm)"]
    steps = [bash("./deploy.sh"), bash("cat deploy.sh etc/a"), say("Done.")]
    redea.run(steps, "--set", f"policy.deny={json.dumps([*rules, 'read(/etc/**)'])}")
    assert redea.statuses() == ["denied", "ok"]
