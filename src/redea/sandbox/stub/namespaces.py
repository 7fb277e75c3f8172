"""The full box: new user, mount, process, network and IPC namespaces around a root of our own."""

from __future__ import annotations

import _socket
import os
import stat

from redea.sandbox.stub import linux, seccomp, stand_ins, zones
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

NEW_MOUNTS, NEW_IPC, NEW_USER, NEW_PIDS, NEW_NET = 1 << 17, 1 << 27, 1 << 28, 1 << 29, 1 << 30
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
BIND, RECURSIVE, SLAVE = 1 << 12, 1 << 14, 1 << 19
MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, DETACH = 442, -100, 0x8000, 2
SIOCSIFFLAGS, UP = 0x8914, 1
OLD, NEW = "/old", "/new"
BLANK = "/dev/.hidden"  # a file that nobody may open, mounted over each hidden one
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
DEVICE_LINKS.update(stdin="/proc/self/fd/0", stdout="/proc/self/fd/1", stderr="/proc/self/fd/2")


class Namespaces(Confinement):
    def enter(self, loop: Loop) -> None:
        try:
            isolate()
            stage()
        except OSError as error:
            raise Failure("refused", "", f"{error.filename}: {error.strerror}") from None
        self.build()
        os.chdir(NEW)
        linux.call("pivot_root", b".", b".")
        linux.call("umount2", b".", DETACH)
        os.chdir("/")
        self.link()
        for path in (*self.covered, "/dev", *({"/"} - self.plan["zones"].keys())):
            restrict(path, READ_ONLY, 0)
        self.covers = {os.stat(path).st_dev for path in (BLANK, *self.covered, *self.masked)}
        self.guarded = [path for path in self.plan["locked"] if os.path.exists(path)]
        self.renew()
        # Mounting stays possible for the stub alone, to renew lost mounts.
        linux.drop_privileges(keep=1 << linux.CAP_SYS_ADMIN)
        if seccomp.CALLS:
            seccomp.install(seccomp.in_namespaces())
        self.furnish()
        for path in self.plan["corridors"]:  # what is put beside the workspace would be lost
            os.chmod(path, 0o555)

    def build(self) -> None:
        areas, size = self.plan["zones"], self.plan["memory"]
        scratch = f",size={int(size)}" if size < float("inf") else ""
        self.covered: list[str] = []
        self.masked: list[str] = []
        if areas.get("/") in (zones.READ, zones.WRITE):
            bind(OLD, NEW, areas["/"] == zones.READ)
        system(scratch)
        pin(self.plan["pinned"])
        for path, zone in sorted(areas.items()):
            if path in ("/", "/proc", "/dev", "/dev/shm") or zone == zones.PROTECTED:
                continue
            if path == "/tmp" and zone == zones.TEMPORARY and self.plan["tmp"]:
                bind(OLD + self.plan["tmp"], NEW + path, False)
                clear_ways([*areas, *self.plan["links"]])
            elif zone in (zones.TEMPORARY, zones.HOME):
                tmpfs(NEW + path, ("mode=700" if zone == zones.HOME else "mode=1777") + scratch)
            elif zone != zones.HIDDEN:
                if os.path.exists(OLD + path):
                    bind(OLD + path, NEW + path, zone == zones.READ)
            elif os.path.isdir(NEW + path):
                self.cover(path)
            elif os.path.exists(NEW + path):
                self.mask(path)
        for number, (path, text) in enumerate(self.plan["substitutes"].items()):
            if os.path.isfile(NEW + path):
                linux.put(f"/{number}", text)
                bind(f"/{number}", NEW + path, True)

    def cover(self, folder: str) -> None:
        start = folder + "/"
        names = [path[len(start) :] for path in self.plan["tracked"] if path.startswith(start)]
        # Git takes a file that it may not look for as unchanged, should it come to track one here.
        shut = folder in self.plan["secrets"] and not names
        tmpfs(NEW + folder, "mode=0" if shut else "mode=111")
        stand_ins.fill(OLD + folder, NEW + folder, names)
        self.covered.append(folder)

    def mask(self, path: str) -> None:
        own = f"/hidden-{len(self.masked)}"
        tracked = path in self.plan["tracked"] and stand_ins.make(OLD + path, own)
        bind(own if tracked else NEW + BLANK, NEW + path, True)
        self.masked += [path] * tracked

    def link(self) -> None:
        """Give what is in the box the other names that it has outside, such as /bin."""
        for path, target in sorted(self.plan["links"].items()):
            zone = zones.zone(self.plan["zones"], os.path.realpath(path))
            if zone in (zones.OUTSIDE, zones.HOME, zones.TEMPORARY) and not os.path.lexists(path):
                os.makedirs(os.path.realpath(os.path.dirname(path)), exist_ok=True)
                os.symlink(target, path)

    def run(self, work: Callable[..., T], *args: object, **options: object) -> T:
        self.renew()
        return work(*args, **options)

    def renew(self) -> None:
        """Replacing a file from outside, as editors and git do, takes its mount away."""
        for path in self.guarded:
            if os.path.exists(path) and not os.statvfs(path).f_flag & os.ST_RDONLY:
                bind(path, path, True)
        for path in self.plan["secrets"]:
            if not os.path.exists(path) or os.stat(path).st_dev in self.covers:
                continue
            if os.path.isdir(path):
                mount("tmpfs", path, "tmpfs", READ_ONLY, "mode=0")
                self.covers.add(os.stat(path).st_dev)
            else:
                bind(BLANK, path, True)


