"""The zones, which say what the sandbox may do at each path. The deepest one that holds it wins."""

from __future__ import annotations

WRITE = "write"
READ = "read"
PROTECTED = "protected"  # read-only inside a writable folder, because it runs outside the sandbox
HIDDEN = "hidden"
TEMPORARY = "temporary"  # a private folder that starts empty
HOME = "home"  # the same, standing in for the home folder
OUTSIDE = "outside"  # in no zone, and so not visible


def zone(zones: dict[str, str], path: str) -> str:
    while path not in zones:
        if path == "/":
            return OUTSIDE
        path = parent(path)
    return zones[path]


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
