"""What the stub does in other ways on macOS, which has no /proc and ignores the case of names."""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import signal
import termios
import unicodedata

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LIBC = ctypes.CDLL(None)
UNIQUE_IDS = 17  # PROC_PIDUNIQIDENTIFIERINFO
MAX_PIDS = 100_000
SELECT_LIMIT = 1024  # descriptors


def pids() -> list[int]:
    """Return the machine's processes, or none on a system without Apple's libproc."""
    if not hasattr(LIBC, "proc_listallpids"):
        return []
    found = (ctypes.c_int * MAX_PIDS)()
    return list(found[: max(LIBC.proc_listallpids(found, ctypes.sizeof(found)), 0)])


def lineage(pid: int) -> tuple[int, int, int] | None:
    """Return the unique ids of a process and of the one that forked it, and its session.

    Those ids only grow, and the second stays when the parent ends.
    """
    info = (ctypes.c_uint64 * 7)()
    if LIBC.proc_pidinfo(pid, UNIQUE_IDS, ctypes.c_uint64(0), info, ctypes.sizeof(info)) <= 0:
        return None
    try:
        return info[2], info[3], os.getsid(pid)
    except OSError:
        return None


def footprint(pid: int) -> int:
    """Return the bytes of memory that the system charges to a process."""
    usage = (ctypes.c_uint64 * 12)()  # rusage_info_v0
    is_known = hasattr(LIBC, "proc_pid_rusage") and LIBC.proc_pid_rusage(pid, 0, usage) == 0
    return int(usage[9]) if is_known else 0


def allow_more_files() -> None:
    """Raise the usual limit of 256 open files, which a package manager's connections exceed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < SELECT_LIMIT <= hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (SELECT_LIMIT, hard))


def spawn(path: str, argv: list[str], env: dict[str, str], actions: list[tuple[Any, ...]]) -> int:
    """Start a program in a new session. `posix_spawn` cannot give it a controlling terminal."""
    failure, report = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for number in (1, 2, 3, 13, 15, 25):  # ignored by Python, or by the host's own parent
                signal.signal(number, signal.SIG_DFL)
            for kind, fd, other, *_ in actions:
                if kind == os.POSIX_SPAWN_OPEN:
                    fcntl.ioctl(os.open(other, os.O_RDWR), termios.TIOCSCTTY, 0)
                else:
                    os.dup2(fd, other)
                    os.set_inheritable(other, True)
            os.execve(path, argv, env)
        except (OSError, ValueError) as error:
            os.write(report, b"%d" % getattr(error, "errno", 0))
        finally:
            os._exit(127)
    os.close(report)
    with open(failure, "rb") as pipe:
        if not (code := pipe.read()):
            return pid
    raise OSError(int(code), os.strerror(int(code))) if int(code) else ValueError()


def as_on_disk(path: str) -> str:
    """Return a resolved path with each name spelled as its folder lists it."""
    folder, name = os.path.split(path)
    if not name:
        return path
    folder = as_on_disk(folder)
    try:
        names = os.listdir(folder) if os.path.lexists(path) else [name]
    except OSError:
        names = [name]
    if name not in names:
        name = next((other for other in names if folded(other) == folded(name)), name)
    return os.path.join(folder, name)


def folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
