"""Finds every process that a job started, with no cgroup and no supervisor process.

Linux has ignored the limit on file locks since 2.4, yet children inherit it through fork, exec,
setsid and a cleared environment. So each job's shell starts with a *mark*: a limit that encodes the
sandbox and the job. A process that changes its own mark is still known by its parent or session.

macOS has no such limit. There a process is known only by its session, or by a parent that was seen.
"""

from __future__ import annotations

import os
import resource
import sys

LINUX = sys.platform == "linux"
if not LINUX:
    from redea.sandbox.stub import darwin

RLIMIT_LOCKS = 10
KILL = 9
PAGE_SIZE = resource.getpagesize()
NO_JOB = 0  # the job of a process that descends from the stub and cannot be placed
MEMORY_FIELDS = (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")  # the kernel can drop pages of files


class ProcessFinder:
    """Assigns the machine's processes to this sandbox's jobs."""

    def __init__(self, sandbox: int) -> None:
        self.sandbox = sandbox
        self.unrelated: set[int] = set()  # remembered, as a machine may have thousands
        self.seen: dict[int, int] = {}  # on macOS, the job of each unique id

    def by_job(self, sessions: dict[int, int]) -> dict[int, list[int]]:
        """Return the processes of each job, given the job of each shell's session."""
        if not LINUX:
            return self.by_descent(sessions)
        me, everyone = os.getpid(), pids()
        jobs = {pid: job_of(self.sandbox, pid) for pid in everyone if pid != me}
        unsure = {pid for pid, job in jobs.items() if job is None} - self.unrelated
        lineage = {pid: fields for pid in unsure if (fields := status(pid))}
        placed = True
        while placed:
            placed = False
            for pid, fields in list(lineage.items()):
                parent = int(fields[1])
                job = sessions.get(int(fields[3]), NO_JOB if parent == me else jobs.get(parent))
                if job is not None:
                    jobs[pid], placed = job, True
                    del lineage[pid]
        self.unrelated = {pid for pid, job in jobs.items() if job is None}
        members: dict[int, list[int]] = {}
        for pid, job in jobs.items():
            if job is not None:
                members.setdefault(job, []).append(pid)
        return members

    def by_descent(self, sessions: dict[int, int]) -> dict[int, list[int]]:
        """Do the same without marks. A negative id stands for a whole process group."""
        everyone = set(darwin.pids())
        found = [(ids, pid) for pid in everyone - self.unrelated if (ids := darwin.lineage(pid))]
        self.seen = {unique: job for unique, job in self.seen.items() if job in sessions.values()}
        members: dict[int, list[int]] = {}
        for (unique, parent, session), pid in sorted(found):  # parents first
            if job := self.seen.get(unique) or sessions.get(session) or self.seen.get(parent):
                self.seen[unique] = job
                members.setdefault(job, []).append(pid)
        self.unrelated = everyone.difference(*members.values())
        groups = {job: [-pid] for pid, job in sessions.items() if signal(-pid, 0)}
        return {**groups, **members}


def mark(sandbox: int, job: int) -> None:
    """Mark this process, and so the children that it starts from now on."""
    if LINUX and resource.getrlimit(RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
        resource.prlimit(0, RLIMIT_LOCKS, (sandbox << 32 | job, resource.RLIM_INFINITY))


def job_of(sandbox: int, pid: int) -> int | None:
    """Return the job that a process is marked with, or None if it is not this sandbox's."""
    try:
        value = resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except OSError:
        return None
    return value & 0xFFFFFFFF if value >> 32 == sandbox else None


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if LINUX else []


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(8192)
    except OSError:
        return b""


def status(pid: int) -> list[bytes]:
    """Return a process's state, parent, group, session and so on, or nothing if it is gone."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def signal(pid: int, number: int = KILL) -> bool:
    """Send a signal, and return whether that worked."""
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def kill_marked(sandbox: int) -> None:
    """Kill what a dead stub of this sandbox left running."""
    killed = {os.getpid()}
    while left := [pid for pid in pids() if pid not in killed and job_of(sandbox, pid) is not None]:
        killed.update(left)
        for pid in left:
            signal(pid)


def resident_memory(members: list[int]) -> int:
    """Return the bytes in use. This is quick, but too high where processes share pages."""
    if not LINUX:
        return sum(map(darwin.footprint, members))
    return PAGE_SIZE * sum(int((read_proc(pid, "statm") or b"0 0").split()[1]) for pid in members)


def proportional_memory(members: list[int]) -> int:
    """Return the bytes in use, with each shared page counted once."""
    total = 0
    for pid in members:
        fields = read_proc(pid, "smaps_rollup").split()
        shares = [int(fields[at + 1]) for at, name in enumerate(fields) if name in MEMORY_FIELDS]
        total += 1024 * sum(shares) if b"Pss_Anon:" in fields else resident_memory([pid])
    return total
