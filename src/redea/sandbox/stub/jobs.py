"""Runs commands, and holds all the processes of each to its limits."""

from __future__ import annotations

import errno
import os
import time

from redea.sandbox.stub import shell_state, tree, wire
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.loop import Loop, Stream

if tree.LINUX:
    from redea.sandbox.stub import linux
else:
    from redea.sandbox.stub import darwin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SURVIVOR_GRACE_SECONDS = 0.02  # a process that ends this soon after its shell is no survivor
MAX_ALLOCATION_RATE = 4e9  # bytes a second: how soon a job could reach its memory cap
SCRIPT_CHUNK = 30_000  # characters: Linux takes 128 kB in one variable
SHELL_SYNTAX = frozenset(";&|<>(){}$`\\\n")
# Commands that the shell must not `exec`: they can change folder or run what does, and `setsid`
# acts differently in the shell's place.
NO_EXEC = ("cd", "pushd", "popd", "source", "eval", "trap", "command", "builtin", "time", "setsid")


class Jobs:
    """The running commands, by the number of the call that started each."""

    def __init__(
        self, loop: Loop, confinement: Confinement, shell: str, env: dict[str, str]
    ) -> None:
        self.loop, self.confinement, self.plan = loop, confinement, confinement.plan
        self.shell, self.env = shell, env
        # Far from the descriptors that scripts pick, where the shell allows it.
        self.report_fd = 187 if shell.endswith("bash") else 8
        self.spawn_session = linux.spawn if tree.LINUX else darwin.spawn
        self.running: dict[int, Job] = {}
        self.finder = tree.ProcessFinder(self.plan["sandbox_id"])

    def spawn(self, number: int, command: dict[str, Any]) -> None:
        try:
            enter(command["cwd"])
            job = self.running[number] = self.start_shell(number, command)
        except (OSError, ValueError) as error:
            raise wire.Failure("command", "", describe_error(error)) from None
        finally:
            os.chdir("/")
        self.loop.children[job.pid] = job.end
        if command["deadline"] is not None:
            job.deadline = time.monotonic() + command["deadline"]
        self.schedule(self.plan["memory"])

    def start_shell(self, number: int, command: dict[str, Any]) -> Job:
        # A command that takes input may run for long, so it is worth saving its shell's process.
        script = command["script"]
        direct = command["input"] != "closed" and is_simple(script)
        text, script_env = (script, {}) if direct else wrap(script, self.report_fd)
        argv = [os.path.basename(self.shell), "-c", "--", text]
        env = shell_state.applied(self.env, command["variables"])
        env.update(command["env"], **script_env, PWD=command["cwd"])
        if command["input"] == "terminal":
            env["TERM"] = command["env"].get("TERM", "xterm")
        source, sink, theirs, actions = make_pipes(command["input"], command["stderr"])
        report = shell_state.open_report()
        actions.append((os.POSIX_SPAWN_DUP2, report, self.report_fd))
        tree.mark(self.plan["sandbox_id"], number)
        try:
            terminal = os.ttyname(theirs[0]) if command["input"] == "terminal" else None
            pid = self.confinement.start_command(
                lambda: self.spawn_session(self.shell, argv, env, actions), terminal
            )
        except (OSError, ValueError):
            theirs += [fd for fd in (source, sink, report) if fd >= 0]
            raise
        finally:
            tree.mark(self.plan["sandbox_id"], tree.NO_JOB)
            for fd in theirs:
                os.close(fd)
        kind = Terminal if command["input"] == "terminal" else Stream
        job = Job(number, pid, kind(self.loop, number, source, sink), report, command, self.env)
        job.cwd = command["cwd"] if direct else None
        return job

    def kill(self, number: int) -> None:
        if job := self.running.get(number):
            job.ended_by = job.ended_by or "kill"
            self.check_jobs()

    def signal(self, number: int, signal: int) -> bool:
        """Send a signal to each process of a job, and return whether any got it."""
        return any([tree.signal(pid, signal) for pid in self.members().get(number, [])])  # noqa: C419

    def on_child(self) -> None:
        """Handle SIGCHLD, which the end of a job's last process always raises in the stub."""
        has_children = self.loop.reap()
        if any(job.status is not None for job in self.running.values()):
            self.check_jobs(has_children or not tree.LINUX, measure=False)

    def check_jobs(self, has_children: bool = True, measure: bool = True) -> None:
        """Enforce the limits, kill the jobs that are to end, and report those that have."""
        members = self.members() if has_children else {}
        headroom = self.plan["memory"]
        for job in list(self.running.values()):
            own = members.get(job.number, [])
            if own and measure and not job.ended_by:
                headroom = min(headroom, self.enforce_limits(job, own))
            if job.ended_by and own:
                own = kill_tree(job.pid, own)
            if job.status is None:
                continue
            if not own:
                job.report_exit(wire.GONE, self.confinement.new_in_home())
                job.stream.close()
                del self.running[job.number]
                if self.confinement.supervisor:
                    self.confinement.supervisor.lost_track.discard(job.number)
            elif (
                not (job.reported or job.ended_by)
                and time.monotonic() >= job.ended_at + SURVIVOR_GRACE_SECONDS
            ):
                job.report_exit(wire.EXITED, self.confinement.new_in_home())
        self.schedule(headroom)

    def members(self) -> dict[int, list[int]]:
        """Return the ids of each job's processes."""
        return self.finder.by_job({job.pid: job.number for job in self.running.values()})

    def enforce_limits(self, job: Job, members: list[int]) -> float:
        """Mark a job that is past a limit for killing. Returns the memory it has left."""
        cap: float = self.plan["memory"]
        used, due = 0, cap < float("inf") and time.monotonic() >= job.next_measure
        if time.monotonic() >= job.deadline:
            job.ended_by = "deadline"
        elif len(members) > self.plan["processes"]:
            job.ended_by = "processes"
        elif due and (used := tree.resident_memory(members)) > cap:
            # Exact, and so slow that a large tree must not be measured all the time.
            start = time.process_time()
            used = tree.proportional_memory(members)
            job.ended_by = "memory" if used > cap else None
            job.next_measure = time.monotonic() + 5 * (time.process_time() - start)
        return cap - used

    def schedule(self, headroom: float) -> None:
        """Set the time of the next check, before any job could use up `headroom` bytes."""
        if not self.running:
            self.loop.timers.pop(self.check_jobs, None)
            return
        now = time.monotonic()
        wait = min(max(headroom / MAX_ALLOCATION_RATE, 0.01), 0.1)
        for job in self.running.values():
            if job.ended_by or (job.status is not None and not job.reported):
                wait = min(wait, 0.005)
            wait = min(wait, max(job.deadline - now, 0.001))
        planned = self.loop.timers.get(self.check_jobs, float("inf"))
        self.loop.timers[self.check_jobs] = min(planned, now + wait)

    def close(self) -> None:
        """Kill every job, before the stub exits."""
        give_up = time.monotonic() + 2
        while self.loop.reap() and time.monotonic() < give_up:
            for members in self.members().values():
                for pid in members:
                    tree.signal(pid)
            time.sleep(0.001)
        if not tree.LINUX:  # orphans are not the stub's children there
            for job, members in self.members().items():
                kill_tree(self.running[job].pid, members)


