"""The sandbox on macOS: the stub runs under `sandbox-exec`, with a profile made from the layout.

Apple does not document the profile language. These are the facts that the profile relies on:

- Rules match the kernel's path of a file, with links resolved, so `/tmp` is `/private/tmp`.
- Of the rules for one operation, the last that matches wins. A rule for `file-read-data` beats any
  for `file-read*`, so each right is allowed and denied under the same name.
- A rule does not follow a file that moves, so the folders above a guarded path cannot be renamed.
- There is one loopback, and no rule can tell a command's server from the user's.

None of this has run on a Mac, so each stub tests its confinement first (`stub.seatbelt`).
"""

import contextlib
import functools
import glob
import marshal
import os
import shutil
import socket
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from redea.checkouts import upwards
from redea.processes import isolated_python
from redea.sandbox.backends.base import (
    BOOTSTRAP,
    NativeBackend,
    Plan,
    connect,
    stub_code,
)
from redea.sandbox.connection import StubConnection
from redea.sandbox.contract import Capabilities, SandboxError
from redea.sandbox.layout import Layout
from redea.sandbox.paths import words
from redea.sandbox.settings import NETWORK_ALLOW
from redea.sandbox.stub import zones
from redea.settings.declare import Settings

SANDBOX_EXEC = "/usr/bin/sandbox-exec"  # never one from the path, which a command could have put

# The profile is known only after the launch. So this waits for the command line of `sandbox-exec`,
# and then starts the stub's interpreter under it. It must not read ahead.
_LAUNCHER = """
import marshal, os, sys
read = lambda size: b"".join(os.read(0, 1) for _ in range(size))
argv, env = marshal.loads(read(int.from_bytes(read(4), "big")))
os.execve(argv[0], [*argv, sys.executable, *sys.orig_argv[1:-1], %r], {**os.environ, **env})
"""
# Not all of /System, since the user's files are also below /System/Volumes/Data. Xcode is needed
# because git, python3 and cc in /usr/bin only hand over to it.
_SYSTEM = words("""
    /System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /System/iOSSupport
    /Library/Apple /Library/Developer /Library/Frameworks /Library/Java /Library/Perl
    /Library/Python /Library/Ruby /Library/Preferences/Logging
    /Library/Preferences/com.apple.dt.Xcode.plist /private/var/db/dyld /private/var/db/timezone
    /private/var/select /Applications/Xcode*.app
""")
_SYSCTL_PREFIXES = words("""
    hw. machdep. sysctl. kern.os kern.max kern.proc.pid. kern.proc.pgrp. kern.tcsm_ kern.ipc.
    net.routetable.
""")
_SYSCTLS = words("""
    kern.argmax kern.bootargs kern.boottime kern.hostname kern.ngroups kern.secure_kernel
    kern.usrstack64 kern.version security.mac.lockdown_mode_state vm.loadavg vm.swapusage
""")
# Any other service may act outside for a command: LaunchServices, launchd, Apple events, the
# keychain, the pasteboard, the preferences and the resolver all do.
_SERVICES = words("""
    com.apple.system.opendirectoryd.libinfo com.apple.system.opendirectoryd.membership
    com.apple.system.notification_center com.apple.system.logger com.apple.logd
""")
# pip and Go check certificates through it. It fetches addresses that a certificate names, past the
# proxy, so only a sandbox with allowed hosts gets it.
_TRUST_SERVICE = "com.apple.trustd.agent"
_SHARED_MEMORY = ("/psm_", "/torch_", "/__KMP_REGISTERED_LIB_")  # Python's, PyTorch's and OpenMP's
_DEVICES = words("/dev/null /dev/zero /dev/random /dev/urandom /dev/tty /dev/ptmx")
# `deny default` leaves out links, clones, `fcntl` and facts about processes, such as their
# variables. The two commands of `fcntl` change a file through a descriptor that is read-only.
_BASE = """\
(version 1)
(deny default)
(deny file-link file-clone)
(deny system-fcntl (fcntl-command 80 110))
(deny process-info*)
(allow process-info* (target same-sandbox))
(allow process-info-listpids)
(allow signal (target same-sandbox))
(allow process-fork process-exec file-map-executable file-read-metadata pseudo-tty ipc-posix-sem)
(allow sysctl-write (sysctl-name "kern.grade_cputype") (sysctl-name "kern.tcsm_enable"))
(allow system-socket (socket-domain AF_UNIX))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow file-read* (literal "/") (literal "/dev"))
(allow file-read* file-write* (subpath "/dev/fd"))
(allow file-read* file-write*
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))"""
_WRITABLE = (zones.WRITE, zones.TEMPORARY)


