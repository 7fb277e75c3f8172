"""What sessions leave outside the store: views, checkouts and caches."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from redea.engine.services import Services
from redea.errors import RedeaError
from redea.maintenance.secret import Secret
from redea.workspace.copies.builder import read_description
from redea.workspace.copies.manager import Copies, CopyError, remove_copy
from redea.workspace.disk import remove_folder

_CHUNK = 1 << 20


def all_views(services: Services) -> Iterator[tuple[Path, Copies]]:
    paths = services.paths
    for folder in sorted(paths.views("/").parent.glob("*")):
        yield folder, Copies(str(folder), folder, services.store, paths.private)


async def remove_view(home: Path) -> None:
    """Unless it is open."""
    with contextlib.suppress(CopyError, OSError):
        await remove_copy(home)


def checkouts(folder: Path) -> list[Path]:
    return [path for path in folder.glob("checkouts/*") if path.is_dir()]


def stands_on(home: Path) -> str | None:
    """The name of a view's checkout."""
    description = read_description(home)
    return description.checkout if description else None


def caches(services: Services, workspaces: Collection[str] | None = None) -> list[Path]:
    """Downloaded models are not among them."""
    kinds = services.paths.recording, services.paths.packages
    if workspaces is None:
        return [path for kind in kinds for path in sorted(kind("/").parent.glob("*"))]
    return [path for kind in kinds for name in workspaces if (path := kind(name)).exists()]


def tmps(services: Services, sessions: Collection[str] | None = None) -> list[Path]:
    """What sandboxes have kept of their /tmp."""
    if sessions is None:
        return sorted(services.paths.tmp("any").parent.glob("*"))
    return [path for name in sessions if (path := services.paths.tmp(name)).exists()]


def remove(folder: Path) -> None:
    """It is renamed first, so that half a cache never passes for one."""
    doomed = folder.with_name(f"{folder.name.removesuffix('.doomed')}.doomed")
    try:
        if folder != doomed:
            remove_folder(doomed)
            folder.rename(doomed)
        remove_folder(doomed)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise RedeaError(f"Cannot remove {folder}: {error.strerror}. Remove it by hand.") from None


def _walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    for above, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                yield (path := os.path.join(above, name)), os.lstat(path)


def measure(folder: Path) -> tuple[int, float]:
    """Its size, and when it was last changed."""
    size, changed = 0, 0.0
    for _, info in _walk(folder):
        size, changed = size + info.st_blocks * 512, max(changed, info.st_mtime)
    return size, changed


def holds(folder: Path, secret: Secret) -> bool:
    """What cannot be read is taken to hold it."""
    for path, info in _walk(folder):
        try:
            if secret.is_in(os.fsencode(os.path.relpath(path, folder))):
                return True
            if stat.S_ISLNK(info.st_mode) and secret.is_in(os.fsencode(os.readlink(path))):
                return True
            if stat.S_ISREG(info.st_mode) and _file_holds(path, secret):
                return True
        except OSError:
            return True
    return False


def _file_holds(path: str, secret: Secret) -> bool:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        tail = b""
        while chunk := file.read(_CHUNK):
            if secret.is_in(tail + chunk):
                return True
            tail = (tail + chunk)[-secret.reach :]
    return False
