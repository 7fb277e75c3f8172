"""The folder in which commands can read the whole of each output that was cut for the model."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER_NAME = "redea-output"


class Outputs:
    """Makes the folder when the first file is saved, and removes it when the stub exits."""

    def __init__(self, env: dict[str, str], plan: dict[str, Any]) -> None:
        # Without confinement the temporary folder is shared, so the name must not be guessable.
        suffix = "" if plan["confinement"] else f"-{os.urandom(6).hex()}"
        self.folder = os.path.join(env.get("TMPDIR") or "/tmp", FOLDER_NAME + suffix)
        self.saved: list[str] = []

    def save(self, file: str, data: bytes) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fd = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400, dir_fd=folder)
        except FileExistsError:
            return
        finally:
            os.close(folder)
        self.saved.append(file)
        with open(fd, "wb") as opened:
            opened.write(data)

    def remove(self) -> None:
        if not self.saved:
            return
        try:
            for name in self.saved:
                os.remove(os.path.join(self.folder, name))
            os.rmdir(self.folder)
        except OSError:  # a command has changed the folder, so it is no longer only ours
            return
