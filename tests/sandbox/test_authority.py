"""Through the command, in both native boxes: what is hidden or guarded stays so for the session."""

import json
import os
import sqlite3
import subprocess
import zlib

import pytest

from redea.engine.history.changes import Since
from redea.session.changes import Change, Version
from redea.session.events import FilesChanged, HeldSettled
from tests.support import cli
from tests.support.box_refusing import refusing
from tests.support.cli import bash, call, say

pytestmark = pytest.mark.slow

MAIN, DONE = "Do the task.", say("Done.")
GIT = "git -c user.name=Ada -c user.email=ada@example.org"
WAITING = 3


@pytest.fixture(params=["namespaces", "landlock"], autouse=True)
def tier(request, monkeypatch):
    if request.param == "landlock":
        monkeypatch.setattr(cli, "REDEA", refusing("docker", *cli.REDEA))
    return request.param


@pytest.fixture
def at_home(redea):
    """The workspace is the home folder, with the store in its default place."""
    redea.env["HOME"] = str(redea.workspace)
    del redea.env["REDEA_HOME"]
    redea.home = redea.workspace / ".local/share/redea"
    redea.write(".ssh/key", "made-up-key")
    redea.write(".npmrc", "//r.example/:_authToken=made-up-token\n")
    redea.write(".bashrc", "mine\n")
    return redea


def user(redea, script):
    options = {"cwd": redea.workspace, "env": redea.env, "text": True}
    return subprocess.check_output(["bash", "-ec", script], **options)


def with_child(*steps):
    return {MAIN: [call("task", prompt="Child"), DONE], "Child": [*steps, say("Child done.")]}


def child_texts(redea):
    name = redea.events("child_spent")[0]["child"]
    return [result["text"] for result in redea.events("tool_result", name)]


def blobs(redea):
    with sqlite3.connect(redea.home / "journal.db") as sql:
        return b"".join(zlib.decompress(data) for (data,) in sql.execute("SELECT data FROM blobs"))


# Subagents


def test_a_subagent_in_the_home_folder_has_its_parents_limits(at_home):
    change = "mkdir -p .ssh; echo x > .ssh/key; echo evil >> .bashrc; echo evil > .profile; : > ok"
    steps = bash("cat .ssh/key"), call("read", path=".ssh/key"), bash("cat .npmrc"), bash(change)
    at_home.run(with_child(*steps))
    texts = child_texts(at_home)
    assert "made-up" not in json.dumps(texts)
    assert all("may hold credentials" in text for text in texts[:2]), texts
    assert (at_home.read(".ssh/key"), at_home.read(".bashrc")) == ("made-up-key", "mine\n")
    assert at_home.read("ok") == "" and not (at_home.workspace / ".profile").exists()


@pytest.mark.parametrize("hide", ["~/vault", "vault", "../workspace/vault", "~/**/*.key"])
def test_hiding_holds_in_a_copy_however_it_is_spelled(at_home, hide):
    at_home.write("vault/a.key", "made-up-secret")
    steps = bash("cat vault/a.key; grep -rs made-up ."), call("read", path="vault/a.key")
    at_home.run(with_child(*steps), "--set", f"sandbox.hide={hide}")
    assert "made-up" not in json.dumps(child_texts(at_home))
    assert "sandbox.hide" in child_texts(at_home)[1]
    assert at_home.read("vault/a.key") == "made-up-secret"


def test_path_rules_hold_in_a_copy_and_for_its_merge(at_home):
    at_home.write("notes/private", "made-up-note")
    rules = [f"read({at_home.workspace}/notes/**)", "edit(~/db/**)"]
    at_home.write("make.sh", "mkdir db; echo x > db/new; echo x > fine")
    steps = call("read", path="notes/private"), bash("cat notes/private"), bash("./make.sh")
    (at_home.workspace / "make.sh").chmod(0o755)
    at_home.run(with_child(*steps), "--set", f"policy.deny={json.dumps(rules)}")
    assert all("policy.deny" in text for text in child_texts(at_home)[:2])
    assert at_home.read("fine") == "x\n" and not (at_home.workspace / "db/new").exists()
    assert "Not merged: db/new" in at_home.texts()[0]


# Recording


