"""Starting a stub's interpreter, here or elsewhere, and the code to send it."""

import contextlib
import functools
import marshal
import os
import signal
import socket
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from typing import Any

from redea.processes import ChildProcess, isolated_python
from redea.sandbox.contract import SandboxError

FOLDER = os.path.join(os.path.dirname(__file__), "stub")
PACKAGES = ("redea", "redea.sandbox", "redea.sandbox.stub")
READY = b"redea: ready\n"
FLAGS = ("-ISB", "-Xutf8", "-c")
LOAD = (
    "import sys,marshal;r=sys.stdin.buffer.read;"
    'b,m=marshal.loads(r(int.from_bytes(r(4),"big")));exec(b);boot(m)'
)
# The command only has to run `sh`, which needs no quoting, whether or not a shell reads it first.
# The shell may read ahead, so nothing more is sent until Python has answered.
REMOTE = (
    f"exec python3 {' '.join(FLAGS)} '"
    'import sys;sys.version_info<(3,9) and sys.exit("python3 is older than 3.9");'
    f'print("{READY.decode().strip()}",flush=True);{LOAD}\'\n'
).encode()


def start(
    command: Sequence[str], environ: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """With no command, this interpreter, but never through a link that the box could replace."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    options: dict[str, Any] = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
    options["death_signal"] = signal.SIGTERM
    try:
        with theirs:
            if command:
                return ChildProcess([*command, "sh"], env=environ, **options), ours
            return isolated_python(LOAD, **options), ours
    except (OSError, ValueError) as error:
        ours.close()
        cause = getattr(error, "strerror", error)
        program = command[0] if command else sys.executable
        raise SandboxError(f"The sandbox cannot start: {program}: {cause}.") from None


def sized(part: bytes) -> bytes:
    """A stub is sent two of these before any frame: its code, and its plan."""
    return len(part).to_bytes(4, "big") + part


def files() -> dict[str, str]:
    names = sorted(name[:-3] for name in os.listdir(FOLDER) if name.endswith(".py"))
    return {f"{PACKAGES[-1]}.{name}": f"{FOLDER}/{name}.py" for name in names if name[0] != "_"}


@functools.cache
def sources() -> bytes:
    modules = {
        name: SourceFileLoader(name, path).get_source(name) for name, path in files().items()
    }
    boot = modules.pop(f"{PACKAGES[-1]}.boot")
    return marshal.dumps((boot, {**modules, **dict.fromkeys(PACKAGES, "")}), 4)


def bytecode(cache: str) -> bytes:
    """Kept in the cache, since an installation may have no bytecode and compiling takes 40 ms."""
    return _memoized(f"{cache}/stub", files().values(), compiled)


@functools.cache
def compiled() -> bytes:
    codes = {name: SourceFileLoader(name, path).get_code(name) for name, path in files().items()}
    boot = codes.pop(f"{PACKAGES[-1]}.boot")
    modules = {name: marshal.dumps(code) for name, code in codes.items()}
    return marshal.dumps((boot, {**modules, **dict.fromkeys(PACKAGES, "")}))


def _memoized(path: str, sources: Iterable[str], make: Callable[[], bytes]) -> bytes:
    """What `make` returns for these files. A copy that is stale, torn or unwritable costs only
    the time to make it again."""
    stamps = [(name, (found := os.stat(name)).st_mtime_ns, found.st_size) for name in sources]
    key = f"{sys.version} {stamps!a}\n".encode()
    with contextlib.suppress(OSError), open(path, "rb") as file:
        kept_key, kept_sum, data = file.read(len(key)), file.read(4), file.read()
        if kept_key == key and kept_sum == _checksum(data):
            return data
    data = make()
    with contextlib.suppress(OSError), open(path, "wb") as file:
        file.write(key + _checksum(data) + data)
    return data


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")
