"""The weaker sandbox for Linux systems that refuse namespaces: Landlock and seccomp."""

import os
from collections.abc import Mapping, Sequence

from redea.sandbox import environment
from redea.sandbox.backends.base import OTHER_BACKENDS, LinuxBackend, Plan, make_private_folder
from redea.sandbox.contract import Capabilities
from redea.sandbox.layout import Layout
from redea.sandbox.stub import zones
from redea.settings.declare import Settings

MAX_ABI = 9  # the newest version of Landlock's interface that the stub uses
_ALLOW_NAMESPACES = (
    "For the full box, allow user namespaces: on Ubuntu, `sudo sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0` or an AppArmor profile with `userns`; "
    "in Docker, `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined`."
)
_DIFFERENCES = (
    "commands can tell which paths and processes exist",
    "work on many files is slower",
    "temporary files go to $TMPDIR instead of /tmp",
    "UDP does not work",
)
_UNSUPERVISED = (
    "this system does not let redea supervise commands, so they can read other programs' command "
    "lines, change the modes of files outside, and change hidden and protected files"
)
# The weaknesses that depend on the kernel or the layout, by the names that the stub reports.
_GAPS = {
    "unsupervised": f"{_UNSUPERVISED}, and each needs approval",
    "sockets": "Unix sockets do not work",
    "network": "commands have no network, not even a loopback",
    "nested": "a new program beside a hidden file can be run only from the next command on",
}


class LandlockBackend(LinuxBackend):
    """Plans for `stub.landlock`. `refusal` is why this sandbox did not get namespaces."""

    name = "landlock"
    capabilities = Capabilities(enforces_zones=True)

    def __init__(self, settings: Settings, environ: Mapping[str, str], refusal: str) -> None:
        super().__init__(settings, environ)
        self._refusal = refusal

    def plan(self, layout: Layout, tmp: str | None) -> Plan:
        # Landlock cannot mount a private /tmp or home, so both go in a folder in the real /tmp.
        scratch = f"{os.path.realpath('/tmp')}/redea-{os.urandom(6).hex()}"
        home, tmp = f"{scratch}/home", make_private_folder(tmp) or scratch
        files = environment.personal_files(layout, self.environ, home, self.variables)
        with_credentials = environment.substitutes(layout, self.variables)
        layout.zones.update(dict.fromkeys((scratch, tmp), zones.TEMPORARY))
        layout.zones.update(dict.fromkeys(with_credentials, zones.HIDDEN))
        java = f"-Djava.io.tmpdir={scratch} -Duser.home={home}"
        return self.linux_plan(layout, {"HOME": home, "TMPDIR": tmp, "JAVA_TOOL_OPTIONS": java}) | {
            "confinement": "landlock",
            "private_home": home,
            "files": files,
            "max_abi": MAX_ABI,
            "scratch": scratch,
            "cache": layout.cache,
            "real_home": layout.home,
            "nested_hidden": layout.nested_hidden,
        }

    def caveat(self, layout: Layout, gaps: Sequence[str]) -> str:
        weaker = "; ".join([*_DIFFERENCES, *(_GAPS[gap] for gap in gaps if gap in _GAPS)])
        return (
            f"Namespaces are refused here ({self._refusal}), so the sandbox uses Landlock, which "
            f"is weaker: {weaker}. {_ALLOW_NAMESPACES} {super().caveat(layout, gaps)}"
        ).strip()

    def ask_first(self, gaps: Sequence[str]) -> str:
        remedy = "To accept that, add `tool(bash)` to policy.allow."
        return f"Namespaces are refused, and {_UNSUPERVISED}. {remedy}" * ("unsupervised" in gaps)

    def start_error(self, cause: str) -> str:
        return (
            f"The sandbox cannot start: namespaces are refused ({self._refusal}), and so is "
            f"Landlock ({cause}). {_ALLOW_NAMESPACES} {OTHER_BACKENDS}"
        )
