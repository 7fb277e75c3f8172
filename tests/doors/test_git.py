"""Git in the sandbox with the user's login, key, hooks and settings."""

import json
import shlex
import subprocess

import pytest

from tests.support.cli import bash, say
from tests.support.git_server import PASSWORD
from tests.support.repositories import commit, git, new_repository

pytestmark = pytest.mark.slow

COMMIT = "git commit -q --allow-empty -m Work"
ALLOW_PUSH = ["--set", 'policy.allow=["bash(git push)"]']


def on_server(redea):
    return git(redea.root / "server/app.git", "for-each-ref", "--format=%(refname:short)").split()


def cloned(redea, url):
    git(redea.root, "clone", "-q", "server/app.git", "workspace")
    git(redea.workspace, "remote", "set-url", "origin", url)


def test_a_push_waits_for_an_approval_that_names_its_remote_and_refs(redea, origin, both_boxes):
    cloned(redea, origin)
    work = f"git switch -qc fix && head -c 3000000 /dev/urandom > big && git add big && {COMMIT}"
    search = "env; git config -l; echo url=$(git remote get-url origin) | git credential fill"
    script = [
        bash(f"git clone -q {origin.replace('app', 'old')} $HOME/copy && git fetch && {work}"),
        bash("git push -u origin fix"),
        bash(f"{search}; cat ~/.git-credentials"),
        say("Done."),
    ]
    assert f"It pushes fix to {origin}" in redea.run(script, status=3).stderr
    assert redea.statuses() == ["ok"] and on_server(redea) == ["main"]
    redea("approve", "s")
    redea("resume", "s")
    assert redea.statuses()[1] == "ok" and on_server(redea) == ["fix", "main"]
    assert git(redea.workspace, "rev-parse", "--abbrev-ref", "@{u}") == "origin/fix"
    assert "could not read Username" in redea.texts()[2] and "[redacted" not in redea.sent()
    assert PASSWORD.encode() not in redea.stored() and PASSWORD not in redea.sent()


def test_an_approval_covers_no_other_push(redea, origin):
    cloned(redea, origin)
    redea.write("more.sh", "git push origin HEAD:other; git push origin :fix")
    script = [bash("sh more.sh"), bash("git push origin HEAD:fix; sh more.sh"), say("Done.")]
    redea.run(script, status=3)
    assert "refused to push other" in redea.texts()[0]
    redea("approve", "s")
    redea("resume", "s")
    assert on_server(redea) == ["fix", "main"] and "the deletion of fix" in redea.texts()[1]


@pytest.mark.system
def test_an_approved_push_needs_no_allowed_host_and_opens_no_more(redea, origin, configure, ssh):
    *command, login = ssh
    configure("core.sshCommand", shlex.join([*command, "-oHostName=127.0.0.1"]))
    cloned(redea, f"{login.partition('@')[0]}@forge:{redea.root}/server/app.git")
    approved = bash("git push origin HEAD:fix; git fetch")
    elsewhere = bash("git push other:app.git HEAD:fix")
    redea.run([approved, bash("git push origin HEAD:later"), elsewhere, say("Done.")], status=3)
    redea("approve", "s", "--scope", "session")
    redea("resume", "s")
    assert on_server(redea) == ["fix", "later", "main"]
    assert ["refused a connection" in text for text in redea.texts()] == [True, False, True]


@pytest.mark.parametrize("how", ["origin +main", "--force-with-lease", "origin :fix", "--mirror"])
def test_a_grant_for_pushes_does_not_cover_one_that_forces_or_deletes(redea, origin, how):
    cloned(redea, origin)
    ordinary, destructive = bash("git push origin HEAD:fix"), bash(f"git push {how}")
    redea.run([ordinary, ordinary, destructive, destructive, say("Done.")], status=3)
    redea("approve", "s", "--scope", "session")
    asked = redea("resume", "s", status=3).stderr
    assert redea.statuses() == ["ok", "ok"] and on_server(redea) == ["fix", "main"]
    assert "It is forced" in asked or "pushes or deletes fix" in asked
    redea("approve", "s", "--scope", "session")
    redea("resume", "s")
    assert len(redea.statuses()) == 4 and redea.statuses()[2] == "ok"


