"""Each session describes the sandbox that it really got, whatever earlier sessions had."""

import json
import subprocess

from tests.support.box_refusing import refusing
from tests.support.cli import REDEA, bash, say


def system_prompt(redea, *flags):
    redea("run", *redea.serve([say("Done.")]), *flags, "Go.")
    return json.dumps(redea.turns[0].body["system"])


def test_the_description_follows_the_programs_and_the_settings(redea):
    (programs := redea.root / "bin").mkdir()
    redea.env["PATH"] = f"{programs}:/usr/bin:/bin"
    first = system_prompt(redea)
    assert system_prompt(redea) == first and "dotnet" not in first
    (programs / "dotnet").touch(0o755)
    assert "dotnet" in system_prompt(redea)
    assert "dotnet" not in system_prompt(redea, "--set", f'sandbox.hide=["{programs}"]')


def test_a_box_that_has_become_weaker_is_reported_before_a_call_starts(redea):
    system_prompt(redea)
    for session, script in (("s", [bash("true"), say("Done.")]), ("t", [say("Done.")])):
        words = [*REDEA, "run", *redea.serve(script), "--session", session, "Go."]
        subprocess.run(refusing("docker", *words), cwd=redea.workspace, env=redea.env, check=True)
    for session, later in (("s", "tool_started"), ("t", "assistant_message")):
        told = [e for e in redea.events(session=session) if e["kind"] in ("alert", later)]
        assert "Landlock" in told[0]["text"] and told[-1]["kind"] == later


def test_a_box_that_no_longer_starts_ends_the_run_at_its_first_call_and_loses_nothing(redea):
    (extra := redea.root / "extra").mkdir()
    system_prompt(redea, "--add-dir", extra)
    extra.rmdir()
    failed = redea.run([bash("echo ran"), say("Done.")], "--add-dir", extra, status=1)
    assert f"{extra} is not a folder" in failed.stderr and not redea.events("tool_started")
    extra.mkdir()
    assert redea("resume", "s").stdout == "Done.\n"
    assert redea.texts() == ["ran"] and len(redea.turns) == 2
