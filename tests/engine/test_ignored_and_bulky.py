"""Ignored and large files come back, and what cannot is not destroyed unasked."""

import json
import os
import re
import shlex
import tempfile
from pathlib import Path

import pytest

from tests.engine.test_bound_folders import box  # noqa: F401
from tests.engine.test_rewind import prompt, tree
from tests.engine.test_rewind_harm import PAUSE, run_while
from tests.support.cli import bash, call, say
from tests.support.repositories import git, git_state, new_repository

pytestmark = pytest.mark.slow

MB = 1 << 20
DONE = say("Done.")


def project(redea, rules, **files):
    new_repository(redea.workspace)
    for name, data in {".gitignore": rules, **files}.items():
        redea.write(name, data)
    git(redea.workspace, "add", ".")
    git(redea.workspace, "commit", "-qm", "start")


def lower_limits(redea):
    redea.home.mkdir(exist_ok=True)
    (redea.home / "config.toml").write_text("[recording]\nmax_file_mb = 1\nmax_total_mb = 4\n")


def sparse(redea, name, size):
    os.truncate(path := redea.write(name, name), size)
    return path


def rewind(redea, *flags):
    return redea("rewind", "s", prompt(redea), "--yes", *flags).stdout


def held(redea):
    return [path for path in (redea.home / "held/files").rglob("*") if path.is_file()]


@pytest.fixture
def other_disk(redea):
    """Puts redea's folder where no hard link reaches."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        redea.home = Path(folder)
        redea.env["REDEA_HOME"] = folder
        yield


def test_git_clean_is_undone_and_what_it_removed_is_never_shared(redea):
    project(redea, ".env\n*.sqlite3\nnotes/\nnode_modules\n", a="1")
    for name in (".env", "db.sqlite3", "notes/deep/er/plan.md"):
        redea.write(name, f"private {name}")
    before = tree(redea.workspace)
    redea.write("node_modules/x/index.js", "rebuilt")
    redea.run([bash("git clean -fdx; echo 2 > a"), DONE])
    shown = redea("diff", "s")
    assert "+2" in shown.stdout and "private" not in shown.stdout and "notes" in shown.stderr
    for flags, shared in (((), False), (["--secrets"], True)):
        redea("export", "s", "-o", archive := redea.root / "s.redea", *flags)
        copy = redea.root / f"copy-{shared}"
        redea("import", archive, "--session", f"copy-{shared}", "-C", copy)
        redea("rewind", f"copy-{shared}", prompt(redea), "--yes")
        assert (copy / "notes/deep/er/plan.md").exists() == shared
    assert "node_modules, which is not recorded" in rewind(redea)
    assert tree(redea.workspace) == before


@pytest.mark.parametrize("size", [9 * MB, 2 * MB], ids=["stored", "held"])
def test_large_files_come_back_and_so_does_what_replaced_them(redea, size):
    if size < 9 * MB:
        lower_limits(redea)
    for name in ("removed", "written", "big.csv", "cut", "moved"):
        redea.write(name, name.encode().ljust(15) + b"\n" + os.urandom(size // 2).hex().encode())
    before = tree(redea.workspace)
    script = "rm removed; gzip -1 big.csv; echo 1 > cut; mv moved there"
    write = [call("read", path="written"), call("write", path="written", content="new")]
    redea.run([bash(script), *write, DONE])
    assert redea.statuses()[::2] == ["ok", "ok"]
    after = tree(redea.workspace)
    assert sorted(after) == ["big.csv.gz", "cut", "there", "written"]
    redea("gc")
    shown = rewind(redea)
    assert tree(redea.workspace) == before and "cannot be undone" not in shown
    redea(*shlex.split(re.search(r"To undo this: redea (.*)", shown)[1]), "--yes")
    assert tree(redea.workspace) == after


@pytest.mark.parametrize("rules", ["", "media"])
def test_a_bulky_folder_costs_the_others_nothing(redea, rules):
    files = [sparse(redea, f"media/{n}.mp4", 7 * MB) for n in range(330)]
    inodes = [path.stat().st_ino for path in files]
    redea.write(".gitignore", f"{rules}\n*.db")
    database = sparse(redea, "data/app.db", 9 * MB)
    redea.run([bash("rm -r media/1*; python3 -c \"open('data/app' + '.db', 'w')\""), DONE])
    assert "cannot be undone" not in rewind(redea)
    assert database.stat().st_size == 9 * MB
    assert all(path.stat().st_size == 7 * MB and path.stat().st_nlink == 1 for path in files)
    assert sum(path.stat().st_ino == inode for path, inode in zip(files, inodes, strict=True)) > 300


@pytest.mark.usefixtures("box")
@pytest.mark.parametrize("is_far", [False, True], ids=["linked", "on another disk"])
def test_bulky_files_that_a_script_destroys_without_naming_them_come_back(redea, request, is_far):
    if is_far:
        request.getfixturevalue("other_disk")
    lower_limits(redea)
    script = """import glob, os
