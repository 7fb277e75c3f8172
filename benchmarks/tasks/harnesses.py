"""One attempt at a task by each harness. `folder` holds its workspace and keeps its records."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers.installing import install
from benchmarks.tasks.task import HIDDEN, Task, sandbox
from redea.errors import RedeaError
from redea.inference.profile import Profile
from redea.session.messages import Usage
from tests.support import box

_LITELLM_PREFIX = {"anthropic": "anthropic", "responses": "openai/responses", "chat": "openai"}


@dataclass(frozen=True)
class Setup:
    profile: Profile  # with the address at which the model is served
    max_steps: int
    flags: list[str] = field(default_factory=list)  # which give redea that profile


@dataclass(frozen=True)
class Attempt:
    finished: bool  # the agent said that it was done, before any limit
    steps: int
    input_tokens: int
    output_tokens: int
    cost: float | None


async def redea(task: Task, setup: Setup, folder: Path) -> Attempt:
    def command(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, "-P", "-m", "redea", *words],
            cwd=folder / "workspace",
            env={**os.environ, "REDEA_HOME": str(folder / "home"), "REDEA_STORE": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    flags = [*setup.flags, "--max-steps", str(setup.max_steps), "--session", task.name]
    run = command("run", *flags, "--set", f"sandbox.hide={json.dumps(HIDDEN)}", task.prompt)
    stats = json.loads(command("stats", task.name, "--json").stdout or "{}")
    if not stats.get("steps"):
        raise RedeaError(f"The model never answered redea:\n{run.stderr}")
    (folder / "transcript.txt").write_text(command("show", task.name).stdout)
    used = (stats[key] for key in ("steps", "input_tokens", "output_tokens", "cost"))
    return Attempt(run.returncode == 0, *used)


async def mini_swe_agent(task: Task, setup: Setup, folder: Path) -> Attempt:
    trajectory, log = folder / "trajectory.json", folder / "log.txt"
    environ = {
        **os.environ,
        "MSWEA_GLOBAL_CONFIG_DIR": str(folder / "home"),
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it fetches prices as it starts
    }
    keys = filter(None, map(os.environ.get, setup.profile.key_env))
    environ["ANTHROPIC_API_KEY"] = environ["OPENAI_API_KEY"] = next(keys, "none")
    with log.open("w") as errors:
        mini = await asyncio.create_subprocess_exec(
            install("mini-swe-agent") / "bin/python",
            Path(__file__).with_name("mini_driver.py"),
            json.dumps(_mini_settings(task, setup, trajectory)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environ,
            limit=1 << 24,
        )
    async with sandbox(folder / "workspace") as inside:
        async for line in mini.stdout:
            asked = json.loads(line)
            printed, end = await box.run(
                inside, asked["command"], env=asked["env"], deadline=asked["seconds"]
            )
            problem = f"Timed out after {asked['seconds']} seconds" * (end.ended_by == "deadline")
            output = {"output": printed, "returncode": end.status, "exception_info": problem}
            mini.stdin.write(json.dumps(output).encode() + b"\n")
    await mini.wait()
    saved = json.loads(trajectory.read_text()) if trajectory.exists() else {"messages": []}
    replies = (message.get("extra", {}).get("response") for message in saved["messages"])
    used = [_usage(reply["usage"]) for reply in replies if reply]
    if not used:
        raise RedeaError(f"The model never answered mini-swe-agent:\n{log.read_text()[-2000:]}")
    price = setup.profile.price
    return Attempt(
        saved["info"]["exit_status"] == "Submitted",
        len(used),
        sum(usage.input for usage in used),
        sum(usage.output for usage in used),
        sum(map(price.cost, used)) if price else None,
    )


def _mini_settings(task: Task, setup: Setup, trajectory: Path) -> dict:
    """Its own configuration for the kind of calls that the model has, sampled as redea samples."""
    profile = setup.profile
    native = profile.tool_protocol == "native"
    sampling = {key: profile.body.get(key) for key in ("temperature", "top_p", "top_k")}
    options = {"api_base": profile.base_url, "max_tokens": profile.max_output, **sampling}
    model = {
        "model_name": f"{_LITELLM_PREFIX[profile.api]}/{profile.model}",
        "model_class": "litellm" if native else "litellm_textbased",
        "model_kwargs": {key: value for key, value in options.items() if value is not None},
        "cost_tracking": "ignore_errors",  # both harnesses are priced from redea's table
    }
    agent = {"step_limit": setup.max_steps, "cost_limit": 0, "output_path": str(trajectory)}
    return {
        "prompt": task.prompt,
        "base": "mini.yaml" if native else "mini_textbased.yaml",
        "config": {"model": model, "agent": agent},
    }


def _usage(reported: dict) -> Usage:
    return Usage(
        input=reported["prompt_tokens"],
        output=reported["completion_tokens"],
        cache_read=(reported.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        cache_write=reported.get("cache_creation_input_tokens") or 0,
    )


HARNESSES = {"redea": redea, "mini-swe-agent": mini_swe_agent}
