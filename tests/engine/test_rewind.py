import json
import os
import subprocess

import pytest

from tests.support.cli import bash, call, say, together, until


def tree(root):
    found = {}
    for path in root.rglob("*"):
        if ".git" not in path.parts:
            content = (
                os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            )
            found[str(path.relative_to(root))] = content, path.lstat().st_mode
    return found


def after(redea, index):
    return redea.results()[index]["seq"]


def prompt(redea):
    return redea.events("user_message")[0]["seq"]


MESS = (
    "rm gone; mv old new; chmod 755 mode; ln -s new link; mkdir -p d/e; printf '\\0\\1' > d/e/bin"
)


def messy(redea):
    for name in ("gone", "old", "mode", "text"):
        redea.write(name, f"{name}\n")
    before = tree(redea.workspace)
    redea.run([call("edit", path="text", old="text", new="edited"), bash(MESS), say("Done.")])
    return before


def test_a_rewind_is_previewed_restores_everything_and_can_be_rewound(redea):
    before = messy(redea)
    done, head = tree(redea.workspace), redea.events()[-1]["seq"]
    preview = redea("rewind", "s", prompt(redea)).stdout
    assert "restore gone" in preview and "remove  link" in preview and "inferred" in preview
    assert tree(redea.workspace) == done and redea.events()[-1]["seq"] == head
    redea("rewind", "s", prompt(redea), "--yes")
    assert tree(redea.workspace) == before and "Done." not in redea("show", "s").stdout
    assert redea("diff", "s").stdout == ""
    redea("rewind", "s", head, "--yes")
    assert tree(redea.workspace) == done and "Done." in redea("show", "s").stdout
    assert redea("show", "s", "--tree").stdout.count("from event") == 2


def test_the_diff_applies(redea, tmp_path):
    messy(redea)
    patch, done = redea("diff", "s").stdout, tree(redea.workspace)
    redea("fork", "s", prompt(redea), "-C", copy := tmp_path / "copy")
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=copy, check=True)
    assert tree(copy) == done


def test_the_conversation_settings_and_grants_go_back_together(redea):
    script = [
        call("todo", items=[{"text": "a", "status": "done"}]),
        say("One."),
        bash("git status"),
        say("Two."),
    ]
    redea.run(script, "--mode", "ask")
    target = redea.events()[-1]["seq"]
    redea("resume", "s", "--set", "policy.deny=rm", "Second prompt.", status=3)
    redea("approve", "s", "--scope", "session")
    redea("resume", "s")
    redea("rewind", "s", target, "--yes")
    redea("resume", "s", "Third prompt.", status=3)
    assert "Second prompt." not in redea.sent()
    assert len(redea.events("configured")) == 2
    assert "requests rebuilt" in redea("replay", "s").stdout


@pytest.mark.parametrize("kind", ["assistant_message", "approval_decided", "tool_started"])
def test_a_call_that_was_open_at_the_target_never_runs_again(redea, kind):
    redea.run([bash("echo x >> ledger"), say("Done.")], "--mode", "ask", status=3)
    redea("approve", "s")
    redea("resume", "s")
    redea("rewind", "s", redea.events(kind)[0]["seq"], "--yes", "--conversation-only")
    assert redea("resume", "s").stdout == "Done.\n"
    assert redea.read("ledger") == "x\n" and redea.statuses() == ["ok", "ok"]


def test_a_conflict_changes_nothing_and_the_file_can_be_kept(redea):
    before = messy(redea)
    redea.write("text", "mine\n")
    redea.write("unrelated", "mine\n")
    now, head = tree(redea.workspace), redea.events()[-1]["seq"]
    assert "text: someone else" in redea("rewind", "s", prompt(redea), "--yes", status=1).stderr
    assert tree(redea.workspace) == now and redea.events()[-1]["seq"] == head
    redea("rewind", "s", prompt(redea), "--yes", "--keep", "text")
    assert tree(redea.workspace) == before | {name: now[name] for name in ("text", "unrelated")}


def test_keeping_the_workspace_itself_keeps_every_file(redea):
    redea.run([bash("mkdir d; touch a d/b"), say("Done.")])
    redea("rewind", "s", prompt(redea), "--yes", "--keep", ".")
    assert {"a", "d/b"} <= tree(redea.workspace).keys()


def test_an_outside_edit_between_two_of_ours_is_not_lost(redea):
    redea.run([bash("echo 1 >> f"), say("One."), bash("echo 3 >> f"), say("Two.")])
    redea.write("f", "1\nmine\n")
    redea("resume", "s", "More.")
    redea("rewind", "s", prompt(redea), "--yes", status=1)
    redea("rewind", "s", after(redea, 0), "--yes")
    assert redea.read("f") == "1\nmine\n"


def test_files_only(redea):
    before = messy(redea)
    redea("rewind", "s", prompt(redea), "--yes", "--files-only")
    redea("resume", "s", "And?")
    assert (
        tree(redea.workspace) == before
        and "Done." in redea.sent()
        and "put files back" in redea.sent()
    )
    redea.assert_healthy()


