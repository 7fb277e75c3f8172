"""Starting and ending the process that holds a view's mounts."""

import marshal
import subprocess
from pathlib import Path
from typing import Any

from redea.processes import isolated_python
from redea.workspace.writing import in_a_thread

# Read once, as redea may be installed inside the workspace, where a command could rewrite it.
_SOURCE = Path(__file__).with_name("holder.py").read_text()


class Refused(Exception):
    """This system, or this file system, will not mount the view."""


class Holder:
    def __init__(self) -> None:
        """The interpreter starts at once, while the caller works out what to mount."""
        self._process = isolated_python(
            _SOURCE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.pid = self._process.pid

    async def mount(self, parent: int | None, place: str, lower: Path, layer: Path | None) -> None:
        """Show `lower` at `place`, under a layer for changes if one is given."""
        await in_a_thread(self._ask, (parent, place, str(lower), str(layer) if layer else None))

    async def borrow(self, layers: dict[str, str]) -> list[str]:
        """The second and last request. Returns the paths that could not be mounted."""
        return await in_a_thread(self._ask, layers)

    def _ask(self, request: Any) -> list[str]:
        assert self._process.stdin and self._process.stdout
        try:
            marshal.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = marshal.load(self._process.stdout)
        except (OSError, EOFError, ValueError):
            answer = "the program that mounts it ended early"
        if not isinstance(answer, list):
            raise Refused(answer)
        return answer

    async def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            await in_a_thread(self._process.communicate)  # unmounting syncs the file system