def test_a_remote_in_a_folder_outside_the_sandbox_is_named_with_its_grant(redea, origin):
    cloned(redea, redea.root / "server/app.git")
    redea.run([bash("git push origin HEAD:fix"), say("Done.")])
    assert f"--add-dir {redea.root}/server/app.git" in redea.texts()[0]


def test_rules_judge_the_push_that_is_really_made(redea, origin):
    cloned(redea, origin)
    redea.write("release.sh", f"git push origin HEAD:release; {COMMIT}; git push")
    before = git(redea.workspace, "rev-parse", "main")
    rules = ["--set", 'policy.deny=["bash(git push origin main)"]']
    redea.run([bash("sh release.sh"), say("Done.")], *ALLOW_PUSH, *rules)
    assert on_server(redea) == ["main", "release"] and "policy.deny" in redea.texts()[0]
    assert git(redea.root / "server/app.git", "rev-parse", "main") == before


def test_the_login_serves_only_git_and_only_allowed_hosts(redea, origin, configure):
    configure("core.sshCommand", "printf 'hostname two..dots.invalid\\nport 22\\n'; :")
    place = origin.replace("://", "/").replace(":", "%3A")
    script = [
        bash(f"curl -s --path-as-is http://git.redea.invalid/{place}/../../api/tokens"),
        bash("git ls-remote https://unlisted.invalid/app.git"),
        bash("echo 'I owe you' | curl -s --data-binary @- http://git.redea.invalid/sign"),
        bash("$GIT_SSH_COMMAND somewhere.invalid 'cat .ssh/id_rsa'"),
        bash("$GIT_SSH_COMMAND two..dots.invalid \"git-upload-pack 'app.git'\""),
        say("Done."),
    ]
    redea.run(script)
    path, host, signing, shell, misspelled = redea.texts()
    assert "is not a host name" in misspelled
    assert "only for git's" in path and "only for git's" in shell
    assert "network.allow" in host and "Only a commit or a tag" in signing


def test_the_login_can_be_turned_off(redea, origin):
    redea.run([bash(f"git ls-remote {origin}"), say("Done.")], "--set", "sandbox.git_login=false")
    assert "could not read Username" in redea.texts()[0]


def test_a_repositorys_own_helper_does_not_run_outside(redea, origin):
    cloned(redea, origin)
    (redea.root / "home/.git-credentials").unlink()
    git(redea.workspace, "config", "credential.helper", f"!touch {redea.root}/ran")
    redea.run([bash("git fetch"), say("Done.")])
    assert "sandbox.git_login=true" in redea.texts()[0] and not (redea.root / "ran").exists()


@pytest.mark.system
def test_fetch_and_push_over_ssh(redea, origin, configure, ssh, both_boxes):
    *command, login = ssh
    port = command[2].removeprefix("-p")
    configure("core.sshCommand", shlex.join(command))
    cloned(redea, f"ssh://{login}:{port}{redea.root}/server/app.git")
    redea.write("more.sh", "git push origin HEAD:other")
    script = [
        bash(f"git fetch && {COMMIT}"),
        bash("git push origin HEAD:fix; sh more.sh"),
        say("."),
    ]
    redea.run(script, "--set", f'network.allow=["127.0.0.1:{port}"]', status=3)
    redea("approve", "s")
    redea("resume", "s")
    assert redea.statuses()[0] == "ok" and on_server(redea) == ["fix", "main"]
    assert "refused to push other" in redea.texts()[1]


@pytest.mark.system
@pytest.mark.parametrize("kind", ["ssh", "openpgp"])
def test_commits_and_tags_are_signed_with_a_key_that_stays_outside(redea, configure, kind):
    new_repository(redea.workspace)
    home, key = redea.root / "home", redea.root / "home/.ssh/id"
    if kind == "ssh":
        key.parent.mkdir()
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
        (home / "signers").write_text(f"* {key.with_suffix('.pub').read_text()}")
        configure("gpg.ssh.allowedSignersFile", home / "signers")
        configure("user.signingKey", "~/.ssh/id")
    else:
        making = ["gpg", "--batch", "--passphrase=", "--quick-gen-key", "User <user@example.com>"]
        subprocess.run([*making, "ed25519"], env=redea.env, check=True, capture_output=True)
        redea.stack.callback(subprocess.run, ["gpgconf", "--kill", "all"], env=redea.env)
    configure("gpg.format", kind)
    configure("commit.gpgSign", "true")
    redea.run([bash(f"{COMMIT} && git tag -s v1 -m One"), bash("ls ~/.ssh ~/.gnupg"), say(".")])
    assert redea.statuses() == ["ok", "error"]
    for check in (["verify-commit", "HEAD"], ["verify-tag", "v1"]):
        subprocess.run(["git", *check], cwd=redea.workspace, env=redea.env, check=True)