def test_what_cannot_go_back_is_listed_for_the_user_and_the_model(redea):
    redea.write(".gitignore", "build/\n")
    script = [
        bash("mkdir build; touch build/CACHEDIR.TAG; git init -q; git add .gitignore"),
        bash("python3 -c \"open('b' + 'ig', 'a').write('in place')\""),
        say("ok"),
    ]
    redea.write("big", bytes(2_000_000))
    redea.run(script, "--set", "recording.max_file_mb=1", "--sandbox", "none", "--mode", "auto")
    shown = redea("rewind", "s", prompt(redea), "--yes").stdout
    redea("resume", "s", "Go.", "--max-steps", "4", status=None)
    for text in (shown, redea.sent(3)):
        assert "build" in text and "big" in text and "git's own data" in text
    assert (redea.workspace / "big").exists()


def test_a_failure_to_record_is_shown(redea):
    for name in "abc":
        redea.write(name, name)
    assert (
        "not being recorded"
        in redea.run([bash("rm a"), say("ok")], "--set", "recording.max_files=2").stderr
    )
    assert "not recorded" in redea("rewind", "s", prompt(redea)).stdout


def test_a_crashed_call_lists_its_files_and_later_edits_are_not_taken_for_its_own(redea):
    redea.write("a", "old")
    process = redea.start([bash("echo new > a; touch ready; sleep 300"), say("ok")])
    redea.await_file("ready")
    process.kill()
    process.wait()
    until(
        lambda: (
            redea.write("mine", "x").stat().st_ctime
            > (redea.workspace / "ready").stat().st_ctime + 2
        )
    )
    redea("resume", "s")
    assert "Files that it changed: a, ready" in redea.results()[0]["text"]
    redea("rewind", "s", prompt(redea), "--yes")
    assert {name: found[0] for name, found in tree(redea.workspace).items()} == {
        "a": b"old",
        "mine": b"x",
    }


def test_another_sessions_work_stays_and_an_overlap_is_the_users_to_decide(redea):
    waiting = redea.start(
        [bash("touch ours ready; until [ -e /$PWD/go ]; do sleep 0.02; done"), say("ok")],
        *("--sandbox", "none", "--mode", "auto"),  # where nothing sees which files a command writes
    )
    redea.await_file("ready")
    redea("run", *redea.serve([call("write", path="go", content="theirs"), say("ok")]), "Overlap.")
    waiting.wait()
    redea("run", *redea.serve([bash("touch later"), say("ok")]), "Afterwards.")
    assert list(
        json.loads(redea("rewind", "s", prompt(redea), "--json", status=1).stdout)["conflicts"]
    ) == ["go"]
    redea("rewind", "s", prompt(redea), "--yes", "--keep", "go")
    assert sorted(tree(redea.workspace)) == ["go", "later"]


def test_a_jobs_changes_are_recorded(redea):
    redea.run(
        [
            bash("sleep 1; touch late", background=True),
            call("job", action="wait", id=1),
            say("ok"),
        ]
    )
    redea("rewind", "s", prompt(redea), "--yes")
    assert tree(redea.workspace) == {}


def test_a_fork_has_its_own_files_as_they_were(redea, tmp_path):
    redea.run(
        [
            bash("mkdir sub; cd sub; echo 1 > f"),
            together(bash("echo 2 >> f"), bash("pwd")),
            say("ok"),
        ]
    )
    assert (
        redea(
            "fork", "s", after(redea, 0), "--session", "f", "-C", copy := tmp_path / "copy"
        ).stdout
        == "f\n"
    )
    assert (copy / "sub/f").read_text() == "1\n"
    redea("resume", "f")
    assert (copy / "sub/f").read_text() == redea.read("sub/f") == "1\n2\n"
    redea("rewind", "f", prompt(redea), "--yes")
    assert tree(copy) == {} and redea.read("sub/f") == "1\n2\n"
    redea("replay", "f")
    assert "exists" in redea("fork", "s", "--session", "f", status=2).stderr
    assert "not empty" in redea("fork", "s", "-C", redea.workspace, status=1).stderr


def test_the_diff_redacts_secrets_unless_asked(redea):
    redea.run([bash("echo API_TOKEN=q7Xk2$((4+5))mPz4Lw8 > .env"), say("ok")])
    assert "q7Xk29mPz4Lw8" not in redea("diff", "s", status=1).stdout
    assert "q7Xk29mPz4Lw8" in redea("diff", "s", "--raw").stdout


def test_a_fork_of_a_run_that_only_read_has_the_old_files_or_says_otherwise(redea, tmp_path):
    redea.write("a", "then")
    redea.run([call("read", path="a"), say("ok")])
    redea.write("a", "now")
    warned = "recorded later" in redea("fork", "s", "-C", tmp_path / "copy").stderr
    assert (tmp_path / "copy/a").read_text() == ("now" if warned else "then")
