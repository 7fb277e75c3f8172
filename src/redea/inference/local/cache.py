"""Makes cache files that are whole or absent, even if processes are killed or race."""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from redea.errors import RedeaError
from redea.inference.local.source import Report, format_size


def cache_path(cache: Path, label: str, identity: object, suffix: str) -> Path:
    """Return a path that shows `label` to a person, and is unique to `identity`."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    readable = re.sub(r"[^\w.-]+", "--", label, flags=re.ASCII)[-100:]
    return cache / f"{readable}-{digest}{suffix}"


def make_once(target: Path, make: Callable[[Path], object], report: Report) -> Path:
    """Have `make` write the file, unless it exists or another process is already making it."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report("Waiting for another process that is preparing the same model")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _make_atomically(target, make)
    return target


def _make_atomically(target: Path, make: Callable[[Path], object]) -> None:
    # Under the lock one name will do, and the next attempt overwrites what a killed one left.
    draft = Path(f"{target}.part")
    try:
        make(draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def require_space(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if free < size:
        raise RedeaError(
            f"The model needs {format_size(size)} in {folder}, which has {format_size(free)} free. "
            "Make room, or choose a smaller model."
        )
