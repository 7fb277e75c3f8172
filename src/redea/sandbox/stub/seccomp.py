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


def fail(code: int) -> bytes:
    return instruction(0x06, 0x00050000 | code)


ALLOW, NOTIFY = instruction(0x06, 0x7FFF0000), instruction(0x06, 0x7FC00000)
DENY = fail(errno.EACCES)
SOCKET_TYPE = argument(1) + instruction(0x54, 0xF)


def install(rules: bytes, *, listen: bool = False) -> int:
    """Install `rules` after the common ones. With `listen`, return the descriptor for NOTIFY."""
    absent = fail(errno.ENOSYS)
    banned = ("add_key", "request_key", "keyctl", "bpf", "userfaultfd", "syslog")
    code = b"".join(
        [
            load(ARCH) + instruction(0x15, CALLS["arch"], 1, 0) + absent,
            load(NUMBER) + instruction(0x35, 0x40000000, 0, 1) + absent,  # the x32 numbering
            *(when(number, absent) for number in (IO_URING_SETUP, *map(CALLS.__getitem__, banned))),
            when(CALLS["ioctl"], argument(1), when(TIOCSTI, DENY), when(TIOCLINUX, DENY), ALLOW),
            rules,
            ALLOW,
        ]
    )
    flags = KEEP_SPEED | (NEW_LISTENER | WAIT_OUT_SIGNALS) * listen
    return linux.call(
        "syscall", CALLS["seccomp"], 1, flags, linux.filter_program(code), about="seccomp"
    )


def in_namespaces() -> bytes:
    """Return the rule against sockets to the hypervisor, which no network namespace holds."""
    return when(CALLS["socket"], argument(0), when(AF_VSOCK, DENY), ALLOW)
