import pytest

from tests.engine.test_bound_folders import box  # noqa: F401
from tests.support.plans import serve, sh


@pytest.fixture
def isolate(redea):
    """Runs an isolated session of these commands. `more` gives it, or a fork, another turn."""
    model = serve(redea, {})

    def plan(commands):
        model.plans[prompt := f"Task {len(model.plans)}."] = list(map(sh, commands))
        return prompt

    def run(*commands, session="s", flags=("--isolate",), status=0):
        return redea(
            "run", *model.flags, "--session", session, *flags, plan(commands), status=status
        )

    def more(*commands, session="s"):
        redea("resume", session, plan(commands))
        return redea.events("tool_result", session)[-1]["text"]

    run.more, run.model = more, model
    return run
