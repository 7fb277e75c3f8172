"""How each harness is started and resumed.

Strings may name $url (the scripted model), $home, $session, $prompt, $bin (where the peer's
package put its programs), $installed (its folder), $python and $benchmarks.
"""

import json
import platform
from dataclasses import dataclass, field
from typing import Literal

WINDOW = 1_000_000  # tokens, so that nobody compacts


@dataclass(frozen=True)
class Harness:
    kind: Literal["floor", "redea", "agent", "library"]
    start: str
    resume: str | None
    store: str = "store*"  # a glob under $home
    tool: str = "bash"
    parameter: str = "command"
    arguments: dict[str, str] = field(default_factory=dict)  # others that the tool requires
    farewell: str | None = None  # the command that ends a run, where a plain reply does not
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # under $home


def _library(driver: str) -> Harness:
    command = f"$bin/python $benchmarks/peers/drivers/{driver}.py $url $home/store-$session $prompt"
    return Harness("library", command, command)


_PI = "$bin/pi --offline --provider scripted --model scripted"
_PI_PROVIDER = {
    "api": "anthropic-messages",
    "baseUrl": "$url",
    "apiKey": "dummy-key",
    "models": [{"id": "scripted", "contextWindow": WINDOW}],
}
# The binary itself, since npm's launcher would add Node's time and memory to it.
_CPU = platform.machine()
_CODEX = (
    f"$installed/node_modules/@openai/codex-linux-{'x64' if _CPU == 'x86_64' else 'arm64'}"
    f"/vendor/{_CPU}-unknown-linux-musl/bin/codex exec --sandbox workspace-write"
)
_CODEX_CONFIG = f"""\
model = "scripted"
model_provider = "scripted"
model_context_window = {WINDOW}
analytics.enabled = false
model_providers.scripted = {{ name = "scripted", base_url = "$url/v1", env_key = "OPENAI_API_KEY" }}
"""
_OPENCODE_CONFIG = {
    "model": "anthropic/scripted",
    "autoupdate": False,
    "provider": {
        "anthropic": {
            "options": {"baseURL": "$url/v1"},
            "models": {"scripted": {"limit": {"context": WINDOW, "output": 8192}}},
        }
    },
}
_CLAUDE = "$bin/claude -p $prompt --model scripted --allowedTools Bash"

ROSTER = {
    "floor": Harness("floor", "$python $benchmarks/floor.py $url $home/store", None),
    # Its defaults: the native sandbox, a synced journal and file recording.
    "redea": Harness(
        "redea",
        "$bin/redea run --model anthropic/scripted --base-url $url --session $session"
        f" --set context.window={WINDOW} $prompt",
        "$bin/redea resume $session $prompt",
        "redea/journal.db*",
        env={"REDEA_HOME": "$home/redea"},
    ),
    "pi": Harness(
        "agent",
        f"{_PI} -p $prompt",
        f"{_PI} --continue -p $prompt",
        ".pi/agent/sessions",
        files={".pi/agent/models.json": json.dumps({"providers": {"scripted": _PI_PROVIDER}})},
    ),
    "codex": Harness(
        "agent",
        f"{_CODEX} $prompt",
        f"{_CODEX} resume --last $prompt",
        ".codex/sessions",
        tool="exec_command",
        parameter="cmd",
        files={".codex/config.toml": _CODEX_CONFIG},
    ),
    "opencode": Harness(
        "agent",
        "$bin/opencode run $prompt",
        "$bin/opencode run --continue $prompt",
        ".local/share/opencode/opencode.db*",
        arguments={"description": "A step"},
        env={"OPENCODE_DISABLE_MODELS_FETCH": "1"},
        files={".config/opencode/opencode.json": json.dumps(_OPENCODE_CONFIG)},
    ),
    "claude-code": Harness(
        "agent",
        f"{_CLAUDE} --session-id $session",
        f"{_CLAUDE} --resume $session",
        ".claude/projects",
        tool="Bash",
        env={
            "ANTHROPIC_BASE_URL": "$url",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTO_COMPACT": "1",
        },
    ),
    "mini-swe-agent": Harness(
        "agent",
        "$bin/mini -m anthropic/scripted -y --exit-immediately -l 0 -o $home/store -t $prompt",
        None,
        farewell="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
        env={
            "ANTHROPIC_API_BASE": "$url",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
        },
    ),
    "langgraph": _library("on_langgraph"),
    "pydantic-ai": _library("on_pydantic_ai"),
    "openai-agents": _library("on_openai_agents"),
}