a, b, c, d, e = sorted(glob.glob("data/*"))
open(a, "w").write("new"); open(b, "r+").write("new"); os.truncate(c, 0); os.remove(d)
open("draft", "w").close(); os.replace("draft", e)
"""
    project(redea, "data\n", **{"job.py": script})
    before = {f"data/{n}": sparse(redea, f"data/{n}", 2 * MB).read_bytes() for n in range(5)}
    redea.run([bash("python3 job.py"), DONE])
    assert redea.statuses() == ["ok"] and "cannot be undone" not in rewind(redea)
    assert {name: (redea.workspace / name).read_bytes() for name in before} == before


def test_a_bulky_file_that_is_overwritten_under_another_name_comes_back(redea):
    lower_limits(redea)
    script = """import os
os.link("data/a", "link"); open("link", "w").close(); os.remove("link")
os.rename("more", "moved"); open("moved/b", "r+").write("new")
"""
    project(redea, "data\nmore\n", **{"job.py": script})
    before = {name: sparse(redea, name, 2 * MB).read_bytes() for name in ("data/a", "more/b")}
    redea.run([bash("python3 ./*.py"), DONE])
    rewind(redea)
    assert {name: (redea.workspace / name).read_bytes() for name in before} == before


def test_without_a_sandbox_a_held_file_that_was_changed_in_place_is_named(redea):
    lower_limits(redea)
    path = sparse(redea, "big", 2 * MB)
    command = "python3 -c \"open('bi' + 'g', 'r+').write('new')\"; rm big"
    redea.run([bash(command), DONE], "--sandbox", "none", "--mode", "auto")
    shown = rewind(redea)
    # On a file system with reflinks it does come back.
    assert path.read_bytes()[:3] == b"big" if path.exists() else "changes to big" in shown


def test_held_files_last_as_long_as_a_session_needs_them(redea):
    lower_limits(redea)
    stays, _ = sparse(redea, "stays", 2 * MB), sparse(redea, "goes", 2 * MB)
    redea.run([bash("rm goes"), DONE])
    redea("gc")
    assert len(held(redea)) == 1 and stays.stat().st_nlink == 1
    redea("purge", "s", "--yes")
    assert not held(redea)


def test_a_bulky_file_comes_back_after_a_kill(redea):
    lower_limits(redea)
    sparse(redea, "big", 2 * MB)
    before, process = tree(redea.workspace), redea.start([bash(f"rm big; {PAUSE}"), DONE])
    redea.await_file("ready")
    process.kill()
    process.wait()
    redea("gc")
    rewind(redea, "--restore-uncertain")
    assert tree(redea.workspace) == before


@pytest.mark.usefixtures("other_disk")
def test_what_cannot_be_held_is_copied_when_threatened_or_else_asked_about(redea):
    lower_limits(redea)
    big, huge = sparse(redea, "big", 2 * MB), sparse(redea, "media/huge", 5000 * MB)
    harmless = (
        "ls -l media; head -c 9 media/huge; du -s .; rm -f *.tmp; git clean -n; chmod 644 */*"
    )
    redea.run([bash(harmless), bash("rm big"), bash("rm -rf media"), DONE], status=None)
    [request] = redea.events("approval_requested")
    assert "media/huge" in request["reason"] and len(redea.results()) == 2 and huge.exists()
    rewind(redea)
    assert big.stat().st_size == 2 * MB


def test_a_tracked_file_in_an_ignored_folder_is_restored_and_in_the_patch(redea):
    project(redea, "", **{"node_modules/x/patched.js": "old\n"})
    redea.write(".gitignore", "node_modules")
    redea.run([bash("echo new > node_modules/x/patched.js"), DONE])
    assert "+new" in redea("diff", "s").stdout
    rewind(redea)
    assert redea.read("node_modules/x/patched.js") == "old\n"


def test_a_build_does_not_fill_the_log_and_is_undone(redea):
    redea.write(".gitignore", "build")
    redea.write("build/0", "old")
    before = tree(redea.workspace)
    build = "for n in $(seq 0 1500); do echo $n$0 > build/$n; done"
    redea.run([bash(f"sh -c '{build}' a"), bash(f"sh -c '{build}' b; touch source"), DONE])
    assert len(json.dumps(redea.events("files_changed"))) < 2000
    assert "build" not in redea("diff", "s").stdout
    redea("gc")
    redea("rewind", "s", redea.results()[0]["seq"], "--yes")
    assert redea.read("build/1500") == "1500a\n"
    rewind(redea)
    assert tree(redea.workspace) == before


def test_an_ignored_file_that_a_server_keeps_changing_is_no_conflict(redea):
    redea.write(".gitignore", "*.log\n*.db")
    log, database = redea.write("app.log", "0"), redea.write("app.db", "data")
    script = [bash(f"echo 1 >> app.log; rm app.db; touch ours; {PAUSE}"), DONE]
    run_while(redea, script, lambda: log.write_text("2"))
    log.write_text("3")
    database.write_text("made anew")
    assert "app.db" in rewind(redea)
    assert not (redea.workspace / "ours").exists()
    assert (log.read_text(), database.read_text()) == ("3", "made anew")
    rewind(redea, "--include", "app.db")
    assert database.read_text() == "data"


@pytest.mark.parametrize("limits", [lower_limits, lambda _: None], ids=["held", "stored"])
def test_a_subagents_ignored_and_large_files_arrive(redea, limits):
    limits(redea)
    redea.write(".gitignore", "out")
    redea.write("a", "moved")
    sparse(redea, "old", 2 * MB + 1)
    work = bash("mkdir out; mv a out/a; head -c 10M /dev/zero > result")
    redea.run({"Do the task.": [call("task", prompt="Work."), DONE], "Work.": [work, DONE]})
    assert redea.read("out/a") == "moved" and len(redea.read("result")) == 10 * MB
    assert "added out/a (ignored by git)" in redea.texts()[-1]
    rewind(redea)
    assert sorted(tree(redea.workspace)) == [".gitignore", "a", "old"]


@pytest.mark.parametrize(
    ("name", "command"),
    [("data.bin", "python3 -c \"open('data.bin', 'r+').truncate(9)\""), ("app.db", "sh reset.sh")],
)
def test_a_bulky_file_that_a_program_changes_in_place_comes_back(redea, name, command):
    lower_limits(redea)
    project(redea, name, **{"reset.sh": "echo > app.db"})
    redea.write(name, data := os.urandom(2 * MB))
    redea.run([bash(command), DONE])
    assert (redea.workspace / name).stat().st_size < 10
    rewind(redea)
    assert (redea.workspace / name).read_bytes() == data


def test_a_project_that_is_also_a_virtual_environment_comes_back(redea):
    project(redea, "scratch\n")
    before = git_state(new_repository(folder := redea.workspace / "scratch/tool"))
    for name in ("pyvenv.cfg", "lib/site.py"):
        redea.write(f"scratch/tool/{name}", "x")
    redea.run([bash("rm -rf scratch"), DONE])
    rewind(redea)
    assert git_state(folder) == before and not (folder / "lib").exists()
