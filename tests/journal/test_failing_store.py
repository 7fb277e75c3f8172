import contextlib
import resource
import sqlite3
import stat
import subprocess
import sys

import pytest

from tests.support.cli import REDEA, bash, say

pytestmark = pytest.mark.slow

SCRIPT = [bash("echo one >> ledger"), bash("seq 30000"), say("First."), say("Second.")]


def tamper(redea, statement, *values):
    with contextlib.closing(sqlite3.connect(redea.home / "journal.db")) as sql, sql:
        sql.execute(statement, values)


def test_damage_to_any_one_record_stays_there(redea):
    redea.run(SCRIPT)
    intact, original = redea.events(), (redea.home / "journal.db").read_bytes()
    for event in intact:
        (redea.home / "journal.db").write_bytes(original)
        tamper(redea, "UPDATE events SET body = substr(body, 2) WHERE id & 65535 = ?", event["seq"])
        assert [
            (a["kind"], b["kind"]) for a, b in zip(intact, redea.events(), strict=True) if a != b
        ] == [(event["kind"], "damaged")]
        flags = redea.serve([say("Fine.")] * 9)
        redea("resume", "s", *flags, "Go on.")
        assert [request.status for request in redea.model.requests] == [200], event
    assert redea.read("ledger") == "one\n"


@pytest.mark.parametrize(
    ("statement", "reported"),
    [
        ("UPDATE events SET body = x'' WHERE id & 65535 = 4", "event 4 (user_message)"),
        ("DELETE FROM events WHERE id & 65535 = 4", "event 4 (missing)"),
        ("UPDATE blobs SET data = x''", "blob "),
    ],
)
def test_doctor_reports_damage_and_the_session_still_opens(redea, statement, reported):
    redea.run(SCRIPT)
    tamper(redea, statement)
    assert reported in redea("doctor", status=1).stdout
    assert "First." in redea("show", "s").stdout


def test_doctor_counts_the_sessions_that_it_checked(redea):
    redea.run(SCRIPT)
    assert "every record of 1 session matches" in redea("doctor").stdout


def test_a_shared_store_without_its_packages_says_how_to_install_them(redea):
    hiding = redea.write("../sitecustomize.py", "import sys; sys.modules['psycopg'] = None")
    env = {"PYTHONPATH": str(redea.root), "REDEA_STORE": f"postgresql:///x?host={hiding}"}
    assert "uv tool install '.[fleet]'" in redea("sessions", env=env, status=2).stderr


def test_replay_notices_a_history_that_is_not_what_was_sent(redea):
    redea.run(SCRIPT)
    tamper(redea, "DELETE FROM events WHERE kind = 'notice'")
    assert "0 of 3" in redea("replay", "s", status=1).stdout


def test_a_snapshot_is_only_a_cache(redea):
    redea.run(
        [
            bash("echo {i}") | {"repeat": 40, "thinking": "Hm."},
            say("One."),
            say("Two."),
            say("Three."),
        ]
    )
    with contextlib.closing(sqlite3.connect(redea.home / "journal.db")) as sql:
        assert sql.execute("SELECT count(*) FROM snapshots").fetchone() == (1,)
    redea("resume", "s", "Again.")
    tamper(redea, "UPDATE snapshots SET data = substr(data, 2)")
    redea("resume", "s", "Again.")
    redea.assert_healthy()


def test_a_newer_format_is_refused_untouched(redea):
    redea.run([say("ok")])
    tamper(redea, "PRAGMA user_version = 99")
    before = (redea.home / "journal.db").read_bytes()
    for words in (["sessions"], ["resume", "s", "Go."]):
        assert "Upgrade redea" in redea(*words, status=1).stderr
    assert (redea.home / "journal.db").read_bytes() == before


def test_a_file_that_is_no_store_is_refused(redea):
    redea.home.mkdir()
    (redea.home / "journal.db").write_text("not a database, " * 100)
    assert "REDEA_HOME" in redea("sessions", status=1).stderr


def test_the_store_is_private(redea):
    redea.run([say("ok")])
    assert [stat.S_IMODE(p.stat().st_mode) for p in (redea.home, redea.home / "journal.db")] == [
        0o700,
        0o600,
    ]


def test_a_full_disk_stops_the_run_before_its_next_side_effect(redea):
    redea("sessions")
    flags = redea.serve([bash("echo {i} >> ledger") | {"repeat": 60}, say("Done.")])
    done = subprocess.run(
        [*REDEA, "run", *flags, "--session", "s", "Go."],
        cwd=redea.workspace,
        env=redea.env,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert (
        done.returncode == 1
        and "Cannot use the store" in done.stderr
        and "Traceback" not in done.stderr
    )
    assert 0 < len(redea.read("ledger").split()) == len(redea.events("tool_started")) < 60
    redea("resume", "s")
    assert redea.read("ledger").split() == [str(i) for i in range(60)]
    redea.assert_healthy()


WRITER = """
import asyncio, pathlib, sys
from redea.journal.contract import Batch
from redea.journal.records import pack
from redea.journal.sqlite import SqliteStore
from redea.session.events import UserMessage

async def main(name):
    sys.stdin.read()
    store = await SqliteStore.open(pathlib.Path(sys.argv[1]))
    lease = await store.acquire(name, name)
    for seq in range(1, 31):
        await store.append(lease, Batch([pack(name, UserMessage("x", seq=seq))]))
    await store.close()

print(flush=True)
asyncio.run(main(sys.argv[2]))
"""


def test_fifty_processes_create_and_share_one_store(redea):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": redea.env}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, redea.home, f"s{n}"], **pipes)
        for n in range(50)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 50
    assert all(len(redea.events(session=f"s{n}")) == 30 for n in range(50))


def test_a_diff_says_that_a_damaged_record_of_files_is_not_in_it(redea):
    redea.run([bash("touch a"), say("Done.")])
    tamper(redea, "UPDATE events SET body = substr(body, 2) WHERE kind = 'files_changed'")
    assert "Not in the patch: any changes to files in the damaged" in redea("diff", "s").stderr
