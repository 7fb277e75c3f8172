"""Checks, ahead of any session, that the sandbox works on this machine."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from redea.config.paths import Paths
from redea.errors import RedeaError
from redea.sandbox.client import SandboxClient
from redea.sandbox.contract import Command, Probe, SandboxOptions
from redea.settings.declare import Settings


class Finding(Struct):
    """The result of one of `doctor`'s checks."""

    check: str
    status: Literal["ok", "warning", "problem"]
    text: str


async def _drop(output: bytes) -> None:
    pass


async def check_sandbox(
    paths: Paths, environ: Mapping[str, str], settings: Settings, workspace: str
) -> Probe:
    """Start a sandbox and run a command in it. Raises RedeaError if either fails."""
    options = SandboxOptions(
        settings,
        workspace,
        read_only=True,
        private=paths.private,
        cache=str(paths.packages(workspace)),
        environ=environ,
    )
    box = SandboxClient(options)
    try:
        probe = await box.probe()
        process = await box.spawn(Command("true", workspace, deadline=10), _drop)
        if status := (await process.exited()).status:
            raise RedeaError(f"a shell in it exited with {status}. Check that bash works.")
    finally:
        await box.close()
    return probe
