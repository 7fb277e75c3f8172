"""A call's approval holds for the folders that it names, in both native sandboxes."""

import pytest

from tests.support import cli
from tests.support.box_refusing import refusing
from tests.support.cli import bash, say

pytestmark = pytest.mark.slow

ASK = ["--mode", "ask"]


@pytest.fixture(params=["namespaces", "landlock"])
def box(request, monkeypatch):
    if request.param == "landlock":
        monkeypatch.setattr(cli, "REDEA", refusing("docker", *cli.REDEA))


@pytest.mark.parametrize(
    "command",
    [
        "cp -r dist published",
        "mkdir published && cp dist/*.txt published",
        "mkdir published && cp d*/r.txt published",
        f"cat {' '.join(f'x{n}' for n in range(300))}; cp -r dist published",
    ],
    ids=["folder", "pattern", "pattern of folders", "many paths"],
)
def test_an_approval_lapses_when_a_file_in_a_named_folder_changes(redea, box, command):
    redea.write("dist/r.txt", "one\n")
    assert "+one" in redea.run([bash(command), say("Done.")], *ASK, status=3).stderr
    redea("approve", "s")
    redea.write("dist/r.txt", "two\n")
    said = redea("resume", "s", status=3).stderr
    assert "dist/r.txt changed" in said and "-one" in said and "+two" in said
    assert not redea.events("tool_started")
    redea("approve", "s")
    redea("resume", "s")
    assert redea.read("published/r.txt") == "two\n"


@pytest.mark.parametrize("command", ["grep -r one . | head", "cp dist/*.txt out", "cp -r dist out"])
def test_changes_that_decide_nothing_leave_an_approval_alone(redea, command):
    redea.write("dist/r.txt", "one\n")
    redea.run([bash(command), say("ok")], *ASK, status=3)
    redea("approve", "s")
    redea.write("dist/r.txt", "one\n")
    redea.write("logs/server.log", "one more line\n")
    redea("resume", "s")


def test_what_the_sandbox_hides_in_a_folder_is_not_shown(redea, box):
    redea.write("dist/r.txt", "one\n")
    redea.write("dist/hidden", "for nobody\n")
    hide = ["--set", "sandbox.hide=dist/hidden"]
    said = redea.run([bash("cp -r dist published")], *ASK, *hide, status=3).stderr
    assert "+one" in said and "for nobody" not in said