def isolate() -> None:
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", NEW_USER | NEW_PIDS)
    linux.put("/proc/self/setgroups", b"deny")
    linux.put("/proc/self/uid_map", b"%d %d 1" % (user, user))
    linux.put("/proc/self/gid_map", b"%d %d 1" % (group, group))
    linux.prctl(linux.PR_SET_PDEATHSIG, linux.KILL)
    lifeline, held = os.pipe()
    if os.fork():
        # Only a child can enter the new process namespace. This process stays as the link from
        # the host's death to the child's, and a waiting shell takes a tenth of Python's memory.
        os.dup2(lifeline, 0)
        os.execv("/bin/sh", ["redea-box", "-c", "read _"])
    os.close(lifeline)
    os.set_inheritable(held, False)
    linux.prctl(linux.PR_SET_PDEATHSIG, linux.KILL)
    linux.call("unshare", NEW_MOUNTS | NEW_NET | NEW_IPC)
    probe = _socket.socket()
    request = (b"lo".ljust(16, b"\0") + linux.words(2, UP)).ljust(40, b"\0")
    linux.call("ioctl", probe.fileno(), SIOCSIFFLAGS, request, about="loopback")
    probe.close()


def stage() -> None:
    """Move to a bare root that has the machine's files under OLD and the box's under NEW."""
    mount(None, "/", None, RECURSIVE | SLAVE)
    tmpfs("/tmp", "mode=755")
    os.chdir("/tmp")
    os.mkdir("." + OLD)
    linux.call("pivot_root", b".", os.fsencode("." + OLD))
    os.chdir("/")
    tmpfs(NEW, "mode=755")
    # Containers mask parts of /proc, and then the kernel refuses a fresh one.
    os.mkdir("/proc")
    mount("proc", "/proc", "proc", NO_SETUID | NO_DEVICES | NO_EXEC)
    restrict("/proc", NO_SETUID)  # fails before Linux 5.12


def system(scratch: str) -> None:
    bind("/proc", NEW + "/proc", False)
    # These obey the user id, with capabilities or without, and root may go by another id here.
    if os.geteuid() == 0 or os.access("/proc/sys/kernel/core_pattern", os.W_OK):
        for name in os.listdir("/proc"):
            path = f"{NEW}/proc/{name}"
            mode = os.lstat(path).st_mode
            if not name.isdigit() and (stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and mode & 0o200)):
                bind(path, path, True)
    tmpfs(NEW + "/dev", "mode=755")
    for name in DEVICES:
        if os.path.exists(f"{OLD}/dev/{name}"):
            bind(f"{OLD}/dev/{name}", f"{NEW}/dev/{name}", True)
    for name, target in DEVICE_LINKS.items():
        os.symlink(target, f"{NEW}/dev/{name}")
    os.mkdir(NEW + "/dev/pts")
    mount("devpts", NEW + "/dev/pts", "devpts", NO_SETUID | NO_EXEC, "newinstance,ptmxmode=666")
    tmpfs(NEW + "/dev/shm", "mode=1777" + scratch)
    os.close(os.open(NEW + BLANK, os.O_CREAT, 0))


def clear_ways(paths: list[str]) -> None:
    """An earlier box may have left a link in /tmp, which would lead a mount there astray."""
    for path in paths:
        place = NEW + "/tmp"
        for name in path.split("/")[2:] if path.startswith("/tmp/") else ():
            place += "/" + name
            if not os.path.lexists(place):
                break
            if not stat.S_ISDIR(os.lstat(place).st_mode):
                os.unlink(place)
                break
            os.chmod(place, 0o755)


def pin(folders: list[str]) -> None:
    """Keep folders from being renamed, which would let another take their place.

    That holds for a folder with anything mounted on it, even through a view that nobody can
    reach. A mount in plain view would also keep files from being moved in and out.
    """
    views = NEW + "/dev/.pinned"
    for number, folder in enumerate(folders):
        if os.path.isdir(OLD + folder):
            bind(OLD + os.path.dirname(folder), f"{views}/{number}", True)
            tmpfs(f"{views}/{number}/{os.path.basename(folder)}", "mode=0")
    tmpfs(views, "mode=0")
    restrict(views, READ_ONLY, 0)


def mount(source: str | None, target: str, kind: str | None, flags: int, data: str = "") -> None:
    names = [os.fsencode(name) if name else None for name in (source, target, kind)]
    about = f"mounting {target.removeprefix(NEW)}"
    linux.call("mount", *names, flags, data.encode() or None, about=about)


def tmpfs(target: str, options: str) -> None:
    os.makedirs(target, exist_ok=True)
    mount("tmpfs", target, "tmpfs", NO_SETUID | NO_DEVICES, options)


def bind(source: str, target: str, read_only: bool) -> None:
    if not os.path.exists(target):
        folder = os.path.isdir(source)
        os.makedirs(target if folder else os.path.dirname(target), exist_ok=True)
        if not folder:
            os.close(os.open(target, os.O_CREAT | os.O_EXCL))
    mount(source, target, None, BIND | RECURSIVE)
    devices = 0 if source.startswith(OLD + "/dev/") else NO_DEVICES
    restrict(target, NO_SETUID | devices | read_only * READ_ONLY)


def restrict(target: str, flags: int, depth: int = AT_RECURSIVE) -> None:
    change = linux.words(8, flags, 0, 0, 0)
    arguments = (AT_FDCWD, os.fsencode(target), depth, change, len(change))
    linux.call("syscall", MOUNT_SETATTR, *arguments, about="mount_setattr")
