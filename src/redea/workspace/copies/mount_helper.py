"""A script that mounts a copy at the workspace's path in new namespaces, and keeps them open.

The host reaches the copy through this process's root in /proc, and a sandbox starts by joining its
namespaces. `mounting.MountHelper` starts it and sends it two marshalled requests. It runs only on
Linux, and imports little so as to start quickly. With arguments, it runs a person's command in the
namespaces of another helper.
"""

import ctypes
import marshal
import os
import stat
import sys

NEW_MOUNTS, NEW_USER = 1 << 17, 1 << 28
READ_ONLY, NO_SETUID, NO_DEVICES, BIND, RECURSIVE, SLAVE = 1, 2, 4, 1 << 12, 1 << 14, 1 << 19
MOUNT_SETATTR, AT_FDCWD = 442, -100

libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | None) -> None:
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if getattr(libc, name)(*values) < 0:
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")


def join(process: int) -> None:
    for kind in [os.open(f"/proc/{process}/ns/{name}", os.O_RDONLY) for name in ("user", "mnt")]:
        call("setns", kind, 0)


def isolate(parent: int | None) -> None:
    """Enter a new mount namespace, which starts from that of the process `parent` if given."""
    if parent:
        join(parent)
    else:
        user, group = os.geteuid(), os.getegid()
        call("unshare", NEW_USER)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    call("unshare", NEW_MOUNTS)
    call("mount", None, b"/", None, RECURSIVE | SLAVE, None)


def open_below(start: int, path: str, create: int = 0) -> int:
    """Open a path below a folder. With `create`, a mode, make it first if it is missing.

    No link is followed: an agent could have pointed one at anything that the user can read.
    """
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


def fd_path(descriptor: int) -> bytes:
    return b"/proc/self/fd/%d" % descriptor


def overlay(lowers: list[int], layer: str, target: bytes) -> None:
    """Mount `lowers` at `target` under a writable layer. Descriptors' paths need no escaping."""
    if not os.path.isdir(f"{layer}/work"):
        mode = stat.S_IMODE(os.fstat(lowers[-1]).st_mode) | 0o700
        os.makedirs(f"{layer}/upper", mode, exist_ok=True)
        os.mkdir(f"{layer}/work")
    upper, work = (os.open(f"{layer}/{name}", os.O_PATH) for name in ("upper", "work"))
    options = b"lowerdir=%s,upperdir=%s,workdir=%s" % (
        b":".join(map(fd_path, lowers)),
        fd_path(upper),
        fd_path(work),
    )
    try:
        call(
            "mount", b"overlay", target, b"overlay", NO_SETUID | NO_DEVICES, options + b",userxattr"
        )
    finally:
        os.close(upper)
        os.close(work)


def borrow(real: int, copy: int, path: str, layer: str) -> None:
    """Show the parent's own folder under a layer for changes, or its own file read-only."""
    try:
        source = open_below(real, path)
    except OSError:  # the parent has lost the folder, but what the copy wrote in it must still show
        if not os.path.isdir(layer):
            raise
        os.makedirs(f"{layer}/empty", exist_ok=True)
        source = os.open(f"{layer}/empty", os.O_PATH)
    mode = os.fstat(source).st_mode
    target = open_below(copy, path, create=mode)
    if stat.S_ISDIR(mode):
        overlay([source], layer, fd_path(target))
    else:
        call("mount", fd_path(source), fd_path(target), None, BIND, None)
        # A `struct mount_attr`, of which only the flags to set are used.
        change = (READ_ONLY | NO_SETUID | NO_DEVICES).to_bytes(8, sys.byteorder) + bytes(24)
        try:
            target = open_below(copy, path)  # the new mount, and not what it covers
            call("syscall", MOUNT_SETATTR, AT_FDCWD, fd_path(target), 0, change, len(change))
        except OSError:
            call("umount2", fd_path(target), 2)
            raise
    os.close(source)
    os.close(target)


def answer(problem: str | list[str]) -> None:
    """Reply with the reason for a failure, or else with the paths that could not be mounted."""
    marshal.dump(problem, sys.stdout.buffer)
    sys.stdout.flush()


def mount(parent: int | None, workspace: str, lowers: list[str], layer: str | None) -> None:
    """Mount the copy itself, and then what it borrows. The host fills it in between."""
    isolate(parent)
    real = os.open(workspace, os.O_PATH)
    if layer:
        overlay([os.open(lower, os.O_PATH) for lower in lowers], layer, os.fsencode(workspace))
    else:
        call("mount", os.fsencode(lowers[0]), os.fsencode(workspace), None, BIND, None)
    answer([])
    copy, refused = os.open(workspace, os.O_PATH), []
    for path, its_layer in marshal.load(sys.stdin.buffer).items():
        try:
            borrow(real, copy, path, its_layer)
        except OSError:
            refused.append(path)
    answer(refused)


def main() -> None:
    parent, workspace, lowers, layer = marshal.load(sys.stdin.buffer)
    try:
        if lowers:
            mount(parent, workspace, lowers, layer)
        else:
            join(parent)
            answer([])
    except OSError as error:
        answer(str(error.strerror))
        return
    os.execv("/bin/sh", ["redea-view", "-c", "read _"])  # waits, in a tenth of Python's memory


def run(helper: str, folder: str, *words: str) -> None:
    """Run a person's command in a folder, in the namespaces of a helper, or with 0 in our own."""
    import signal  # here, since mounting does not need it and should start quickly

    try:
        if int(helper):
            join(int(helper))
        os.chdir(folder)
        # Python ignores these, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], words)
    except OSError as error:
        sys.stderr.write(f"redea: cannot run {words[0]!r} in the copy: {error.strerror}.\n")
        sys.exit(127)


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1:] else main()
