"""The interface of a backend, and the code that all backends share."""

import functools
import marshal
import os
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from typing import Any, ClassVar

from redea import checkouts, globs
from redea.processes import ChildProcess, isolated_python
from redea.sandbox import environment, stub
from redea.sandbox.connection import StubConnection
from redea.sandbox.contract import Capabilities, SandboxError
from redea.sandbox.guard.claims import watch_plan
from redea.sandbox.hosts import Allowlist
from redea.sandbox.layout import Layout
from redea.sandbox.paths import words
from redea.sandbox.settings import MEMORY, NETWORK_ALLOW, PROCESSES, size
from redea.sandbox.stub import zones
from redea.settings.declare import Settings

Plan = dict[str, Any]
"""The message that tells a stub how to set itself up. It holds only types that `marshal` takes."""

# What the stub's interpreter is started with. It reads `stub_code` and runs `stub/boot.py`.
BOOTSTRAP = (
    "import sys,marshal;r=sys.stdin.buffer.read;"
    'b,m=marshal.loads(r(int.from_bytes(r(4),"big")));exec(b);boot(m)'
)
OTHER_BACKENDS = (
    "Use a container or another machine with --sandbox command, or run unconfined with "
    "--sandbox none."
)
# For the resolver: ask over TCP, which the stub can answer, and for the name as it is written.
NAME_OPTIONS = "use-vc ndots:0"
# The model is told which of these the sandbox has.
_PROGRAMS = words("""
    git rg curl jq make cmake gcc clang python3 uv pip node npm pnpm yarn bun cargo go java mvn
    gradle ruby php dotnet sqlite3
""")


class Backend(ABC):
    """One way to run and confine the stub, for one sandbox."""

    name: ClassVar[str]  # shown to people
    capabilities: ClassVar[Capabilities]

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self.settings, self.environ = settings, environ
        self.allowlist = Allowlist(settings[NETWORK_ALLOW])
        self.variables = environment.common_variables(settings, environ)

    @abstractmethod
    def check_available(self) -> None:
        """Raise SandboxError, with a remedy, if it is plain that this backend cannot work here."""

    def launch(self, workspace: str) -> StubConnection:
        """Start the stub's interpreter and send it its code, without waiting for either."""
        connection = connect(sys.executable, functools.partial(isolated_python, BOOTSTRAP))
        connection.send_startup(stub_code(compiled=True))
        return connection

    @abstractmethod
    def plan(self, layout: Layout, tmp: str | None) -> Plan:
        """Return the stub's plan. `tmp` is a folder to keep temporary files in between stubs."""

    def confine(self, connection: StubConnection, layout: Layout, plan: Plan) -> None:  # noqa: B027
        """Confine the launched process from outside, now that the layout is final."""

    def clean_up(self) -> None:  # noqa: B027
        """Release what `plan` set up on the host, once its stub has ended."""

    def can_adopt(self, settings: Settings) -> bool:
        """Return whether a stub that is already confined could serve these settings."""
        return True

    def caveat(self, layout: Layout, gaps: Sequence[str]) -> str:
        """Say what the user should know is weaker here. `gaps` are what the stub reported."""
        return ""

    def ask_first(self, gaps: Sequence[str]) -> str:
        """Say why commands need approval here, if the stub's `gaps` are too wide."""
        return ""

    def start_error(self, cause: str) -> str:
        """Return the message for a stub that could not set itself up."""
        return f"The sandbox cannot start: {cause}."

    def fallback(self, refusal: str) -> "Backend | None":
        """Return the backend to try when the system refuses this one, if there is any."""
        return None

    def basic_plan(self, layout: Layout, env: dict[str, str], proxy_env: dict[str, str]) -> Plan:
        """Return the plan of a stub that does not confine itself, for backends to add to."""
        return {
            "confinement": None,
            "workspace": layout.workspace,
            "zones": layout.zones,
            "watch": watch_plan(layout),
            "namespace": layout.namespace,  # a process whose mounts to start from
            "private_home": None,  # the folder that stands in for the user's home
            "env": {**env, **self.variables},
            "inherit_env_except": None,  # if given, commands also get the stub's own variables
            "proxy_env": proxy_env,  # if empty, there is no proxy
            "proxy_port": 0,  # any that is free
            "forwarded_ports": [port for port in self.allowlist.loopback_ports() if port],
            "memory": size(self.settings[MEMORY]),
            "processes": self.settings[PROCESSES],
            "programs": _PROGRAMS,
        }


