"""Running commands, and holding each one's whole tree to its limits."""

from __future__ import annotations

import os
import time

from redea.sandbox.stub import tree, wire
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.loop import Loop, Stream
from redea.sandbox.stub.shells import Shells

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GRACE = 0.02  # for a process that ends along with its shell not to count as a survivor
FILL_RATE = 4e9  # bytes a second: how soon a tree could reach its memory cap


class Terminal(Stream):
    def end_sink(self) -> None:
        self.ending = False
        self.take(b"\x04")


class Job:
    def __init__(self, number: int, pid: int, stream: Stream, report: int) -> None:
        self.number, self.pid, self.stream = number, pid, stream
        self.report = report  # where the shell writes its last folder
        self.deadline = float("inf")
        self.status: int | None = None
        self.ended_at = self.next_measure = 0.0
        self.ended_by: str | None = None
        self.told = False
        self.cwd: str | None = None

    def end(self, status: int) -> None:
        self.status, self.ended_at = status, time.monotonic()
        try:
            self.cwd = os.read(self.report, 8192).decode()[:-1] or self.cwd
        except (OSError, ValueError):
            return
        finally:
            os.close(self.report)

    def tell(self, kind: int, strays: list[str]) -> None:
        self.stream.drain()
        self.told = True
        facts = {"status": self.status, "cwd": self.cwd, "ended_by": self.ended_by}
        end = {**facts, "survivors": kind == wire.EXITED}
        self.stream.loop.send(kind, self.number, wire.pack((end, strays)))


class Jobs:
    def __init__(self, loop: Loop, box: Confinement, shell: str, env: dict[str, str]) -> None:
        self.loop, self.box, self.plan, self.shell = loop, box, box.plan, shell
        self.shells = Shells(loop, box, shell, env)
        self.latest: tuple[Job, dict[str, Any]] | None = None
        self.running: dict[int, Job] = {}
        self.census = tree.Census(self.plan["box"])

    def spawn(self, number: int, command: dict[str, Any]) -> None:
        shell = self.shells.start(number, command)
        kind = Terminal if command["input"] == "terminal" else Stream
        stream = kind(self.loop, number, shell.source, shell.sink)
        job = self.running[number] = Job(number, shell.pid, stream, shell.report)
        self.loop.children[shell.pid] = job.end
        job.cwd, self.latest = shell.cwd, (job, command)
        if command["deadline"] is not None:
            job.deadline = time.monotonic() + command["deadline"]
        self.schedule(self.plan["memory"])

    def kill(self, number: int) -> None:
        if job := self.running.get(number):
            job.ended_by = job.ended_by or "kill"
            self.review()

    def on_child(self) -> None:
        """The last process of a tree is always the stub's child, so its end is heard here."""
        anyone = self.loop.reap()
        if any(job.status is not None for job in self.running.values()):
            self.review(anyone or not tree.LINUX, measure=False)

    def review(self, anyone: bool = True, measure: bool = True) -> None:
        members = self.members() if anyone else {}
        headroom = self.plan["memory"]
        for job in list(self.running.values()):
            own = members.get(job.number, [])
            if own and measure and not job.ended_by:
                headroom = min(headroom, self.judge(job, own))
            if job.ended_by and own:
                own = slay(job.pid, own)
            if job.status is None:
                continue
            if not own:
                job.tell(wire.GONE, self.box.strays())
                job.stream.close()
                del self.running[job.number]
            elif not (job.told or job.ended_by) and time.monotonic() >= job.ended_at + GRACE:
                job.tell(wire.EXITED, self.box.strays())
        self.schedule(headroom)
        if self.latest and not (self.running or anyone):
            (job, command), self.latest = self.latest, None
            self.loop.flush()  # the host does not wait for this
            self.shells.prepare({**command, "cwd": job.cwd or command["cwd"]})

    def members(self) -> dict[int, list[int]]:
        return self.census.take({job.pid: job.number for job in self.running.values()})

    def judge(self, job: Job, members: list[int]) -> float:
        """Condemn a job that is past a limit, and return the memory that it has left."""
        cap: float = self.plan["memory"]
        used, due = 0, cap < float("inf") and time.monotonic() >= job.next_measure
        if time.monotonic() >= job.deadline:
            job.ended_by = "deadline"
        elif len(members) > self.plan["processes"]:
            job.ended_by = "processes"
        elif due and (used := tree.resident(members)) > cap:
            # Exact, and so slow that a large tree must not be measured all the time.
            start = time.process_time()
            used = tree.proportional(members)
            job.ended_by = "memory" if used > cap else None
            job.next_measure = time.monotonic() + 5 * (time.process_time() - start)
        return cap - used

    def schedule(self, headroom: float) -> None:
        if not self.running:
            self.loop.timers.pop(self.review, None)
            return
        now = time.monotonic()
        wait = min(max(headroom / FILL_RATE, 0.01), 0.1)
        for job in self.running.values():
            if job.ended_by or (job.status is not None and not job.told):
                wait = min(wait, 0.005)
            wait = min(wait, max(job.deadline - now, 0.001))
        self.loop.timers[self.review] = min(self.loop.timers.get(self.review, 1e18), now + wait)

    def close(self) -> None:
        give_up = time.monotonic() + 2
        while self.loop.reap() and time.monotonic() < give_up:
            for members in self.members().values():
                for pid in members:
                    tree.signal(pid)
            time.sleep(0.001)
        if not tree.LINUX:
            for job in self.running.values():
                tree.signal(-job.pid)


def slay(group: int, members: list[int]) -> list[int]:
    """Kill a tree, and return those worth waiting for: what `sudo` started is out of reach."""
    if group in members:
        tree.signal(-group)  # at one stroke, which forking cannot outrun
    return [pid for pid in members if tree.signal(pid)]
