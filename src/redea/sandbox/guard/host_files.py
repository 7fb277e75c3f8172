"""Reads and replaces, from the host, files that commands can change at the same moment."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from redea.sandbox.contract import FileState

_MAX_FILE_BYTES = 16 << 20
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def read_state(path: str) -> FileState | None:
    """Return what is at a path, without following a link there or waiting on a pipe."""
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if stat.S_ISLNK(mode):
            return FileState(mode, os.fsencode(os.readlink(path)))
        if stat.S_ISREG(mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return FileState(mode, file.read(_MAX_FILE_BYTES) or b"")
    return FileState(mode, b"")


@contextlib.contextmanager
def opened_folder(top: str, path: str, *, make: bool = False) -> Iterator[int]:
    """Open a folder for writing, following no link: one could lead the host to write outside."""
    folder = os.open(f"{top}/.", _FOLDER_FLAGS)
    try:
        for name in filter(None, path.split("/")):
            if make and not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
                os.mkdir(name, dir_fd=folder)
            inner = os.open(name, _FOLDER_FLAGS | getattr(os, "O_PATH", 0), dir_fd=folder)
            os.close(folder)
            folder = inner
        if not os.access(".", os.W_OK, dir_fd=folder):
            os.chmod(".", os.fstat(folder).st_mode | 0o700, dir_fd=folder)
        yield folder
    finally:
        os.close(folder)


def create(name: str, folder: int, node: FileState) -> None:
    """Make a folder, link or file in an open folder. Fails if the name exists."""
    if stat.S_ISDIR(node.mode):
        os.mkdir(name, stat.S_IMODE(node.mode), dir_fd=folder)
    elif stat.S_ISLNK(node.mode):
        os.symlink(node.content, name, dir_fd=folder)
    elif len(node.content) >= _MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, "it was too large to keep a copy of")
    else:
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
            file.write(node.content)
            os.fchmod(file.fileno(), stat.S_IMODE(node.mode))


def replace_file(path: str, state: FileState | None) -> None:
    """Put a new file or link at a path in one step or, with None, remove what is there."""
    above, name = os.path.split(path)
    with opened_folder("", above, make=state is not None) as folder:
        if state is None:
            os.unlink(name, dir_fd=folder)
            return
        create(draft := f".redea-{os.urandom(6).hex()}.tmp", folder, state)
        try:
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(draft, dir_fd=folder)
            raise


def break_hard_links(path: str) -> None:
    """Give a file an inode of its own, so that it cannot be changed under another name."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((info := os.lstat(path)).st_mode) and info.st_nlink > 1:
            replace_file(path, read_state(path))


def make_reachable(path: str, top: str) -> None:
    """Make the folders from `top` down to a path listable, should a command have removed that."""
    folder = top
    for name in path[len(top) :].split("/"):
        folder = os.path.join(folder, name).rstrip("/")
        with contextlib.suppress(OSError, NotImplementedError, ValueError):
            mode = os.lstat(folder).st_mode
            if stat.S_ISDIR(mode) and mode & 0o500 != 0o500:
                above, last = os.path.split(folder)
                with opened_folder("", above) as opened:
                    os.chmod(last, mode | 0o700, dir_fd=opened, follow_symlinks=False)