class SeatbeltBackend(NativeBackend):
    """Plans for `stub.seatbelt`, and sets up the files and the listener that it tests itself on."""

    name = "seatbelt"
    capabilities = Capabilities(enforces_zones=True, shares_loopback=True)

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        super().__init__(settings, environ)
        self._resources = contextlib.ExitStack()  # of the current stub

    def check_available(self) -> None:
        if not os.access(SANDBOX_EXEC, os.X_OK):
            raise SandboxError(self.start_error(f"this system has no {SANDBOX_EXEC}"))

    def launch(self, workspace: str) -> StubConnection:
        return connect(sys.executable, functools.partial(isolated_python, _LAUNCHER % BOOTSTRAP))

    def plan(self, layout: Layout, tmp: str | None) -> Plan:
        layout.show(path for pattern in _SYSTEM for path in glob.glob(pattern))
        plan = self.plan_without_mounts(layout, tmp)
        os.mkdir(scratch := plan["scratch"], 0o700)
        self._resources.callback(shutil.rmtree, scratch, ignore_errors=True)
        os.mkdir(plan["private_home"])
        env = plan["env"]
        env.setdefault("xcrun_db", f"{scratch}/xcrun_db")  # its cache, which the user's git trusts
        # No rule matches the IPv6 form of 127.0.0.1, which Java would use.
        env["JAVA_TOOL_OPTIONS"] += " -Djava.net.preferIPv4Stack=true"
        proof = self._prepare_proof(layout, scratch)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        return plan | {
            "confinement": "seatbelt",
            "proof": proof,
            "proxy_port": port,
            "forwarded_ports": [],  # commands reach the listed ones directly
        }

    def _prepare_proof(self, layout: Layout, scratch: str) -> Plan:
        """Make the files and the listener that the stub's self-test must fail to reach."""
        os.mkdir(outside := f"{scratch}-proof", 0o700)
        self._resources.callback(shutil.rmtree, outside, ignore_errors=True)
        if layout.zone(outside) != zones.OUTSIDE:  # the user has granted all of /tmp
            layout.zones[outside] = zones.HIDDEN
        proof: Plan = {"outside": outside}
        os.makedirs(folder := f"{outside}/granted/folder")
        layout.zones[zones.parent(folder)] = zones.TEMPORARY
        for kind in (zones.HIDDEN, zones.PROTECTED):
            Path(path := f"{folder}/{kind}").write_text(kind)
            proof[kind], layout.zones[path] = path, kind
        # Where the user has allowed every TCP port of the loopback, UDP is what must still fail.
        is_open = None in self.allowlist.loopback_ports()
        protocol = socket.SOCK_DGRAM if is_open else socket.SOCK_STREAM
        listener = self._resources.enter_context(socket.socket(type=protocol))
        listener.bind(("127.0.0.1", 0))
        if not is_open:
            listener.listen()
        return proof | {"port": listener.getsockname()[1], "protocol": int(protocol)}

    def confine(self, connection: StubConnection, layout: Layout, plan: Plan) -> None:
        ports = {plan["proxy_port"], *self.allowlist.loopback_ports()}
        text, paths = profile(layout.zones, ports, has_hosts=bool(self.settings[NETWORK_ALLOW]))
        argv = [SANDBOX_EXEC, "-p", text, *(f"-D{name}={paths[name]}" for name in paths), "--"]
        connection.send_startup(marshal.dumps((argv, {"TMPDIR": plan["env"]["TMPDIR"]})))
        connection.send_startup(stub_code(compiled=True))

    def can_adopt(self, settings: Settings) -> bool:
        return bool(settings[NETWORK_ALLOW]) == bool(self.settings[NETWORK_ALLOW])

    def clean_up(self) -> None:
        self._resources.close()

    def caveat(self, layout: Layout, gaps: Sequence[str]) -> str:
        return (
            "The sandbox uses Seatbelt, and has passed its self-test. redea's authors have never "
            "run it on a Mac, and it is weaker than on Linux: commands share your localhost, and "
            f"reach their own servers only on the ports of 127.0.0.1 in {NETWORK_ALLOW.key}; a "
            "daemon can outlive the run; temporary files go to $TMPDIR instead of /tmp. "
            f"{super().caveat(layout, gaps)}"
        ).strip()


def profile(
    zone_map: dict[str, str], ports: Collection[int | None], *, has_hosts: bool
) -> tuple[str, dict[str, str]]:
    """Return a profile and its parameters. `ports` are of the loopback, with None for all.

    Every path is a parameter, so that no name can be read as a rule.
    """
    services = [*_SERVICES, _TRUST_SERVICE] if has_hosts else _SERVICES
    addresses = sorted(f"localhost:{port or '*'}" for port in ports)
    rules = [
        _BASE,
        _allow("sysctl-read", "sysctl-name", _SYSCTLS),
        _allow("sysctl-read", "sysctl-name-prefix", _SYSCTL_PREFIXES),
        _allow("mach-lookup", "global-name", services),
        _allow("ipc-posix-shm*", "ipc-posix-name-prefix", _SHARED_MEMORY),
        _allow("file-read* file-write* file-ioctl", "literal", _DEVICES),
        _allow("network-outbound", "remote tcp", addresses),
    ]
    names: dict[str, str] = {}

    def parameter(path: str) -> str:
        return f'(param "{names.setdefault(path, f"P{len(names)}")}")'

    pinned: set[str] = set()
    for path, kind in sorted(zone_map.items()):  # a folder comes before what is in it
        # /dev has the user's terminals. And `git init` must be able to make its hooks and config,
        # which the host's guard then checks.
        if path == "/dev" or (kind == zones.PROTECTED and not os.path.isdir(zones.parent(path))):
            continue
        below = f"(subpath {parameter(path)})"
        reading = "deny" if kind == zones.HIDDEN else "allow"
        writing = "allow" if kind in _WRITABLE else "deny"
        rules += [
            f"({reading} file-read* file-clone {below})",
            f"({writing} file-write* file-link {below})",
            f"({writing} network-bind network-inbound (local unix-socket {below}))",
            f"({writing} network-outbound (remote unix-socket {below}))",
        ]
        # A writable root is pinned too: a link in its place would redirect the next sandbox.
        pinned.update(upwards(path if kind in _WRITABLE else zones.parent(path)))
    rules += (
        f"(deny file-write-unlink (literal {parameter(path)}))"
        for path in sorted(pinned)
        if zones.zone(zone_map, path) in _WRITABLE
    )
    return "\n".join(rules), {name: path for path, name in names.items()}


def _allow(operations: str, kind: str, values: Sequence[str]) -> str:
    filters = " ".join(f'({kind} "{value}")' for value in values)
    return f"(allow {operations} {filters})"