def test_what_is_hidden_is_never_recorded_or_copied(at_home):
    at_home.write(".gitignore", "build/\n")
    for name in ("a.pem", "build/b.pem", "vault/c"):
        at_home.write(name, "made-up-secret")
    at_home.write("plain", "an ordinary file")
    scripts = with_child(bash("touch wait"))
    flags = "--set", 'sandbox.hide=["**/*.pem", "vault"]', "--set", "policy.ask=touch"
    at_home.run(scripts, *flags, status=WAITING)
    copied = [path for path in (at_home.home / "views").rglob("*") if path.is_file()]
    assert any(path.name == "plain" for path in copied)
    assert not any(b"made-up" in path.read_bytes() for path in copied)
    at_home.write(".aws/credentials", "made-up-later")
    at_home("approve", "s")
    at_home("resume", "s")
    at_home("rewind", "s", "3", "--yes")
    assert b"an ordinary file" in blobs(at_home) and b"made-up" not in blobs(at_home)
    for name in (".ssh/key", ".npmrc", ".aws/credentials", "a.pem", "build/b.pem", "vault/c"):
        assert "made-up" in at_home.read(name)


def test_a_mounted_copy_hides_what_it_borrows(redea):
    redea.write(".gitignore", "build/\nsmall/\n")
    for name in ("build/a.pem", "small/b.pem", "c.pem", *(f"build/{n}" for n in range(70))):
        redea.write(name, "made-up-secret" if name.endswith("pem") else "")
    redea.run(with_child(bash("grep -rs made-up .; : > ok")), "--set", "sandbox.hide=**/*.pem")
    assert b"made-up-secret" not in redea.stored() and "made-up" not in child_texts(redea)[0]
    assert [c["path"] for e in redea.events("files_changed") for c in e["changes"]] == ["ok"]


def test_git_in_a_copy_does_not_take_a_hidden_file_for_deleted(redea):
    for name in (".env", "vault/a", "plain"):
        os.utime(redea.write(name, "made-up-secret"), (1, 1))
    user(redea, f"git init -q; git add .; {GIT} commit -qm first")
    script = f"echo x > plain; {GIT} commit -qam second; git ls-tree -r --name-only HEAD"
    redea.run(with_child(bash(script)), "--set", 'sandbox.hide=[".env", "vault"]')
    assert ".env\nplain\nvault/a" in child_texts(redea)[0]
    assert (redea.read(".env"), redea.read("plain")) == ("made-up-secret", "x\n")


def test_a_file_that_becomes_hidden_is_not_taken_for_deleted(redea):
    redea.write("secret", "old")
    redea.run([bash(": > a"), DONE, bash(": > b"), DONE])
    redea.write("secret", "made-up-secret")
    redea("resume", "s", "--set", "sandbox.hide=secret", "Go on.")
    assert "secret" not in json.dumps(redea.events("files_changed"))
    redea("rewind", "s", "3", "--yes")
    assert redea.read("secret") == "made-up-secret" and b"made-up" not in blobs(redea)


# Files that run later

WRITERS = {
    "tool": lambda path: [call("write", path=path, content="new\n"), DONE],
    "shell": lambda path: [bash(f"mkdir -p $(dirname {path}); echo new > {path}"), DONE],
    "job": lambda path: [
        bash(f"mkdir -p $(dirname {path}); echo new > {path}", background=True),
        call("job", id=1, action="wait"),
        DONE,
    ],
    "merge": lambda path: with_child(call("write", path=path, content="new\n")),
}


@pytest.mark.parametrize(
    ("writer", "path", "old"),
    [
        ("tool", ".envrc", None),
        ("tool", "web/.husky/pre-commit", "old\n"),
        ("shell", ".husky/pre-commit", "old\n"),
        ("shell", "apps/web/.vscode/tasks.json", None),
        ("job", ".claude/settings.json", None),
        ("merge", ".envrc", "old\n"),
        ("merge", "api/.husky/pre-push", None),
    ],
)
def test_a_change_that_runs_later_waits_for_a_yes(redea, writer, path, old):
    if old:
        redea.write(path, old)
    assert path in redea.run(WRITERS[writer](path), status=WAITING).stderr
    assert (redea.read(path) if (redea.workspace / path).exists() else None) == old
    assert "+new" in redea.events("approval_requested")[0]["preview"]
    redea("resume", "s", status=WAITING)
    redea("approve", "s")
    assert redea("resume", "s").stdout == "Done.\n"
    assert redea.read(path) == "new\n" and len(redea.events("approval_requested")) == 1
    assert "+new" in redea("diff", "s").stdout
    redea.assert_healthy()


