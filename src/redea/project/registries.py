"""Finds the public package registries that a project's lock files need."""

from pathlib import Path

# By the name of a preset of `network.allow`.
_LOCK_FILES = {
    "pypi": "uv.lock poetry.lock pdm.lock Pipfile.lock pylock.toml requirements.txt",
    "npm": "package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bun.lock bun.lockb",
    "crates": "Cargo.lock",
    "go": "go.sum",
    "maven": "pom.xml build.gradle build.gradle.kts",
    "rubygems": "Gemfile.lock",
    "conda": "pixi.lock conda-lock.yml",
}


def needed_registries(workspace: str) -> list[str]:
    """Return the presets for the lock files in a folder, and in those just below it."""
    root = Path(workspace)
    return [
        preset
        for preset, names in _LOCK_FILES.items()
        if any((root / name).exists() or any(root.glob(f"*/{name}")) for name in names.split())
    ]
