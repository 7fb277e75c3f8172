"""Finding every process that a job started, with no cgroup and no supervisor process.

Linux has ignored the limit on file locks since 2.4, yet children inherit it through fork, exec,
setsid and a cleared environment. So each job's shell starts with a limit that names the box and
the job. A process that changes its own mark is still known by its parent or its session.
"""

from __future__ import annotations

import os
import resource
import sys

LINUX = sys.platform == "linux"
LOCKS = 10
KILL = 9
PAGE = resource.getpagesize()
NOBODY = 0  # the job of a process that descends from the stub and cannot be placed


def mark(box: int, job: int, pid: int = 0) -> None:
    """Mark a process, by default this one, and so the children that it starts from now on."""
    if LINUX and resource.getrlimit(LOCKS)[1] == resource.RLIM_INFINITY:
        resource.prlimit(pid, LOCKS, (box << 32 | job, resource.RLIM_INFINITY))


def marked(box: int, pid: int) -> int | None:
    try:
        value = resource.prlimit(pid, LOCKS)[0]
    except OSError:
        return None
    return value & 0xFFFFFFFF if value >> 32 == box else None


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if LINUX else []


def about(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(8192)
    except OSError:
        return b""


def status(pid: int) -> list[bytes]:
    """State, parent, group, session and so on; nothing if the process is gone."""
    return about(pid, "stat").rpartition(b")")[2].split()


def signal(pid: int, number: int = KILL) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def sweep(box: int) -> None:
    """Kill what a dead stub of this box left running."""
    killed = {os.getpid()}
    while left := [pid for pid in pids() if pid not in killed and marked(box, pid) is not None]:
        killed.update(left)
        for pid in left:
            signal(pid)


def resident(members: list[int]) -> int:
    """Quick, and too high where processes share pages."""
    return PAGE * sum(int((about(pid, "statm") or b"0 0").split()[1]) for pid in members)


def proportional(members: list[int]) -> int:
    """Memory in use, with each shared page counted once. Address space only reserved is free."""
    total = 0
    for pid in members:
        fields = about(pid, "smaps_rollup").split()
        shares = [int(fields[at + 1]) for at, name in enumerate(fields) if name in COUNTED]
        total += 1024 * sum(shares) if b"Pss_Anon:" in fields else resident([pid])
    return total


COUNTED = (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")  # the kernel can drop pages of files


class Census:
    def __init__(self, box: int) -> None:
        self.box = box
        self.strangers: set[int] = set()  # remembered, as a machine may have thousands

    def take(self, sessions: dict[int, int]) -> dict[int, list[int]]:
        """The processes of each job, given the job of each shell's session."""
        if not LINUX:
            return {job: [-pid] for pid, job in sessions.items() if signal(-pid, 0)}
        me, everyone = os.getpid(), pids()
        jobs = {pid: marked(self.box, pid) for pid in everyone if pid != me}
        unsure = {pid for pid, job in jobs.items() if job is None} - self.strangers
        lineage = {pid: fields for pid in unsure if (fields := status(pid))}
        placed = True
        while placed:
            placed = False
            for pid, fields in list(lineage.items()):
                parent = int(fields[1])
                job = sessions.get(int(fields[3]), NOBODY if parent == me else jobs.get(parent))
                if job is not None:
                    jobs[pid], placed = job, True
                    del lineage[pid]
        self.strangers = {pid for pid, job in jobs.items() if job is None}
        members: dict[int, list[int]] = {}
        for pid, job in jobs.items():
            if job is not None:
                members.setdefault(job, []).append(pid)
        return members
