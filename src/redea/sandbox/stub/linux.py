"""The Linux system calls that Python does not wrap, made through `_ctypes`."""

from __future__ import annotations

import _ctypes
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

C: Any = _ctypes
KILL, TERM = 9, 15
AT_FDCWD = -100
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_CAPBSET_DROP, PR_SET_SECUREBITS = 1, 4, 24, 28
PR_GET_SECUREBITS, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 27, 36, 38
NO_ROOT_PRIVILEGE = 0b11  # SECBIT_NOROOT, locked
CAP_SYS_ADMIN = 21
SET_DEFAULT_SIGNALS, SET_MASK, SET_SESSION = 0x04, 0x08, 0x80  # flags of posix_spawn
# Opening with this flag skips the broker, which cannot answer while a command is being started.
UNSUPERVISED = os.O_DSYNC
FUNCTIONS: dict[str, Any] = {}
ARRAYS: dict[object, Any] = {}


# These five classes are the parts of `ctypes` that are needed, since it is slow to import.
class Long(C._SimpleCData):  # type: ignore[misc]
    _type_ = "l"


class Int(C._SimpleCData):  # type: ignore[misc]
    _type_ = "i"


class Pointer(C._SimpleCData):  # type: ignore[misc]
    _type_ = "z"


class Function(C.CFuncPtr):  # type: ignore[misc]
    _flags_ = C.FUNCFLAG_CDECL | C.FUNCFLAG_USE_ERRNO
    _restype_ = Int


class Library:
    _handle = C.dlopen(None, os.RTLD_NOW)


def call(name: str, *arguments: object, about: str = "") -> int:
    """Call a C function. On failure, raise an OSError whose file name is `about`."""
    if name not in FUNCTIONS:
        FUNCTIONS[name] = Function((name, Library))
    values = [Long(value) if isinstance(value, int) else value for value in arguments]
    result: int = FUNCTIONS[name](*values)
    if result < 0:
        code = C.get_errno()
        raise OSError(code, os.strerror(code), about or name)
    return result


def array(kind: Any, size: int, *values: object) -> Any:
    """Return a C array. Its type is kept, since making one is slow."""
    if (kind, size) not in ARRAYS:
        ARRAYS[kind, size] = kind * size
    return ARRAYS[kind, size](*values)


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def pack_ints(size: int, *values: int) -> bytes:
    """Return integers of `size` bytes each, laid out as in a C struct."""
    return b"".join(value.to_bytes(size, sys.byteorder) for value in values)


def filter_program(code: bytes) -> bytes:
    """Return a `sock_fprog`, which is valid for as long as `code` lives."""
    return pack_ints(2, len(code) // 8, 0, 0, 0) + bytes(Pointer(code))


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Return bytes of another process. There are fewer if its memory ends there."""
    # The kernel writes into `data`, which is padded since Python shares bytes shorter than two.
    data, length = bytes(size + 2), size.to_bytes(8, sys.byteorder)
    ours = bytes(Pointer(data)) + length
    theirs = address.to_bytes(8, sys.byteorder, signed=True) + length
    return data[: call("process_vm_readv", pid, ours, 1, theirs, 1, 0)]


def can_read_children() -> bool:
    """Return whether the system lets a process without privileges read its children's memory."""
    try:
        read_memory(os.getpid(), int.from_bytes(bytes(Pointer(b"test")), sys.byteorder), 1)
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as file:
            return int(file.read()) < 2
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def write_file(path: str, data: bytes) -> None:
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def join_namespaces(process: int) -> None:
    """Join another process's user and mount namespaces, to see the files as it does."""
    for fd in [os.open(f"/proc/{process}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]:
        call("setns", fd, 0)
        os.close(fd)


def become_supervisor() -> None:
    """Adopt orphans, get SIGTERM if the parent dies, and be killed early when memory runs out."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_PDEATHSIG, TERM)
    try:
        write_file("/proc/self/oom_score_adj", b"500")
    except OSError:
        return


def drop_privileges(keep: int = 0) -> None:
    """Ensure that no child can have a capability. This process keeps those in `keep`."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    try:
        prctl(PR_SET_SECUREBITS, NO_ROOT_PRIVILEGE)
        for capability in range(64):
            prctl(PR_CAPBSET_DROP, capability)
    except OSError:  # past the last capability, or there were none to give up
        if keep and not call("prctl", PR_GET_SECUREBITS, 0, 0, 0, 0) & NO_ROOT_PRIVILEGE:
            raise
    call("capset", pack_ints(4, 0x20080522, 0), pack_ints(4, keep, keep, 0, 0, 0, 0))
    prctl(PR_SET_DUMPABLE, 0)  # commands can neither trace the stub nor open its pipes


def spawn(path: str, argv: list[str], env: dict[str, str], actions: list[tuple[Any, ...]]) -> int:
    """Start a program in a new session, as `os.posix_spawn` would.

    The Pythons of uv and conda are built against a C library too old for its `setsid` option, and
    refuse that whichever library they run on.
    """
    arguments, variables = strings(argv), strings([f"{name}={env[name]}" for name in env])
    options, files, signals, pid = array(Long, 64), array(Long, 32), array(Long, 16), array(Int, 1)
    call("posix_spawnattr_init", options)
    call("sigfillset", signals)
    call("posix_spawnattr_setsigdefault", options, signals)
    call("posix_spawnattr_setflags", options, SET_DEFAULT_SIGNALS | SET_MASK | SET_SESSION)
    call("posix_spawn_file_actions_init", files)
    for kind, fd, other, *rest in actions:
        if kind == os.POSIX_SPAWN_OPEN:
            call("posix_spawn_file_actions_addopen", files, fd, os.fsencode(other), *rest)
        else:
            call("posix_spawn_file_actions_adddup2", files, fd, other)
    code = call("posix_spawn", pid, os.fsencode(path), files, options, arguments, variables)
    call("posix_spawn_file_actions_destroy", files)
    if code:
        raise OSError(code, os.strerror(code))
    return int(pid[0])


def strings(texts: list[str]) -> Any:
    """Return a C array of strings that ends with a null pointer."""
    encoded = os.fsencode("\0".join(texts)).split(b"\0")
    if len(encoded) != len(texts):
        raise ValueError("embedded null byte")
    return array(Pointer, len(texts) + 1, *encoded)
