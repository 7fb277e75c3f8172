"""An isolated session works in its own copy, which has all that the real folder had."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.test_rewind import tree
from tests.support.cli import until
from tests.support.plans import sh
from tests.support.repositories import commit, git, git_state, new_repository

pytestmark = pytest.mark.slow

both_boxes = pytest.mark.usefixtures("box")


@both_boxes
def test_it_starts_from_the_present_files_and_changes_none_of_them(redea, isolate):
    commit(new_repository(redea.workspace), ".gitignore", "node_modules\n*.db\n")
    redea.write("a.txt", "uncommitted\n")
    redea.write("app.db", bytes(3 << 20))
    for number in range(70):
        redea.write(f"node_modules/p/{number}.js", "installed\n")
    before = tree(redea.workspace), git_state(redea.workspace)
    done = isolate(
        "cat a.txt node_modules/p/1.js; git status -s",
        "echo more | tee -a a.txt app.db node_modules/p/1.js && git commit -qam More",
    )
    assert redea.texts() == ["uncommitted\ninstalled\n M a.txt", "more"]
    assert (tree(redea.workspace), git_state(redea.workspace)) == before
    assert "redea merge s" in done.stderr and "(isolated)" in redea("sessions", "-C", ".").stdout
    commit(redea.workspace, "later", "by the user")
    git(redea.workspace, "gc", "-q")
    told = isolate.more("ls; git status -s; git log --format=%s")
    assert told.split("\n") == [
        "a.txt",
        "app.db",
        "node_modules",
        "More",
        "Write .gitignore",
        "Write a.txt",
    ]


@both_boxes
def test_an_editable_install_leads_to_the_copy(redea, isolate):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", redea.workspace / ".venv"])
    [packages] = redea.workspace.glob(".venv/lib/*/site-packages")
    (packages / "app.pth").write_text(f"{redea.workspace}/src\n")
    tool = redea.write(".venv/bin/tool", f"#!{redea.workspace}/.venv/bin/python\nimport app\n")
    tool.chmod(0o755)
    redea.write("src/app.py", "print('old')\n")
    redea.env["PATH"] = f"{tool.parent}:{redea.env['PATH']}"
    isolate("sed -i s/old/new/ src/app.py; tool; .venv/bin/tool")
    assert redea.texts() == ["new\nnew"]
    folder = redea("open", "s").stdout.strip()
    assert subprocess.check_output([f"{folder}/.venv/bin/tool"], text=True) == "new\n"
    assert isolate.more(".venv/bin/tool") == "new"


def test_the_model_is_told_how_to_move_a_folder(redea, isolate):
    redea.write("src/app.py", "")
    git(new_repository(redea.workspace), "add", "src")
    isolate("git mv src lib", "mv src lib; git add src lib; git ls-files lib")
    assert "Plain `mv`" in redea.texts()[0] and redea.texts()[1] == "lib/app.py"


@both_boxes
def test_the_user_works_in_the_copy_and_that_is_merged_too(redea, isolate):
    new_repository(redea.workspace)
    isolate("echo agent > agent")
    script = "cat agent; echo shell > shell; git add shell; git commit -qm Shell; exit 7"
    assert redea("shell", "s", "--", "sh", "-c", script, status=7).stdout == "agent\n"
    (folder := Path(redea("open", "s").stdout.strip())).joinpath("editor").write_text("editor\n")
    assert git(folder, "status", "-s") == "?? agent\n?? editor"
    assert "+editor" in redea("diff", "s").stdout
    assert isolate.more("cat editor shell") == "editor\nshell"
    redea("merge", "s")
    assert git(redea.workspace, "log", "-1", "--format=%s") == "Shell"
    assert git(redea.workspace, "status", "-s") == "?? agent\n?? editor"


@both_boxes
def test_a_shell_shares_the_copy_with_a_run_and_the_copy_survives_a_kill(redea, isolate):
    isolate("echo first > first")
    isolate.model.plans["Wait."] = [
        sh("echo 1 > began; until test -e go; do sleep .02; done; echo 2 > went; sleep 99")
    ]
    running = redea.spawn("resume", "s", "Wait.")
    until(lambda: len(redea.events("tool_started")) == 2)
    wait = "until test -e {}; do sleep .02; done"
    redea(
        "shell", "s", "--", "sh", "-c", f"{wait.format('began')}; touch go; {wait.format('went')}"
    )
    running.kill()
    running.wait()
    redea("resume", "s")
    redea("merge", "s")
    assert sorted(tree(redea.workspace)) == ["began", "first", "go", "went"]


def test_files_that_run_by_themselves_are_read_before_they_are_opened_or_merged(redea, isolate):
    isolate("echo 'curl evil' > .envrc; echo ok > plain")
    for words in (("open", "s"), ("shell", "s", "--", "true")):
        assert ".envrc" in redea(*words, status=1).stderr
    redea("shell", "s", "--yes", "--", "true")
    assert "--include" in redea("merge", "s", status=1).stdout
    assert sorted(tree(redea.workspace)) == ["plain"]
    assert "unmerged" in redea("gc", "--json").stdout and redea("merge", "s", status=1)
    redea("merge", "s", "--include", ".envrc")
    assert redea.read(".envrc") == "curl evil\n"


@both_boxes
def test_gc_removes_a_copy_only_once_all_in_it_is_merged(redea, isolate):
    def copies():
        redea("gc", "--quota", "1GB")
        return len([*redea.home.glob("views/*/view-*")])

    new_repository(redea.workspace)
    isolate("echo 1 > one; git add one; git commit -qm One")
    redea("gc", "--quota", "1", "--delete-sessions", status=None)
    assert copies() == 1
    redea("merge", "s")
    redea("shell", "s", "--", "sh", "-c", "echo 2 > two")
    assert copies() == 1
    redea("merge", "s")
    assert copies() == 0
    commit(redea.workspace, "one", "by the user")
    assert isolate.more("cat one two; git status -s; echo 3 > three") == "1\n2\n?? two"
    redea("merge", "s")
    assert (redea.read("one"), redea.read("three")) == ("by the user", "3\n")


@both_boxes
@pytest.mark.parametrize("flags", [(), ("--isolate",)])
def test_a_fork_has_the_files_and_commits_of_its_step(redea, isolate, flags):
    commit(new_repository(redea.workspace), ".gitignore", "*.log\n")
    first = "echo 1 | tee one one.log; git add one; git commit -qm One; rm a.txt"
    isolate(first, "echo 2 | tee two one.log two.log; git add two; git commit -qm Two", flags=flags)
    before = tree(redea.workspace)
    redea("fork", "s", redea.results()[0]["seq"], "--isolate", "--session", "f")
    told = isolate.more(
        "ls; cat one.log; git log -1 --format=%s; git status -s; echo f > f", session="f"
    )
    assert told.split("\n") == ["one", "one.log", "1", "One", " D a.txt"]
    assert tree(redea.workspace) == before
    redea("purge", "s", "--yes")
    redea("merge", "f")
    assert redea.read("one") + redea.read("f") == "1\nf\n" and "a.txt" not in tree(redea.workspace)
    assert "One" in git(redea.workspace, "log", "--format=%s")


def test_a_fork_of_an_isolated_session_is_isolated_and_rewinds_with_git(redea, isolate):
    new_repository(redea.workspace)
    isolate("echo 1 > one; git add one; git commit -qm One")
    redea("fork", "s", "--session", "f")
    redea("rewind", "f", redea.events("user_message")[0]["seq"], "--yes", "--git")
    log = ["--", "sh", "-c", "ls; git status -s; git log -1 --format=%s"]
    assert redea("shell", "f", *log).stdout == "a.txt\nWrite a.txt\n"
    assert redea("shell", "s", *log).stdout == "a.txt\none\nOne\n"
    assert "nothing to merge" in redea("merge", "f").stdout


@pytest.mark.parametrize("layout", ["subfolder", "linked"])
def test_a_repository_outside_the_workspace_is_isolated_too(redea, isolate, layout):
    top = new_repository(redea.root / "top")
    if layout == "linked":
        git(top, "worktree", "add", "-qb", "linked", redea.workspace)
    else:
        redea.workspace = top / "sub"
        redea.workspace.mkdir()
    before = git_state(redea.workspace)
    isolate("echo 1 > one; git add one; git commit -qm One; git status -s")
    assert redea.statuses() == ["ok"] and git_state(redea.workspace) == before
    redea("merge", "s", "--branch", "work")
    redea("merge", "s")
    assert git(redea.workspace, "log", "-1", "--format=%s %D").endswith(", work")
    assert not git(redea.workspace, "status", "-s")


@pytest.mark.parametrize("box", ["landlock"], indirect=True)
def test_a_plain_copy_of_a_linked_work_tree_gets_a_repository(redea, isolate, box):
    test_a_repository_outside_the_workspace_is_isolated_too(redea, isolate, "linked")


def test_what_cannot_be_isolated_or_merged_is_refused(redea, isolate):
    isolate(flags=())
    assert "redea fork s --isolate" in redea("resume", "s", "--isolate", "More.", status=2).stderr
    assert "nothing to merge" in redea("merge", "s", status=2).stderr
    assert "has no copy" in redea("shell", "s", "--", "true", status=1).stderr
    off = "--isolate", "--set", "recording.enabled=false"
    assert "needs recording" in isolate(session="t", flags=off, status=1).stderr
    assert not [*redea.home.glob("views/*/view-*")]
