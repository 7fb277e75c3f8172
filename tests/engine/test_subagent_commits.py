"""What a subagent commits in its copy arrives in the real repository."""

import re
import subprocess

import pytest

from tests.engine.test_bound_folders import box  # noqa: F401
from tests.engine.test_rewind import prompt
from tests.support.cli import bash, call, say, together
from tests.support.repositories import commit, git, git_state, new_repository

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("box")]


def delegate(redea, *commands):
    """Runs one subagent for each command, all at once, and returns what the parent is told."""
    tasks = {f"Child {n}": [bash(command), say("Done.")] for n, command in enumerate(commands)}
    calls = together(*(call("task", prompt=name) for name in tasks))
    redea.run({"Do the task.": [calls, say("Done.")], **tasks})
    return "\n".join(redea.texts())


def commits(name):
    return f"echo {name} > {name}; git add {name}; git commit -qm {name} {name}"


def subjects(redea, *revisions):
    return git(redea.workspace, "log", "--format=%s", *revisions).split("\n")


def test_a_side_branch_and_a_tag_arrive_and_can_be_rewound(redea):
    before = git_state(new_repository(redea.workspace))
    told = delegate(
        redea, f"git switch -qc feat; {commits('f')}; git tag -am One v1; git switch -q main"
    )
    assert "the branch feat was created" in told and "gone with" not in told
    assert git(redea.workspace, "show", "v1:f", "feat:f").split() == ["f", "f"]
    assert git(redea.workspace, "status", "-sb") == "## main"
    assert len([*redea.home.glob("held/git/*")]) == 1  # the copy's repository is not held
    redea("rewind", "s", prompt(redea), "--yes", "--git")
    assert git_state(redea.workspace) == before


def test_the_checked_out_branch_advances_and_what_is_staged_stays_so(redea):
    new_repository(redea.workspace)
    redea.write("staged", "mine")
    git(redea.workspace, "add", "staged")
    redea.write("a.txt", "edited\n")
    assert "gone with" not in delegate(redea, f"{commits('f')}; echo more > g")
    assert subjects(redea) == ["f", "Write a.txt"]
    status = git(redea.workspace, "status", "-sb").split("\n")
    assert status == ["## main", " M a.txt", "A  staged", "?? g"]


def test_the_commits_of_two_children_on_one_branch_both_arrive(redea):
    new_repository(redea.workspace)
    told = delegate(redea, f"sleep 1; {commits('f')}", f"sleep 1; {commits('g')}")
    assert sorted(subjects(redea, "--branches")) == ["Write a.txt", "f", "g"]
    assert len(subjects(redea)) == 2 and "the branch main-" in told
    assert (redea.read("f"), redea.read("g")) == ("f\n", "g\n")


@pytest.mark.parametrize(
    "command",
    [
        "git commit -q --amend -m Amended",
        "git branch -qD side; git tag -f v1 HEAD~",
        f"{commits('f')}; git switch -q side",
    ],
)
def test_no_ref_of_the_users_is_dropped_or_taken_from_under_their_files(redea, command):
    commit(new_repository(redea.workspace), "b", "two")
    git(redea.workspace, "branch", "side")
    git(redea.workspace, "tag", "v1")
    before = git(redea.workspace, "rev-parse", "main", "side", "v1")
    delegate(redea, command)
    assert git(redea.workspace, "rev-parse", "main", "side", "v1") == before
    assert git(redea.workspace, "status", "-sb") == "## main"


def test_a_repository_that_a_child_cloned_arrives_with_its_history(redea):
    head = commit(new_repository(redea.workspace / "lib"), "b", "two")
    told = delegate(redea, "git clone -q lib vendor/lib")
    assert "the repository vendor/lib/.git was created" in told
    clone = redea.workspace / "vendor/lib"
    assert git(clone, "rev-parse", "HEAD") == head and not git(clone, "status", "-s")


def test_the_parent_is_told_how_to_follow_a_child_to_its_branch(redea):
    new_repository(redea.workspace)
    told = delegate(redea, f"git switch -qc feat; {commits('f')}")
    subprocess.run(re.search(r"git symbolic-ref.*-q", told)[0], shell=True, cwd=redea.workspace)
    assert git(redea.workspace, "status", "-sb") == "## feat"


def test_the_branches_of_many_children_that_change_no_file_all_arrive(redea):
    new_repository(redea.workspace)
    script = "git switch -qc b{0}; git commit -q --allow-empty -m {0}; git switch -q main"
    assert "Not merged" not in delegate(redea, *map(script.format, range(6)))
    assert len(subjects(redea, "--branches")) == 7


def test_commits_in_a_nested_repository_arrive(redea):
    new_repository(redea.workspace)
    inner = new_repository(redea.workspace / "lib")
    delegate(redea, f"cd lib; {commits('f')}")
    assert git(inner, "log", "-1", "--format=%s") == "f" and not git(inner, "status", "-s")
