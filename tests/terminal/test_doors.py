"""Ports and commands outside, from the terminal."""

import re

from tests.doors.test_ports import dev_server, free_port, page
from tests.support.cli import bash, say
from tests.support.terminal import CHOOSING, IDLE


def test_a_server_is_offered_and_outlives_its_grants(redea, launch, both_boxes):
    redea.write("index.html", "Hello")
    port = free_port()
    terminal = launch([dev_server(port), say("It runs."), bash("echo =$STAGE="), say("Seen.")])
    terminal.send("Serve it.")
    terminal.expect("It runs.", f"To open it: /publish {port}")
    terminal.send(f"/publish {port}")
    terminal.expect("is open at http://localhost:")
    address = re.search(r"is open at (\S+)", terminal.text)[1]
    terminal.send('/set sandbox.env=["STAGE=test"]')
    terminal.send("Look.")
    terminal.expect("=test=", "Seen.", IDLE)
    assert page(address) == b"Hello"


def test_a_port_opens_while_a_command_still_runs(redea, launch):
    redea.write("index.html", "Hello")
    port = free_port()
    terminal = launch([bash(f"python3 -m http.server {port} --bind 127.0.0.1"), say("Stopped.")])
    terminal.send("Serve it.")
    terminal.expect(f"To open it: /publish {port}")
    terminal.send(f"/publish {port}")
    terminal.expect("is open at http://localhost:")
    assert page(re.search(r"is open at (\S+)", terminal.text)[1]) == b"Hello"
    terminal.send(f"/publish {port}")
    terminal.expect("is open at", "is open at")
    assert "Stopped." not in terminal.text


def test_two_marks_run_a_command_outside(redea, launch):
    terminal = launch([say("Hello.")])
    terminal.send("Hello.")
    terminal.expect("● Hello.", IDLE)
    terminal.send("!!touch ~/made; echo $((6 * 7))")
    terminal.expect("42")
    assert (redea.root / "home/made").exists()


def test_a_missing_variable_is_asked_for_and_jobs_go_on(redea, launch):
    redea.env["STAGE"] = "staging"
    needs = bash("echo =${STAGE?}=")
    terminal = launch([bash("sleep 60", background=True), needs, needs, say("Seen.")])
    terminal.send("Look.")
    terminal.expect(
        "Add STAGE to sandbox.env", "Allow this?", "every command can read it", CHOOSING
    )
    terminal.answer("y")
    terminal.expect("=staging=", "Seen.", IDLE, "1 job")
    assert "run the command again" in redea.texts()[1]


def test_the_projects_registries_are_offered_once(redea, launch):
    redea.write("web/package-lock.json", "{}")
    terminal = launch([say("Hello.")], ready=CHOOSING)
    terminal.answer("y")
    terminal.expect(IDLE)
    terminal.send("Hello.")
    terminal.expect("● Hello.", IDLE)
    assert "Allowed hosts: registry.npmjs.org, registry.yarnpkg.com." in redea.sent()
    terminal.close()
    assert "Let commands" not in launch(None, *redea.serve([])).text
