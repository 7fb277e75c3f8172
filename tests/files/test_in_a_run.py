"""The file tools and the rules, through the real command."""

from nbformat import v4

from tests.files.test_notebooks import plot, saved
from tests.files.test_pdfs import page, pdf_of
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


def test_an_edit_follows_the_sessions_own_sed_but_not_someone_elses_change(redea):
    lines = "".join(f"line {n}\n" for n in range(1, 10))
    for name in ("own", "shared"):
        redea.write(name, lines)
    several = [{"old": "line 1", "new": "first"}, {"old": "line 2", "new": "second"}]
    script = [
        call("read", path="own"),
        call("read", path="shared"),
        say("Seen."),
        bash("sed -i 9s/line/LINE/ own shared"),
        bash("sed -i 8d own"),
        call("write", path="own", content="without the command's work"),
        call("edit", path="own", edits=several),
        call("edit", path="shared", edits=several),
    ]
    redea.run([*script, say("Done.")])
    redea.write("shared", lines + "theirs\n")
    redea("resume", "s", "Go on.")
    assert redea.statuses()[-3:] == ["error", "ok", "error"]
    assert redea.read("own").startswith("first\nsecond\n")
    assert redea.read("own").endswith("line 7\nLINE 9\n")
    assert "has changed since" in redea.texts()[-1] and "first" not in redea.read("shared")


def test_several_edits_are_one_question_with_one_diff(redea):
    redea.write("f", "one\ntwo\n")
    several = [{"old": "one", "new": "1"}, {"old": "two", "new": "2"}]
    redea.run([call("edit", path="f", edits=several)], "--set", "policy.ask=edit(f)", status=None)
    (request,) = redea.events("approval_requested")
    assert request["preview"].endswith("-one\n-two\n+1\n+2\n") and redea.read("f") == "one\ntwo\n"


def test_the_pictures_of_a_notebook_and_a_pdf_reach_the_model(redea):
    redea.write("n.ipynb", saved(v4.new_code_cell("plot()", outputs=[plot(), plot(50)])))
    redea.write("a.pdf", pdf_of(page("Invoice 7")))
    redea.run([call("read", path="n.ipynb"), call("read", path="a.pdf", limit=1), say("Done.")])
    assert redea.sent().count('"type": "image"') == 3 and "Invoice 7" in redea.sent()
    redea.assert_healthy()