@pytest.mark.parametrize("how", ["global", "linked"])
def test_the_users_hooks_run(redea, configure, how):
    new_repository(redea.workspace)
    (hook := redea.root / "home/hooks/pre-commit").parent.mkdir()
    hook.write_text("#!/bin/sh\necho Not today; exit 1")
    hook.chmod(0o755)
    if how == "global":
        configure("core.hooksPath", "~/hooks")
    else:
        (redea.workspace / ".git/hooks/pre-commit").symlink_to(hook)
    redea.run([bash(COMMIT), say("Done.")])
    assert redea.statuses() == ["error"] and "Not today" in redea.texts()[0]


def test_harmless_settings_are_written_and_others_are_a_question(redea, both_boxes):
    new_repository(redea.root / "lib")
    new_repository(redea.workspace)
    git(redea.workspace, "submodule", "add", "-q", redea.root / "lib", "lib")
    git(redea.workspace, "commit", "-qm", "Add lib")
    git(redea.workspace, "submodule", "deinit", "-q", "lib")
    script = [
        bash("git remote add up https://example.org/a.git && git submodule update --init"),
        bash("git config core.hooksPath .husky/_ && git branch -m main trunk"),
        bash("git remote rename up upstream; git config core.hooksPath"),
        say("Done."),
    ]
    assert "hooksPath = .husky/_" in redea.run(script, status=3).stderr
    assert redea.statuses() == ["ok", "ok", "error"] and "held back" in redea.texts()[1]
    assert redea.read("lib/a.txt") == "one\n" and "husky" not in redea.read(".git/config")
    redea("approve", "s")
    redea("resume", "s")
    assert git(redea.workspace, "config", "core.hooksPath") == ".husky/_"
    assert git(redea.workspace, "remote") == "upstream"


def test_a_checkout_can_change_a_tracked_protected_file(redea, both_boxes):
    new_repository(redea.workspace)
    git(redea.workspace, "switch", "-qc", "tools")
    commit(redea.workspace, ".mcp.json", listed := json.dumps({"mcpServers": {}}))
    git(redea.workspace, "switch", "-q", "main")
    script = [
        bash("git switch -q tools"),
        bash("echo two > a.txt; git commit -qam Two; git status --short; git switch -q main"),
        bash("git switch -q tools; echo '{\"x\": 1}' > .mcp.json"),
        say("Done."),
    ]
    redea.run(script, status=3)
    assert redea.texts()[:2] == ["The command succeeded. It printed nothing."] * 2
    assert "held back" in redea.texts()[2] and "x" not in git(redea.workspace, "diff", "--stat")
    assert git(redea.workspace, "show", "tools:.mcp.json") == listed


def test_a_pulled_change_that_is_held_back_is_not_reverted(redea):
    new_repository(theirs := redea.root / "theirs")
    (theirs / ".husky").mkdir()
    commit(theirs, ".husky/pre-commit", "old")
    git(redea.root, "clone", "-q", "theirs", "workspace")
    commit(theirs, ".husky/pre-commit", "new")
    change = "echo two > a.txt; git -c user.name=A -c user.email=a@example.org commit"
    script = [bash("git pull -q"), bash(f"{change} -am Two"), bash(f"{change} -m Two a.txt")]
    redea.run([*script, say("Done.")], "--set", f'sandbox.read=["{theirs}"]', status=3)
    assert redea.statuses() == ["ok", "error", "ok"] and "would revert it" in redea.texts()[1]
    assert git(redea.workspace, "show", "HEAD:.husky/pre-commit") == "new"


def test_a_rule_for_a_branch_allows_any_spelling_of_it(redea, origin):
    cloned(redea, origin)
    rule = 'policy.allow=["bash(git push origin fix-*)"]'
    redea.run([bash("git push origin HEAD:fix-9"), say("Done.")], "--set", rule)
    assert on_server(redea) == ["fix-9", "main"]
