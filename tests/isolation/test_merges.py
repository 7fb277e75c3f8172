"""`redea merge`: into the real folder, or into a branch."""

import itertools
import json
import random
import re
import subprocess

import pytest

from tests.engine.test_rewind import tree
from tests.support.cli import until
from tests.support.killing import killed
from tests.support.plans import sh
from tests.support.repositories import commit, git, git_state, new_repository

pytestmark = pytest.mark.slow

both_boxes = pytest.mark.usefixtures("box")
LINES = "".join(f"{n}\n" for n in range(1, 10))


def undo(redea, done):
    return redea(*re.search("To undo this: redea (.*)", done.stdout)[1].split())


def subjects(redea, *revisions):
    return git(redea.workspace, "log", "--format=%s", *revisions).split("\n")


@both_boxes
def test_a_merge_is_previewed_takes_commits_and_can_be_undone_and_redone(redea, isolate):
    commit(new_repository(redea.workspace), "n", LINES)
    isolate("echo 1 > one; git add one; git commit -qm One; sed -i s/9/nine/ n; rm a.txt")
    redea.write("n", LINES.replace("1", "one"))
    before = tree(redea.workspace), git_state(redea.workspace)
    preview = redea("merge", "s", "--dry-run").stdout
    assert re.search("remove a.txt.*change n.*add +one.*the branch main", preview, re.S)
    assert (tree(redea.workspace), git_state(redea.workspace)) == before
    done = redea("merge", "s", env={"OPENAI_API_KEY": ""})
    assert redea.read("n") == LINES.replace("1", "one").replace("9", "nine")
    assert subjects(redea)[0] == "One" and git(redea.workspace, "status", "-s") == "D a.txt\n M n"
    merged = tree(redea.workspace), git_state(redea.workspace)
    assert "nothing to merge" in redea("merge", "s").stdout
    undone = undo(redea, done)
    assert (tree(redea.workspace), git_state(redea.workspace)) == before
    undo(redea, undo(redea, undone))
    assert (tree(redea.workspace), git_state(redea.workspace)) == before
    redea("merge", "s")
    assert (tree(redea.workspace), git_state(redea.workspace)) == merged


def test_a_second_merge_takes_only_what_is_new(redea, isolate):
    commit(new_repository(redea.workspace), "n", LINES)
    isolate("sed -i s/2/two/ n; git commit -qam Two")
    commit(redea.workspace, "mine", "x")
    assert "main-s" in redea("merge", "s").stdout
    redea.write("n", LINES.replace("2", "deux"))
    isolate.more("sed -i s/8/eight/ n; git commit -qam Eight")
    redea("merge", "s")
    assert redea.read("n") == LINES.replace("2", "deux").replace("8", "eight")
    assert subjects(redea, "main-s")[:2] == ["Eight", "Two"] and subjects(redea)[0] == "Write mine"


def test_an_undo_keeps_what_the_user_has_changed_since(redea, isolate):
    isolate("echo 1 | tee one two")
    done = redea("merge", "s")
    redea.write("one", "mine\n")
    words = re.search("To undo this: redea (.*)", done.stdout)[1].split()
    assert "in the real folder" in redea(*words, status=1).stderr
    redea(*words, "--keep", "one")
    assert sorted(tree(redea.workspace)) == ["one"] and redea.read("one") == "mine\n"


def conflicting(redea, isolate):
    for name, data in {"n": LINES, "bin": "\0", "gone": "x"}.items():
        redea.write(name, data)
    isolate("sed -i s/5/agent/ n; echo agent | tee -a bin gone clean")
    redea.write("n", LINES.replace("5", "user"))
    redea.write("bin", "\0user")
    (redea.workspace / "gone").unlink()