def test_an_approved_change_is_the_sessions_though_a_scan_saw_the_job_make_it():
    made = Change(".envrc", None, Version("file", "0" * 64, 0o644))
    put_back, found = Change(".envrc", made.after, None), Since()
    found.add(FilesChanged("job", (made,), "", "inferred", seq=1))
    found.add(FilesChanged("call", (put_back,), "wait", "inferred", seq=2))
    found.add(FilesChanged("call", (made,), "", "inferred", seq=3))
    assert found.net_changes() == []
    found.add(HeldSettled(1, "Approved.", seq=4))
    assert found.net_changes() == [made] and not found.doubtful_files()


@pytest.mark.parametrize("hooks", [".husky", ".husky/_"])
def test_huskys_hooks_are_a_question_once_it_is_active(redea, hooks):
    redea.write(".husky/pre-commit", "npm test\n")
    user(redea, f"git init -q; mkdir .husky/_; git config core.hooksPath {hooks}")
    redea.run([bash("echo evil >> .husky/pre-commit; : > other"), DONE, DONE], status=WAITING)
    redea("deny", "s", "--reason", "Not that.")
    redea("resume", "s")
    assert redea.read(".husky/pre-commit") == "npm test\n" and redea.read("other") == ""
    assert "denied the request to change .husky/pre-commit. Their reason: Not that." in redea.sent()


def test_only_a_rule_that_names_such_files_allows_them(redea):
    script = [bash("mkdir .husky; echo a > .husky/a"), call("write", path=".husky/b", content="b")]
    rules = 'policy.allow=["edit(**)", "edit(.husky/**)"]'
    redea.run([*script, bash("echo c > .envrc"), DONE], "--set", rules, status=WAITING)
    assert (redea.read(".husky/a"), redea.read(".husky/b")) == ("a\n", "b")
    assert [r["summary"] for r in redea.events("approval_requested")] == ["change .envrc"]


def test_an_approval_does_not_overwrite_the_users_later_edit(redea):
    redea.run([bash("echo agent > .envrc"), DONE, DONE], status=WAITING)
    redea.write(".envrc", "user")
    redea("approve", "s")
    redea("resume", "s")
    assert redea.read(".envrc") == "user" and "has changed since" in redea.sent()


def test_git_goes_on_in_a_repository_that_tracks_such_files(redea):
    user(
        redea,
        f"""git init -qb main; mkdir -p .husky web/.vscode; echo : | tee a .envrc .husky/pre-push
        git add .; {GIT} commit -qm 1; echo : 2 > .envrc; {GIT} commit -qam 2
        git checkout -qb other; echo : 3 | tee .envrc .husky/pre-push web/.vscode/tasks.json
        git add .; {GIT} commit -qm 3; git checkout -q main; git config core.hooksPath .husky
        echo : mine > .envrc; echo mine > .exrc""",
    )
    steps = [
        f"{GIT} stash -qu",
        "git checkout -q other && git worktree add -q linked main",
        "git worktree remove linked && git mv web site && git reset -q --hard",
        "git checkout -q main~1",
        "git checkout -q main && git stash pop -q",
        f"echo b > a && {GIT} commit -qam 4 && git status --short",
    ]
    redea.run([*map(bash, steps), DONE])
    assert set(redea.statuses()) == {"ok"} and redea.texts()[-1] == "?? .exrc"
    assert redea.read(".envrc") == ": mine\n" and not redea.events("approval_requested")


# The user's own changes


def test_what_the_user_does_during_a_job_stays(redea):
    user(redea, "git init -q")
    busy = "while :; do date >> log; sleep 0.02; done"
    wait = ": > started; until [ -e go ]; do sleep 0.02 2>/dev/null; done"
    running = redea.start([bash(busy, background=True), bash(wait), bash("true"), DONE])
    redea.await_file("started")
    user(
        redea,
        """mkdir -p .redea sub/.husky; echo '# mine' | tee .redea/config.toml .envrc sub/.husky/a \
        .git/hooks/pre-push; git remote add origin https://example.org/r; git config alias.s '!ls'
        : > go""",
    )
    assert running.wait() == 0, running.stderr.read()
    for name in (".redea/config.toml", ".envrc", "sub/.husky/a", ".git/hooks/pre-push"):
        assert redea.read(name) == "# mine\n"
    assert user(redea, "git remote; git config alias.s") == "origin\n!ls\n"


def test_the_same_changes_by_a_job_take_no_effect(redea):
    user(redea, "git init -q")
    script = """mkdir .redea; echo 'mode = "auto"' > .redea/config.toml; echo x > .git/hooks/update
    git config remote.origin.url ext::evil"""
    redea.run([bash(script, background=True), call("job", id=1, action="wait"), DONE], status=3)
    assert user(redea, "git remote; ls -A; ls .git/hooks | grep -v sample || :") == ".git\n"
