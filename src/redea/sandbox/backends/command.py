"""Runs the stub in a container or on another machine, through the user's `sandbox.command`."""

from functools import partial

from redea.processes import ChildProcess
from redea.sandbox import environment
from redea.sandbox.backends.base import BOOTSTRAP, Backend, Plan, connect, stub_code
from redea.sandbox.connection import StubConnection
from redea.sandbox.contract import Capabilities, SandboxError
from redea.sandbox.layout import Layout
from redea.sandbox.settings import COMMAND

_READY = "redea: ready"
# The command only has to run `sh`, which needs no quoting, whether or not a shell reads it first.
# This line is then the input of that `sh`.
_START_PYTHON = (
    "exec python3 -ISB -Xutf8 -c '"
    'import sys;sys.version_info<(3,9) and sys.exit("python3 is older than 3.9");'
    f'print("{_READY}",flush=True);{BOOTSTRAP}\'\n'
)


class CommandBackend(Backend):
    """The container or machine is the boundary, so the stub does not confine itself."""

    name = "command"
    capabilities = Capabilities(remote=True)

    def check_available(self) -> None:
        if not self.settings[COMMAND]:
            raise SandboxError(
                "The sandbox cannot start: --sandbox command needs a command, such as "
                """--set 'sandbox.command=["ssh", "builder"]'."""
            )

    def launch(self, workspace: str) -> StubConnection:
        command = [word.replace("{workspace}", workspace) for word in self.settings[COMMAND]]
        connection = connect(command[0], partial(ChildProcess, [*command, "sh"], env=self.environ))
        connection.start_through_shell(_START_PYTHON.encode(), f"{_READY}\n".encode())
        connection.send_startup(stub_code(compiled=False))
        return connection

    def plan(self, layout: Layout, tmp: str | None) -> Plan:
        plan = self.basic_plan(layout, {}, environment.proxy_variables(self.allowlist))
        return plan | {"inherit_env_except": environment.unset_remotely(self.environ)}
