"""Reviewing a session's changes on the web page, in Chromium."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import PHONE, audit, enter, go_to, look, press, tab_to
from tests.support.cli import bash, call, say, until
from tests.support.repositories import git, new_repository

pytestmark = pytest.mark.system

APP = '''"""Pages of results."""


def pages(total, size=20):
    # The last page may not be full.
    return total // size
'''
SECRET = "hunter2-hunter2-hunter2"


def png(colour):
    Image.new("RGB", (96, 64), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_changes_are_reviewed_commented_on_taken_back_and_downloaded(serve, redea, visit):
    new_repository(redea.workspace)
    before = {"src/app.py": APP, "año.sql": "-- comment\nselect 1;\n", "logo.png": png("teal")}
    for name, content in (before | {"two\nlines.py": "# a\n"}).items():
        redea.write(name, content)
    git(redea.workspace, "add", ".")
    git(redea.workspace, "commit", "-qm", "Begin")
    logo = base64.b64encode(png("orange")).decode()
    script = [
        call("write", path="new/deep.txt", content="new\n"),
        call("read", path="año.sql"),
        call("edit", path="año.sql", old="-- comment", new="++ n"),
        bash(
            f"seq 6000 > package-lock.json; echo {logo} | base64 -d > logo.png; "
            r"printf '# a\rb()\r\n' > two?lines.py; "
            "sed -i 's|total // size|-(-total // size)|' src/app.py"
        ),
        say("Fixed."),
        say("Noted."),
    ]
    server = serve(script, "--set", 'policy.ask=["edit(*.sql)"]')
    server.begin("The last page of results is missing. Fix it.")
    page = visit(address := f"{server.url}/#token={server.driver}&session=s")
    for place in (page.get_by_role("region", name="Request"), page.locator(".call").nth(2)):
        expect(place.locator(".removed .code")).to_have_text("-- comment")
        expect(place.locator(".added .code")).to_have_text("++ n")
    look(page, "desktop-edit")
    tab_to(page, page.get_by_role("button", name="Approve"))
    page.keyboard.press("Enter")
    expect(page.locator(".bar .badge")).to_have_text("done")
    tab_to(page, page.get_by_role("link", name="Changes"), "Shift+Tab")
    page.keyboard.press("Enter")

    def file(name):
        return page.get_by_role("group", name=name, exact=True)

    expect(page.get_by_label("Changed files").get_by_role("listitem")).to_have_text(
        [
            *("año.sql+1 −1", "logo.pngpicture", "new/deep.txt+1 −0"),  # noqa: RUF001
            *("package-lock.json+6,000 −0", "src/app.py+1 −1"),  # noqa: RUF001
            r"two\nlines.py+1 −1",  # noqa: RUF001
        ]
    )
    expect(odd := page.locator(".file").last).to_contain_text("endings change from LF to CRLF")
    expect(odd.locator(".added .code")).to_have_text(r"# a\u{d}b()")
    expect(file("año.sql").locator(".removed .code")).to_have_text("-- comment")
    expect(file("año.sql").locator(".added .code")).to_have_text("++ n")
    expect(file("logo.png").get_by_role("img")).to_have_count(2)
    colour = "canvas => [...canvas.getContext('2d').getImageData(0, 0, 1, 1).data]"
    assert file("logo.png").get_by_label("After").evaluate(colour) == [255, 165, 0, 255]
    expect(file("package-lock.json")).to_contain_text("generated")
    expect(file("package-lock.json").locator(".line")).to_have_count(0)
    expect(file("src/app.py").locator(".added .keyword")).to_have_text("return")

    tab_to(page, page.get_by_label("Comment on src/app.py, removed line 6"))
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.keyboard.type("Use math.ceil.")
    audit(page, "desktop-changes")
    page.reload()
    expect(page.get_by_label("Your comment on src/app.py, line 6")).to_have_value("Use math.ceil.")
    phone = visit(f"{address}&view=changes", PHONE, "dark")
    phone.get_by_label("Comment on año.sql, line 1").tap()
    audit(phone, "phone-changes")
    phone.close()

    with page.expect_download() as download:
        press(page, "Download patch")
    git(redea.workspace, "apply", "--check", "--reverse", download.value.path())
    press(page, "Take back new/deep.txt")
    expect(file("new/deep.txt")).to_have_count(0)
    assert not (redea.workspace / "new").exists()
    assert "-(-total" in redea.read("src/app.py")
    press(page, "Undo")
    expect(file("new/deep.txt")).to_be_visible()
    redea.write("año.sql", "mine\n")
    press(page, "Take back año.sql")
    expect(page.get_by_role("alert")).to_contain_text("someone else has changed it")
    assert redea.read("año.sql") == "mine\n"
    expect(page.locator(".bar .badge")).to_have_text("done")
    page.get_by_role("button", name="Send comments").press("Enter")
    expect(page.locator(".reply").last).to_have_text("Noted.")
    said = redea.events("user_message")[-1]["text"]
    assert said.endswith("src/app.py, line 6:\n> return -(-total // size)\nUse math.ceil.")
    go_to(page, "Changes")
    page.get_by_label("Changed files").get_by_text("package-lock.json").click()
    expect(page.locator('[aria-label="package-lock.json"] .added')).to_have_count(6000)


def test_a_rewinds_preview_is_true_and_spectators_see_only_what_is_left(serve, redea, visit):
    redea.write(".env", f"DB_PASSWORD={SECRET}\n")
    script = [bash("echo 1 > ours; cp .env shared; echo private output"), say("A private reply.")]
    server = serve({"private": script})
    server.begin("A private matter.")
    server.await_status("done")
    assert SECRET not in str(changes := server.get("/changes")) and "redacted" in str(changes)
    assert server.ask("/v1/sessions/s/changes/picture?path=shared").status == 400
    redea.write("shared", "mine")
    page = visit(f"{server.url}/#token={server.driver}&session=s")
    page.locator(".user").get_by_role("button", name="Rewind").click()
    expect((dialog := page.get_by_role("dialog")).get_by_role("listitem")).to_contain_text(
        ["remove ours", "shared: someone else has changed it since"]
    )
    expect(dialog).not_to_contain_text("remove shared")
    audit(page, "desktop-conflict")
    dialog.get_by_role("button", name="Rewind").click()
    expect(page.get_by_label("Message", exact=True)).to_have_value("A private matter.")
    assert redea.read("shared") == "mine" and not (redea.workspace / "ours").exists()

    token, seq = server.token("spectator"), redea.results()[0]["seq"]
    spectator = visit(f"{server.url}/#token={token}&session=s")
    expect(spectator.get_by_role("log")).to_contain_text("ana rewound")
    expect(spectator.locator(".sessions a")).to_have_count(1)
    assert "private" not in spectator.content()
    paths = ["", "/log", "/branches", f"/transcript?until={seq}", f"/output/{seq}"]
    seen = [server.ask(f"/v1/sessions/s{path}", token=token).body for path in paths]
    seen += [server.ask("/v1/sessions?search=private", token=token).body]
    seen += [*server.stream("/view?once=true", after=1, token=token)]
    events = server.stream(token=token)
    seen += [until(lambda: seen.append(x := next(events)) or x.data["kind"] == "rewound")]
    assert "private" not in str(seen)

    page.locator(".end", has_text="ana rewound").get_by_role("button", name="Undo").click()
    dialog.get_by_role("button", name="Rewind").click()
    expect(page.locator(".reply")).to_have_text("A private reply.")
    until((redea.workspace / "ours").exists)
    enter(page, "/name Back again")
    expect(spectator.get_by_role("heading", level=1)).to_have_text("Back again")
