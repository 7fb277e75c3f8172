"""A program that mounts a view at the workspace's path, in namespaces of its own, and holds them.

The host reaches the view through this process's root in /proc, and a sandbox starts by joining
its namespaces. It ends when its input does, so it cannot outlive the host. It is run as a script,
on Linux only, and imports little so as to start quickly.
"""

import ctypes
import marshal
import os
import stat
import sys

NEW_MOUNTS, NEW_USER = 1 << 17, 1 << 28
READ_ONLY, NO_SETUID, NO_DEVICES, BIND, RECURSIVE, SLAVE = 1, 2, 4, 1 << 12, 1 << 14, 1 << 19
MOUNT_SETATTR, AT_FDCWD = 442, -100

library = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | None) -> None:
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if getattr(library, name)(*values) < 0:
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")


def isolate(parent: int | None) -> None:
    if parent:
        for kind in [os.open(f"/proc/{parent}/ns/{name}", os.O_RDONLY) for name in ("user", "mnt")]:
            call("setns", kind, 0)
    else:
        maps = {"uid_map": os.geteuid(), "gid_map": os.getegid()}
        call("unshare", NEW_USER)
        for name, text in {
            "setgroups": "deny",
            **{n: f"{i} {i} 1" for n, i in maps.items()},
        }.items():
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    call("unshare", NEW_MOUNTS)
    call("mount", None, b"/", None, RECURSIVE | SLAVE, None)


def reach(start: int, path: str, create: int = 0) -> int:
    """Follows no link: an agent could have led one to anything that the user can read."""
    descriptor = os.dup(start)
    names = path.split("/")
    for depth, name in enumerate(names, 1):
        try:
            if create and not os.access(name, os.F_OK, dir_fd=descriptor, follow_symlinks=False):
                if depth < len(names) or stat.S_ISDIR(create):
                    os.mkdir(name, dir_fd=descriptor)
                else:
                    os.mknod(name, dir_fd=descriptor)
            inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
        raise OSError(f"{path} is neither a file nor a folder")
    return descriptor


def named(descriptor: int) -> bytes:
    return b"/proc/self/fd/%d" % descriptor


def overlay(lower: int, layer: str, target: bytes) -> None:
    """Layers are named by descriptor, which needs no escaping."""
    if not os.path.isdir(f"{layer}/work"):
        os.makedirs(f"{layer}/upper", stat.S_IMODE(os.fstat(lower).st_mode) | 0o700, exist_ok=True)
        os.mkdir(f"{layer}/work")
    upper, work = (os.open(f"{layer}/{name}", os.O_PATH) for name in ("upper", "work"))
    options = b"lowerdir=%s,upperdir=%s,workdir=%s" % (named(lower), named(upper), named(work))
    try:
        call(
            "mount", b"overlay", target, b"overlay", NO_SETUID | NO_DEVICES, options + b",userxattr"
        )
    finally:
        os.close(upper)
        os.close(work)


def borrow(real: int, view: int, path: str, layer: str) -> None:
    """Show the parent's own folder under a layer for changes, or its own file read-only."""
    source = reach(real, path)
    mode = os.fstat(source).st_mode
    target = reach(view, path, create=mode)
    if stat.S_ISDIR(mode):
        overlay(source, layer, named(target))
    else:
        call("mount", named(source), named(target), None, BIND, None)
        change = (READ_ONLY | NO_SETUID | NO_DEVICES).to_bytes(8, sys.byteorder) + bytes(24)
        try:
            call(
                "syscall",
                MOUNT_SETATTR,
                AT_FDCWD,
                named(target := reach(view, path)),
                0,
                change,
                32,
            )
        except OSError:
            call("umount2", named(target), 2)
            raise
    os.close(source)
    os.close(target)


def answer(problem: str | list[str]) -> None:
    marshal.dump(problem, sys.stdout.buffer)
    sys.stdout.flush()


def main() -> None:
    """First the view itself, then what it borrows. The host fills it in between."""
    parent, place, lower, layer = marshal.load(sys.stdin.buffer)
    try:
        isolate(parent)
        real = os.open(place, os.O_PATH)
        if layer:
            overlay(os.open(lower, os.O_PATH), layer, os.fsencode(place))
        else:
            call("mount", os.fsencode(lower), os.fsencode(place), None, BIND, None)
    except OSError as error:
        answer(str(error.strerror))
        return
    answer([])
    view, refused = os.open(place, os.O_PATH), []
    for path, layer in marshal.load(sys.stdin.buffer).items():
        try:
            borrow(real, view, path, layer)
        except OSError:
            refused.append(path)
    answer(refused)
    os.execv("/bin/sh", ["redea-view", "-c", "read _"])  # a tenth of Python's memory


if __name__ == "__main__":
    main()
