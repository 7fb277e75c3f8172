"""Runs a short command of redea's own in a sandbox."""

import sys

from redea.sandbox.contract import Command, Sandbox

_DEADLINE = 60.0  # seconds


async def capture(
    sandbox: Sandbox, command: Command, limit: int = sys.maxsize
) -> tuple[int, bytes]:
    """Run a command, and return its exit status and up to `limit` bytes of its output."""
    output = bytearray()

    async def collect(data: bytes) -> None:
        output.extend(data[: limit - len(output)])

    end = await (await sandbox.spawn(command, collect)).exited()
    return end.status, bytes(output)


async def output_of(sandbox: Sandbox, script: str, cwd: str, **variables: str) -> bytes | None:
    """Return the script's standard output, or None if it fails."""
    status, output = await capture(
        sandbox, Command(script, cwd, variables, _DEADLINE, stderr=False)
    )
    return None if status else output
