"""A provider's key that comes from a command."""

import json

import pytest

from tests.support.cli import APIS, bash, call, say
from tests.support.gateway import OBLIGING, Gateway, error

RUN = ("run", "--session", "s")
MODEL = "claude-sonnet-5-6"
SCRIPT = [bash("env"), bash("true"), say("Done.")]


def use_command(redea, command, variable="ANTHROPIC_API_KEY"):
    del redea.env["ANTHROPIC_API_KEY"], redea.env["OPENAI_API_KEY"]
    redea.home.mkdir(exist_ok=True)
    text = f"[model.key_commands]\n{variable} = {json.dumps(command)}\n"
    (redea.home / "config.toml").write_text(text)


def numbered_keys(redea):
    """A command that prints another key each time."""
    return f"echo >> {redea.root}/runs; echo printed-$(wc -l < {redea.root}/runs)-token"


def keys_sent(gateway):
    return [x.headers.get("authorization", "").removeprefix("Bearer ") for x in gateway.requests]


@pytest.mark.parametrize("api", APIS)
def test_the_command_runs_once_and_its_key_is_never_recorded(redea, api):
    is_anthropic = api == "anthropic"
    use_command(redea, numbered_keys(redea), f"{api.partition('-')[0].upper()}_API_KEY")
    gateway = Gateway(redea, SCRIPT, lambda _: None, api, MODEL if is_anthropic else "gpt-4.1")
    redea(*RUN, *gateway.flags, "Go.")
    assert keys_sent(gateway) == ["printed-1-token"] * 3
    recorded = repr(redea.events()) + repr([sent.body for sent in gateway.requests])
    assert "Done." in recorded and "printed-" not in recorded


def test_a_key_that_a_call_prints_is_redacted_also_when_a_resumed_run_begins_with_it(redea):
    (file := redea.root / "vault").write_text("printed-1-token\r\n", "utf-8-sig")
    use_command(redea, f"cat {file}")
    redea.write("notes", "I saw printed-1-token")
    script = [bash("cat notes"), bash(f"cat {file}", outside=True), say("Done.")]
    gateway = Gateway(redea, script, lambda _: None, model=MODEL)
    redea(*RUN, *gateway.flags, "Go.", status=3)
    redea("approve", "s")
    redea("resume", "s")
    assert ["[redacted:ANTHROPIC_API_KEY]" in text for text in redea.texts()] == [True, True]
    assert "printed-" not in repr(redea.events()) + repr([x.body for x in gateway.requests])
    assert keys_sent(gateway) == ["printed-1-token"] * 3


def test_doctor_tries_the_command_and_names_one_that_no_provider_uses(redea):
    use_command(redea, "echo printed-1-token")
    gateway = Gateway(redea, OBLIGING, lambda _: None, model=MODEL)
    stray = ("--set", 'model.key_commands.OPENAI_KEY="true"')
    shown = redea("doctor", "--live", *gateway.flags, *stray).stdout
    assert "✓ cut" in shown and set(keys_sent(gateway)) == {"printed-1-token"}
    assert "No provider reads OPENAI_KEY" in shown and "Did you mean OPENAI_API_KEY?" in shown


def test_claude_codes_helper_is_named_until_there_is_a_key(redea):
    (file := redea.root / "home/.claude/settings.json").parent.mkdir()
    file.write_text(json.dumps({"apiKeyHelper": numbered_keys(redea)}))
    shown = redea("config", "model.name", env={"ANTHROPIC_API_KEY": "", "OPENAI_API_KEY": ""})
    assert "apiKeyHelper" in shown.stderr and "model.key_commands" in shown.stderr
    shown = redea("config", "model.name", "--model", "sonnet", env={"ANTHROPIC_API_KEY": ""})
    assert "apiKeyHelper" in shown.stderr
    use_command(redea, "echo printed-1-token")
    assert not redea("config", "model.name").stderr and not (redea.root / "runs").exists()


def test_an_expired_key_is_renewed_without_a_failure(redea):
    def expire(sent):
        is_old = len(gateway.requests) > 1 and "printed-1" in sent.headers["authorization"]
        return error(401, "The token has expired.") if is_old else None

    use_command(redea, numbered_keys(redea))
    gateway = Gateway(redea, SCRIPT, expire, model=MODEL)
    redea(*RUN, *gateway.flags, "Go.")
    assert keys_sent(gateway) == ["printed-1-token"] * 2 + ["printed-2-token"] * 2
    assert not redea.events("request_failed")