class Job:
    """One command: its shell, and every process that descends from it."""

    def __init__(
        self,
        number: int,
        pid: int,
        stream: Stream,
        report: int,
        command: dict[str, Any],
        env: dict[str, str],
    ) -> None:
        """`report` is the file of `shell_state`, and `env` the sandbox's own environment."""
        self.number, self.pid, self.stream = number, pid, stream
        self.report, self.command, self.env = report, command, env
        self.variables: dict[str, str | None] | None = None
        self.dropped_variables: list[str] = []
        self.deadline = float("inf")
        self.status: int | None = None
        self.ended_at = self.next_measure = 0.0
        self.ended_by: str | None = None
        self.reported = False
        self.cwd: str | None = None

    def end(self, status: int) -> None:
        """Note the shell's exit status, and the folder and the variables that it ended with."""
        self.status, self.ended_at = status, time.monotonic()
        if self.command["spares_survivors"]:
            self.deadline = float("inf")
        cwd, changed = shell_state.read_report(self.report)
        self.cwd = cwd or self.cwd
        if changed:
            variables = {**self.command["variables"], **changed}
            self.variables, self.dropped_variables = shell_state.differences(self.env, variables)

    def report_exit(self, kind: int, new_in_home: list[str]) -> None:
        """Send the remaining output, and then an EXITED or GONE frame."""
        self.stream.drain()
        self.reported = True
        end = {
            "status": self.status,
            "cwd": self.cwd,
            "ended_by": self.ended_by,
            "survivors": kind == wire.EXITED,
            "variables": self.variables,
            "dropped_variables": self.dropped_variables,
        }
        self.stream.loop.send(kind, self.number, wire.pack((end, new_in_home)))


