"""Ports and commands outside, from the terminal."""

import re

from tests.doors.test_ports import dev_server, free_port, page
from tests.support.cli import bash, say
from tests.support.terminal import IDLE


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


def test_two_marks_run_a_command_outside(redea, launch):
    terminal = launch([say("Hello.")])
    terminal.send("Hello.")
    terminal.expect("● Hello.", IDLE)
    terminal.send("!!touch ~/made; echo $((6 * 7))")
    terminal.expect("42")
    assert (redea.root / "home/made").exists()
