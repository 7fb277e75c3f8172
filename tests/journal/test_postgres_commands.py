"""The real commands on a PostgreSQL store."""

import json
import os

import pytest

from redea.config.paths import find_paths
from redea.engine.services import open_store
from redea.errors import RedeaError
from redea.fleet.trial import free_port
from tests.support.cli import bash, call, say
from tests.support.postgres import PASSWORD
from tests.support.s3 import s3_server
from tests.support.server import Server, read_until

pytestmark = pytest.mark.system
LOCAL = {"REDEA_STORE": ""}


@pytest.fixture
def url(redea, postgres):
    redea.env["REDEA_STORE"] = postgres.new_database()
    return redea.env["REDEA_STORE"]


def test_a_session_from_its_first_run_to_its_purge(redea, postgres, url):
    script = [
        call("write", path="a.txt", content="hush-hush-42\n"),
        bash("seq 30000; touch b.txt"),
        bash("touch ready; sleep 300"),
        say("Done."),
    ]
    redea.run(script, "--set", "policy.ask=seq", status=3)
    redea("approve", "s")
    running = redea.spawn("resume", "s")
    redea.await_file("ready")
    postgres.restart("immediate")
    redea("interrupt", "s")
    assert running.wait() == 130
    assert redea("resume", "s").stdout == "Done.\n"
    redea.assert_healthy()
    assert not (redea.home / "journal.db").exists()

    patch = redea("diff", "s").stdout
    redea("export", "s", "-o", redea.root / "there")
    redea("import", redea.root / "there", env=LOCAL)
    redea("export", "s", "-o", redea.root / "back", env=LOCAL)
    redea("import", redea.root / "back", "--session", "back")
    assert "+hush-hush-42" in patch and redea("diff", "back").stdout == patch

    redea("fork", "s", "--session", "fork", "-C", redea.root / "copy")
    assert (redea.root / "copy/b.txt").exists()
    redea("rewind", "s", redea.results()[0]["seq"], "--yes")
    assert not (redea.workspace / "b.txt").exists()
    redea("purge", "--secret", "hush-hush-42")
    assert "hush-hush" not in json.dumps([redea.events(session=s) for s in ("s", "back", "fork")])
    redea("purge", "back", "--yes")
    redea("gc", "--quota", "1", "--delete-sessions")
    assert (
        postgres.sql(url, "SELECT digest FROM redea.blobs UNION SELECT id FROM redea.sessions")
        == []
    )


def test_the_server_streams_and_takes_a_decision_from_another_process(redea, url):
    scripts = {
        "Do the task.": [call("task", prompt="Child"), say("Done.")],
        "Child": [bash("touch child.txt"), say("Made it.")],
    }
    server = Server(redea, scripts, "--set", "policy.ask=touch")
    server.begin()
    stream = server.stream()
    read_until(stream, "approval_requested")
    redea("approve", "s")
    server.await_status("done")
    assert (redea.workspace / "child.txt").exists()
    server.stop()


def test_the_keys_of_the_store_reach_neither_commands_nor_the_log(redea, postgres, url):
    plain = url.replace(f":{PASSWORD}@", "@")
    redea.env |= {"REDEA_STORE": f"{plain}?password={PASSWORD}", "AWS_REGION": "here"}
    redea.env["AWS_SECRET_ACCESS_KEY"] = "dummy-9c1e7a4f0b5d"
    redea.write("notes", f"{PASSWORD} dummy-9c1e7a4f0b5d")
    script = [bash("env > seen; cat notes"), say("ok")]
    redea.run(script, "--set", 'sandbox.env=["REDEA_*", "AWS_*"]')
    assert "AWS_REGION=here" in redea.read("seen") and "[redacted:" in redea.results()[0]["text"]
    postgres.sql(url, "DELETE FROM redea.events WHERE kind = 'user_message'")
    report = redea("doctor", status=1).stdout
    assert "(missing)" in report
    for text in (redea.read("seen"), json.dumps(redea.events()), report):
        assert PASSWORD not in text and "dummy-9c1e7a4f0b5d" not in text


async def test_a_store_that_cannot_be_used_is_explained(redea, postgres, url):
    async def refusal(url, **more):
        with pytest.raises(RedeaError) as caught:
            await open_store(find_paths(redea.env), {"REDEA_STORE": url, **more})
        assert PASSWORD not in str(caught.value)
        return str(caught.value)

    assert "must be a URL" in await refusal(url.replace("postgresql", "mysql"))
    for password in (f"a@{PASSWORD}", f"a/{PASSWORD}", f"%zz{PASSWORD}", f"1/a?b={PASSWORD}"):
        assert "not a valid URL" in await refusal(url.replace(PASSWORD, password))
    assert "the user and the password" in await refusal(url.replace(PASSWORD, PASSWORD * 2))
    assert "createdb" in await refusal(postgres.url_of("absent"))
    assert "the server runs" in await refusal(url.replace(f":{postgres.port}", f":{free_port()}"))
    assert "s3://BUCKET" in await refusal(url, REDEA_BLOBS="/a/folder")
    assert "needs a PostgreSQL store" in await refusal("", REDEA_BLOBS="s3://blobs")
    postgres.sql(url, "CREATE USER guest PASSWORD 'guest'")
    assert "the right to create" in await refusal(url.replace(f"redea:{PASSWORD}", "guest:guest"))
    redea("sessions")
    assert "in the database" in await refusal(url, REDEA_BLOBS="s3://blobs")
    postgres.sql(url, "INSERT INTO redea.formats VALUES (99)")
    assert "Upgrade redea" in await refusal(url)


def test_an_endpoint_without_the_blobs_costs_none(redea, postgres, url):
    with s3_server() as keys, s3_server() as empty:
        redea.env |= keys | {"REDEA_BLOBS": "s3://blobs/team"}
        redea.write("large", data := os.urandom(500_000))
        redea.run([bash("rm large"), say("Done.")])
        before = postgres.sql(url, "SELECT digest FROM redea.blobs ORDER BY 1")
        without_bucket = keys["AWS_ENDPOINT_URL"] + "/absent"
        for wrong in (empty, {"AWS_ENDPOINT_URL": without_bucket}):
            for words in (["gc"], ["purge", "--secret", "hush-hush-42"], ["purge", "s", "--yes"]):
                assert "AWS_ENDPOINT_URL" in redea(*words, env=wrong, status=1).stderr
        assert postgres.sql(url, "SELECT digest FROM redea.blobs ORDER BY 1") == before
        redea("gc")
        redea("rewind", "s", 4, "--yes")
        assert (redea.workspace / "large").read_bytes() == data
        redea("gc", "--accept-damage", env=empty)
        assert "every record" in redea("doctor", env=empty, status=None).stdout
