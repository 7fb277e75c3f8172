"""Runs a short command of redea's own in a sandbox."""

import contextlib
import sys
from typing import Literal

from redea.sandbox.contract import Command, FileError, Sandbox

_DEADLINE = 60.0  # seconds


async def capture(
    sandbox: Sandbox, command: Command, limit: int = sys.maxsize, given: bytes | None = None
) -> tuple[int, bytes]:
    """Run a command, and return its exit status and up to `limit` bytes of its output.

    `given` is its standard input, for which it needs a pipe.
    """
    output = bytearray()

    async def collect(data: bytes) -> None:
        output.extend(data[: limit - len(output)])

    process = await sandbox.spawn(command, collect)
    if given is not None:
        with contextlib.suppress(FileError):  # its status says why it stopped reading
            await process.write(given, close=True)
    return (await process.exited()).status, bytes(output)


async def output_of(
    sandbox: Sandbox, script: str, cwd: str, given: bytes | None = None, **variables: str
) -> bytes | None:
    """Return the script's standard output, or None if it fails. `given` is its standard input."""
    mode: Literal["closed", "pipe"] = "closed" if given is None else "pipe"
    command = Command(script, cwd, variables, _DEADLINE, mode, stderr=False)
    status, output = await capture(sandbox, command, given=given)
    return None if status else output
