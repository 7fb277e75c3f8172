"""Following and controlling work on the web page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.test_page_review import png
from tests.support.browser import PHONE, audit, enter, go_to, look, press
from tests.support.cli import bash, call, say, until

pytestmark = pytest.mark.system

GATE = "until [ -e go ]; do sleep 0.05; done"
NO_GRACE = ("--set", "run.grace=0")  # a provider still hangs when the server stops
GIVE_PICTURE = """(target, [how, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${how}.png`, {type: "image/png"}));
    const Kind = how === "paste" ? ClipboardEvent : DragEvent;
    target.dispatchEvent(new Kind(how, {clipboardData: data, dataTransfer: data, bubbles: true}));
}"""
PRICE = ("--set", "model.price={input = 3, output = 15}")


def test_waiting_messages_live_text_and_jobs_outlast_a_reload(serve, redea, visit):
    hang = {"hang": True, "cut_after": 6}
    script = [
        bash(f"for n in 1 2 3; do echo line $n; sleep 0.1; done; {GATE}"),
        say("The start of a long reply. " * 20) | {"fault": hang},
    ]
    server = serve(script, *NO_GRACE)
    server.begin()
    page = visit(f"{server.url}/#token={server.driver}&session=s")
    expect(page.locator(".tail")).to_have_text("line 1\nline 2\nline 3")
    press(page, "All output")
    expect(page.get_by_role("dialog")).to_contain_text("line 3")
    press(page, "Close")
    page.route("**/commands", lambda route: route.fetch(), times=1)  # the answer is lost
    page.get_by_label("Message", exact=True).fill("Mind teh tests.")
    press(page, "Send")
    expect(page.locator(".message")).to_be_visible()
    page.reload()
    press(page, "Send")
    expect(page.get_by_label("Message", exact=True)).to_have_value("")
    assert len(server.get()["standing"]["messages"]) == 1
    other = visit(page.url, beside=page)
    for tab in (page, other):
        expect(tab.locator(".tail")).to_have_text("line 1\nline 2\nline 3")
        expect(tab.locator(".message")).to_contain_text("Next: Mind teh tests.")
    expect(page.locator(".activity")).to_contain_text("Running bash for n")
    audit(page, "desktop-running")
    (box := other.get_by_label("Message", exact=True)).fill("And more.")
    press(other, "Withdraw")
    expect(box).to_have_value("Mind teh tests.\nAnd more.")
    expect(page.locator(".message")).to_have_count(0)

    page.bring_to_front()
    press(page, "To background")
    expect(page.locator(".live")).to_contain_text("The start of a long reply. The start")
    page.reload()
    for tab in (page, other):
        expect(tab.locator(".live")).to_have_text(re.compile("^The start of a long reply. The"))
    assert "teh tests" not in redea.sent()
    press(page, "Output")
    expect(page.get_by_role("dialog")).to_contain_text("line 3")
    press(page, "Close")
    press(page, "Stop")
    expect(page.get_by_role("button", name="Have the model look")).to_be_visible()


def test_tabs_share_a_sign_in_and_all_of_them_work(serve, redea, visit):
    server = serve({"Task": [say("Late.") | {"fault": {"hang": True}}]}, *NO_GRACE)
    tabs = []
    for n in range(7):
        server.begin(f"Task {n}", f"s{n}")
        address = f"{server.url}/#token={server.driver}&session=s{n}"
        tabs.append(visit(address, beside=tabs[0] if tabs else None))
    first, last = tabs[0], tabs[-1]
    expect(first.locator(".activity")).to_have_text(
        re.compile(r"Waiting for anthropic/scripted[1-9]\d* s")
    )
    press(first, "Interrupt")
    expect(first.locator(".bar .badge")).to_have_text("interrupted")
    server.command("interrupt", session="s1")
    expect(tabs[1].locator(".end b")).to_have_text("interrupted")
    for tab in tabs[1:-1]:
        tab.close()

    first.get_by_label("Search sessions").fill("task 4")
    expect(first.locator(".sessions a")).to_have_text([re.compile("Task 4.*s4")])
    press(last, "Rename")
    last.keyboard.type("Nightly build\n")
    first.get_by_label("Search sessions").fill("NIGHT")
    expect(first.locator(".sessions a")).to_have_text([re.compile("Nightly build.*s6")])

    press(last, "Share")
    press(last, "Make a link")
    own = visit(last.get_by_label("Spectator link").input_value(), beside=last)
    expect(own.get_by_role("alert")).to_contain_text("You stay signed in as ana")
    own.clock.install()
    own.route("**/commands", lambda route: None)
    with own.expect_request("**/commands"):
        press(own, "Interrupt")
    own.clock.fast_forward(11_000)
    expect(own.get_by_role("alert")).to_contain_text("The server did not answer")

    press(first, "Sign out")
    expect(own.get_by_role("button", name="Sign in")).to_be_visible()
    last.reload()
    expect(last.get_by_role("button", name="Sign in")).to_be_visible()
    last.goto(f"{server.url}/#token={server.token('spectator', session='s0', seconds=-1)}")
    expect(last.get_by_role("alert")).to_contain_text("Ask whoever gave it to you")
    expect(last.get_by_role("main")).not_to_contain_text("Authorization")
    audit(last, "desktop-expired")


def test_the_message_box_and_the_figures_agree_with_the_terminal(serve, redea, visit):
    script = {
        "Paint": [
            call("todo", items=[{"text": "Choose a colour", "status": "done"}]),
            call("task", prompt="Survey the walls.", agent="explore"),
            call("ask", question="Which colour?"),
            bash("touch painted"),
            say("Painted. " * 300),
            say("Never reached."),
        ],
        "Survey": [say("Four walls.")],
    }
    server = serve(script, *PRICE, "--max-steps", "6")
    page = visit(f"{server.url}/#token={server.driver}", scheme="dark")
    page.locator("[type=file]").set_input_files(redea.write("wall.png", png("teal")))
    page.get_by_title("Model and mode").click()
    page.get_by_label("Ask before each").check()
    audit(page, "desktop-settings")
    press(page, "Apply")
    expect(page.get_by_title("Model and mode")).to_have_text("anthropic/scripted · ask")
    (task := page.get_by_label("Describe the task")).fill("/compact")
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("begins with a message")
    for how, target in ("paste", task), ("drop", page.get_by_role("heading", level=1)):
        target.evaluate(GIVE_PICTURE, [how, list(png("red"))])
        press(page, f"Remove {how}.png")
    task.fill("Paint this.")
    expect(page.get_by_role("button", name="Remove wall.png")).to_be_visible()
    audit(page, "desktop-start")
    press(page, "Start")
    expect(page.locator(".user").get_by_role("img")).to_be_visible()
    expect(request := page.get_by_role("region", name="Request")).to_contain_text("Which colour?")
    assert "image/png" in redea.sent(0)
    enter(page, "Green")
    expect(request).to_contain_text("touch painted")
    press(page, "Approve")
    expect(page.locator(".bar .badge")).to_have_text("done")
    log, details = page.get_by_role("log"), page.get_by_role("region", name="Details")
    expect(log).to_contain_text("ana answered: Green")
    expect(log).to_contain_text("ana approved: bash touch painted")
    page.locator(".call summary").first.click()
    expect(log.locator(".todo")).to_contain_text("Choose a colour")
    expect(details.get_by_role("link")).to_have_text("Survey the walls.")
    enter(page, "!ls")
    expect(log).to_contain_text("The user ran `ls`")
    enter(page, "/compact")
    press(details, "Read")
    expect(page.get_by_role("dialog")).to_contain_text("Scripted summary")
    press(page, "Close")
    page.get_by_role("textbox", name="Message", exact=True).fill("/compact undo last")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("Give the number of an event")
    enter(page, "/compact show")
    expect(page.get_by_role("dialog")).to_contain_text("Scripted summary")
    press(page, "Close")
    press(details, "Undo")
    expect(log).to_contain_text("Restored the history")

    session = page.url.rpartition("=")[2]
    assert len(redea.events("user_message", session)) == 1
    stats = redea("stats", session).stdout
    cost, hits = re.search(r"Cost +(\S+)", stats)[1], re.search(r"(\d+%) hit rate", stats)[1]
    context = f"{server.get(session=session)['standing']['tokens']:,} of "
    expect(page.locator(".title")).to_contain_text(f"cost {cost} · context {context}")
    figures = [f"Cost{cost}", f"Context now{context}", f"Cache hits{hits}"]
    expect(details.locator("figcaption")).to_contain_text(figures)
    audit(page, "desktop-done")

    enter(page, "/model anthropic/claude-sonnet-5-6")
    expect(page.get_by_title("Model and mode")).to_have_text("anthropic/claude-sonnet-5-6 · ask")
    enter(page, "/review")
    expect(log).to_contain_text("Review the uncommitted changes.")
    expect(log).to_contain_text("reached its limit of 6 steps")
    expect(page.get_by_role("main")).not_to_contain_text("--max-steps")
    press(page, "Go on in a fork")
    expect(page.get_by_role("link", name=f"fork of {session}")).to_be_visible()
    expect(page.locator(".title")).to_contain_text("cost $0.00 ")
    expect(details.locator("figcaption").first).to_have_text("Cost$0.00")


def test_a_phone_shows_a_whole_approval_and_only_buttons_that_work(serve, redea, visit):
    long = "\n".join(f"echo step {n} of a long script, which is wide as well" for n in range(17))
    job = bash(GATE, background=True)
    script = {"Long": [bash(f"{long}; touch end"), say("Ok.")], "Job": [job, bash("touch b")]}
    server = serve(script, "--set", 'policy.ask=["touch"]')
    phone = visit(f"{server.url}/#token={server.driver}", PHONE)
    phone.context.grant_permissions(["notifications"])
    phone.evaluate("""() => {
        window.notified = [];
        window.Notification = new Proxy(Notification, {
            construct: (kind, given) => (notified.push(given[0]), new kind(...given)),
        });
    }""")
    press(phone, "Notify me")
    expect(phone.get_by_text("No sessions yet.")).to_be_visible()
    server.begin("Long script", settings={"budget.steps": 1})
    until(lambda: phone.evaluate("notified") == ["Needs your answer"], pause=0.1)
    phone.get_by_role("link", name="Long script").tap()
    for name in ("Approve", "Deny", "More below ↓"):
        expect(phone.get_by_role("button", name=name, exact=True)).to_be_in_viewport(ratio=1)
    audit(phone, "phone-long-approval")
    phone.locator(".scroller").press("End")
    expect(phone.get_by_role("button", name="More below")).to_be_hidden()
    expect(phone.locator(".scroller pre")).to_contain_text(f"{long}; touch end")
    press(phone, "Approve")
    expect(phone.get_by_role("button", name="Raise the limit and go on")).to_be_visible()
    look(phone, "phone-limit")
    press(phone, "Raise the limit and go on")
    expect(phone.locator(".bar .badge")).to_have_text("done")
    go_to(phone, "Details")
    expect(phone.get_by_text("Cache hits")).to_be_visible()
    audit(phone, "phone-figures")

    (far := redea.root / "elsewhere").mkdir()
    model = ["--model", "anthropic/scripted", "--base-url", redea.model.url]
    waits = ["--set", 'policy.ask=["touch"]', "--set", "run.attended=true"]
    redea.spawn("run", *model, *waits, "--session", "far", "-C", far, "Job in a terminal")
    until(lambda: redea.events("approval_requested", "far"), pause=0.1)
    (far / "go").touch()
    until(lambda: server.get(session="far")["standing"]["jobs"][0]["ending"], pause=0.1)
    server.command("shell", command="true")  # so that the other session is the latest
    phone.get_by_role("link", name="All sessions").tap()
    expect(top := phone.locator(".sessions a").first).to_contain_text("Job in a terminalwaiting")
    audit(phone, "phone-list")
    top.tap()
    expect(phone.locator(".restriction")).to_contain_text("outside this server's folder")
    expect(phone.locator(".restriction")).to_contain_text("Once that has ended")
    expect(phone.locator(".restriction code")).to_have_text("redea resume far")
    expect(phone.get_by_role("button")).to_have_text(["Share"])
    look(phone, "phone-restricted")


def test_subagents_input_grants_and_requests_have_controls(serve, redea, visit):
    script = {
        "Lead": [
            bash("touch a"),
            bash("read word; echo got $word", terminal=True),
            call("task", prompt="Survey the walls.", agent="general"),
            say("Led."),
        ],
        "Survey": [bash(f"echo draft > notes; {GATE}"), say("Surveyed.")],
    }
    server = serve(script, "--set", 'policy.ask=["touch"]')
    server.begin("Lead the work.")
    page = visit(f"{server.url}/#token={server.driver}&session=s")
    page.get_by_role("button", name="in this session").click()
    subagent, dialog = page.locator(".work", has_text="Survey"), page.get_by_role("dialog")
    expect(subagent).to_contain_text("working")
    press(page, "Output")
    dialog.get_by_label("Input").fill("hello")
    press(dialog, "Send line")
    expect(dialog).to_contain_text("got hello")
    page.keyboard.press("Escape")
    press(subagent, "Steer")
    page.keyboard.type("Count doors too.\n")
    expect(dialog).to_have_count(0)
    press(subagent, "Stop")
    expect(page.locator(".bar .badge")).to_have_text("done")
    press(subagent, "Merge its files")
    press(dialog, "Merge")
    expect(dialog).to_contain_text("Merged into")
    assert redea.read("notes") == "draft\n"
    page.keyboard.press("Escape")
    press(page, "Show a request")
    expect(dialog).to_contain_text('"max_tokens"')
    page.keyboard.press("Escape")
    enter(page, "/permissions")
    press(dialog, "Revoke")
    until(lambda: server.get("/names/grants") == {})
    page.get_by_label("Message", exact=True).fill("/nonsense")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("no command /nonsense")
    enter(page, "/help")
    expect(dialog).to_contain_text("/compact")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="New session").click()
    page.get_by_label("Describe the task").fill("/review")
    press(page, "Start")
    expect(page.locator(".user")).to_contain_text("Review the uncommitted changes.")
