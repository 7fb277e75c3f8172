import re
import uuid

from redea.tools.processes import HEAD_BYTES, TAIL_BYTES
from tests.support.cli import bash, call, processes_with, say


def job(action, number=1, **more):
    return call("job", action=action, id=number, **more)


def test_a_command_has_no_input_no_terminal_and_no_pager(redea):
    commit = "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m c$i"
    history = f"git init -q . && for i in $(seq 60); do {commit}; done"
    redea.run([bash("cat; [ -t 1 ] || echo piped"), bash(f"{history}; git log"), say("ok")])
    assert redea.texts()[0] == "piped" and redea.texts()[1].endswith("c1")


def test_failure_timeout_and_odd_bytes(redea):
    marker = uuid.uuid4().hex
    script = [
        bash("echo oops >&2; exit 3"),
        bash(f"echo begun; (exec -a {marker} sleep 300)", timeout=1),
        bash(r"printf '\xff\x00\033[31mred\033[0m\n10%%\r100%%\n'"),
        say("ok"),
    ]
    redea.run(script)
    failed, late, odd = redea.texts()
    assert failed == "oops\n[The command ended with exit status 3.]"
    assert late.startswith("begun") and "timed out" in late and not processes_with(marker)
    assert odd == "\ufffd\ufffdred\n100%"
    assert redea.statuses() == ["error", "error", "ok"]


def test_long_output_keeps_a_third_and_two_thirds_and_recall_has_the_rest(redea):
    script = [
        bash("seq -f 'line %g' 20000"),
        call("recall", query="line 9876"),
        call("recall", id=9999),
        say("ok"),
    ]
    redea.run(script, "--set", "context.window=20000")
    cut, found, missing = redea.texts()
    head, _, tail = cut.partition("bytes cut")
    assert len(cut.encode()) <= 6000 and 1.8 < len(tail) / len(head) < 2.2
    assert head.startswith("line 1\n") and tail.endswith("line 20000")
    assert f"recall(id={redea.results()[0]['seq']}, offset=" in cut
    assert "line 9876\n" in found and "no text with id" in missing


def test_recall_pages_through_everything(redea):
    redea.run([bash("seq 3000"), say("ok")], "--set", "context.window=20000")
    seq, pages, offset = redea.results()[0]["seq"], [], 0
    while offset is not None:
        flags = redea.serve(
            [say("")] * (len(pages) + 1) + [call("recall", id=seq, offset=offset), say("ok")]
        )
        redea("resume", "s", *flags, "More.")
        page, more, rest = redea.texts()[-1].partition("\n[")
        pages.append(page)
        offset = int(rest.rpartition("offset=")[2].rstrip(")]")) if more else None
    assert len(pages) == 3 and "".join(pages).split() == [str(n) for n in range(1, 3001)]


def test_survivors_become_jobs_and_die_with_the_run(redea):
    marker = uuid.uuid4().hex
    sleeper = f"bash -c 'exec -a {marker} sleep 300' &"
    redea.run([bash(sleeper), bash(f"setsid {sleeper}"), call("job", action="list"), say("ok")])
    assert redea.texts()[2].count("is running") == 2
    assert len(redea.events("job_ended")) == 2 and not processes_with(marker)
    assert redea.events()[-1]["kind"] == "run_ended"


def test_a_slow_command_becomes_a_job_and_its_end_is_told_at_the_next_step(redea):
    script = [
        bash("until [ -e go ]; do sleep 0.02; done; echo finally; exit 7"),
        bash("touch go; sleep 1", timeout=30),
        job("read"),
        say("ok"),
    ]
    redea.run(script, "--set", "shell.patience=0.2")
    assert "as job 1" in redea.texts()[0]
    assert "exit status 7" in redea.sent(2) and "finally" in redea.texts()[2]
    redea.assert_healthy()


def test_a_job_takes_input_and_can_be_waited_for_or_killed(redea):
    script = [
        bash("sort", background=True),
        job("write", input="b\na\n"),
        job("write", timeout=30),
        bash("[ -t 0 ] && read -r name && echo hello $name; sleep 300", terminal=True),
        job("write", 2, input="Ada\n", timeout=1),
        job("wait", 2, timeout=0.1),
        job("kill", 2),
        job("read", 9),
        say("ok"),
    ]
    redea.run(script)
    found = redea.texts()
    assert found[2] == "a\nb\n[Job 1 ended with exit status 0.]"
    assert "hello Ada" in found[4] + found[5] and "is running" in found[5]
    assert "was killed" in found[6] and "number of a job" in found[7]
    redea.assert_healthy()