class Terminal(Stream):
    """A stream to a pseudo-terminal, whose input is ended with Ctrl-D."""

    def end_sink(self) -> None:
        self.ending = False
        self.take(b"\x04")


def kill_tree(group: int, members: list[int]) -> list[int]:
    """Kill a job's processes, and return those to wait for: what `sudo` started is out of reach."""
    if group in members:
        tree.signal(-group)  # the whole group at once, which forking cannot outrun
    return [pid for pid in members if tree.signal(pid)]


def enter(cwd: str) -> None:
    """Change folder, or fail: a command that was meant for one must never run in another."""
    try:
        os.chdir(cwd)
    except (OSError, ValueError) as error:
        cause = f"its working directory {cwd!r} cannot be entered ({describe_error(error)})"
        raise wire.Failure("command", "", cause) from None


def make_pipes(mode: str, stderr: bool) -> tuple[int, int, list[int], list[tuple[Any, ...]]]:
    """Return our ends for output and input, the shell's ends, and the actions that attach them."""
    actions: list[tuple[Any, ...]] = []
    if mode == "terminal":
        import fcntl  # few sandboxes ever open a terminal
        import termios

        source, output = os.openpty()
        size = memoryview(bytearray(8)).cast("H")
        size[0], size[1] = 24, 120
        fcntl.ioctl(output, termios.TIOCSWINSZ, size.tobytes())
        sink, theirs = os.dup(source), [output]
        # Opened by name in the new session, it becomes the controlling terminal.
        flags = os.O_RDONLY | (linux.UNSUPERVISED if tree.LINUX else 0)
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.ttyname(output), flags, 0))
        actions.append((os.POSIX_SPAWN_DUP2, output, 0))
    else:
        source, output = os.pipe()
        sink, theirs = -1, [output]
    if mode == "pipe":
        given, sink = os.pipe()
        theirs.append(given)
        actions.append((os.POSIX_SPAWN_DUP2, given, 0))
    actions.append((os.POSIX_SPAWN_DUP2, output, 1))
    if not stderr:
        theirs.append(os.open(os.devnull, os.O_WRONLY))
    actions.append((os.POSIX_SPAWN_DUP2, output if stderr else theirs[-1], 2))
    return source, sink, theirs, actions


def describe_error(error: OSError | ValueError) -> str:
    if isinstance(error, ValueError):
        return "it holds a NUL or a character that is not valid Unicode"
    if error.errno == errno.E2BIG:
        return "it is too long; write it to a file and run that"
    return error.strerror or str(error)


def is_simple(script: str) -> bool:
    """Return whether a script is one program and its arguments, which the shell can `exec`."""
    program = script.partition(" ")[0]
    plain = program.replace("/", "").replace(".", "").replace("-", "").isalnum()
    return (
        plain
        and program not in NO_EXEC
        and len(script) < SCRIPT_CHUNK
        and SHELL_SYNTAX.isdisjoint(script)
    )


def wrap(script: str, report_fd: int) -> tuple[str, dict[str, str]]:
    """Return the shell's text and variables that run a script and then report the shell's state.

    The script travels in the environment, where `pkill -f` cannot match its own shell.
    """
    starts = range(0, len(script) + 1, SCRIPT_CHUNK)
    chunks = {f"_REDEA{at}": script[at : at + SCRIPT_CHUNK] for at in starts}
    load = f"_redea={''.join('$' + name for name in chunks)};unset {' '.join(chunks)}"
    trap = shell_state.reporting_commands(report_fd)
    return f'{load};{trap};eval " $_redea"', chunks  # with the space, it cannot pass for an option