def test_on_a_conflict_the_clean_files_land_and_nothing_is_lost(redea, isolate):
    conflicting(redea, isolate)
    report = json.loads(redea("merge", "s", "--json", status=1).stdout)
    assert sorted(report["conflicts"]) == ["bin", "gone", "n"]
    assert redea.read("n") == LINES.replace("5", "<<<<<<< yours\nuser\n=======\nagent\n>>>>>>> s")
    found = [redea.read(name) for name in ("clean", "bin", "bin~s", "gone~s")]
    assert found == ["agent\n", "\0user", "\0agent\n", "xagent\n"]
    assert "nothing to merge" in redea("merge", "s").stdout


@both_boxes
def test_the_agent_resolves_a_conflict_in_its_copy(redea, isolate):
    redea.write("n", LINES)
    isolate("sed -i s/5/agent/ n; echo agent > clean")
    redea.write("n", mine := LINES.replace("5", "user").replace("1", "one"))
    isolate.model.plans["conflict markers"] = [sh("sed -i '/^[<=>]/d' n")]
    done = redea("merge", "s", "--resolve")
    assert redea.read("n") == mine.replace("user", "user\nagent") and redea.read("clean")
    undo(redea, done)
    assert sorted(tree(redea.workspace)) == ["n"] and redea.read("n") == mine


def test_markers_that_the_agent_leaves_are_a_conflict(redea, isolate):
    conflicting(redea, isolate)
    assert "has left markers" in redea("merge", "s", "--resolve", status=1).stdout


def test_a_merge_keeps_to_the_real_folders_rules(redea, isolate):
    isolate("mkdir db; echo 1 | tee db/new other")
    redea.write(".redea/config.toml", 'policy.deny = ["edit(db/**)"]')
    assert "db/new" in redea("merge", "s", "--include", ".", status=1).stdout
    assert redea.read("other") and not (redea.workspace / "db/new").exists()


@both_boxes
def test_a_branch_has_the_commits_and_the_rest_and_no_file_changes(redea, isolate):
    commit(new_repository(redea.workspace), ".gitignore", "*.log\n")
    redea.write("private", "the user's own")
    committing = "echo 1 | tee one draft; git add one draft; git commit -qm One"
    isolate(committing, "echo 2 | tee 'é two' x.log; rm a.txt draft")
    commit(redea.workspace, "mine", "x")
    before = tree(redea.workspace), git(redea.workspace, "status")
    assert "x.log" in redea("merge", "s", "--branch", "work").stdout
    assert (tree(redea.workspace), git(redea.workspace, "status")) == before
    assert subjects(redea, "main..work") == ["Task 0.", "One"]
    files = git(redea.workspace, "ls-tree", "-z", "--name-only", "work").split("\0")
    assert files == [".gitignore", "one", "é two", ""]
    isolate.more("echo 3 > three")
    redea("merge", "s", "--branch", "work")
    assert git(redea.workspace, "show", "work:three") == "3"
    for name, words in {"main": "exists", "a..b": "does not take", "work/x": "could not"}.items():
        assert words in redea("merge", "s", "--branch", name, status=2).stderr
    redea("merge", "s")
    assert redea.read("three") == "3\n"


def test_the_diff_merges_three_ways(redea, isolate):
    commit(new_repository(redea.workspace), "n", LINES)
    isolate("sed -i s/5/five/ n")
    commit(redea.workspace, "n", LINES.replace("3", "three"))
    patch = redea("diff", "s").stdout.encode()
    subprocess.run(["git", "apply", "--3way"], input=patch, cwd=redea.workspace, check=True)
    assert redea.read("n") == LINES.replace("3", "three").replace("5", "five")


def test_a_merge_that_is_killed_again_and_again_finishes(redea, isolate):
    new_repository(redea.workspace)
    conflicting(redea, isolate)
    isolate.more("mkdir d; echo 1 > d/e; git add d; git commit -qm One")
    ends = (n for n in itertools.count(1, 3) if not killed(redea, n, "merge", "s", statuses=(0, 1)))
    assert next(ends) > 16
    assert redea.read("n").count("<<<") == 2 and subjects(redea)[0] == "One"
    assert sorted(tree(redea.workspace)) == [
        "a.txt",
        "bin",
        "bin~s",
        "clean",
        "d",
        "d/e",
        "gone~s",
        "n",
    ]


