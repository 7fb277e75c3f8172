"""Runs a short command of redea's own in a sandbox."""

from redea.sandbox.contract import Command, Sandbox

_DEADLINE = 60.0  # seconds


async def output_of(sandbox: Sandbox, script: str, cwd: str, **variables: str) -> bytes | None:
    """Return the script's standard output, or None if it fails."""
    output = bytearray()

    async def collect(data: bytes) -> None:
        output.extend(data)

    process = await sandbox.spawn(Command(script, cwd, variables, _DEADLINE, stderr=False), collect)
    return None if (await process.gone()).status else bytes(output)
