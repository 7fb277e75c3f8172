"""The pinned peers, each installed once in a folder of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "redea-peers")

NPM = {
    "node": ["node@22.23.3"],  # pi needs 22.19, and one Node for everybody is one variable less
    "pi": ["@earendil-works/pi-coding-agent@1.10.0"],
    "codex": ["@openai/codex@0.177.3"],
    "opencode": ["opencode-ai@1.19.5"],
    "claude-code": ["@anthropic-ai/claude-code@2.1.358"],
}
PYPI = {
    "mini-swe-agent": ["mini-swe-agent==2.4.6", "litellm==1.114.2"],
    "langgraph": [
        "langgraph==1.3.6",
        "langchain==1.7.1",
        "langchain-anthropic==1.9.3",
        "langgraph-checkpoint-sqlite==3.1.2",
    ],
    "pydantic-ai": ["pydantic-ai-slim[anthropic]==2.82.0", "anthropic==2.25.0"],
    "openai-agents": ["openai-agents==0.28.0", "openai==3.76.1"],
}
PINS = NPM | PYPI


def install(name: str, cache: Path = CACHE) -> Path:
    """The peer's folder. The receipt is written last, so a broken install is made again."""
    folder, pins = cache / name, " ".join(PINS[name])
    receipt = folder / "redea-receipt"
    if name in NPM and name != "node":
        install("node", cache)
    if receipt.exists() and receipt.read_text() == pins:
        return folder
    print(f"Installing {pins} in {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if name in NPM:
        _run(cache, "npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *NPM[name])
    else:
        _run(cache, "uv", "venv", "--python", sys.executable, folder)
        _run(cache, "uv", "pip", "install", "--compile-bytecode", "--python", folder, *PYPI[name])
    receipt.write_text(pins)
    return folder


def search_path(cache: Path) -> str:
    return f"{cache / 'node/node_modules/.bin'}{os.pathsep}{os.environ['PATH']}"


def _run(cache: Path, *command: str | Path) -> None:
    if not shutil.which(command[0]):
        sys.exit(f"The peers are installed with {command[0]}, which is not on PATH.")
    environ = {**os.environ, "PATH": search_path(cache)}
    done = subprocess.run(command, cwd=cache, env=environ, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"`{' '.join(map(str, command))}` failed:\n{done.stderr[-2000:]}")
