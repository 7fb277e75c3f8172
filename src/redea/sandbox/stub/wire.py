"""The frames that pass between the host and the stub.

A frame is a header (payload size, kind, number) and a payload. The number names a call or a
stream. The stub trusts the host, so calls are marshalled; the host trusts nothing, so answers
are MessagePack, which it checks against a type.
"""

from __future__ import annotations

HEADER_SIZE = 9
(
    CALL,  # from the host: a name and its arguments
    REPLY,  # a call's result; number 0 answers the plan
    FAIL,  # the arguments of a call's `Failure`
    DATA,  # bytes of a stream, in either direction
    CREDIT,  # the other side may send this many more bytes
    END,  # no more data will follow
    DROP,  # cancel a call, kill a command, or close a connection
    OPEN,  # a command connects: to a host and port, to a forwarded port, or with 0 to the proxy
    EXITED,  # a command's shell has ended, and left processes running
    GONE,  # a command's last process has ended
    TOUCH,  # a command is about to change watched paths; the host answers with an error number or 0
    LISTENING,  # the ports on which commands now listen
    PING,  # from the host, and echoed by the stub
) = range(13)

FILE_LIMIT = 64 << 20  # the most bytes of a file that one reply carries
FRAME_LIMIT = FILE_LIMIT + (1 << 20)
WINDOW = 1 << 19  # bytes of a stream that may be on their way before the receiver gives credit
DRAIN_LIMIT = 1 << 20  # what a pipe can hold, which is sent without credit when its writer ends
FIRST_CONNECTION = 1 << 31  # the stub numbers network connections from here on
FIRST_INBOUND = 3 << 30  # and the host those to published ports
OUTBOUND = range(FIRST_CONNECTION, FIRST_INBOUND)
MAX_CONNECTIONS = 256  # outbound ones, at a time
ANY_PATH = "/"  # in a TOUCH: the stub cannot follow the command's paths, so it may touch any
DONE_BY_HOST = -1  # an answer to TOUCH: the call succeeds, and the kernel does nothing
_FAILURE_CHARS = 4096


class Failure(Exception):
    """A call failed. The arguments are the kind of failure, the path concerned and the cause.

    The kinds are `unreadable` and `unwritable` for the zones, `changed` for an unexpected version,
    `command` and `file` for other errors, and `lost` if the outcome is unknown. A plan can fail
    with `refused`, if the system does not allow this confinement, or with `start`.
    """


def pack_failure(*parts: str) -> bytes:
    """Encode a `Failure`'s arguments. They may quote a call, so they are cut to fit one frame."""
    return pack([part[:_FAILURE_CHARS] for part in parts])


def header(size: int, kind: int, number: int) -> bytes:
    return (size << 40 | kind << 32 | number).to_bytes(HEADER_SIZE, "big")


def parse_header(head: bytes | bytearray) -> tuple[int, int, int]:
    value = int.from_bytes(head, "big")
    return value >> 40, value >> 32 & 0xFF, value & 0xFFFFFFFF


def pack(value: object) -> bytes:
    """Encode a value as MessagePack, which the standard library lacks."""
    if value is None:
        return b"\xc0"
    if isinstance(value, bool):
        return b"\xc3" if value else b"\xc2"
    if isinstance(value, int):
        return b"\xd3" + value.to_bytes(8, "big", signed=True)
    if isinstance(value, str):
        data = value.encode(errors="backslashreplace")
        return b"\xdb" + len(data).to_bytes(4, "big") + data
    if isinstance(value, bytes):
        return b"\xc6" + len(value).to_bytes(4, "big") + value
    if isinstance(value, dict):
        pairs = (pack(key) + pack(item) for key, item in value.items())
        return b"\xdf" + len(value).to_bytes(4, "big") + b"".join(pairs)
    assert isinstance(value, (list, tuple))
    return b"\xdd" + len(value).to_bytes(4, "big") + b"".join(map(pack, value))
