"""A rewind and a `write` take nothing from anyone else, and say so when they fail."""

import json
import os
import re
import shlex
import subprocess

import pytest

import redea as lib
from redea.service.interactive import InteractiveClient
from tests.engine.test_rewind import prompt, tree
from tests.support.cli import REDEA, bash, call, say
from tests.support.repositories import commit, git, new_repository

pytestmark = pytest.mark.slow

PAUSE = "touch ready; until [ -e go ]; do sleep 0.02; done; rm ready go"


def run_while(redea, script, meanwhile, *flags):
    """Run a script with a PAUSE in it, during which `meanwhile` is called."""
    process = redea.start(script, *flags)
    redea.await_file("ready")
    meanwhile()
    redea.write("go", "")
    assert process.wait() == 0


def contents(redea):
    return {name: found[0] for name, found in tree(redea.workspace).items()}


async def test_what_changes_while_only_a_job_runs_stays_unless_it_is_picked(redea, program):
    redea.write("edited", "old")
    script = [call("write", path="ours", content="x"), bash("sleep 300", background=True)]
    options = program([*script, say("Done.") | {"chunk_delay": 0.1}])
    async with lib.Harness(**options) as harness:
        session = await harness.start("Go.", session="s")
        async for event in session.events():
            if event.kind == "tool_result" and event.name == "bash":
                redea.write("edited", "mine")
                redea.write("made", "mine")
    shown = redea("diff", "s")
    assert "mine" not in shown.stdout and "edited, made" in shown.stderr
    assert "--include" in shown.stderr
    async with InteractiveClient.connect() as client:  # the web page has no flags
        (warning,) = (await client.review("s")).warnings
    assert warning.endswith("edited, made.")
    assert "+mine" in redea("diff", "s", "--include", "made").stdout
    assert "--include" in redea("rewind", "s", prompt(redea), "--yes").stdout
    assert contents(redea) == {"edited": b"mine", "made": b"mine"}
    redea("rewind", "s", prompt(redea), "--yes", "--include", "made")
    assert contents(redea) == {"edited": b"mine"} and redea("diff", "s").stdout == ""


def test_a_slow_command_that_became_a_job_is_still_ours(redea):
    redea.run([bash("sleep 0.5; touch late"), say("Done.")], "--set", "shell.patience=0.1")
    assert "b/late" in redea("diff", "s").stdout


def test_the_users_edit_during_a_command_is_not_ours(redea):
    for name in ("theirs", "d/moved", "mode"):
        redea.write(name, "old")
    command = f"echo x > ours; mv d e; chmod +x mode; {PAUSE}"
    run_while(redea, [bash(command), say("Done.")], lambda: redea.write("theirs", "mine"))
    assert "theirs" not in redea("diff", "s").stdout
    assert list(json.loads(redea("rewind", "s", prompt(redea), "--json").stdout)["left"]) == [
        "theirs"
    ]
    redea("rewind", "s", prompt(redea), "--yes")
    assert contents(redea) == {"theirs": b"mine", "d": False, "d/moved": b"old", "mode": b"old"}
    assert not os.access(redea.workspace / "mode", os.X_OK)


@pytest.mark.parametrize("sandbox", ["native", "none"])
def test_a_second_sessions_file_is_left_out_of_the_patch_or_marked(redea, sandbox):
    def other_session():
        script = [call("write", path="theirs", content="x"), say("ok")]
        redea("run", *redea.serve(script), "--session", "other", "Overlap.")

    flags = "--sandbox", sandbox, "--mode", "auto"
    run_while(redea, [bash(f"touch ours; {PAUSE}"), say("ok")], other_session, *flags)
    shown = redea("diff", "s")
    assert "b/ours" in shown.stdout and ("b/theirs" in shown.stdout) == (sandbox == "none")
    assert ("session other" if sandbox == "none" else "theirs") in shown.stderr


def test_a_folder_that_will_stay_is_not_announced_as_removed(redea):
    redea.run([bash("mkdir -p a/b; touch a/b/ours"), say("Done.")])
    redea.write("a/b/mine", "x")
    assert re.findall(r"remove +(\S+)", redea("rewind", "s", prompt(redea)).stdout) == ["a/b/ours"]


def test_the_printed_undo_brings_back_the_files_of_a_killed_command(redea):
    process = redea.start([bash("echo x > made; touch ready; sleep 300"), say("ok")])
    redea.await_file("ready")
    process.kill()
    process.wait()
    shown = redea("rewind", "s", prompt(redea), "--yes", "--restore-uncertain").stdout
    assert contents(redea) == {}
    redea(*shlex.split(shown.partition("To undo this: redea ")[2].splitlines()[0]))
    assert contents(redea) == {"made": b"x\n", "ready": b""}


