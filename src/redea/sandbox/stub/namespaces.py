"""Confines the stub in new user, mount, process, network and IPC namespaces.

The stub builds a new root from the plan's zones, with the machine's files under OLD and the new
root under NEW, and then pivots into it. What is in no zone does not exist there.
"""

from __future__ import annotations

import _socket
import os
import stat

from redea.sandbox.stub import linux, seccomp, zones
from redea.sandbox.stub.confinement import DEVICES, Confinement
from redea.sandbox.stub.direct import DirectConnections
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.supervisor import Supervisor
from redea.sandbox.stub.wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

NEW_MOUNTS, NEW_IPC, NEW_USER, NEW_PIDS, NEW_NET = 1 << 17, 1 << 27, 1 << 28, 1 << 29, 1 << 30
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
BIND, RECURSIVE, SLAVE = 1 << 12, 1 << 14, 1 << 19
MOUNT_SETATTR, AT_RECURSIVE, DETACH = 442, 0x8000, 2
SIOCSIFFLAGS, UP = 0x8914, 1
OLD, NEW = "/old", "/new"
BLANK = "/dev/.hidden"  # a file that nobody may open, mounted over each hidden one
DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
DEVICE_LINKS.update(stdin="/proc/self/fd/0", stdout="/proc/self/fd/1", stderr="/proc/self/fd/2")


class Namespaces(Confinement):
    """Enforces the zones with mounts."""

    def enter(self, loop: Loop) -> None:
        try:
            isolate()
            pivot_to_staging()
        except OSError as error:
            raise Failure("refused", "", f"{error.filename}: {error.strerror}") from None
        self.build_root()
        os.chdir(NEW)
        linux.call("pivot_root", b".", b".")
        linux.call("umount2", b".", DETACH)
        os.chdir("/")
        self.make_links()
        for path in (*self.hidden_folders, "/dev", *({"/"} - self.plan["zones"].keys())):
            restrict(path, READ_ONLY, 0)
        # A hidden path that is on none of these devices has lost the mount that covered it.
        self.cover_devices = {
            os.stat(path).st_dev for path in (BLANK, *self.hidden_folders, *self.stand_ins)
        }
        self.protected = [path for path in self.plan["protected"] if os.path.exists(path)]
        self.renew_mounts()
        # Mounting stays possible for the stub alone, to renew lost mounts.
        linux.drop_privileges(keep=1 << linux.CAP_SYS_ADMIN)
        if seccomp.CALLS:
            seccomp.install(seccomp.in_namespaces())
            if seccomp.can_listen() and linux.can_read_children():
                direct = DirectConnections(loop, self.socket)
                self.supervisor, self.sees_files = Supervisor(loop, self.plan, direct), True
        self.write_config_files()
        # What is put beside the workspace, in the private /tmp or home, would be lost.
        for path in self.plan["read_only_parents"]:
            os.chmod(path, 0o555)

    def build_root(self) -> None:
        """Mount each zone under NEW, outermost first."""
        zone_map, size = self.plan["zones"], self.plan["memory"]
        scratch = f",size={int(size)}" if size < float("inf") else ""
        self.hidden_folders: list[str] = []
        self.stand_ins: list[str] = []
        if zone_map.get("/") in (zones.READ, zones.WRITE):
            bind(OLD, NEW, zone_map["/"] == zones.READ)
        mount_proc_and_dev(scratch)
        pin(self.plan["pinned"])
        for path, zone in sorted(zone_map.items()):
            if path in ("/", "/proc", "/dev", "/dev/shm") or zone == zones.PROTECTED:
                continue
            if path == "/tmp" and zone == zones.TEMPORARY and self.plan["tmp"]:
                bind(OLD + self.plan["tmp"], NEW + path, False)
                clear_links_in_tmp([*zone_map, *self.plan["links"]])
            elif zone in (zones.TEMPORARY, zones.HOME):
                tmpfs(NEW + path, ("mode=700" if zone == zones.HOME else "mode=1777") + scratch)
            elif zone != zones.HIDDEN:
                if os.path.exists(OLD + path):
                    bind(OLD + path, NEW + path, zone == zones.READ)
            elif os.path.isdir(NEW + path):
                self.hide_folder(path)
            elif os.path.exists(NEW + path):
                self.hide_file(path)
        for number, (path, text) in enumerate(self.plan["substitutes"].items()):
            if os.path.isfile(NEW + path):
                linux.write_file(f"/{number}", text)
                bind(f"/{number}", NEW + path, True)

    def hide_folder(self, folder: str) -> None:
        """Cover a folder with an empty one, apart from stand-ins for what git tracks in it."""
        start = folder + "/"
        names = [path[len(start) :] for path in self.plan["tracked"] if path.startswith(start)]
        # Git takes a file that it may not look for as unchanged, should it come to track one here.
        closed = folder in self.plan["secrets"] and not names
        tmpfs(NEW + folder, "mode=0" if closed else "mode=111")
        fill_with_stand_ins(OLD + folder, NEW + folder, names)
        self.hidden_folders.append(folder)

    def hide_file(self, path: str) -> None:
        """Cover a file with one that nobody may open."""
        own = f"/hidden-{len(self.stand_ins)}"
        tracked = path in self.plan["tracked"] and make_stand_in(OLD + path, own)
        bind(own if tracked else NEW + BLANK, NEW + path, True)
        if tracked:
            self.stand_ins.append(path)

    def make_links(self) -> None:
        """Give the zones the other names that they have outside, such as /bin."""
        for path, target in sorted(self.plan["links"].items()):
            zone = zones.zone(self.plan["zones"], os.path.realpath(path))
            if zone in (zones.OUTSIDE, zones.HOME, zones.TEMPORARY) and not os.path.lexists(path):
                os.makedirs(os.path.realpath(os.path.dirname(path)), exist_ok=True)
                os.symlink(target, path)

    def run(self, work: Callable[..., T], *args: object, **options: object) -> T:
        self.renew_mounts()
        return work(*args, **options)

    def renew_mounts(self) -> None:
        """Mount again over files that were replaced from outside, as editors and git do."""
        for path in self.protected:
            if os.path.exists(path) and not os.statvfs(path).f_flag & os.ST_RDONLY:
                bind(path, path, True)
        for path in self.plan["renewed"]:
            if not os.path.exists(path) or os.stat(path).st_dev in self.cover_devices:
                continue
            if os.path.isdir(path):
                mount("tmpfs", path, "tmpfs", READ_ONLY, "mode=0")
                self.cover_devices.add(os.stat(path).st_dev)
            else:
                bind(BLANK, path, True)


