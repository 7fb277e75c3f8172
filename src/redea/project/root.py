"""Finds the folders whose settings and Markdown files apply in a workspace."""

import os
from itertools import takewhile
from pathlib import Path

from redea.checkouts import checkout_of, upwards

_SIGNS_OF_A_ROOT = (".redea", ".claude", ".agents", ".mcp.json")


def project_folders(workspace: str, home: Path) -> list[str]:
    """Return the workspace and each folder above it, up to the project's root.

    The root is the top of the git checkout. Without one it is the outermost folder that has a
    harness's files, such as .redea. That search stops below the user's home, and below any folder
    that is not theirs alone.
    """
    if checkout := checkout_of(workspace, str(home)):
        return [x for x in upwards(workspace) if len(x) >= len(checkout.top)]
    homes = set(upwards(os.path.realpath(home)))
    above = list(takewhile(lambda x: x not in homes and _is_own(x), upwards(workspace)))[1:]
    while above and not any(os.path.exists(f"{above[-1]}/{name}") for name in _SIGNS_OF_A_ROOT):
        above.pop()
    return [workspace, *above]


def _is_own(folder: str) -> bool:
    """Whether a folder is the user's and not world-writable. Anyone can plant settings in /tmp."""
    try:
        found = os.stat(folder)
    except OSError:
        return False
    return found.st_uid == os.getuid() and not found.st_mode & 0o002
