"""Starts `mount_helper` processes, and sends them their requests."""

import marshal
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from redea.processes import isolated_python
from redea.workspace.disk import run_in_thread

# Read once, as redea may be installed inside the workspace, where a command could rewrite it.
_HELPER_SOURCE = Path(__file__).with_name("mount_helper.py").read_text()


class MountRefused(Exception):
    """This system, or this file system, will not mount the copy."""


class MountHelper:
    """The host's handle on a `mount_helper` process.

    It starts at once, so that its interpreter boots while the caller works out what to mount.
    """

    def __init__(self) -> None:
        self._process = isolated_python(
            _HELPER_SOURCE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.pid = self._process.pid

    async def mount(
        self, parent: int | None, path: str, lowers: Sequence[Path], layer: Path | None
    ) -> None:
        """Show the folders `lowers`, the topmost first, at `path` under a writable layer.

        Without a layer there is one folder, which is itself written to.
        """
        request = parent, path, list(map(str, lowers)), str(layer) if layer else None
        await run_in_thread(self._ask, request)

    async def join(self, other: int) -> None:
        """Keep the namespace of another helper open too, in place of mounting anything."""
        await run_in_thread(self._ask, (other, "", [], None))

    async def borrow(self, layers: dict[str, str]) -> list[str]:
        """Mount the parent's paths under these layers. Returns those that were refused.

        This is the helper's second and last request.
        """
        return await run_in_thread(self._ask, layers)

    def _ask(self, request: Any) -> list[str]:
        assert self._process.stdin and self._process.stdout
        try:
            marshal.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = marshal.load(self._process.stdout)
        except (OSError, EOFError, ValueError):
            answer = "the program that mounts it ended early"
        if not isinstance(answer, list):
            raise MountRefused(answer)
        return answer

    async def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            await run_in_thread(self._process.communicate)  # unmounting syncs the file system


def in_namespace(helper: int | None, folder: str, words: Sequence[str]) -> list[str]:
    """Return a command line that runs a program in a folder, with the mounts that a helper has."""
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    return [python, "-ISB", "-c", _HELPER_SOURCE, str(helper or 0), folder, *words]
