"""A script that runs a server, and ends all its processes when it exits or its input is closed.

`processes.supervised` builds the command line. This is for a program that a library starts, and
that may leave its process group, such as an MCP server. The server inherits our input and output,
so nothing is relayed. redea holds the other end of the input, which the kernel closes however
redea ends. The script uses only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

_GRACE_SECONDS = 0.5  # after the end of input, and again after SIGTERM
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(command: list[str]) -> None:
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that a daemon remains our descendant
    try:
        # This script has one thread, so `preexec_fn` and the parent-death signal are safe here.
        server = subprocess.Popen(
            command, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
    except OSError as error:
        _report(f"Cannot run {command[0]}: {error.strerror}.")
        return
    if (status := _wait_for_end(server.pid, signals)) is None:
        _all_end_within(_GRACE_SECONDS)
    else:
        _report(f"[ended by signal {-status}]" if status < 0 else f"[exit status {status}]")
    os.close(1)  # only now, so that redea has the status when it sees the output end
    _signal_all(signal.SIGTERM)
    _all_end_within(_GRACE_SECONDS)
    for _ in range(50):  # a dying process may still have forked
        _signal_all(signal.SIGKILL)
        if _all_end_within(0.02):
            break


def _wait_for_end(server: int, signals: int) -> int | None:
    """Return the server's exit status, or None if the input closed or a signal came first."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.register(signals, select.POLLIN)
    while server not in (ended := _reap() or {}):
        if 0 in dict(poller.poll()) or set(os.read(signals, 256)) != {signal.SIGCHLD}:
            return None
    return ended[server]


def _all_end_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while _reap() is not None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _reap() -> dict[int, int] | None:
    """Return the status of each child that has ended, or None if there are no children at all."""
    ended: dict[int, int] = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return ended or None
    return ended


def _signal_all(number: int) -> None:
    for pid in _descendants() or [-os.getpid()]:  # without /proc, there is only the process group
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, ())
    return found[1:]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _report(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


if __name__ == "__main__":
    main(sys.argv[1:])
