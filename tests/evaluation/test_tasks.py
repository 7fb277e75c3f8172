"""The task suite's checks tell solved from unsolved, and the agent cannot see them."""

import subprocess
import sys

import pytest

from benchmarks.tasks.task import FOLDERS, TASKS
from tests.support.cli import bash, say


@pytest.mark.parametrize("task", TASKS.values(), ids=list(TASKS))
async def test_each_check_fails_before_the_solution_and_passes_after(task, tmp_path):
    task.lay_out(workspace := tmp_path / "workspace")
    assert not await task.solved(workspace)
    subprocess.run(["bash", "-ec", task.solution], cwd=workspace, check=True)
    assert await task.solved(workspace)


async def test_code_that_exits_early_does_not_pass(tmp_path):
    (tmp_path / "leap.py").write_text("raise SystemExit(0)")
    assert not await TASKS["write-function"].solved(tmp_path)


def test_a_run_is_scored_and_sees_no_check(redea):
    scored, tuning = FOLDERS.values()
    peek = bash(f"cat {scored}/* {tuning}/*; echo 2.4.0 > VERSION")
    model = redea.serve({"VERSION": [peek, say("Done.")], "draft.md": [say("Done.")]})
    command = [sys.executable, "-m", "benchmarks.tasks", *model, "--harness", "redea"]
    command += ["--only", "version-file,rename-file"]
    table = subprocess.check_output(command, cwd=scored.parents[2], env=redea.env, text=True)
    assert "| version-file | Solved: 2 steps" in table and "| 1 of 2 (50%) |" in table
    assert "cat: " in redea.sent(1) and "solution =" not in redea.sent(1)