def test_endless_output_is_capped_with_its_start_and_end(redea):
    script = [
        bash("echo first; yes | head -c 30000000; echo last", background=True),
        job("wait"),
        say("ok"),
    ]
    redea.run(script)
    assert "first" in "".join(redea.texts()) and "last\n" in redea.texts()[1]
    assert b"bytes were not kept" in redea.stored() and len(redea.stored()) < 4 * (
        HEAD_BYTES + TAIL_BYTES
    )


def test_a_denied_path_is_explained_to_the_model_and_the_user(redea):
    done = redea.run([bash("touch /etc/redea-test"), say("ok")])
    assert "--add-dir" in redea.texts()[0] and "--add-dir" in done.stderr


def test_secrets_reach_neither_the_log_nor_the_model(redea):
    key, password, late = "k" + uuid.uuid4().hex, "p" + uuid.uuid4().hex, uuid.uuid4().hex
    redea.env["ANTHROPIC_API_KEY"] = key
    redea.write("api/.env", f"DB_PASSWORD={password}\nPORT=3000\n")
    redea.write("notes", key)
    script = [
        bash("env; cat notes api/.env"),
        bash("head -c 20 notes; sleep 0.1; tail -c +21 notes"),
        bash("seq 9000; cat api/.env; seq 9000"),
        bash("cat api/.env", background=True),
        bash(f"echo TOKEN={late[:9]}''{late[9:]} > .env; cat .env"),
        call("read", path="api/.env"),
        call("search", pattern="PASSWORD"),
        say("ok"),
    ]
    done = redea.run(script, prompt=f"My key is {key}.")
    everything = (
        done.stderr + redea.sent() + str(redea.events()) + redea("show", "s", "--full").stdout
    )
    assert "PORT=3000" in everything
    assert [secret for secret in (key, password, late) if secret in everything] == []


def test_a_command_never_runs_in_place_of_a_folder_that_is_gone(redea):
    redea.write("precious", "x")
    script = [bash("mkdir b; cd b"), bash("rmdir ../b"), bash("rm -f ./*"), bash("ls"), say("ok")]
    redea.run(script)
    assert "is gone" in redea.texts()[2] and redea.texts()[3] == "precious"


def test_a_timeout_spares_what_the_command_left_running(redea):
    server = bash("(sleep 0.6; echo alive) & echo up", timeout=0.3)
    redea.run([server, call("job", action="wait", id=1), say("Done.")])
    assert redea.texts()[1].startswith("alive\n[Job 1 ended with exit status 0")


def test_a_job_is_awaited_by_pattern_and_signalled(redea):
    server = "trap 'echo reloaded' HUP; echo port 80 ready; while :; do sleep 0.05; done 2>&-"
    redea.run(
        [
            bash(server, background=True),
            call("job", action="wait", id=1, until=r"port \d+ ready$"),
            call("job", action="wait", id=1, until="ready", timeout=0.1),
            call("job", action="signal", id=1, signal="hup", until="reloaded"),
            call("job", action="wait", id=1, until="(unclosed"),
            call("job", action="signal", id=1, signal="SIGFOO"),
            call("job", action="signal", id=1, signal="TERM", until="never"),
            say("Done."),
        ]
    )
    _, ready, again, reloaded, bad_pattern, bad_signal, ended = redea.texts()
    assert "is running. Its output matches" in ready and "does not match" in again
    assert "reloaded\n[Job 1 is running" in reloaded and "exit status 143" in ended
    assert "not a regular expression" in bad_pattern and "USR1" in bad_signal


def test_output_that_was_cut_is_a_read_only_file(redea):
    noisy = bash("seq 200000; echo FAILED here; seq 200000")
    redea.run([noisy, say("One.")])
    seq, offset, path, line = re.search(
        r"recall\(id=(\d+), offset=(\d+)\) has them, and so does (\S+) from line (\d+) on",
        redea.texts()[0],
    ).groups()
    assert f"\n{int(line) - 1}\n[…" in redea.texts()[0]
    reading = [
        bash(f"grep -n FAILED {path}; stat -c %a {path}"),
        call("read", path=path, offset=200001, limit=1),
        call("recall", id=int(seq), offset=int(offset)),
    ]
    redea("resume", "s", *redea.serve([noisy, say("One."), *reading, say("Two.")]), "Look.")
    found, page, recalled = redea.texts()[1:]
    assert found == "200001:FAILED here\n400" and "FAILED here" in page
    assert recalled.split()[0] == line


def test_without_a_sandbox_the_files_of_cut_output_end_with_the_run(redea):
    script = [bash("seq 100000"), bash("grep -H ^50000$ $TMPDIR/redea-output*/*"), say("Done.")]
    (tmp := redea.root / "tmp").mkdir()
    redea.env["TMPDIR"] = str(tmp)
    redea.run(script, "--sandbox", "none", "--mode", "auto")
    path, _, found = redea.texts()[1].partition(":")
    assert found == "50000" and path in redea.texts()[0] and not list(tmp.iterdir())
