"""Builds seccomp filters, for the system calls that would reach past namespaces and Landlock.

A filter is a classic BPF program. The small functions here each return some of its instructions.
"""

from __future__ import annotations

import errno
import os

from redea.sandbox.stub import linux

NAMES = (
    "arch seccomp socket socketpair connect setsockopt ioctl add_key request_key keyctl bpf "
    "userfaultfd syslog "
    "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl"
)
TABLES = {
    "x86_64": (0xC000003E, 317, 41, 53, 42, 54, 16, 248, 249, 250, 321, 323, 103,
               29, 30, 31, 64, 65, 220, 66, 68, 69, 70, 71),
    "aarch64": (0xC00000B7, 277, 198, 199, 203, 208, 29, 217, 218, 219, 280, 282, 116,
                194, 196, 195, 190, 193, 192, 191, 186, 189, 188, 187),
}  # fmt: skip
CALLS = dict(zip(NAMES.split(), TABLES.get(os.uname().machine, ())))  # noqa: B905 (Python 3.9)
SYSTEM_V = NAMES.split()[-11:]
IO_URING_SETUP = 425  # its operations would pass this filter unseen
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
AF_VSOCK = 40
KEEP_SPEED = 4  # older kernels otherwise turn off speculation for every filtered process
NEW_LISTENER, WAIT_OUT_SIGNALS = 8, 32
NUMBER, ARCH, ARGUMENTS = 0, 4, 16  # offsets in `seccomp_data`


def instruction(code: int, value: int, yes: int = 0, no: int = 0) -> bytes:
    """Encode one instruction. `yes` and `no` are how many to skip after a comparison."""
    return linux.pack_ints(2, code) + bytes((yes, no)) + linux.pack_ints(4, value & 0xFFFFFFFF)


def load(offset: int) -> bytes:
    return instruction(0x20, offset)


def argument(index: int) -> bytes:
    """Load the low half of one of the call's arguments."""
    return load(ARGUMENTS + 8 * index)


def when(value: int, *then: bytes) -> bytes:
    """Run `then` if the loaded value equals `value`, and otherwise skip it."""
    body = b"".join(then)
    return instruction(0x15, value, 0, len(body) // 8) + body


def when_any(bits: int, *then: bytes) -> bytes:
    """Run `then` if the loaded value has any of these bits, and otherwise skip it."""
    body = b"".join(then)
    return instruction(0x45, bits, 0, len(body) // 8) + body


def constant(value: int) -> bytes:
    return instruction(0x00, value)


def fail(code: int) -> bytes:
    return instruction(0x06, 0x00050000 | code)


ALLOW, NOTIFY = instruction(0x06, 0x7FFF0000), instruction(0x06, 0x7FC00000)
DENY, ABSENT = fail(errno.EACCES), fail(errno.ENOSYS)
SOCKET_TYPE = argument(1) + instruction(0x54, 0xF)


def install(rules: bytes) -> None:
    """Install `rules` for this thread and all that it starts, after the common ones."""
    banned = ("add_key", "request_key", "keyctl", "bpf", "userfaultfd", "syslog")
    common = [
        load(ARCH) + instruction(0x15, CALLS["arch"], 1, 0) + ABSENT,
        load(NUMBER) + instruction(0x35, 0x40000000, 0, 1) + ABSENT,  # the x32 numbering
        *(when(number, ABSENT) for number in (IO_URING_SETUP, *map(CALLS.__getitem__, banned))),
        when(CALLS["ioctl"], argument(1), when(TIOCSTI, DENY), when(TIOCLINUX, DENY), ALLOW),
    ]
    add_filter(b"".join([*common, rules, ALLOW]), 0)


def listen(rules: bytes) -> int:
    """Add `rules` to those that are installed, and return the descriptor that NOTIFY goes to."""
    # A command's own listener would take our place, if it outlived the stub.
    only = when(CALLS["seccomp"], argument(1), when_any(NEW_LISTENER, fail(errno.EBUSY)), ALLOW)
    code = load(NUMBER) + only + rules + ALLOW
    try:
        return add_filter(code, NEW_LISTENER | WAIT_OUT_SIGNALS)
    except OSError as error:
        if error.errno != errno.EINVAL:  # before Linux 5.19
            raise
        return add_filter(code, NEW_LISTENER)


def can_listen() -> bool:
    """Return False if an outer sandbox has the only listener that a process may have."""
    try:
        os.close(add_filter(ALLOW, NEW_LISTENER))  # a closed one leaves its place free
    except OSError:
        return False
    return True


def add_filter(code: bytes, flags: int) -> int:
    program = linux.filter_program(code)
    return linux.call("syscall", CALLS["seccomp"], 1, KEEP_SPEED | flags, program, about="seccomp")


def in_namespaces() -> bytes:
    """Return the rule against sockets to the hypervisor, which no network namespace holds."""
    return when(CALLS["socket"], argument(0), when(AF_VSOCK, DENY), ALLOW)
