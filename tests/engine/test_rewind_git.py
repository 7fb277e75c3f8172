"""Git's own data is recorded, `rewind --git` puts it back, and no command loses the history."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import redea as lib
from redea.workspace.git_folders import MANY_FOLDERS
from tests.engine.test_bound_folders import box  # noqa: F401
from tests.engine.test_rewind import after, prompt, tree
from tests.engine.test_rewind_harm import PAUSE, on_small_disk, run_while
from tests.support.cli import bash, call, say
from tests.support.repositories import commit, git, git_state, new_repository

pytestmark = pytest.mark.slow

PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"
COMMIT = "echo ours > a.txt; git commit -qam Ours"


def lived_in(folder, *options):
    """A repository with two branches that conflict, a tag, a stash and a staged file."""
    new_repository(folder, *options)
    git(folder, "tag", "-am", "First", "v1")
    git(folder, "checkout", "-qb", "side")
    commit(folder, "b.txt", "side\n")
    commit(folder, "a.txt", "side\n")
    git(folder, "checkout", "-q", "main")
    git(folder, "gc", "-q")
    commit(folder, "a.txt", "two\n")
    for text in ("first stash\n", "second stash\n"):
        (folder / "a.txt").write_text(text)
        git(folder, "stash", "-qm", text)
    (folder / "staged.txt").write_text("staged\n")
    git(folder, "add", "staged.txt")
    return folder


def run(redea, *commands):
    redea.run([*map(bash, commands), say("Done.")], "--mode", "auto")


def rewind(redea, *flags, status=0):
    return redea("rewind", "s", prompt(redea), "--yes", *flags, status=status).stdout


def preview(redea, *flags):
    return json.loads(redea("rewind", "s", prompt(redea), "--json", *flags, status=None).stdout)


def undo(redea, shown):
    redea(*shlex.split(shown.partition("To undo this: redea ")[2].splitlines()[0]))


def there_and_back(redea, folder, command, *listed):
    """Run a command, rewind it with git, and undo that."""
    before = git_state(folder), tree(redea.workspace)
    run(redea, command)
    later = git_state(folder), tree(redea.workspace)
    assert later != before, redea.texts()
    stays = preview(redea)["git_stays"]
    assert all(any(words in line for line in stays) for words in listed), stays
    shown = rewind(redea, "--git")
    assert (git_state(folder), tree(redea.workspace)) == before
    assert "cannot be undone" not in shown and "put back" not in str(redea.events("alert"))
    undo(redea, shown)
    assert (git_state(folder), tree(redea.workspace)) == later


@pytest.mark.parametrize(
    ("command", "listed"),
    [
        (COMMIT, ["the branch main was moved", "the index"]),
        ("git reset -q --hard; git cherry-pick side~", ["the branch main was moved"]),
        (f"git branch -D side; {PRUNE}", ["the branch side was deleted"]),
        (f"git reset -q --hard HEAD~; {PRUNE}", ["the branch main", "the index"]),
        (
            "git stash drop 'stash@{1}'; git gc -q --prune=now",
            ["the stash had 2 items, and then 1"],
        ),
        ("git stash clear; git tag -d v1", ["and then none", "the tag v1 was deleted"]),
        ("git stash -u", ["the stash", "the index"]),
        ("git checkout -qb new/name", ["HEAD was moved from main to new/name"]),
        ("git branch -D side; git branch side/in; git checkout -q --detach", ["side/in", "HEAD"]),
        ("git reset -q --hard; git merge side", ["a merge was begun"]),
        ("git reset -q --hard; git rebase side", ["a rebase was begun"]),
        ("git worktree add -q inner side", ["the linked work tree", "inner/.git was created"]),
        ("git update-index --split-index; git rm -q --cached a.txt", ["the index"]),
        (r"git branch $'caf\xe9'", ["the branch caf"]),
        ("g=gi; ${g}t update-ref refs/notes/x HEAD", ["refs/notes/x was created"]),
        ("cp .git/refs/heads/main .git/refs/heads/copy", ["the branch copy was created"]),
    ],
)
def test_git_goes_back_and_the_printed_undo_undoes_that(redea, command, listed):
    there_and_back(redea, lived_in(redea.workspace), command, *listed)


@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_the_users_unfinished_merge_or_rebase_comes_back(redea, operation):
    git(lived_in(redea.workspace), "reset", "-q", "--hard")
    git(redea.workspace, operation, "side", check=False)
    there_and_back(redea, redea.workspace, f"git {operation} --abort", f"a {operation} was ended")


def test_without_git_the_preview_lists_exactly_what_stays(redea):
    old = git(lived_in(redea.workspace), "rev-parse", "--short=7", "HEAD")
    run(redea, "git status; touch a.txt; git status; git log; git gc -q; echo git commit", COMMIT)
    new, later = git(redea.workspace, "rev-parse", "--short=7", "HEAD"), git_state(redea.workspace)
    assert preview(redea)["git_stays"] == [
        "the index (what is staged) was changed",
        f"the branch main was moved from {old} to {new}",
    ]
    shown = rewind(redea)
    assert "--git" in shown and "--git" not in shown.splitlines()[-1]
    assert git_state(redea.workspace)[:3] == later[:3] and redea.read("a.txt") == "two\n"
    assert f"moved from {old}" in redea.events("rewound")[0]["text"]


def test_a_call_that_leaves_git_alone_records_nothing(redea):
    lived_in(redea.workspace)
    run(redea, "echo x > x", "touch a.txt; git status", "git diff")
    assert [event["changes"] for event in redea.events("git_changed")] == [[]]


def in_subfolder(redea):
    lived_in(top := redea.root / "top")
    (top / "part").mkdir()
    commit(top, "part/a.txt", "part\n")
    redea.workspace = top / "part"


def in_linked_work_tree(redea):
    git(lived_in(redea.root / "top"), "worktree", "add", "-qb", "linked", redea.workspace)


def with_submodule(redea, name="vendor/lib"):
    git(new_repository(redea.workspace), "submodule", "add", lived_in(redea.root / "lib"), name)
    git(redea.workspace, "commit", "-qm", "Add lib")
    for key in ("name", "email"):
        git(redea.workspace / name, "config", f"user.{key}", "u@example.com")
    commit(redea.workspace / name, "local.txt", "not pushed\n")
    return redea.workspace / name


def with_nested(redea):
    new_repository(redea.workspace)
    return lived_in(redea.workspace / "vendor/lib")


def with_ignored_nested(redea):
    redea.write(".gitignore", "vendor/\n")
    return with_nested(redea)


def unborn(redea):
    git(redea.workspace, "init", "-qb", "main")
    git(redea.workspace, "config", "user.name", "User")
    git(redea.workspace, "config", "user.email", "user@example.com")


def sha256(redea):
    lived_in(redea.workspace, "--object-format=sha256")


def shallow(redea):
    git(redea.workspace, "clone", "-q", "--depth=1", f"file://{lived_in(redea.root / 'far')}", ".")
    unborn(redea)


def sparse(redea):
    (lived_in(redea.workspace) / "away").mkdir()
    commit(redea.workspace, "away/file", "x")
    git(redea.workspace, "sparse-checkout", "set", "--cone", "--sparse-index", "here")


LAYOUTS = [
    sparse,
    in_subfolder,
    in_linked_work_tree,
    with_submodule,
    with_nested,
    unborn,
    sha256,
    shallow,
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_checkout(redea, layout):
    folder = layout(redea) or redea.workspace
    command = (
        f"cd {folder}; echo x > a.txt; git add .; git commit -qm Ours; git branch new; {PRUNE}"
    )
    there_and_back(redea, folder, command, "the branch new was created")


def test_each_of_many_repositories_is_watched(redea):
    folders = [new_repository(redea.workspace / f"all/{n}") for n in range(MANY_FOLDERS)]
    before = list(map(git_state, folders))
    commands = [
        "git -C all/1 branch a/b",
        "git -C all/1 branch a/c",
        "echo ref: refs/heads/x > all/2/.git/HEAD",
    ]
    steps = [step for x in [*commands, "mv all moved"] for step in ("sleep 0.05", "true", x)]
    run(redea, *steps)
    calls = [result["call"] for result in redea.results()]
    assert [calls.index(x["call"]) for x in redea.events("git_changed")[1:]] == [2, 5, 8, 11]
    rewind(redea, "--git")
    assert list(map(git_state, folders)) == before and not (redea.workspace / "moved").exists()


@pytest.mark.system
def test_reftables(redea, monkeypatch):
    newer = Path.home() / ".cache/redea-ci/git/bin"
    monkeypatch.setenv("PATH", f"{newer}:{os.environ['PATH']}")
    redea.env["PATH"] = f"{newer}:{redea.env['PATH']}"
    before = git_state(lived_in(redea.workspace, "--ref-format=reftable"))
    command = f"git stash drop; {COMMIT}; git checkout -qb new; git tag -d v1; git merge side"
    there_and_back(redea, redea.workspace, command, "the stash", "HEAD was moved", "v1", "merge")
    redea("rewind", "s", prompt(redea), "--yes", "--git")
    redea(
        "run", *redea.serve([bash("rm -rf .git"), say("ok")]), "--session", "t", "--mode=auto", "Go"
    )
    redea("rewind", "t", 3, "--yes")
    assert git_state(redea.workspace) == before


@pytest.mark.parametrize(
    "command", ["rm -rf .git", "rm -rf .git/objects", "find . -type f -exec truncate -s0 {} +"]
)
def test_a_deleted_repository_comes_back_with_a_plain_rewind(redea, box, command):  # noqa: F811
    git(lived_in(redea.workspace), "remote", "add", "origin", "https://example.com/x.git")
    before = git_state(redea.workspace), git(redea.workspace, "reflog"), redea.read(".git/config")
    run(redea, f"chmod -R u+w .; {command}")
    assert not git(redea.workspace, "rev-parse", "HEAD", check=False), redea.texts()
    shown = rewind(redea)
    assert "the repository .git was deleted" in shown
    found = git_state(redea.workspace), git(redea.workspace, "reflog"), redea.read(".git/config")
    assert found == before
    undo(redea, shown)
    assert (redea.workspace / ".git/objects").exists() == (command != "rm -rf .git")
    rewind(redea)
    assert git_state(redea.workspace) == before[0]


@pytest.mark.parametrize("layout", [with_nested, with_ignored_nested, with_submodule, sha256])
def test_a_deleted_folder_comes_back_with_its_repository(redea, layout):
    folder = layout(redea) or lived_in(redea.workspace / "vendor/lib", "--object-format=sha256")
    git(folder, "config", "alias.mine", "!echo mine")
    hook = Path(folder, git(folder, "rev-parse", "--git-path", "hooks/pre-commit"))
    hook.write_text("#!/bin/sh\n")
    hook.chmod(0o755)
    before = git_state(folder), tree(redea.workspace)
    run(redea, "rm -rf vendor/lib")
    later = sorted(redea.workspace.glob("vendor/**/*"))  # the sandbox keeps a submodule's `.git`
    shown = rewind(redea)
    assert (git_state(folder), tree(redea.workspace)) == before
    assert git(folder, "mine") == "mine" and os.access(hook, os.X_OK)
    assert b"echo mine" not in b"".join(x.read_bytes() for x in redea.home.glob("journal*"))
    undo(redea, shown)
    assert sorted(redea.workspace.glob("vendor/**/*")) == later


@pytest.mark.parametrize("layout", [in_subfolder, in_linked_work_tree])
def test_so_does_a_repository_outside_the_workspace(redea, layout):
    layout(redea)
    before = git_state(redea.workspace), git_state(top := redea.root / "top")
    run(redea, f"rm -rf {top}/.git")
    assert not (top / ".git/objects").exists()
    rewind(redea)
    assert (git_state(redea.workspace), git_state(top)) == before


def test_on_a_full_disk_it_fails_and_then_finishes(redea):
    commit(lived_in(redea.root / "source"), "random", os.urandom(300_000).hex())
    flags = shlex.join(redea.serve([bash("rm -rf .git"), say("Done.")]))
    script = f"""
        cp -a {redea.root}/source/. .; $REDEA run {flags} --session s --mode auto Go >/dev/null
        cat /dev/zero > filler; truncate -s -100K filler
        $REDEA rewind s 3 --yes && exit 9
        rm filler; $REDEA rewind s 3 --yes && git fsck --no-dangling && git log -1 --format=%s
    """
    done = on_small_disk(redea, redea.workspace, "4m", script)
    assert "No space left" in done.stderr.partition("The rewind failed")[2]
    assert done.stdout.endswith("Write random\n"), done.stderr


def test_a_repository_comes_back_as_it_was_when_it_was_deleted(redea):
    start = git_state(lived_in(redea.workspace))
    run(redea, COMMIT, "rm -rf .git")
    assert "the branch main was moved" in rewind(redea)
    assert git(redea.workspace, "log", "-1", "--format=%s") == "Ours"
    rewind(redea, "--git")
    assert git_state(redea.workspace) == start


def test_a_repository_that_was_replaced_comes_back_with_git(redea):
    before = git_state(folder := with_nested(redea))
    who = "-c user.name=A -c user.email=a@example.com"
    run(redea, f"cd {folder}; rm -rf .git; git init -q; git add .; git {who} commit -qm Fresh")
    assert "--git" in rewind(redea)
    rewind(redea, "--git")
    assert git_state(folder) == before and git(folder, "config", "user.name") == "User"


def test_a_repository_that_the_session_made_goes_only_with_git(redea):
    far = lived_in(redea.workspace / "far")
    run(redea, f"git clone -q {far} clone")
    later = git_state(redea.workspace / "clone")
    assert preview(redea)["git_stays"] == ["the repository clone/.git was created"]
    shown = rewind(redea, "--git")
    assert not (redea.workspace / "clone").exists()
    undo(redea, shown)
    assert git_state(redea.workspace / "clone") == later
    git(redea.workspace / "clone", "branch", "mine")
    assert list(preview(redea, "--git")["conflicts"]) == ["clone/.git"]


def test_a_rewind_plants_nothing_that_a_command_made_git_run(redea):
    folder = with_nested(redea)
    git(folder, "config", "alias.mine", "!echo mine")
    plant = "git config core.fsmonitor 'touch ran'; git config pull.ff only"
    run(redea, f"cd {folder}; {plant}; echo 'touch ran' > .git/hooks/post-commit", "rm -rf $PWD")
    shown = redea("rewind", "s", after(redea, 0), "--yes").stdout
    assert "hooks/post-commit" in shown and ".git/config" in shown
    config = git(folder, "config", "--local", "-l")
    assert "alias.mine" in config and "pull.ff" in config and "fsmonitor" not in config
    assert not (folder / ".git/hooks/post-commit").exists() and not list(redea.root.rglob("ran"))


@pytest.mark.parametrize("command", ["rm -f .git/objects/pack/*", "rm -rf .git/objects/??"])
def test_objects_that_the_history_needs_are_put_back_at_once(redea, command):
    before = git_state(lived_in(redea.workspace))
    run(redea, command)
    assert git_state(redea.workspace) == before
    assert "was put back" in redea.events("alert")[0]["text"]


def test_commits_that_only_the_reflog_knew_come_back(redea):
    lost = commit(lived_in(redea.workspace), "lost.txt", "lost\n")
    git(redea.workspace, "reset", "-q", "--hard", "HEAD~")
    run(redea, PRUNE)
    assert "the reflog lost entries" in preview(redea)["git_stays"]
    rewind(redea, "--git")
    assert lost in git(redea.workspace, "reflog", "--format=%H")
    assert git(redea.workspace, "show", f"{lost}:lost.txt") == "lost"


def test_what_someone_else_has_moved_since_is_never_rewritten(redea):
    lived_in(redea.workspace)
    run(redea, f"{COMMIT}; git branch -D side")
    mine, later = commit(redea.workspace, "mine.txt", "mine\n"), git_state(redea.workspace)
    assert set(preview(redea, "--git")["conflicts"]) == {".git/index", ".git/refs/heads/main"}
    rewind(redea, "--git", status=1)
    assert git_state(redea.workspace) == later
    rewind(redea, "--git", "--keep", ".git/index", "--keep", ".git/refs/heads/main")
    assert git(redea.workspace, "rev-parse", "main", "side").split()[0] == mine


def test_a_branch_that_the_user_has_checked_out_since_stays(redea):
    lived_in(redea.workspace)
    run(redea, "git branch new")
    git(redea.workspace, "checkout", "-q", "new")
    assert list(preview(redea, "--git")["conflicts"]) == [".git/refs/heads/new"]


def test_the_users_work_between_calls_and_during_one_stays(redea, box):  # noqa: F811
    lived_in(redea.workspace)

    def between(record):
        if record.step == 1:
            git(redea.workspace, "branch", "-f", "between")

    script = [bash("git branch ours"), bash(f"git tag ours; {PAUSE}"), say("Done.")]
    process = redea.start(script, before_reply=between)
    redea.await_file("ready")
    git(redea.workspace, "branch", "during")
    redea.write("go", "")
    assert process.wait() == 0
    assert list(preview(redea)["left"]) == [".git/refs/heads/during"]
    rewind(redea, "--git")
    refs = git(redea.workspace, "for-each-ref", "--format=%(refname:short)").split()
    assert refs == ["between", "during", "main", "side", "stash", "v1"]
    rewind(redea, "--git", "--include", ".git/refs/heads/during")
    assert "during" not in git(redea.workspace, "branch")


@pytest.mark.parametrize("sandbox", ["native", "none"])
def test_a_second_sessions_commit_is_not_ours(redea, sandbox):
    lived_in(redea.workspace)

    def other_session():
        redea("run", *redea.serve([bash(COMMIT), say("ok")]), "--session", "other", "Commit.")

    run_while(redea, [bash(PAUSE), say("ok")], other_session, "--sandbox", sandbox, "--mode=auto")
    rewind(redea, "--git", "--keep", "a.txt", status=int(sandbox == "none"))
    assert git(redea.workspace, "log", "-1", "--format=%s") == "Ours"


def test_a_subagents_branch_in_a_linked_work_tree_is_merged_and_rewound(redea):
    in_linked_work_tree(redea)
    before = git_state(redea.workspace)
    script = {
        "Do the task.": [call("task", prompt="Branch."), say("Done.")],
        "Branch.": [bash("git branch child"), say("Made.")],
    }
    redea.run(script, "--mode", "auto")
    assert git(redea.workspace, "branch", "--list", "child") == "child"
    rewind(redea, "--git")
    assert git_state(redea.workspace) == before


def test_a_pushed_commit_is_named_and_the_remote_branch_stays(redea):
    start = git(lived_in(redea.workspace), "rev-parse", "HEAD")
    git(redea.root, "init", "-q", "--bare", far := redea.root / "far.git")
    git(redea.workspace, "remote", "add", "origin", far)
    git(redea.workspace, "push", "-q", "origin", "main")
    script = [bash(f"{COMMIT}; git push -q origin main; git commit --allow-empty -m Local")]
    redea.run([*script, say("Done.")], "--mode", "auto", "--add-dir", far)
    pushed = git(far, "rev-parse", "main")
    shown = rewind(redea, "--git")
    assert "1 commit already pushed to origin/main" in shown and pushed[:7] in shown
    assert git(redea.workspace, "rev-parse", "main", "origin/main").split() == [start, pushed]


def test_commits_that_came_from_a_remote_are_not_called_pushed(redea, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00Z")
    new_repository(redea.workspace / "origin")
    run(redea, "git clone -q origin clone")
    assert "pushed" not in rewind(redea, "--git")


def test_purge_says_that_a_session_holds_the_last_copy_of_a_repository(redea):
    new_repository(redea.workspace / "lib")
    run(redea, "rm -rf lib")
    assert "the last copy of the deleted repository lib/.git" in redea("purge", "s").stdout
    rewind(redea)
    assert "last copy" not in redea("purge", "s").stdout


def test_a_lock_stops_the_rewind_and_is_named(redea):
    before = git_state(lived_in(redea.workspace))
    run(redea, f"{COMMIT}; touch .git/index.lock")
    assert ".git/index.lock" in preview(redea, "--git")["conflicts"][".git/index"]
    assert "--restore-uncertain" not in redea("rewind", "s", 4, "--git", status=1).stdout
    (redea.workspace / ".git/index.lock").unlink()
    rewind(redea, "--git")
    assert git_state(redea.workspace) == before


def test_a_command_that_was_killed_is_rewound(redea):
    before = git_state(lived_in(redea.workspace))
    process = redea.start([bash("rm -rf .git; touch ready; sleep 300")], "--mode", "auto")
    redea.await_file("ready")
    process.kill()
    process.wait()
    rewind(redea, "--restore-uncertain")
    assert git_state(redea.workspace) == before


# Runs redea, and kills it just before its Nth change to a name.
DYING = """
import os, runpy, sys
left = int(sys.argv.pop(1))
def count(event, _):
    global left
    if event in ("os.rename", "os.link", "os.remove") and _[-1] != -1 and (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
runpy.run_module("redea", run_name="__main__")
"""


@pytest.mark.parametrize(
    "command", [f"git stash drop; {COMMIT}; git branch -D side", "rm -rf .git"]
)
def test_a_rewind_that_is_killed_finishes_when_it_is_run_again(redea, command):
    before = git_state(lived_in(redea.workspace)), tree(redea.workspace)
    run(redea, command)
    words = ["rewind", "s", str(prompt(redea)), "--yes", "--git"]
    for changes in range(0, 2000, 7):
        dying = [sys.executable, "-c", DYING, str(changes), *words]
        done = subprocess.run(dying, cwd=redea.workspace, env=redea.env, capture_output=True)
        if done.returncode != -9:
            break
    assert changes and done.returncode == 0, done.stderr
    assert (git_state(redea.workspace), tree(redea.workspace)) == before
    assert not list(redea.workspace.rglob("*.lock"))


def test_an_imported_session_cannot_touch_git(redea):
    lived_in(redea.workspace)
    run(redea, COMMIT)
    later = git_state(redea.workspace)[:3]
    redea("export", "s", "-o", archive := redea.root / "s.tar")
    redea("import", archive, "--session", "t", "-C", copy := redea.root / "copy")
    shutil.copytree(redea.workspace / ".git", copy / ".git")
    assert "not held on this machine" in redea("rewind", "t", 3, "--git").stdout
    redea("rewind", "t", 3, "--git", "--yes")
    assert git_state(copy)[:3] == later


def test_held_objects_last_as_long_as_a_session_needs_them(redea):
    before = git_state(lived_in(redea.workspace))
    run(redea, "rm -rf .git")
    redea("fork", "s", "--session", "t")
    redea("purge", "s", "--yes")
    redea("gc")
    redea("rewind", "t", 3, "--yes")
    assert git_state(redea.workspace) == before
    redea("purge", "t", "--yes")
    assert not list(redea.home.glob("held/git/*"))


def test_gc_keeps_one_copy_of_each_object_and_purge_finds_a_secret_in_them(redea):
    commit(lived_in(redea.workspace), "random", os.urandom(200_000).hex())
    before = git_state(redea.workspace)
    run(redea, *[f"git commit -q --allow-empty -m {n}; {PRUNE}" for n in "abc"], "rm -rf .git")
    redea("gc")
    assert sum(x.stat().st_size for x in redea.home.glob("held/git/*/objects/**/*.pack")) < 300_000
    rewind(redea, "--git")
    assert git_state(redea.workspace) == before
    redea("purge", "--secret", "second stash")
    assert not list(redea.home.glob("held/git/*"))


def test_a_quota_spares_the_last_copy_of_a_repository(redea):
    commit(lived_in(redea.workspace), "random", os.urandom(2_000_000).hex())
    git(redea.workspace, "rm", "-q", "random")
    before = git_state(redea.workspace)
    run(redea, "rm -rf .git")
    redea("gc", "--quota", "1MB")
    rewind(redea)
    assert git_state(redea.workspace) == before


def test_what_is_held_no_longer_is_named(redea):
    lived_in(redea.workspace)
    run(redea, "rm -rf .git")
    shutil.rmtree(redea.home / "held")
    assert "the repository .git was deleted, and" in rewind(redea)


async def test_the_library_offers_it(redea, program):
    before = git_state(lived_in(redea.workspace))
    async with lib.Harness(**program([bash(COMMIT), say("Done.")])) as harness:
        session = await harness.start("Go.", session="s")
        await session.wait()
        assert len((await session.rewind(3, preview=True)).git_stays) == 2
        assert len((await session.rewind(3, git=True)).git) == 2
    assert git_state(redea.workspace) == before
