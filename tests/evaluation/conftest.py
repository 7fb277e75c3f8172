import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HARBOR = "harbor==0.26.0"


@pytest.fixture
def with_harbor(tmp_path):
    """Runs a command in an environment of Harbor's own, since it needs Python 3.12."""
    env = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "HARBOR_TELEMETRY": "0",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "ANTHROPIC_API_KEY": "dummy-key",
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)

    def run(*words):
        command = ["uv", "tool", "run", "-q", "--python", ">=3.12", "--from", HARBOR, *words]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
