"""Starting the shell for a command, with its folder, variables and pipes."""

from __future__ import annotations

import errno
import os

from redea.sandbox.stub import spare, tree, wire
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.script import is_simple, words, wrap
from redea.sandbox.stub.spawn import spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Shell:
    def __init__(self, pid: int, source: int, sink: int, report: int) -> None:
        self.pid, self.source, self.sink = pid, source, sink
        self.report = report  # where it writes its last folder
        self.cwd: str | None = None  # where it will end, if it will not say


class Shells:
    def __init__(self, loop: Loop, box: Confinement, path: str, env: dict[str, str]) -> None:
        self.loop, self.box, self.path, self.env = loop, box, path, env
        bash = path.endswith("bash")
        # Far from the descriptors that scripts pick, where the shell allows it.
        self.report = 187 if bash else 8
        # Landlock's rules are fixed as a shell starts, and these make a shell run or echo things.
        early = env.keys() & {"BASH_ENV", "SHELLOPTS", "TMOUT"}
        self.prepares = bash and box.plan["tier"] == "namespaces" and not early
        self.spare: tuple[Shell, int, object] | None = None  # with its gate, and its terms

    def start(self, number: int, command: dict[str, Any]) -> Shell:
        try:
            enter(command["cwd"])
            return self.hand_over(number, command) or self.start_new(number, command)
        except (OSError, ValueError) as error:
            raise wire.Failure("command", "", why(error)) from None
        finally:
            os.chdir("/")

    def start_new(self, number: int, command: dict[str, Any]) -> Shell:
        script = command["script"]
        # Never where a spare could have run it, so that it makes no difference which did.
        if command["input"] != "closed" and is_simple(script):
            shell = self.launch(number, command, script, {})
            shell.cwd = command["cwd"]
            return shell
        return self.launch(number, command, *wrap(script, self.report))

    def launch(
        self, number: int, command: dict[str, Any], text: str, env: dict[str, str], gate: int = -1
    ) -> Shell:
        env = {**self.env, **command["env"], **env, "PWD": command["cwd"]}
        if command["input"] == "terminal":
            env["TERM"] = command["env"].get("TERM", "xterm")
        source, sink, theirs, actions = wiring(command["input"], command["stderr"])
        report, reported = os.pipe()
        os.set_blocking(report, False)
        actions.append((os.POSIX_SPAWN_DUP2, reported, self.report))
        if gate >= 0:
            actions.append((os.POSIX_SPAWN_DUP2, gate, spare.GATE))
        tree.mark(self.box.plan["box"], number)
        try:
            pid = self.box.run(spawn, self.path, words(self.path, text), env, actions)
        except (OSError, ValueError):
            theirs += [fd for fd in (source, sink, report) if fd >= 0]
            raise
        finally:
            tree.mark(self.box.plan["box"], tree.NOBODY)
            for fd in (*theirs, reported):
                os.close(fd)
        return Shell(pid, source, sink, report)

    def prepare(self, like: dict[str, Any]) -> None:
        """Start a spare for a command like this one. Call this only when nothing runs."""
        if not (self.prepares and spare.serves(like)):
            return
        ends: tuple[int, ...] = ()
        try:
            os.chdir(like["cwd"])
            terms, ends = spare.terms(like), os.pipe()
            text = spare.waiting(sorted(like["env"]), self.report)
            shell = self.launch(tree.NOBODY, like, text, dict.fromkeys(like["env"], ""), ends[0])
            self.spare, ends = (shell, ends[1], terms), ends[:1]
            self.loop.children[shell.pid] = lambda _: self.forget()
        except (OSError, ValueError):
            return  # the next command meets it again, and reports it
        finally:
            os.chdir("/")
            for fd in ends:
                os.close(fd)

    def hand_over(self, number: int, command: dict[str, Any]) -> Shell | None:
        if not self.spare:
            return None
        (shell, gate, terms), message = self.spare, spare.message(command)
        del self.loop.children[shell.pid]
        try:
            if message and terms == self.box.run(spare.terms, command):  # which renews the mounts
                tree.mark(self.box.plan["box"], number, shell.pid)
                os.write(gate, message)
                self.spare = None
                os.close(gate)
                return shell
        except OSError:  # it has just died
            pass
        tree.signal(shell.pid)
        os.waitpid(shell.pid, 0)
        self.forget()
        return None

    def forget(self) -> None:
        if self.spare:
            (shell, gate, _), self.spare = self.spare, None
            for fd in (shell.source, shell.report, gate):
                os.close(fd)


def enter(cwd: str) -> None:
    """A command that was meant for one folder must never run in another."""
    try:
        os.chdir(cwd)
    except (OSError, ValueError) as error:
        cause = f"its working directory {cwd!r} cannot be entered ({why(error)})"
        raise wire.Failure("command", "", cause) from None


def wiring(mode: str, stderr: bool) -> tuple[int, int, list[int], list[tuple[Any, ...]]]:
    """Our ends for output and input, the shell's ends, and how it gets them."""
    actions: list[tuple[Any, ...]] = []
    if mode == "terminal":
        import fcntl
        import termios

        source, output = os.openpty()
        size = memoryview(bytearray(8)).cast("H")
        size[0], size[1] = 24, 120
        fcntl.ioctl(output, termios.TIOCSWINSZ, size.tobytes())
        sink, theirs = os.dup(source), [output]
        # Opened by name in the new session, it becomes the controlling terminal.
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.ttyname(output), os.O_RDWR, 0))
    else:
        source, output = os.pipe()
        sink, theirs = -1, [output]
    if mode == "pipe":
        given, sink = os.pipe()
        theirs.append(given)
        actions.append((os.POSIX_SPAWN_DUP2, given, 0))
    actions.append((os.POSIX_SPAWN_DUP2, output, 1))
    nothing = (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
    actions.append((os.POSIX_SPAWN_DUP2, output, 2) if stderr else nothing)
    return source, sink, theirs, actions


def why(error: OSError | ValueError) -> str:
    if isinstance(error, ValueError):
        return "it holds a NUL or a character that is not valid Unicode"
    if error.errno == errno.E2BIG:
        return "it is too long; write it to a file and run that"
    return error.strerror or str(error)
