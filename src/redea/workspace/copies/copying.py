"""Copies files from one folder to another. No link is followed, since an agent may have made it."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence

from redea.workspace.contract import Hides, nothing_hidden
from redea.workspace.disk import (
    NOT_THERE,
    chmod,
    copy_file,
    each_in_folder,
    lstat,
    opened_folder,
    run_in_thread,
)
from redea.workspace.paths import join, split

# How an overlay's layer marks a folder that hides the one below it. A deleted file is device 0.
OPAQUE = "user.overlay.opaque"


async def copy_paths(
    source: str,
    target: str,
    tops: Iterable[str] = ("",),
    hides: Hides = nothing_hidden,
    *,
    is_layer: bool = False,
) -> None:
    """Copy these paths and all below them. Times are kept, so build tools see nothing to do.

    If the source `is_layer` of an overlay, its marks for what was deleted are copied too.
    """
    steps = (step for top in tops for step in _copy_tree(source, target, top, hides, is_layer))
    try:
        while await run_in_thread(_run_for_a_while, steps):
            pass
    finally:
        steps.close()


def _run_for_a_while(steps: Iterator[None]) -> bool:
    """Run steps for a moment, so that a copy can be cancelled. Returns True if more remain."""
    deadline = time.monotonic() + 0.05
    return any(time.monotonic() > deadline for _ in steps)


def walk(
    root: str, top: str, hides: Hides = nothing_hidden
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield `top` and all below it, folders first. What is unreadable or gone is left out."""
    folders = [] if top else [""]
    with skip_unreachable(), opened_folder(root, split(top)[0]) as folder:
        if top and not hides(top) and (info := lstat(folder, split(top)[1])):
            yield top, info
            folders += [top] if stat.S_ISDIR(info.st_mode) else []
    while folders:
        with skip_unreachable(), opened_folder(root, above := folders.pop()) as folder:
            for name in os.listdir(folder):
                if not hides(path := join(above, name)) and (info := lstat(folder, name)):
                    yield path, info
                    folders += [path] if stat.S_ISDIR(info.st_mode) else []


def _copy_tree(source: str, target: str, top: str, hides: Hides, is_layer: bool) -> Iterator[None]:
    modes = {}  # of the folders, which are set last, since they may forbid writing
    for path, info in walk(source, top, hides):
        above, name = split(path)
        with (
            skip_unreachable(),
            opened_folder(source, above) as old,
            opened_folder(target, above, create=True) as new,
        ):
            if stat.S_ISDIR(info.st_mode):
                modes[path] = stat.S_IMODE(info.st_mode)
                os.mkdir(name, 0o700, dir_fd=new)
                if is_layer and is_opaque(source, path):
                    os.setxattr(f"{target}/{path}", OPAQUE, b"y")
            elif stat.S_ISLNK(info.st_mode):
                os.symlink(os.readlink(name, dir_fd=old), name, dir_fd=new)
            elif stat.S_ISREG(info.st_mode):
                with contextlib.suppress(FileNotFoundError):  # a refused mount leaves its target
                    os.unlink(name, dir_fd=new)
                copy_file(old, name, new, name)
            elif is_layer and stat.S_ISCHR(info.st_mode):
                os.mknod(name, stat.S_IFCHR, 0, dir_fd=new)
        yield
    for path, folder, name in each_in_folder(target, reversed(modes)):
        with skip_unreachable():
            chmod(folder, name, modes[path])


def is_opaque(layer: str, path: str) -> bool:
    with contextlib.suppress(OSError), opened_folder(layer, path) as folder:
        return os.getxattr(folder, OPAQUE) == b"y"
    return False


def make_stand_ins(source: str, target: str, paths: Sequence[str]) -> None:
    """Give the copy files that have the size and time of these, and nothing of their content."""
    for path, old, name in each_in_folder(source, paths):
        with skip_unreachable(), opened_folder(target, split(path)[0], create=True) as new:
            if (info := lstat(old, name)) and stat.S_ISREG(info.st_mode):
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(name, flags, info.st_mode & 0o777, dir_fd=new), "wb") as file:
                    file.truncate(info.st_size)
                    os.utime(file.fileno(), ns=(info.st_atime_ns, info.st_mtime_ns))


@contextlib.contextmanager
def skip_unreachable() -> Iterator[None]:
    """Leave the block quietly if a path is unreadable, or has just been changed by someone else."""
    try:
        yield
    except OSError as error:
        if error.errno not in (*NOT_THERE, errno.EACCES, errno.EEXIST, errno.EINVAL, errno.EISDIR):
            raise