class NativeBackend(Backend):
    """What the backends share in which the kernel enforces the layout."""

    def check_available(self) -> None:
        if sys.platform != "linux":
            raise SandboxError(
                f"The native sandbox needs Linux or macOS, not {sys.platform}. {OTHER_BACKENDS}"
            )

    def caveat(self, layout: Layout, gaps: Sequence[str]) -> str:
        # In the sandbox root has no capabilities, and so is an ordinary user.
        try:
            info = os.stat(layout.workspace)
        except OSError:
            return ""
        if os.geteuid() != 0 or info.st_uid == 0 or info.st_mode & 0o002:
            return ""
        return (
            f"The workspace belongs to user {info.st_uid}, and in the sandbox root cannot change "
            "another user's files. Run redea as that user."
        )

    def start_error(self, cause: str) -> str:
        return f"{super().start_error(cause)} {OTHER_BACKENDS}"

    def native_plan(self, layout: Layout, env: dict[str, str]) -> Plan:
        """Return the basic plan, with the variables that point build tools at their caches."""
        inherited, tmp = environment.inherited(layout, self.environ), env["TMPDIR"]
        env = environment.with_caches(layout, inherited, tmp) | env
        env["RES_OPTIONS"] = NAME_OPTIONS
        proxy_env = environment.proxy_variables(self.allowlist)
        return self.basic_plan(layout, env, proxy_env | environment.java_variables(layout, tmp))

    def plan_without_mounts(self, layout: Layout, tmp: str | None) -> Plan:
        """Return the native plan, with a private home and temporary folder in the real /tmp."""
        scratch = f"{os.path.realpath('/tmp')}/redea-{os.urandom(6).hex()}"
        home, tmp = f"{scratch}/home", make_private_folder(tmp) or scratch
        files = environment.personal_files(layout, self.environ, home, self.variables)
        with_credentials = environment.substitutes(layout, self.variables)
        layout.zones.update(dict.fromkeys((scratch, tmp), zones.TEMPORARY))
        layout.zones.update(dict.fromkeys(with_credentials, zones.HIDDEN))
        java = f"-Djava.io.tmpdir={scratch} -Duser.home={home}"
        env = {"HOME": home, "TMPDIR": tmp, "JAVA_TOOL_OPTIONS": java}
        return self.native_plan(layout, env) | {
            "private_home": home,
            "files": files,
            "scratch": scratch,
            "real_home": layout.home,
        }


def connect(program: str, start: Callable[..., ChildProcess]) -> StubConnection:
    """Call `start` with the options that join a stub's process to a new connection."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    try:
        with theirs:
            # SIGTERM lets the stub end the commands, which are in other process groups.
            process = start(
                stdin=theirs, stdout=theirs, stderr=subprocess.PIPE, death_signal=signal.SIGTERM
            )
    except (OSError, ValueError) as error:
        ours.close()
        cause = getattr(error, "strerror", error)
        raise SandboxError(f"The sandbox cannot start: {program}: {cause}.") from None
    return StubConnection(process, ours)


@functools.cache
def stub_code(*, compiled: bool) -> bytes:
    """Return the stub's modules for BOOTSTRAP: as bytecode, or as source for another Python."""
    folder = os.path.dirname(stub.__file__)
    names = [name[:-3] for name in os.listdir(folder) if name.endswith(".py") and name[0] != "_"]
    paths = {f"{stub.__name__}.{name}": f"{folder}/{name}.py" for name in names}
    paths |= {module.__name__: str(module.__file__) for module in (checkouts, globs)}
    modules: dict[str, Any] = dict.fromkeys(("redea", "redea.sandbox", stub.__name__), "")
    for name, path in paths.items():
        loader = SourceFileLoader(name, path)
        modules[name] = (
            marshal.dumps(loader.get_code(name)) if compiled else loader.get_source(name)
        )
    boot = modules.pop(f"{stub.__name__}.boot")
    return marshal.dumps((marshal.loads(boot) if compiled else boot, modules), 4)


def make_private_folder(folder: str | None) -> str | None:
    """Create a folder for this user alone, and return its real path.

    Returns None on a full or read-only disk, and the sandbox's /tmp then ends with its stub.
    """
    if not folder:
        return None
    try:
        os.makedirs(os.path.dirname(folder), mode=0o700, exist_ok=True)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        os.chmod(folder, 0o700)
    except OSError:
        return None
    return os.path.realpath(folder)
