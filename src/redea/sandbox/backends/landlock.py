"""The weaker sandbox for Linux systems that refuse namespaces: Landlock and seccomp."""

from collections.abc import Mapping, Sequence

from redea.sandbox.backends.base import OTHER_BACKENDS, NativeBackend, Plan
from redea.sandbox.contract import Capabilities
from redea.sandbox.layout import Layout
from redea.settings.declare import Settings

MAX_ABI = 9  # the newest version of Landlock's interface that the stub uses
_ALLOW_NAMESPACES = (
    "For the full sandbox, allow user namespaces: on Ubuntu, `sudo sysctl "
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


class LandlockBackend(NativeBackend):
    """Plans for `stub.landlock`. `refusal` is why this sandbox did not get namespaces."""

    name = "landlock"
    capabilities = Capabilities(enforces_zones=True)

    def __init__(self, settings: Settings, environ: Mapping[str, str], refusal: str) -> None:
        super().__init__(settings, environ)
        self._refusal = refusal

    def plan(self, layout: Layout, tmp: str | None) -> Plan:
        return self.plan_without_mounts(layout, tmp) | {
            "confinement": "landlock",
            "max_abi": MAX_ABI,
            "cache": layout.cache,
            "nested_hidden": layout.nested_hidden,
        }

    def caveat(self, layout: Layout, gaps: Sequence[str]) -> str:
        weaker = "; ".join([*_DIFFERENCES, *(_GAPS[gap] for gap in gaps if gap in _GAPS)])
        return (
            f"Namespaces are refused here ({self._refusal}), so the sandbox uses Landlock, which "
            f"is weaker: {weaker}. {_ALLOW_NAMESPACES} {super().caveat(layout, gaps)}"
        ).strip()

    def ask_first(self, gaps: Sequence[str]) -> str:
        if "unsupervised" not in gaps:
            return ""
        remedy = "To accept that, add `tool(bash)` to policy.allow."
        return f"Namespaces are refused, and {_UNSUPERVISED}. {remedy}"

    def start_error(self, cause: str) -> str:
        return (
            f"The sandbox cannot start: namespaces are refused ({self._refusal}), and so is "
            f"Landlock ({cause}). {_ALLOW_NAMESPACES} {OTHER_BACKENDS}"
        )
