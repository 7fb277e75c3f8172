"""The full sandbox on Linux: the stub builds a root of its own in new namespaces."""

import os

from redea.sandbox import environment
from redea.sandbox.backends.base import (
    NAME_OPTIONS,
    Backend,
    NativeBackend,
    Plan,
    make_private_folder,
)
from redea.sandbox.backends.landlock import LandlockBackend
from redea.sandbox.contract import Capabilities
from redea.sandbox.layout import Layout
from redea.sandbox.stub import zones


class NamespacesBackend(NativeBackend):
    """Plans for `stub.namespaces`. Where the system refuses namespaces, Landlock takes over."""

    name = "namespaces"
    capabilities = Capabilities(enforces_zones=True, can_mount=True, kills_orphans=True)

    def plan(self, layout: Layout, tmp: str | None) -> Plan:
        tmp = make_private_folder(tmp)
        files = environment.personal_files(layout, self.environ, layout.home, self.variables)
        substitutes = environment.substitutes(layout, self.variables)
        # Go's own resolver does not read RES_OPTIONS.
        substitutes[os.path.realpath("/etc/resolv.conf")] = f"options {NAME_OPTIONS}\n".encode()
        has_private_home = layout.zone(layout.home) == zones.HOME
        if not has_private_home:  # the real one is visible, with the user's own files
            files = {path: text for path, text in files.items() if zones.within(path, layout.cache)}
        return self.native_plan(layout, {"TMPDIR": "/tmp"}) | {
            "confinement": "namespaces",
            "private_home": layout.home if has_private_home else None,
            "files": files,
            "substitutes": substitutes,
            "tmp": tmp,
            "links": layout.links,
            "protected": [path for path in layout.protected if not os.path.islink(path)],
            "pinned": layout.pinned,
            "secrets": layout.secrets,
            "renewed": sorted({*layout.secrets, *layout.nested_hidden}),
            "tracked": layout.tracked,
            # Programs keep their state in the home's dot folders, so those stay writable.
            "read_only_parents": [
                path for path in layout.temporary_parents if not path.startswith(f"{layout.home}/.")
            ],
        }

    def fallback(self, refusal: str) -> Backend:
        return LandlockBackend(self.settings, self.environ, refusal or "for no given reason")
