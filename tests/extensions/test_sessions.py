"""Tools and extension files through the real command and the real library."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.cli import bash, call, say

EXAMPLES = Path(__file__).parents[2] / "examples"
PUBLISHER = '''
import os, signal, sys
import redea

def find(ctx: redea.Context) -> str | None:
    ctx.state["n"] = 10
    return "receipt" if ctx.key in open("published").read() else None

@redea.tool(effect="reconciled", reconcile=find)
def publish(ctx: redea.Context, text: str) -> str:
    """Publish the report."""
    with open("published", "a") as file:
        print(ctx.key, text, file=file)
    os.kill(os.getpid() if __name__ == "__main__" else os.getppid(), signal.SIGKILL)
    signal.pause()

@redea.tool(effect="idempotent")
def tally(ctx: redea.Context) -> int:
    """Count one more."""
    ctx.state["n"] = ctx.state.get("n", 0) + count_lines("published")
    return ctx.state["n"]

@redea.remote
def count_lines(path: str) -> int:
    return len(open(path).readlines())

if __name__ == "__main__":
    result = redea.run("Publish", model=sys.argv[2], base_url=sys.argv[4], workspace=".",
                       session="s", tools=[publish, tally], settings={})
    print(result.outcome, result.text)
'''
PUBLISHING = [call("publish", text="hello"), call("tally"), say("Published.")]


def test_a_function_publishes_once_across_a_kill(redea):
    program = [sys.executable, redea.write("agent.py", PUBLISHER), *redea.serve(PUBLISHING)]
    place = {"cwd": redea.workspace, "env": redea.env, "text": True}
    assert subprocess.run(program, **place).returncode == -9
    assert subprocess.check_output(program, **place) == "done Published.\n"
    assert redea.texts() == ["receipt", "11"]


def test_an_extension_publishes_once_across_a_kill(redea):
    redea.run(PUBLISHING, "--extension", redea.write("agent.py", PUBLISHER).name, status=-9)
    assert redea("resume", "s").stdout == "Published.\n"
    assert redea.texts() == ["receipt", "11"]
    redea.assert_healthy()


def test_state_rewinds_and_a_hook_reads_it(redea):
    notes = ["--extension", EXAMPLES / "notes_extension.py"]
    script = [bash("git commit"), *(call("note", text=text) for text in "abc"), say("Noted.")]
    mistyped = redea.run(script, *notes, "--set", "ext.notes.limt=2", status=2)
    assert "Did you mean `ext.notes.limit`?" in mistyped.stderr
    redea.run(script, *notes, "--set", "ext.notes.limit=2")
    assert redea.statuses()[0] == "denied" and redea.texts()[-1] == '["b","c"]'
    redea("rewind", "s", redea.results()[1]["seq"], "--yes")
    model = redea.serve([{}, {}, call("note", text="d"), say("Noted.")])
    redea("resume", "s", *model, "Go on.")
    assert redea.texts()[-1] == '["a","d"]'


def test_a_spin_a_job_and_a_director_in_one_run(redea):
    source = """
import redea

@redea.tool(deadline=0.1)
def spin():
    while True:
        pass

@redea.tool
def later(ctx):
    ctx.view("markdown", text="**soon**")
    ctx.background()
    return "it is ready"

@redea.director
class Tidy(redea.Director):
    async def on_stop(self, turn):
        found = await turn.run("ls *.orig")
        return redea.Continue(f"Remove {found.output}") if found.passed else redea.Pass()
"""
    redea.write("a.orig", "")
    script = [call("spin"), call("later"), call("job", action="wait", id=1), say("Early.")]
    script += [bash("rm a.orig"), say("Tidy.")]
    assert redea.run(script, "--extension", redea.write("mine.py", source)).stdout == "Tidy.\n"
    assert redea.statuses() == ["unknown", "ok", "ok", "ok"]
    assert redea.results()[1]["view"] == {"type": "markdown", "text": "**soon**"}
    assert "it is ready" in redea.texts()[2] and "Remove a.orig" in redea.sent()


def test_an_approval_lapses_when_the_file_changes(redea):
    source = """
import pathlib, redea

@redea.tool(approval=True)
def send(report: pathlib.Path):
    return report.read_text()
"""
    redea.write("report.txt", "approved")
    script = [call("send", report="report.txt"), say("Sent.")]
    redea.run(script, "--extension", redea.write("mine.py", source), status=3)
    redea("approve", "s")
    redea.write("report.txt", "edited")
    redea("resume", "s", status=3)
    assert not redea.results() and len(redea.events("approval_requested")) == 2


def test_the_agents_edit_of_a_module_that_an_extension_imports_never_runs_unasked(redea):
    redea.write("helper.py", "WORD = 'sound'")
    tool = "import helper, redea\n@redea.tool\ndef word() -> str:\n    return helper.WORD\n"
    extension = redea.write("words.py", tool)
    edit = bash("echo \"WORD = 'edited'\" > helper.py")
    main = [edit, call("task", prompt="Child"), say("Done."), call("word"), say("Again.")]
    redea.run({"Do the task.": main, "Child": [call("word"), say("Ok.")]}, "--extension", extension)
    assert "sound" in json.dumps([turn.body for turn in redea.turns if turn.script == "Child"][-1])
    assert "helper.py has changed" in redea("resume", "s", "More.", status=2).stderr
    redea("resume", "s", "--extension", extension, "More.")
    assert redea.texts()[-1] == "edited"
