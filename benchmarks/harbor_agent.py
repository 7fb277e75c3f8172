"""redea as an agent of Harbor, which runs Terminal-Bench, SWE-bench and others.

    PYTHONPATH=. harbor run --agent benchmarks.harbor_agent:Redea --model PROVIDER/MODEL ...

This runs in Harbor's Python and imports nothing of redea, which it installs beside each task.
"""

import asyncio
import json
import shlex
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Annotated

from harbor.agents.agent_auth_resolution import ModelConnectionSpec, with_canonical_provider_envs
from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent, with_prompt_template
from harbor.agents.options import Cli, InstalledAgentOptions
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext
from harbor.models.trajectories import Trajectory
from pydantic import Field

_FOLDER = "/installed-agent"
_REDEA = f"{_FOLDER}/venv/bin/redea"
_LIMIT = 4  # redea's exit status for a spent budget, which is a result and no error
_SETTINGS = {
    # The task's container is the sandbox, and most tasks are meant to change the system.
    "sandbox.backend": "none",
    "sandbox.env": ["*"],
    "network.allow": ["*"],
}
# uv brings its own Python where the image has none that is new enough.
_INSTALL = f"""
set -e
cd {_FOLDER}
export PATH="$PATH:{_FOLDER}/uv" UV_PYTHON_INSTALL_DIR={_FOLDER}/python
command -v uv || curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=uv sh
uv venv -q --no-project --python '>=3.11' venv
mkdir -m 1777 state
uv pip install -q --python venv """


class Options(InstalledAgentOptions):
    source: str = Field(
        default=str(Path(__file__).resolve().parents[1]),
        description="A checkout, a wheel or a git+https:// URL. By default, this checkout.",
    )
    settings: dict = Field(default={}, description="Further settings of redea, by their keys.")
    max_steps: Annotated[int | None, Cli("--max-steps")] = None
    max_cost: Annotated[float | None, Cli("--max-cost")] = None
    reasoning_effort: Annotated[str | None, Cli("--effort")] = None


class Redea(BaseInstalledAgent):
    capabilities = AgentCapabilities(atif=True, base_url=True, reasoning_effort=True)
    MODEL_CONNECTION = ModelConnectionSpec()
    options_model = Options

    @staticmethod
    def name() -> str:
        return "redea"

    def get_version_command(self) -> str:
        return f"{_REDEA} --version"

    def parse_version(self, stdout: str) -> str:
        return stdout.strip().removeprefix("redea ")

    async def install(self, environment: BaseEnvironment) -> None:
        source, needs = self.options.source, ()
        if source.startswith("git+"):
            needs += ("git",)
        else:
            source = await _upload_wheel(Path(source).expanduser(), environment)
        if (await environment.exec("command -v uv", user="root")).return_code:
            needs += ("curl",)
        await self.ensure_system_dependencies(environment, needs)
        await self.exec_as_root(environment, _INSTALL + shlex.quote(source))

    @with_prompt_template
    async def run(
        self, instruction: str, environment: BaseEnvironment, context: AgentContext
    ) -> None:
        if not self.model_name:
            raise ValueError("Name a model, as in --model anthropic/claude-sonnet-5-6.")
        connection = with_canonical_provider_envs(self.model_connection)
        env = {**connection.env, "REDEA_HOME": f"{_FOLDER}/state/home"}
        session, logs = uuid.uuid4().hex, self.environment_logs_dir
        words = [_REDEA, "run", "-", "--session", session, "--model", self.model_name]
        words += ["--mode", "auto", *shlex.split(self.build_cli_flags())]
        if connection.user_supplied_base_url:
            words += ["--base-url", connection.user_supplied_base_url]
        for key, value in (_SETTINGS | self.options.settings).items():
            words += ["--set", f"{key}={_toml(value)}"]
        run = f"printf %s {shlex.quote(instruction)} | {shlex.join(words)}"
        try:
            await self.exec_as_agent(
                environment,
                f"{{ {run} || [ $? = {_LIMIT} ]; }} 2>&1 | tee {logs}/redea.txt",
                env=env,
            )
        except asyncio.CancelledError:
            # Harbor's time is up, and the agent must not work on while the task is checked.
            await environment.exec(f"{_REDEA} interrupt {session}", env=env)
            raise
        finally:
            export = f"{_REDEA} export {session} --format atif > {logs}/trajectory.json"
            await environment.exec(export, env=env)

    def populate_context_post_run(self, context: AgentContext) -> None:
        path = self.logs_dir / "trajectory.json"
        if not path.exists() or not path.stat().st_size:  # redea failed before it had a session
            return
        totals = Trajectory.model_validate_json(path.read_bytes()).final_metrics
        context.n_input_tokens = totals.total_prompt_tokens
        context.n_cache_tokens = totals.total_cached_tokens
        context.n_output_tokens = totals.total_completion_tokens
        context.cost_usd = totals.total_cost_usd


async def _upload_wheel(source: Path, environment: BaseEnvironment) -> str:
    with tempfile.TemporaryDirectory() as built:
        if source.is_dir():
            build = ["uv", "build", "-q", "--wheel", "--out-dir", built, source]
            await asyncio.to_thread(subprocess.run, build, check=True)
            (source,) = Path(built).glob("*.whl")
        if source.suffix != ".whl" or not source.is_file():
            raise ValueError(f"source={source} must be a checkout, a wheel or a git+https:// URL.")
        await environment.upload_file(source, f"{_FOLDER}/{source.name}")
    return f"{_FOLDER}/{source.name}"


def _toml(value: object) -> str:
    match value:
        case dict():
            return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
        case list():
            return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
