"""The file tools and the rules, through the real command."""

from tests.redaction.samples import noise
from tests.support.cli import bash, call, say


def test_a_dotenv_is_edited_without_its_secret_being_seen_or_lost(redea):
    redea.write("app/.env", f"PORT=3000\r\nAPI_KEY={noise(30)}\r\n")
    rewritten = "PORT=4000\nAPI_KEY=[redacted:API_KEY]\n"
    redea.run(
        [
            call("search", pattern="API"),
            call("read", path="app/.env"),
            call("write", path="app/.env", content=rewritten),
            call("edit", path="app/.env", old="4000\nAPI_KEY=", new="5000\nKEY="),
            say("Done."),
        ]
    )
    assert redea.statuses() == ["ok"] * 4
    assert (
        redea.workspace / "app/.env"
    ).read_bytes() == f"PORT=5000\r\nKEY={noise(30)}\r\n".encode()
    # The records of the file itself keep its exact bytes, for rewinding.
    assert noise(30) not in redea.sent() + str(redea.events()) + redea("show", "s").stdout


def test_path_rules_follow_links_for_every_tool(redea):
    redea.write("closed/a", "classified\n")
    (redea.workspace / "link").symlink_to("closed/a")
    script = [
        call("read", path="link"),
        call("edit", path="link", old="classifie d", new="x"),
        bash("touch ran; cat link"),
        call("search", pattern="class"),
        say("Done."),
    ]
    redea.run(script, "--set", "policy.deny=read(closed/**)")
    assert redea.statuses() == ["denied", "denied", "denied", "ok"]
    assert "classified" not in redea.sent() and not (redea.workspace / "ran").exists()
