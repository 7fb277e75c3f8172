"""Whatever the user passes as a prompt reaches the model, or they are told."""

import json
import os
import pwd
import shlex
import subprocess

import pytest

import redea as lib
from redea.config.paths import find_paths
from tests.redaction.samples import noise
from tests.support.cli import REDEA, bash, say, until

pytestmark = pytest.mark.slow


def shell(redea, script, *flags):
    """Run a shell script in which `$REDEA` is redea with these flags."""
    command = shlex.join([*REDEA, *flags])
    done = subprocess.run(
        ["bash", "-c", script.replace("$REDEA", command)],
        cwd=redea.workspace,
        env=redea.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    "script",
    [
        "echo a diff | $REDEA -p review",
        "(sleep 2; printf 'a '; sleep 2; echo diff) | $REDEA -p review",
        "echo a diff > saved; $REDEA -p review < saved",
    ],
)
def test_piped_input_follows_the_prompt(redea, script):
    assert shell(redea, script, "--session", "s", *redea.serve([say("ok")]))[0] == 0
    assert [event["text"] for event in redea.events("user_message")] == ["review\n\na diff"]


def test_resume_takes_piped_input_and_send_says_that_it_does_not(redea):
    redea.run([say("One."), say("Two.")])
    redea("resume", "s", "And this:", stdin=b"a log")
    assert redea.events("user_message")[-1]["text"] == "And this:\n\na log"
    assert "not read" in redea("send", "s", "More.", stdin=b"a log").stderr


def test_a_silent_pipe_does_not_hang_the_run_and_late_input_fails_it(redea):
    script = [bash("touch started; until [ -e sent ]; do sleep 0.05; done"), say("ok")]
    words = [*REDEA, "run", *redea.serve(script), "review"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, cwd=redea.workspace, env=redea.env, text=True, **pipes) as process:
        until((redea.workspace / "started").exists)
        print("late", file=process.stdin, flush=True)
        redea.write("sent", "")
        assert process.wait() == 1
        said = process.stderr.read()
    assert "silent for 10 s" in said and "the model never saw it" in said


def test_a_shell_loop_keeps_the_lines_of_its_file(redea):
    redea.write("tasks", "First\nSecond\n")
    loop = 'while read task; do $REDEA --session "$task" "$task"; done < tasks'
    assert shell(redea, loop, "run", *redea.serve([say("ok")]))[0] == 0
    for task in ("First", "Second"):
        assert [event["text"] for event in redea.events("user_message", task)] == [task]


@pytest.mark.parametrize("prompt", ["Go.", "/greet Ana", "Use gh" + f"p_{noise(36)} now."])
def test_a_session_takes_its_own_prompt_again_and_no_other(redea, prompt):
    redea.write(".claude/commands/greet.md", "Greet $ARGUMENTS.")
    redea.run([say("First.")], prompt=prompt)
    assert redea("run", "--session", "s", prompt).stdout == "First.\n"
    refused = redea("run", "--session", "s", "/greet Bo", status=2)
    assert "redea resume s PROMPT" in refused.stderr and refused.stdout == ""
    assert len(redea.turns) == 1


def test_the_library_refuses_another_prompt_too(program):
    options = program([say("First.")])
    assert [lib.run("Go.", session="s", **options).text for _ in range(2)] == ["First."] * 2
    with pytest.raises(lib.UsageError, match="another prompt"):
        lib.run("Another.", session="s", **options)


def test_an_agent_without_coding_tools_gets_none_of_the_developers_own(redea, program):
    extension = "import redea\n@redea.tool\ndef personal() -> str:\n    'Mine.'\n"
    server = json.dumps({"mcpServers": {"diary": {"command": "true"}}})
    redea.home.mkdir()
    (redea.home / "mine.py").write_text(extension)
    (redea.home / "mcp.json").write_text(server)
    settings = f'extensions = ["{redea.home}/mine.py"]\nprompt.role = "A pirate."'
    (redea.home / "config.toml").write_text(settings)
    redea.write(".mcp.json", server)
    redea.write(".claude/commands/greet.md", "The developer's own words.")
    redea("trust")
    lib.run("/greet", session="s", coding_tools=False, **program([say("Hi."), say("Again.")]))
    redea("resume", "s", "More.")
    sent = "".join(json.dumps(request.body) for request in redea.model.requests)
    assert "More." in sent
    assert [word for word in ("diary", "personal", "pirate", "own words") if word in sent] == []


@pytest.mark.parametrize("environ", [{}, {"HOME": "~"}, {"REDEA_HOME": "~/redea"}])
def test_an_account_without_a_home_is_told_what_to_set(monkeypatch, environ):
    unknown = max(entry.pw_uid for entry in pwd.getpwall()) + 1
    monkeypatch.setattr(os, "getuid", lambda: unknown)
    with pytest.raises(lib.UsageError, match="Set HOME or REDEA_HOME"):
        find_paths(environ)
    assert find_paths({"REDEA_HOME": "/var/lib/redea"}).home.is_absolute()