@both_boxes
def test_ten_sessions_and_the_user_in_one_folder_lose_nothing(redea, isolate):
    new_repository(redea.workspace)
    commit(redea.workspace, "shared", "".join(f"line {n}\n\n\n" for n in range(11)))
    names, running = [f"s{n}" for n in range(10)], []
    for n, name in enumerate(names):
        script = f"sed -i 's/line {n}$/{name}/' shared; echo {n} > {name}; git add {name}"
        isolate.model.plans[f"Be {name}."] = [sh(f"{script}; git commit -qm {name} {name}")]
        words = *isolate.model.flags, "--isolate", "--session", name, f"Be {name}."
        running.append(redea.spawn("run", *words))
        redea.write(f"mine{n}", "mine")
    assert [process.wait() for process in running] == [0] * 10
    chance = random.Random(1)
    for name in chance.sample(names, 10):
        killed(redea, chance.randrange(1, 40), "merge", name)
        redea.write(f"mine{name[1]}", "mine again")
        redea("merge", name)
    assert redea.read("shared").split() == [*names, "line", "10"]
    assert all(redea.read(f"mine{n}") == "mine again" and redea.read(f"s{n}") for n in range(10))
    assert set(subjects(redea, "--branches")) >= set(names)


def test_a_merge_waits_for_the_end_of_a_rebase(redea, isolate):
    commit(new_repository(redea.workspace), "n", "1")
    isolate("echo 1 > one; git add one; git commit -qm One")
    git(redea.workspace, "-c", "sequence.editor=sed -i s/pick/edit/", "rebase", "-qi", "HEAD~")
    assert "middle of a rebase" in redea("merge", "s", status=2).stderr
    git(redea.workspace, "rebase", "--continue")
    redea("merge", "s")
    assert subjects(redea)[0] == "One"


@pytest.mark.parametrize("checkout", ["true", "git checkout -q --detach"])
def test_the_commits_of_a_submodule_come_along(redea, isolate, checkout):
    (library := redea.root / "library").mkdir()
    adding = "-c", "protocol.file.allow=always", "submodule", "-q", "add"
    git(new_repository(redea.workspace), *adding, str(new_repository(library)), "lib")
    git(redea.workspace, "commit", "-qm", "Add it")
    inside = f"{checkout}; echo more >> a.txt; git -c user.name=A -c user.email=a@b commit -qam In"
    isolate(f"(cd lib; {inside}); git commit -qam Bump")
    redea("merge", "s")
    redea("gc")
    wanted = git(redea.workspace, "rev-parse", "HEAD:lib")
    assert git(redea.workspace / "lib", "log", "-1", "--format=%s", wanted) == "In"
    assert git(redea.workspace / "lib", "branch", "--contains", wanted)


def test_a_conflict_that_cannot_go_to_the_agent_is_still_reported(redea, isolate):
    conflicting(redea, isolate)
    isolate.model.plans["conflict markers"] = [sh("sed -i '/^[<=>]/d' n")]
    assert "gone~s" in redea("merge", "s", "--resolve", status=1).stdout


def test_a_killed_merge_takes_in_what_the_user_changed_since(redea, isolate):
    names = [f"f{n}" for n in range(300)]
    for name in names:
        redea.write(name, LINES)
    isolate("sed -i s/1/one/ f*")
    running = redea.spawn("merge", "s")
    until(lambda: "one" in redea.read("f0"))
    running.kill()
    running.wait()
    for name in names:
        redea.write(name, redea.read(name).replace("9", "nine"))
    redea("merge", "s")
    assert set(map(redea.read, names)) == {LINES.replace("1", "one").replace("9", "nine")}