def isolate() -> None:
    """Enter the new namespaces. This forks, and only the child returns."""
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", NEW_USER | NEW_PIDS)
    linux.write_file("/proc/self/setgroups", b"deny")
    linux.write_file("/proc/self/uid_map", b"%d %d 1" % (user, user))
    linux.write_file("/proc/self/gid_map", b"%d %d 1" % (group, group))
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
    request = (b"lo".ljust(16, b"\0") + linux.pack_ints(2, UP)).ljust(40, b"\0")
    linux.call("ioctl", probe.fileno(), SIOCSIFFLAGS, request, about="loopback")
    probe.close()


def pivot_to_staging() -> None:
    """Move to a bare root, with the machine's files under OLD and nothing yet under NEW."""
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


def mount_proc_and_dev(scratch: str) -> None:
    """Give the new root its /proc and a minimal /dev. `scratch` limits the size of /dev/shm."""
    bind("/proc", NEW + "/proc", False)
    # The kernel's settings check only the user id, and root may go by another id here.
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


def clear_links_in_tmp(paths: list[str]) -> None:
    """Remove the links that an earlier stub left in /tmp, which would misdirect a mount."""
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
    """Keep folders from being renamed, which would let others take their places.

    A folder with anything mounted on it cannot be renamed, even if the mount is on a second path to
    it that nobody can reach. A visible mount would also keep files from being moved in and out.
    """
    hidden_mounts = NEW + "/dev/.pinned"
    for number, folder in enumerate(folders):
        if os.path.isdir(OLD + folder):
            bind(OLD + os.path.dirname(folder), f"{hidden_mounts}/{number}", True)
            tmpfs(f"{hidden_mounts}/{number}/{os.path.basename(folder)}", "mode=0")
    tmpfs(hidden_mounts, "mode=0")
    restrict(hidden_mounts, READ_ONLY, 0)


def mount(source: str | None, target: str, kind: str | None, flags: int, data: str = "") -> None:
    names = [os.fsencode(name) if name else None for name in (source, target, kind)]
    about = f"mounting {target.removeprefix(NEW)}"
    linux.call("mount", *names, flags, data.encode() or None, about=about)


def tmpfs(target: str, options: str) -> None:
    os.makedirs(target, exist_ok=True)
    mount("tmpfs", target, "tmpfs", NO_SETUID | NO_DEVICES, options)


def bind(source: str, target: str, read_only: bool) -> None:
    """Mount a file or folder at another path too, which is made if it is missing."""
    if not os.path.exists(target):
        folder = os.path.isdir(source)
        os.makedirs(target if folder else os.path.dirname(target), exist_ok=True)
        if not folder:
            os.close(os.open(target, os.O_CREAT | os.O_EXCL))
    mount(source, target, None, BIND | RECURSIVE)
    devices = 0 if source.startswith(OLD + "/dev/") else NO_DEVICES
    restrict(target, NO_SETUID | devices | read_only * READ_ONLY)


def restrict(target: str, flags: int, depth: int = AT_RECURSIVE) -> None:
    """Add flags to a mount and, by default, to those below it."""
    change = linux.pack_ints(8, flags, 0, 0, 0)
    arguments = (linux.AT_FDCWD, os.fsencode(target), depth, change, len(change))
    linux.call("syscall", MOUNT_SETATTR, *arguments, about="mount_setattr")


def make_stand_in(real: str, path: str) -> bool:
    """Make a stand-in for a hidden file that git tracks. Returns False if the file is gone.

    Git would otherwise take the file for deleted. The stand-in has the real size and time, so git
    sees no change. It holds nothing and nobody may open it, so where git looks closer it fails, and
    commits no wrong content.
    """
    try:
        info = os.lstat(real)
        target = os.readlink(real) if stat.S_ISLNK(info.st_mode) else None
    except OSError:
        return False
    if target:
        os.symlink(target, path)
    elif stat.S_ISDIR(info.st_mode):  # a submodule
        os.mkdir(path, 0o111)
    else:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, info.st_mode & stat.S_IXUSR)
        os.ftruncate(fd, info.st_size)
        os.close(fd)
    os.utime(path, ns=(0, info.st_mtime_ns), follow_symlinks=False)
    return True


def fill_with_stand_ins(real: str, cover: str, names: list[str]) -> None:
    """Put stand-ins in the mount over a hidden folder. None of its folders can be listed."""
    for name in names:
        path = cover
        for step in name.split("/")[:-1]:
            path += "/" + step
            if os.path.islink(path):
                break
            if not os.path.lexists(path):
                os.mkdir(path, 0o111)
        else:
            if not os.path.lexists(f"{cover}/{name}"):
                make_stand_in(f"{real}/{name}", f"{cover}/{name}")
