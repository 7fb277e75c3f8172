"""Finds what a command needed of the host besides files: a variable, socket, device or port.

A command's messages only suggest a name. Each is checked against what the host really has.
"""

import glob
import os
import re
import stat
from collections.abc import Iterator, Mapping

from redea.checkouts import read_text
from redea.sandbox import environment
from redea.sandbox.contract import Command, Grant
from redea.sandbox.hidden import PACKAGE_CONFIGS, without_credentials
from redea.sandbox.hosts import Allowlist
from redea.sandbox.layout import Layout
from redea.sandbox.paths import within_any
from redea.sandbox.settings import ENV, NETWORK_ALLOW, READ
from redea.sandbox.stub import zones
from redea.sandbox.stub.ports import listening_sockets
from redea.settings.declare import Settings

_NAME = r"[A-Za-z_]\w*"
_UNSET = (
    r"(?i)KeyError|not (been )?(set|defined|found|provided)|unset|unbound|undefined|missing"
    r"|required|must be|empty|please (set|export)|set the|failed to replace"
)
_NO_LOGIN = r"(?i)\bE?40[13]\b|ENEEDAUTH|unauthori[sz]ed|authentication"
_PACKAGE_TOOL = r"\b(p?npm|npx|yarn|bun|pip3?|uv)\b"
_NO_DOCKER = r"(?i)connect to the docker (daemon|api)"
_NO_GPU = r"(?i)NVIDIA-SMI has failed|no (CUDA|HIP|ROCm)[ -](capable|GPUs)|no NVIDIA driver|NVML"
_GPU_DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dri")
_UNREACHED = r"(?i)connect|no such file|ENOENT|denied|not permitted|can(no|')t open|could not open"
_LOOPBACK = r"""(?:localhost|127\.0\.0\.1)\W{0,4}(?:port.)?([0-9]{1,5})\b"""
_UNANSWERED = r"(?i)refused|failed to connect|couldn't connect|timed ?out|connect EPERM"
_CONTAINER_SOCKET = r"docker|podman|containerd|lxd|incus|libvirt"
_USUAL_DEVICES = r"/dev/(null|zero|full|u?random|tty|ptmx|pts/.*)"


def needed(
    layout: Layout, settings: Settings, environ: Mapping[str, str], command: Command, output: str
) -> Iterator[Grant]:
    """Yield the grants that a command seems to have needed. `output` has its errors, if any."""
    lines = [line[:2000] for line in output.splitlines()]
    yield from _sockets_and_devices(layout, lines, command.script[:2000])
    yield from _local_services(layout, settings, lines)
    yield from _variables(layout, settings, environ, command, output, lines)


def _variables(
    layout: Layout,
    settings: Settings,
    environ: Mapping[str, str],
    command: Command,
    output: str,
    lines: list[str],
) -> Iterator[Grant]:
    """Yield a grant for each withheld variable that the script reads or its errors mention."""
    set_by_script = re.findall(rf"\b({_NAME})(?:=| in )", command.script)
    withheld = environment.not_passed(settings, environ) - {*command.variables, *set_by_script}
    in_configs = environment.registry_variables(layout, environ)
    names = re.findall(rf"\$\{{?({_NAME})", command.script)
    names += (x for line in lines if re.search(_UNSET, line) for x in re.findall(_NAME, line))
    if re.search(_NO_DOCKER, output):
        names.append("DOCKER_HOST")
    if _registry_refused(command, output):
        names += in_configs
    for name in dict.fromkeys(name for name in names if name in withheld):
        cause = f"The user's variable {name} is not set in the sandbox."
        yield Grant(
            ENV.key,
            (name,),
            cause,
            "Once allowed, every command can read it, and send it to allowed hosts.",
            needs_restart=name in in_configs,
        )


def missing_login(layout: Layout, command: Command, output: str) -> str | None:
    """Explain a registry's refusal, if the login for it is written out in the user's config."""
    if not _registry_refused(command, output):
        return None
    for name in PACKAGE_CONFIGS:
        text = read_text(f"{layout.home}/{name}")
        if without_credentials(text, re.findall(_NAME, text)) != text:
            how = "as `${NPM_TOKEN}` in that file" if name == ".npmrc" else "such as PIP_INDEX_URL"
            return (
                f"~/{name} holds a login, which the sandbox leaves out. The user can give it in a "
                f"variable, {how}, and add that to {ENV.key}. Or run this command with `outside`."
            )
    return None


def _registry_refused(command: Command, output: str) -> bool:
    return bool(re.search(_NO_LOGIN, output) and re.search(_PACKAGE_TOOL, command.script + output))


def _sockets_and_devices(layout: Layout, lines: list[str], script: str) -> Iterator[Grant]:
    if any(re.search(_NO_GPU, line) for line in lines):
        devices = sorted(path for pattern in _GPU_DEVICES for path in glob.glob(pattern))
        if missing := tuple(path for path in devices if path not in layout.zones):
            exposes = (
                "Once allowed, commands can use its driver, which is a large part of the kernel."
            )
            yield Grant(READ.key, missing, "The sandbox has no GPU.", exposes)
    failures = [line for line in lines if re.search(_UNREACHED, line)]
    failures += [script] if failures else []  # the message may not repeat the path
    for named in dict.fromkeys(x for line in failures for x in re.findall(r"/\w[\w./@-]*\w", line)):
        path = os.path.realpath(named)
        mode = os.stat(path).st_mode if os.path.exists(path) else 0
        if within_any(path, [*layout.secrets, *layout.private]):
            continue
        if stat.S_ISCHR(mode) and not (path in layout.zones or re.fullmatch(_USUAL_DEVICES, path)):
            cause = f"The sandbox does not have the device {path}."
            yield Grant(
                READ.key, (named,), cause, "Once allowed, commands can use it as the user can."
            )
        elif stat.S_ISSOCK(mode) and layout.zone(path) not in (zones.READ, zones.WRITE):
            yield _socket_grant(layout, named)


def _socket_grant(layout: Layout, path: str) -> Grant:
    cause = f"The socket {path} is outside the sandbox."
    exposes = "Once allowed, commands can do all that its server lets the user do."
    if re.search(_CONTAINER_SOCKET, path):
        exposes = "That gives away the whole machine, since a container can mount any folder."
    if layout.capabilities.can_mount:
        return Grant(READ.key, (path,), cause, exposes)
    return Grant("", (), cause, exposes)


def _local_services(layout: Layout, settings: Settings, lines: list[str]) -> Iterator[Grant]:
    allowed = Allowlist(settings[NETWORK_ALLOW]).loopback_ports()
    for line in lines:
        if not (found := re.search(_UNANSWERED, line) and re.search(_LOOPBACK, line)):
            continue
        port = int(found[1])
        if layout.capabilities.shares_loopback:
            is_denied = allowed.isdisjoint((None, port))
            cause = f"Port {port} is closed to commands, which share the user's localhost."
            exposes = "Once allowed, commands can use whatever listens there, theirs or the user's."
        else:
            is_denied = port in listening_sockets().values()
            cause = (
                f"Port {port} of the user's machine is outside the sandbox, which has its own "
                "localhost."
            )
            exposes = (
                "Once allowed, commands can do all that this service allows to local programs."
            )
        if is_denied:
            yield Grant(NETWORK_ALLOW.key, (f"127.0.0.1:{port}",), cause, exposes)
