"""Runs the stub unconfined, with all of the user's rights."""

from collections.abc import Sequence

from redea.sandbox import environment
from redea.sandbox.backends.base import Backend, Plan
from redea.sandbox.contract import Capabilities
from redea.sandbox.layout import Layout

# There is no proxy, /tmp or cache of ours, so commands use the user's.
_ALSO_INHERITED = (*environment.PROXIES, "NO_PROXY", "no_proxy", "TMPDIR", "CARGO_HOME", "GOPATH")


class NoneBackend(Backend):
    """Commands still get no credentials in their variables, and keep their limits."""

    name = "none"
    capabilities = Capabilities(confined=False)

    def check_available(self) -> None:
        """This backend works everywhere."""

    def plan(self, layout: Layout, tmp: str | None) -> Plan:
        env = environment.inherited(layout, self.environ)
        env.update({name: self.environ[name] for name in _ALSO_INHERITED if name in self.environ})
        return self.basic_plan(layout, env, proxy_env={})

    def caveat(self, layout: Layout, gaps: Sequence[str]) -> str:
        return (
            "There is no sandbox: commands can read and change whatever you can, and reach any "
            "host. To confine them, start redea with --sandbox native."
        )
