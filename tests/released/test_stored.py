"""The stores and archives that the release wrote open, whole.

These tests use only commands, so that they hold however the code is arranged.
"""

import json
import re
import tarfile
import zipfile

import pytest

from tests.support.cli import say
from tests.support.released import FIXTURES

pytestmark = pytest.mark.slow

KINDS = {
    *("session_started", "submitted", "placed", "run_started", "run_ended", "configured", "epoch"),
    *("user_message", "notice", "alert", "assistant_message", "request_failed", "set_aside"),
    *("approval_requested", "approval_decided", "approval_withdrawn", "tool_started"),
    *("tool_suspended", "tool_result", "recovered", "settled", "job_ended", "connection"),
    *("compaction", "compaction_undone", "learned", "proposed", "extensions_loaded", "stacked"),
    *("directed", "side_request", "child_spent", "child_acted", "baseline", "files_planned"),
    *("files_changed", "recording_failed", "rewound", "forked", "erased"),
}
TASKS = ("finished", "paused", "queued")
ARCHIVES = sorted(path.stem for path in FIXTURES.glob("*.redea"))
# An import takes away authority, and gives sessions new names and folders. So it may change these.
CHANGED_BY_IMPORT = {
    "session_started": {"session", "workspace", "parent_session", "parent_call", "root_nonce"},
    "run_started": {"workspace"},
    "run_ended": {"session", "wake_at"},
    "configured": {"values", "wishes"},
    "epoch": {"model", "profile"},
    "alert": {"topic"},
    "approval_requested": {"digest", "rules", "relay"},
    "approval_decided": {"scope", "rules"},
    "tool_started": {"name", "key", "intent"},
    "tool_result": {"facts"},
    "learned": {"facts"},
    "proposed": {"workflow"},
    "extensions_loaded": {"digests"},
    "stacked": {"frames", "installed"},
    "directed": {"name", "ruling"},
    "child_spent": {"child"},
    "child_acted": {"child"},
    "files_planned": {"changes", "source"},
    "rewound": {"workspace"},
    "forked": {"workspace", "imported"},
}


def without_new_fields(now, then):
    """`now`, less the fields that `then` lacks at any depth."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_fields(now[key], then[key]) for key in then if key in now}
    if isinstance(then, list) and then[:1] in (["file"], ["link"], ["folder"]):
        return now[: len(then)]  # a file's version, whose fields are an array
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_fields, now, then))
    return now


def log(redea, session):
    return list(map(json.loads, redea("log", session, "--json").stdout.splitlines()))


def logs_in(path):
    """The events of each session in an archive, the top session's first."""
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.startswith("sessions/"))
        return [list(map(json.loads, archive.read(name).splitlines())) for name in names]


def printed(store):
    with tarfile.open(FIXTURES / f"{store}.tar.xz") as tar:
        return json.load(tar.extractfile("printed.json"))


def kinds(logs):
    return {event["kind"] for events in logs for event in events}


def assert_undamaged(redea):
    findings = json.loads(redea("doctor", "--json", status=None).stdout)
    assert [found["status"] for found in findings if found["check"] == "store"] == ["ok"], findings


def assert_replays(redea, session, events):
    verdicts = [c["verdict"] for c in json.loads(redea("replay", session, "--json").stdout)]
    assert len(verdicts) >= sum(event["kind"] == "assistant_message" for event in events)
    assert set(verdicts) <= {"matches"}, session


def without_ids(patch):
    """A patch without its base commit and the lines for `--3way`, which that release lacked."""
    return re.sub(r"(?m)^(index \w+\.\.\w+.*|# base-commit: \w+)\n", "", patch)


def test_the_fixtures_hold_every_kind_of_event():
    assert kinds(session["log"] for session in printed("postgres-1").values()) == KINDS
    # The fleet needs PostgreSQL, and an import turns `submitted` into an alert.
    assert kinds(s["log"] for s in printed("sqlite-1").values()) == KINDS - {"submitted"}
    assert kinds(x for name in ARCHIVES for x in logs_in(FIXTURES / f"{name}.redea")) == KINDS


def test_a_store_keeps_every_event_request_and_patch(store, redea):
    assert_undamaged(redea)
    assert store.statuses() == {name: then["status"] for name, then in store.printed.items()}
    for session, then in store.printed.items():
        assert without_new_fields(log(redea, session), then["log"]) == then["log"]
        if store.name.startswith("postgres") and session not in ("story", *TASKS):
            continue  # the rest are as in SQLite, where a command is quicker
        assert_replays(redea, session, then["log"])
        if then["diff"]:
            assert without_ids(redea("diff", session).stdout) == without_ids(then["diff"])


def test_a_store_can_be_shown_and_exported(store, redea):
    local = {"fork": "Noted: [erased]", "workflow": "Publish this?", "shell": "tee typed"}
    others = {"finished": "Finished."} if store.name.startswith("postgres") else local
    for session, text in {"story": "Tell the story.", **others}.items():
        assert text in redea("show", session).stdout
        assert text in redea("export", session, "--format", "markdown").stdout
        assert json.loads(redea("stats", session, "--json").stdout)
    assert "Tell the story." in redea("export", "story", "--format", "html").stdout
    assert json.loads(redea("export", "story", "--format", "atif").stdout)["steps"]


def test_gc_keeps_all_that_an_old_session_needs(store, redea):
    redea("gc")
    assert_undamaged(redea)
    redea("export", "story", "-o", "../story.redea")
    redea("import", "../story.redea", "--session", "copy", "-C", ".")
    assert redea.read("link") == "two\n"
    assert_replays(redea, "copy", store.printed["story"]["log"])


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_keeps_every_event_request_and_patch(redea, name):
    redea("import", FIXTURES / f"{name}.redea", "-C", ".")
    assert_undamaged(redea)
    rows = json.loads(redea("sessions", "--all", "--json").stdout)
    sessions = sorted(row["id"] for row in rows)
    for session, stored in zip(sessions, logs_in(FIXTURES / f"{name}.redea"), strict=True):
        events = log(redea, session)
        assert len(events) >= len(stored)
        for now, then in zip(events, stored, strict=False):  # an import adds its own at the end
            if then["kind"] == "submitted":  # the copy is no task of a fleet
                assert now["kind"] == "alert" and then["repo"] in now["text"]
                continue
            # An import also moves a time that lies ahead of this machine's clock.
            changed = {"time", *CHANGED_BY_IMPORT.get(then["kind"], ())}
            kept = {field: value for field, value in then.items() if field not in changed}
            assert without_new_fields(now, kept) == kept
        assert_replays(redea, session, stored)
    source = printed("postgres-1" if name == "finished" else "sqlite-1")[name]
    if source["diff"]:
        assert without_ids(redea("diff", name).stdout) == without_ids(source["diff"])
    assert redea("show", name).stdout and redea("stats", name).stdout
    redea("export", name, "-o", "../again.redea")


def test_an_imported_session_has_its_files_and_goes_on(redea):
    redea("import", FIXTURES / "story.redea", "-C", ".")
    assert (redea.read("link"), redea.read("child.txt")) == ("two\n", "child\n")
    redea("resume", "story", *redea.serve([say("Still here.")] * 20), "Are you there?")
    assert "Tell the story." in redea.sent() and "Made it." in redea.sent()
    start = next(event["seq"] for event in log(redea, "story") if event["kind"] == "user_message")
    redea("rewind", "story", start, "--yes", "--restore-uncertain")
    assert redea.read("notes.txt") == "one\n" and not (redea.workspace / "child.txt").exists()
