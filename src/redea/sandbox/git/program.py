"""Runs git on the host. If it is missing, fails or takes too long, its output counts as empty."""

import os
import subprocess
from collections.abc import Iterable, Mapping

_TIMEOUT_SECONDS = 5


def output(arguments: list[str], environ: Mapping[str, str], given: bytes = b"") -> str:
    """Return what git prints for this input. Use only subcommands that run no hook."""
    try:
        done = subprocess.run(
            ["git", *arguments],
            input=given,
            env=environ,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            cwd="/",
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)


def query(
    folder: str, arguments: list[str], environ: Mapping[str, str], lines: Iterable[str] = ()
) -> str:
    """Return the output of a subcommand that reads the index, refs or objects of a repository.

    Reading those could start a file monitor or fetch a missing object, with programs that the
    repository names. Both are turned off.
    """
    words = ["-C", folder, "-c", "core.fsmonitor=", *arguments]
    return output(words, {**environ, "GIT_ALLOW_PROTOCOL": ""}, os.fsencode("\n".join(lines)))


def split_entries(text: str) -> list[str]:
    """Split output whose entries each end with a NUL, as with `-z`."""
    return text.split("\0")[:-1]
