"""A large repository's baseline leaves clean files to git's objects, and gives up nothing."""

import os
import shutil
import time

import pytest

from redea.workspace.recording.clean_files import FEWEST_FILES
from tests.engine.test_ignored_and_bulky import DONE, rewind
from tests.engine.test_rewind import prompt, tree
from tests.engine.test_rewind_harm import PAUSE
from tests.support.cli import bash, call
from tests.support.repositories import git, new_repository

pytestmark = pytest.mark.slow

UNTOUCHED, UNSEEN = "text that only git has stored", "text that no subagent has a use for"


@pytest.fixture(params=["packed", "loose"])
def before(redea, request):
    """Makes the repository, and gives its files."""
    root = new_repository(redea.workspace)
    for number in range(FEWEST_FILES):
        redea.write(f"src/{number % 7}/{number}", str(number % 50))
    git(root, "config", "filter.rot.clean", "tr a-z n-za-m")
    git(root, "config", "filter.rot.smudge", "tr a-z n-za-m")
    redea.write("src/.gitattributes", "*.txt text\n*.rot filter=rot\n")
    redea.write("src/windows.txt", "a\r\nb\r\n")
    redea.write("src/same-size.rot", "plain")
    redea.write("src/private", "mode").chmod(0o600)
    redea.write("src/assumed", "old")
    redea.write("untouched", UNTOUCHED)
    redea.write("unseen", UNSEEN)
    time.sleep(0.05)  # past the clock's tick
    git(root, "add", ".")
    git(root, "commit", "-qm", "Add the files")
    git(root, "update-index", "--assume-unchanged", "src/assumed")
    if request.param == "packed":
        git(root, "gc", "-q")
    edited = redea.workspace / "src/assumed"
    then = edited.stat()
    edited.write_text("new")
    os.utime(edited, ns=(then.st_atime_ns, then.st_mtime_ns))
    redea.write("src/untracked", "mine")
    return tree(root)


def test_a_first_command_that_removes_git_and_the_files_is_rewound(redea, before):
    redea.run([bash("touch a.txt; rm -rf .git src"), DONE])
    assert UNTOUCHED.encode() not in redea.stored()
    assert "a.txt" not in redea("diff", "s").stdout
    redea("gc")
    rewind(redea)
    assert tree(redea.workspace) == before


def test_so_is_one_that_was_killed(redea, before):
    process = redea.start([bash(f"rm -rf .git src; {PAUSE}"), DONE])
    redea.await_file("ready")
    process.kill()
    process.wait()
    rewind(redea, "--restore-uncertain")
    assert tree(redea.workspace) == before


def test_a_subagent_a_fork_and_an_archive_get_every_file(redea, before):
    scripts = {
        "Do the task.": [call("task", prompt="Work."), bash("rm -rf .git"), DONE],
        "Work.": [bash("cp untouched copy; echo more >> src/0/0"), DONE],
    }
    redea.run(scripts)
    assert (redea.read("copy"), redea.read("src/0/0")) == (UNTOUCHED, "0more\n")
    assert redea.stored().count(UNSEEN.encode()) <= 1  # the checkout has it, and the store does not
    redea("fork", "s", prompt(redea), "--session", "f", "-C", redea.root / "fork")
    assert tree(redea.root / "fork") == before
    redea("export", "s", "-o", archive := redea.root / "s.redea")
    elsewhere = {"REDEA_HOME": str(redea.root / "elsewhere")}
    redea("import", archive, "-C", redea.root / "imported", env=elsewhere)
    assert tree(redea.root / "imported") == tree(redea.workspace)


def test_an_isolated_session_is_rewound_after_git_has_gone(redea, before):
    redea.run([bash("echo more >> src/0/0; rm untouched"), DONE], "--isolate")
    redea("gc")
    shutil.rmtree(redea.workspace / ".git")
    patch = redea("diff", "s").stdout
    assert f"-{UNTOUCHED}" in patch and patch.count("diff --git") == 2
    rewind(redea)
    assert redea("shell", "s", "--", "cat", "untouched", "src/0/0").stdout == f"{UNTOUCHED}0"


def test_a_commit_between_runs_is_no_change_to_the_files(redea, before):
    redea.run([bash("echo 1 >> src/0/0"), DONE, bash("echo 2 >> src/0/0"), DONE])
    time.sleep(0.05)
    git(redea.workspace, "commit", "-qam", "The user's")
    redea("resume", "s", "Go on.")
    assert {event["by"] for event in redea.events("files_changed")} == {"call"}
    rewind(redea)
    assert tree(redea.workspace) == before


def test_gc_keeps_the_objects_that_a_session_which_never_wrote_needs(redea, before):
    redea.run([call("read", path="a.txt"), DONE | {"chunk_delay": 0.5}])
    redea("gc")
    redea("fork", "s", "--session", "f", "-C", redea.root / "fork")
    assert tree(redea.root / "fork") == before
