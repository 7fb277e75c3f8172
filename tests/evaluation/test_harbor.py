"""Harbor's own models and command line judge the ATIF export and the adapter."""

import json

import pytest

from tests.support.cli import KEY, bash, call, say
from tests.support.scripted_model import ScriptedModel

pytestmark = pytest.mark.system

PRICE = {"input": 3, "output": 15}
VALIDATE = """
import sys
from harbor.models.trajectories import Trajectory
print(Trajectory.model_validate_json(open(sys.argv[1]).read()).model_dump_json(exclude_none=True))
"""


def test_a_trajectory_is_valid_and_tells_the_present_branch(redea, with_harbor):
    scripts = {
        "Do the task.": [
            {"thinking": "Hm.", **bash("echo one")},
            {**bash("never"), "fault": {"raw_arguments": '{"command": '}},
            call("task", prompt="Child"),
            say('It is pass"word-1234.'),
            say("Rewound."),
        ],
        "Child": [bash("exit 3"), say("Did it.")],
    }
    redea.run(scripts, "--set", "model.price={input = 3, output = 15}")
    end = redea.events()[-1]["seq"]
    redea("resume", "s", "More.")
    redea("rewind", "s", end, "--yes")
    redea.write(".env", "DB_PASSWORD='pass\"word-1234'\n")
    redea("export", "s", "--format", "atif", "-o", path := redea.root / "trajectory.json")
    document = json.loads(with_harbor("python", "-c", VALIDATE, path))

    first, malformed, task, answer = (s for s in document["steps"] if s["source"] == "agent")
    assert [s["message"] for s in document["steps"] if s["source"] == "user"] == ["Do the task."]
    assert first["reasoning_content"] == "Hm."
    assert first["tool_calls"][0]["arguments"] == {"command": "echo one"}
    assert first["observation"]["results"][0]["content"] == "one"
    assert malformed["tool_calls"][0]["extra"] == {"malformed_arguments": '{"command": '}
    assert answer["message"].startswith("It is ") and "word-1234" not in path.read_text()
    (child,) = document["subagent_trajectories"]
    (result,) = task["observation"]["results"]
    assert result["subagent_trajectory_ref"] == [{"trajectory_id": child["trajectory_id"]}]
    assert child["steps"][-2]["observation"]["results"][0]["extra"] == {"status": "error"}

    totals, stats = document["final_metrics"], json.loads(redea("stats", "s", "--json").stdout)
    below = child["final_metrics"]["total_prompt_tokens"]
    assert totals["total_prompt_tokens"] == stats["input_tokens"] + below > below > 0
    assert totals["total_cost_usd"] == pytest.approx(stats["cost"] + stats["subagent_cost"])
    assert totals["total_cost_usd"] > first["metrics"]["cost_usd"] > 0


def write_task(folder, instruction, check, seconds):
    (folder / "environment").mkdir(parents=True)
    (folder / "tests").mkdir()
    (folder / "instruction.md").write_text(instruction)
    (folder / "task.toml").write_text(f"[agent]\ntimeout_sec = {seconds}\n")
    reward = f"if {check}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
    (folder / "tests/test.sh").write_text(f"#!/bin/bash\n{reward}\n")


def test_harbor_installs_redea_runs_a_task_and_scores_it(tmp_path, with_harbor):
    instruction = "- Write 'a' and \"$b\", outside the folder too."
    write_task(tmp_path / "task", instruction, "grep -q image /app/a && test -e /solution/b", 200)
    script = [bash("env > a"), call("write", path="/solution/b", content="b"), say("Too late.")]
    with ScriptedModel(script, log_bodies=True) as model:
        with_harbor(
            *("harbor", "run", "--path", "task", "--jobs-dir", "jobs", "--yes"),
            *("--agent", "benchmarks.harbor_agent:Redea", "--model", "anthropic/scripted"),
            *("--env", "tests.evaluation.environment:Chroot", "--base-url", model.url),
            *("--ak", "max_steps=2", "--ak", f"settings={json.dumps({'model.price': PRICE})}"),
            *("--ae", "FROM_THE=image"),
        )
    (trial,) = (path.parent for path in tmp_path.glob("jobs/*/*/result.json"))
    result = json.loads((trial / "result.json").read_text())
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"] == {"reward": 1}
    assert result["agent_result"]["n_input_tokens"] > 0 < result["agent_result"]["cost_usd"]
    trajectory = json.loads((trial / "agent/trajectory.json").read_text())
    assert trajectory["extra"] == {"outcome": "limit"}
    assert instruction in [step["message"] for step in trajectory["steps"]]
    assert result["agent_info"]["version"] == trajectory["agent"]["version"]
    assert KEY not in (trial / "root/app/a").read_text()