@pytest.mark.parametrize(("changes", "requests"), [(True, 2), (False, 1)])
def test_a_key_that_stays_refused_ends_the_run_and_is_not_shown(redea, changes, requests):
    use_command(redea, numbered_keys(redea) if changes else "echo printed-1-token")
    gateway = Gateway(redea, [], lambda x: error(401, x.headers["authorization"]), model=MODEL)
    shown = redea(*RUN, *gateway.flags, "Go.", status=1).stderr
    assert "from the command for ANTHROPIC_API_KEY" in shown and "printed-" not in shown
    assert len(gateway.requests) == requests


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("echo printed-token; echo Sign in first. >&2; exit 3", "status 3: Sign in first."),
        ("true", "must print the key alone"),
        ("echo printed-token; echo user: me", "must print the key alone"),
        (r"printf 'printed-\377'", "must print the key alone"),
        ("yes printed-token", "far more than a key"),
        ("yes >&2", "far more than a key"),
    ],
)
def test_a_command_that_gives_no_key_says_why(redea, command, reason):
    use_command(redea, command)
    gateway = Gateway(redea, SCRIPT, lambda _: None, model=MODEL)
    shown = redea(*RUN, *gateway.flags, "Go.", status=1).stderr
    assert reason in shown and "model.key_commands" in shown and "printed-" not in shown
    assert not gateway.requests


def test_a_variable_that_is_set_comes_first(redea):
    use_command(redea, "exit 1")
    gateway = Gateway(redea, [say("Done.")], lambda _: None, model=MODEL)
    redea(*RUN, *gateway.flags, "Go.", env={"ANTHROPIC_AUTH_TOKEN": "exported"})
    assert keys_sent(gateway) == ["exported"]


def test_a_subagent_uses_the_command_too(redea):
    use_command(redea, "echo printed-1-token")
    script = {"Go.": [call("task", prompt="Look."), say("Done.")], "Look.": [say("Seen.")]}
    gateway = Gateway(redea, script, lambda _: None, model=MODEL)
    redea(*RUN, *gateway.flags, "Go.")
    assert keys_sent(gateway) == ["printed-1-token"] * 3


def test_another_makers_model_at_another_address_does_not_get_the_key(redea):
    use_command(redea, "echo sk-ant-printed")
    gateway = Gateway(redea, [say("Done.")], lambda _: None, model="qwen")
    redea(*RUN, *gateway.flags, "Go.")
    assert keys_sent(gateway) == [""]


@pytest.mark.parametrize("command", ["vault-for-test", "bin/vault-for-test"])
@pytest.mark.parametrize("words", [(*RUN, "Go."), ("doctor", "--live")])
def test_a_program_in_the_workspace_cannot_stand_in_for_the_command(redea, command, words):
    program = redea.workspace / "bin" / "vault-for-test"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho planted-key\n")
    program.chmod(0o755)
    redea.env["PATH"] = f"{program.parent}:{redea.env['PATH']}"
    use_command(redea, command)
    gateway = Gateway(redea, SCRIPT, lambda _: None, model=MODEL)
    done = redea(*words, *gateway.flags, status=1)
    assert "status 127" in done.stdout + done.stderr and not gateway.requests


def test_an_untrusted_project_cannot_set_a_command(redea):
    (redea.workspace / ".redea").mkdir()
    text = f'[model.key_commands]\nANTHROPIC_API_KEY = "{numbered_keys(redea)}"\n'
    (redea.workspace / ".redea" / "config.toml").write_text(text)
    del redea.env["ANTHROPIC_API_KEY"]
    gateway = Gateway(redea, [say("Done.")], lambda _: None, model=MODEL)
    shown = redea(*RUN, *gateway.flags, "Go.").stderr
    assert "redea trust" in shown and not (redea.root / "runs").exists()


def test_a_command_makes_its_provider_the_default_and_doctor_does_not_run_it(redea):
    use_command(redea, numbered_keys(redea), "OPENAI_API_KEY")
    assert "openai/gpt-" in redea("doctor", status=None).stdout
    assert not (redea.root / "runs").exists()
