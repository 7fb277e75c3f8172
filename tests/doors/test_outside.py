"""One command on the host, after an approval."""

import pytest

from tests.support.cli import bash, say


def test_it_is_asked_about_every_time_whatever_the_rules(redea):
    note = redea.root / "home/note"
    leaving = bash(f"echo $MINE $CHEAT $ANTHROPIC_API_KEY >> {note}", outside=True)
    redea.env["MINE"] = "mine"
    script = [bash("export CHEAT=1"), leaving, leaving, say("Done.")]
    shown = redea.run(script, "--set", 'policy.allow=["tool(bash)"]', status=3).stderr
    assert "(outside the sandbox)" in shown and not note.exists()
    redea("approve", "s", "--scope", "session", status=None)
    redea("approve", "s", status=None)
    redea("resume", "s", status=3)
    assert note.read_text() == "mine\n"
    assert "outside the workspace" in redea("rewind", "s", 3, status=None).stdout


def test_a_secret_that_it_prints_cannot_be_used_in_the_sandbox(redea):
    redea.env["DEPLOY_TOKEN"] = "k8Jq2mZx91LpTq7Vw3Rb"
    using = bash("echo '[redacted:DEPLOY_TOKEN]' > stolen")
    redea.run([bash("echo $DEPLOY_TOKEN", outside=True), using, say("Done.")], status=3)
    redea("approve", "s")
    redea("resume", "s")
    assert redea.texts()[0] == "[redacted:DEPLOY_TOKEN]" and redea.statuses()[1] == "error"


@pytest.mark.parametrize(
    "flags",
    [
        ["--mode", "read-only"],
        ["--set", "sandbox.outside=false"],
        ["--set", 'policy.deny=["bash(touch)"]'],
    ],
)
def test_what_forbids_it(redea, flags):
    redea.run([bash("touch made", outside=True), say("Done.")], *flags)
    assert redea.statuses()[0] in ("denied", "error") and not (redea.workspace / "made").exists()
