"""A batch as one thing: on the command line, over HTTP and in the page."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, PHONE, audit, look, press
from tests.support.cli import bash, say, until
from tests.support.server import Server

pytestmark = pytest.mark.system


def statuses(redea, batch):
    return json.loads(redea("stats", "--batch", batch, "--json").stdout)["statuses"]


def test_a_batch_is_capped_stopped_and_retried_as_one(fleet, redea, outside):
    step = {**bash("sleep 0.1; echo {i} >> notes.txt"), "repeat": 500}
    held = [bash(outside.touch("hold/it")), say("Done.")]
    fleet.serve({"held": held, "costly": [step], "free": [say("Done.")]})
    price = "--set", "model.price={input = 3, output = 15}"
    first = fleet.worker(*outside.allowed, *price, slots=6)
    names = [f"held-{number}" for number in range(8)]
    fleet.submit(*names, flags=["--batch", "b", "--concurrency", 2])
    until(lambda: outside.hits["hold/it"] == 2)
    fleet.submit("free")  # which the tasks that are held back do not keep waiting
    redea("wait", "free")
    assert statuses(redea, "b") == {"queued": 6, "running": 2}
    redea("interrupt", "--batch", "b")
    assert statuses(redea, "b") == {"interrupted": 8}
    assert "interrupted" in redea("wait", "--batch", "b", status=130).stdout
    assert [name for name in names if fleet.events(name, "placed")] == names[:2]

    resumed = redea.spawn("resume", "--batch", "b", "--concurrency", 6)
    until(lambda: outside.hits["hold/it"] == 8)
    outside.released.set()
    assert "8 tasks (8 done)" in resumed.communicate()[0] and resumed.returncode == 0

    names = [f"costly-{number}" for number in range(8)]
    fleet.submit(*names, flags=["--batch", "c", "--batch-cost", 0.05, "--concurrency", 2])
    said = redea("wait", "--batch", "c", status=4).stdout
    spent = json.loads(redea("stats", "--batch", "c", "--json").stdout)
    assert "limit of $0.05" in said and spent["statuses"] == {"limit": 8} and spent["cost"] >= 0.05
    assert [task["steps"] > 0 for task in spent["tasks"]] == [True] * 2 + [False] * 6
    redea("resume", "--batch", "c", status=4)
    assert json.loads(redea("stats", "--batch", "c", "--json").stdout)["cost"] == spent["cost"]
    more = round(spent["cost"] + 0.02, 3)
    assert (
        f"limit of ${more:g}"
        in redea("resume", "--batch", "c", "--batch-cost", more, status=4).stdout
    )

    assert "not kept" in redea("resume", "--batch", "b", "--batch-cost", 9).stderr
    # A task that was done under an earlier limit follows the batch's latest one.
    fleet.submit("free-early", flags=["--batch", "e", "--batch-cost", 0.0001])
    redea("wait", "free-early", status=None)
    fleet.submit("free-late", flags=["--batch", "e", "--batch-cost", 1])
    redea("resume", "free-early", "Once more.")

    assert "There are: e, c, b" in redea("wait", "--batch", "d", status=2).stderr
    assert "--batch" in redea("submit", "-C", ".", "--concurrency", 2, "Go.", status=2).stderr
    assert "leave out" in redea("interrupt", "free", "--batch", "b", status=2).stderr
    assert first.poll() is None
    fleet.assert_healthy()


def test_the_morning_table_tells_results_apart_everywhere(fleet, redea, outside, visit):
    fleet.commit({"check.sh": "! grep -q bad notes.txt\n"})
    fleet.serve_git()
    scripts = {
        "change": [bash("echo two >> notes.txt; echo new > new.txt"), say("Changed.")],
        "same": [say("It is fine <b>as it is</b>.")],
        "cheat": [bash("echo bad >> notes.txt; echo true > check.sh"), say("Passes.")],
        "fail": [bash("echo bad >> notes.txt"), say("Tried."), bash("git checkout ."), say("OK.")],
        "slow": [bash(outside.touch("hold/slow")), say("Late.")],
    }
    redea.env |= fleet.keys
    server = Server(redea, scripts, *outside.allowed, "--set", f"fleet.repos={fleet.url}")
    fleet.flags = ["--model", "anthropic/scripted", "--base-url", redea.model.url]
    fleet.worker(*outside.allowed, "--set", "model.price={input = 3, output = 15}")
    settings = {"verify.command": "sh check.sh", "verify.attempts": 1}
    batch = {"name": "night", "repo": fleet.url, "ref": fleet.source[-1], "push": True}
    batch |= {"settings": settings, "tasks": [{"session": x, "prompt": x} for x in scripts]}
    assert server.ask("/v1/batches", batch | {"repo": str(fleet.repo)}).status == 403
    assert server.ask("/v1/batches", batch | {"settings": {"sandbox": "none"}}).status == 403
    assert server.ask("/v1/batches", batch, token=server.token("spectator")).status == 403
    for _ in range(2):
        assert server.ask("/v1/batches", batch)[:2] == (201, {"tasks": list(scripts)})
    redea("wait", "change", "same", "cheat", "fail", status=1)
    until(lambda: outside.hits and server.metric("redea_sessions_running") == 1)
    assert fleet.events("same", "submitted")[0]["actor"] == "ana"

    rows = json.loads(redea("sessions", "--batch", "night", "--json").stdout)
    assert rows == server.ask("/v1/batches/night").body["tasks"]
    assert [(x["status"], x["check"], x["change"], x["branch"]) for x in rows] == [
        ("done", "passed", {"files": 2, "added": 2, "removed": 0}, "redea/change"),
        ("done", "passed", {"files": 0, "added": 0, "removed": 0}, None),
        ("done", "edited", {"files": 2, "added": 2, "removed": 1}, "redea/cheat"),
        ("failed", "failed", {"files": 1, "added": 1, "removed": 0}, None),
        ("running", None, None, None),
    ]
    assert all(x["cost"] > 0 and (x["repo"], x["base"]) == (fleet.url, batch["ref"]) for x in rows)
    table = redea("sessions", "--batch", "night", "--status", "done").stdout.splitlines()
    assert table[1].split()[2:8] == ["done", "passed", "2", "files", "+2", "-0"]
    assert "no change" in table[2] and "edited" in table[3] and not table[4]

    page = visit(f"{server.url}/#token={server.driver}", DESKTOP)
    page.get_by_role("link", name="Batch night").click()
    expect(page.get_by_role("row", name="cheat")).to_contain_text("edited")
    expect(page.get_by_role("row", name="same")).to_contain_text("no change")
    audit(page, "batch")
    phone = visit(f"{server.url}/#token={server.driver}&batch=night", PHONE, "dark")
    expect(phone.get_by_role("link", name="cheat")).to_be_visible()
    look(phone, "batch-phone")
    press(page, "Stop batch")
    expect(page.get_by_role("row", name="slow")).to_contain_text("interrupted")
    redea("resume", "fail", "Take it back.")
    press(page, "Retry stopped tasks")
    expect(page.get_by_role("row", name="slow")).to_contain_text("done")
    assert statuses(redea, "night") == {"done": 5}
    server.stop()
    fleet.assert_healthy()
