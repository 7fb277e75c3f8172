"""Runs a server, and ends it and all that it started when either it or the harness is gone.

This is a script, run with the standard library alone. The server gets our input and output, so
nothing is relayed. The harness holds the other end of the input, and the kernel closes that however
the harness dies.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

_GRACE = 0.5  # seconds, after the end of input and again after SIGTERM
_PARENT_DEATH_SIGNAL, _CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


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


def _signal_all(number: int) -> None:
    for pid in _descendants() or [-os.getpid()]:  # without /proc, there is only the process group
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _reap() -> dict[int, int] | None:
    """The status of each child that has ended, or None if there are no children at all."""
    ended: dict[int, int] = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return ended or None
    return ended


def _all_end_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while _reap() is not None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _watch(server: int, signals: int) -> int | None:
    """The server's status, or None if it is the harness that left."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.register(signals, select.POLLIN)
    while server not in (ended := _reap() or {}):
        if 0 in dict(poller.poll()) or set(os.read(signals, 256)) != {signal.SIGCHLD}:
            return None
    return ended[server]


def _report(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


def main(command: list[str]) -> None:
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    _prctl(_CHILD_SUBREAPER, 1)  # so that a daemon remains our descendant
    try:
        server = subprocess.Popen(
            command, preexec_fn=lambda: _prctl(_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        )
    except OSError as error:
        _report(f"Cannot run {command[0]}: {error.strerror}.")
        return
    if (status := _watch(server.pid, signals)) is None:
        _all_end_within(_GRACE)
    else:
        _report(f"[ended by signal {-status}]" if status < 0 else f"[exit status {status}]")
    os.close(1)  # only now, so that the harness has the status when it sees the output end
    _signal_all(signal.SIGTERM)
    _all_end_within(_GRACE)
    for _ in range(50):  # a dying process may still have forked
        _signal_all(signal.SIGKILL)
        if _all_end_within(0.02):
            break


if __name__ == "__main__":
    main(sys.argv[1:])
