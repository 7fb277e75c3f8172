"""Runs a parser of hostile data as a process of its own, without the user's rights.

Native parsers cannot be interrupted, and may crash. A parser's module reads one request and writes
one reply, both as MessagePack, and calls `give_up_rights` before it parses anything.
"""

import asyncio
import os
import resource
import sys
from contextlib import suppress
from typing import TypeVar

import msgspec

from redea.processes import capture
from redea.sandbox.stub import linux

_CPU_SECONDS = 20
_MEMORY_BYTES = 1 << 30
LIMITS = f"{_CPU_SECONDS} s or {_MEMORY_BYTES >> 30} GB"
_MAX_REPLY_BYTES = 64 << 20
_SECONDS = 60
Reply = TypeVar("Reply")


async def run_parser(module: str, request: object, reply_type: type[Reply]) -> Reply | None:
    """Return the module's reply, or None if it crashed or went past its limits."""
    kept = ("PYTHONPATH", "LD_LIBRARY_PATH")
    env = {name: os.environ[name] for name in kept if name in os.environ}
    argv, given = [sys.executable, "-P", "-m", module], msgspec.msgpack.encode(request)
    try:
        async with asyncio.timeout(_SECONDS):
            done = await capture(argv, given, limit=_MAX_REPLY_BYTES, env=env, cwd="/")
        return msgspec.msgpack.decode(done.output, type=reply_type)
    except (TimeoutError, msgspec.DecodeError):
        return None


def give_up_rights() -> None:
    """Limit time and memory, and end the right to open a file or a socket or start a process."""
    if sys.platform == "linux":
        from redea.sandbox.stub import landlock  # it loads only on Linux

        linux.drop_privileges()
        with suppress(OSError):  # a kernel without Landlock, where the limits below still hold
            abi = linux.call("syscall", landlock.CREATE_RULESET, None, 0, 1)
            rights = sum(bits for since, bits in landlock.RIGHTS_SINCE.items() if since <= abi)
            # A ruleset that handles every right and has no rule denies them all.
            landlock.Ruleset(rights, 0b11 * (abi >= landlock.SCOPES_SINCE)).enforce()
    for kind, limit in (
        (resource.RLIMIT_CPU, _CPU_SECONDS),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_NOFILE, 0),
        (resource.RLIMIT_NPROC, 0),
    ):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