def on_small_disk(redea, folder, size, script):
    """Run a shell script for which this folder is a disk of its own. `$REDEA` is the command."""
    folder.mkdir(exist_ok=True)
    script = script.replace("$REDEA", shlex.join(REDEA))
    mount = f"mount -t tmpfs -o size={size} none {folder}; cd {redea.workspace}; {script}"
    done = subprocess.run(
        ["unshare", "-rm", "bash", "-c", mount], env=redea.env, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_a_rewind_on_a_full_disk_fails_and_can_be_run_again(redea):
    model = shlex.join(redea.serve([bash("rm a.bin"), say("Done.")]))
    done = on_small_disk(
        redea,
        redea.workspace,
        "2m",
        f"""head -c 1000000 /dev/urandom > a.bin; sha256sum a.bin > ../sum
        $REDEA run {model} --session s Go. < /dev/null
        cat /dev/zero > filler
        $REDEA rewind s 4 --yes; echo first $?
        rm filler
        $REDEA rewind s 4 --yes; echo second $?
        sha256sum -c ../sum; ls -A""",
    )
    first, _, second = done.stdout.partition("first 1\n")
    assert "restore" not in first and "No space left" in done.stderr.partition("rewind failed")[2]
    assert second.endswith("second 0\na.bin: OK\na.bin\n")


def test_a_full_store_stops_the_run_before_another_command(redea):
    script = [bash("head -c 6000000 /dev/urandom > big"), bash("touch unrecorded"), say("Done.")]
    run = f"$REDEA run {shlex.join(redea.serve(script))} Go. < /dev/null"
    done = on_small_disk(redea, redea.home, "4m", run)
    assert done.returncode == 1 and "disk" in done.stderr and list(contents(redea)) == ["big"]


@pytest.mark.parametrize("look", [bash("cat a.py"), call("search", pattern="old"), bash("true")])
@pytest.mark.parametrize("again", [bash("cat a.py"), call("read", path="a.py")])
@pytest.mark.parametrize("exists", [True, False])
def test_write_never_overwrites_what_the_model_has_not_seen(redea, look, again, exists):
    if exists:
        redea.write("a.py", "old\n")
    write = call("write", path="a.py", content="new\n")
    edit = call("edit", path="a.py", old="two", new="2")
    redea.run(
        [
            look,
            say("Seen."),
            write,
            edit,
            bash("head -1 a.py"),
            write,
            say("Hm."),
            again,
            write,
            say("Done."),
        ]
    )
    redea.write("a.py", "mine\ntwo\n")
    redea("resume", "s", "Write it.")
    assert (
        redea.statuses()[1:] == ["error", "ok", "ok", "error"] and redea.read("a.py") == "mine\n2\n"
    )
    redea("resume", "s", "Look, and write it.")
    assert redea.read("a.py") == "new\n"


def test_nor_after_a_rewind_to_before_the_users_edit(redea):
    write = call("write", path="a.py", content="new\n")
    redea.run([bash("true"), say("One."), bash("cat a.py"), say("Two.")])
    target = redea.events()[-1]["seq"]
    redea.write("a.py", "mine\n")
    redea("resume", "s", "Look.")
    redea("rewind", "s", target, "--yes")
    redea("resume", "s", *redea.serve([bash("true"), say("One."), write, say("Three.")]), "Write.")
    assert redea.statuses()[-1] == "error"
    assert redea.read("a.py") == "mine\n"


def test_a_bulky_file_that_a_killed_command_made_is_ours(redea):
    script = [bash("truncate -s 2M big; touch ready; sleep 300")]
    process = redea.start(script, "--set", "recording.max_file_mb=1")
    redea.await_file("ready")
    process.kill()
    process.wait()
    redea("rewind", "s", prompt(redea), "--yes")
    assert tree(redea.workspace) == {}


def test_an_ignored_file_that_a_killed_command_made_is_ours(redea):
    redea.write(".gitignore", "*.db\n")
    redea.write("old.db", "mine")
    process = redea.start([bash("touch new.db; sleep 300"), say("ok")])
    redea.await_file("new.db")
    process.kill()
    process.wait()
    redea("rewind", "s", prompt(redea), "--yes", "--restore-uncertain")
    assert sorted(contents(redea)) == [".gitignore", "old.db"]


def test_the_mode_of_a_bulky_file_goes_back(redea):
    redea.write("big", bytes(2_000_000))
    before = tree(redea.workspace)
    redea.run([bash("chmod +x big"), say("Done.")], "--set", "recording.max_file_mb=1")
    assert "restore big" in redea("rewind", "s", prompt(redea), "--yes").stdout
    assert tree(redea.workspace) == before


def test_removing_a_repository_that_could_not_be_held_is_a_question(redea):
    new_repository(redea.workspace)
    commit(redea.workspace, "large", os.urandom(6_000_000).hex())
    git(redea.workspace, "rm", "-q", "large")
    model = shlex.join(redea.serve([bash("rm -rf .git"), say("Done.")]))
    done = on_small_disk(
        redea,
        redea.home,
        "8m",
        f"""$REDEA run {model} --session s Go. < /dev/null; echo asked $?; git log -1 --format=%s
        $REDEA approve s; $REDEA resume s < /dev/null; $REDEA rewind s 4 --yes --git""",
    )
    assert "asked 3\nWrite large\n" in done.stdout and "has no room" in done.stdout
    assert (redea.workspace / ".git/config").exists()


def test_a_path_to_keep_that_names_nothing_stops_the_rewind(redea):
    redea.run([bash("touch notes"), say("Done.")])
    assert "no ntoes" in redea("rewind", "s", 4, "--yes", "--keep", "ntoes", status=2).stderr
    assert contents(redea) == {"notes": b""}
