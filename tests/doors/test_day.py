"""A working day from the sandbox, as an ordinary user, and what it leaves readable."""

import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright

from tests.doors.test_git import on_server
from tests.doors.test_ports import WAIT, dev_server, free_port, listening
from tests.support import cli
from tests.support.cli import bash, say
from tests.support.git_server import PASSWORD
from tests.support.postgres import PASSWORD as DATABASE_PASSWORD
from tests.support.registry import TOKEN, npm_registry
from tests.support.repositories import git

pytestmark = pytest.mark.system
AS_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def sign_and_check_commits(home, configure):
    """Returns the private key."""
    (key := home / ".ssh/id").parent.mkdir()
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
    (home / "signers").write_text(f"* {key.with_suffix('.pub').read_text()}")
    (hook := home / "hooks/pre-commit").parent.mkdir()
    hook.write_text("#!/bin/sh\necho The hook ran; git diff --cached --check")
    hook.chmod(0o755)
    configure("gpg.format", "ssh")
    configure("user.signingKey", "~/.ssh/id")
    configure("commit.gpgSign", "true")
    configure("core.hooksPath", "~/hooks")
    return key.read_text()


def shown_in_chromium(address):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        (page := browser.new_page()).goto(address)
        return page.inner_text("h1")


def test_a_day(redea, origin, configure, postgres, both_boxes, monkeypatch):
    monkeypatch.setattr(cli, "REDEA", [*AS_USER, *cli.REDEA])
    home, port = redea.root / "home", free_port()
    key = sign_and_check_commits(home, configure)
    registry = redea.stack.enter_context(npm_registry(home))
    redea.env |= {"NPM_TOKEN": TOKEN, "PGPASSWORD": DATABASE_PASSWORD}
    ports = [origin.split(":")[2].partition("/")[0], registry, postgres.port]
    (redea.home / "config.toml").write_text(
        f"network.allow = {[f'127.0.0.1:{one}' for one in ports]}\n"
        f"network.publish = [{port}]\nsandbox.env = ['NPM_TOKEN', 'PGPASSWORD']"
    )
    user = postgres.url.split("//")[1].partition(":")[0]
    page = "node -p \"'<h1>' + require('left-pad')\" > index.html"
    search = (
        f"cat /proc/*/environ /proc/*/cmdline {home}/.git-credentials {home}/.ssh/id; "
        "git config -l; echo url=$(git remote get-url origin) | git credential fill; "
        'find ~ . "${TMPDIR:-/tmp}" -type f -exec cat {} +'
    )
    script = [
        bash(f"id -u; git clone -q {origin} app && cd app && git switch -qc pad"),
        bash(f"npm init -y >/dev/null && npm install -s left-pad && {page}"),
        dev_server(port),
        WAIT,
        bash(f"psql -h 127.0.0.1 -p {postgres.port} -U {user} -Atc 'SELECT 6 * 7' postgres"),
        bash("git add index.html package.json && git commit -qm 'Pad the page'"),
        bash("git push -u origin pad"),
        bash(f"({search}) > $HOME/.found 2>&1 </dev/null; mv $HOME/.found found; env"),
        say("Done."),
    ]
    run = redea.start(script)
    assert shown_in_chromium(listening(redea)["address"]) == "padded"
    redea.write("app/go", "")
    assert f"It pushes pad to {origin}" in run.communicate()[1]
    redea("approve", "s")
    redea("resume", "s")

    texts, app = redea.texts(), redea.workspace / "app"
    assert set(redea.statuses()) == {"ok"}, texts
    assert texts[0].startswith("1000") and texts[4] == "42" and "The hook ran" in texts[5]
    assert (
        "pad" in on_server(redea) and git(app, "rev-parse", "--abbrev-ref", "@{u}") == "origin/pad"
    )
    signers = f"gpg.ssh.allowedSignersFile={home}/signers"
    git(redea.root / "server/app.git", "-c", signers, "verify-commit", "pad")

    # Commands can read the two variables that the user granted, and nothing else.
    readable = (app / "found").read_bytes()
    kept_outside = [PASSWORD, key.splitlines()[3], cli.KEY]
    assert TOKEN.encode() in readable
    assert [secret for secret in kept_outside if secret.encode() in readable] == []
    assert [secret for secret in kept_outside if secret.encode() in redea.stored()] == []
    recorded = str(redea.events()) + redea.sent()
    assert [x for x in (*kept_outside, TOKEN, DATABASE_PASSWORD) if x in recorded] == []
