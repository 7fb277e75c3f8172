"""Starts the stub with the chosen backend, and starts it again after it has been lost."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from redea.sandbox.backends.base import Backend
from redea.sandbox.backends.command import CommandBackend
from redea.sandbox.backends.namespaces import NamespacesBackend
from redea.sandbox.backends.none import NoneBackend
from redea.sandbox.backends.seatbelt import SeatbeltBackend
from redea.sandbox.connection import PendingCall, StubConnection
from redea.sandbox.contract import (
    SandboxError,
    SandboxOptions,
)
from redea.sandbox.guard.claims import Guard
from redea.sandbox.guard.held_versions import HeldVersions
from redea.sandbox.layout import Layout
from redea.sandbox.network.manager import SandboxNetwork
from redea.sandbox.settings import BACKEND
from redea.sandbox.stub import tree, wire
from redea.settings.declare import Settings

# The backend to try first, for each value of `sandbox.backend`.
BACKENDS: dict[str, Callable[[Settings, Mapping[str, str]], Backend]] = {
    "native": SeatbeltBackend if sys.platform == "darwin" else NamespacesBackend,
    "command": CommandBackend,
    "none": NoneBackend,
}
_EXIT_SECONDS = 1.0  # for a stub to end its processes and itself


class Hello(Struct):
    """A stub's reply to its plan."""

    system: str
    shell: str
    programs: tuple[str, ...]
    gaps: tuple[str, ...]  # what this kernel cannot enforce, by names that the backend knows
    outputs: str = ""
    supervised: bool = False  # it reports the watched paths that commands touch


class RunningStub(Struct):
    """One start of the stub, and what belongs to it."""

    backend: Backend
    layout: Layout
    connection: StubConnection
    guard: Guard
    hello: PendingCall


class StubProcess:
    """Keeps one stub running, and starts another on the next call after it has been lost.

    If the system refuses the backend at the first start, the backend's fallback takes over, for
    this sandbox only. Once a stub has started, a restart never weakens what `probe` reported.
    """

    def __init__(
        self, options: SandboxOptions, network: SandboxNetwork, note: Callable[..., None]
    ) -> None:
        self._options, self._network, self._note = options, network, note
        self._backend = BACKENDS[options.settings[BACKEND]](options.settings, options.environ)
        # A random 30-bit number, never zero, that marks the sandbox's processes.
        self._id = int.from_bytes(os.urandom(4)) >> 2 | 1
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_started = self._closed = False
        self.held = HeldVersions(f"{options.cache}/held")
        self.stub: RunningStub | None = None
        with contextlib.suppress(SandboxError):  # the first call tries again, and raises
            self._launch()

    async def ready(self) -> RunningStub:
        """Return a stub that has set itself up, starting one if need be."""
        if self.stub and self.stub.connection.error and self._tasks:
            await asyncio.wait(
                self._tasks
            )  # the lost stub's commands must end before new ones start
        if self._closed:
            raise SandboxError("The sandbox was closed.")
        stub = self.stub if self.stub and not self.stub.connection.error else self._launch()
        try:
            await stub.hello.result()
        except wire.Failure as failure:
            if self._fall_back(stub):
                return await self.ready()
            raise SandboxError(stub.backend.start_error(failure.args[2])) from None
        if not self._has_started:
            self._has_started = True
            await self._network.open_ports()
        return stub

    async def close(self) -> None:
        self._closed = True
        if self.stub:
            self.stub.connection.abort("was closed")
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _launch(self) -> RunningStub:
        backend, options = self._backend, self._options
        backend.check_available()
        # The interpreter starts first, so that it boots while its paths and limits are worked out.
        connection = backend.launch(options.workspace)
        try:
            os.makedirs(options.package_cache, mode=0o700, exist_ok=True)
            layout = Layout(options, backend.capabilities)
            plan = backend.plan(layout, options.tmp)
        except (OSError, SandboxError) as error:
            connection.abort("was not needed")
            connection.process.kill()
            connection.process.wait()
            backend.clean_up()
            cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else error
            raise SandboxError(f"The sandbox cannot start: {cause}") from None
        plan.update(sandbox_id=self._id, restarted=self._has_started)
        self._network.attach(connection, backend, layout, plan)
        backend.confine(connection, layout, plan)
        hello = connection.send_plan(plan, Hello)
        guard = Guard(layout, f"{options.cache}/kept", self.held, options.changes)
        stub = self.stub = RunningStub(backend, layout, connection, guard, hello)
        connection.on_touch = partial(self._on_touch, stub)
        connection.on_heartbeat = lambda: self._note(*guard.check())
        connection.on_end = partial(self._on_exit, stub)
        hello.outcome.add_done_callback(lambda _: self._fall_back(stub))
        return stub

    def _fall_back(self, stub: RunningStub) -> bool:
        """Abandon a stub that failed to start. Returns whether another backend takes over.

        This runs as soon as the stub answers, and again for each caller that was waiting.
        """
        failure = stub.hello.outcome.result()
        if not isinstance(failure, wire.Failure):
            return False
        stub.connection.abort("failed")
        kind, _, cause = failure.args
        if kind != "refused" or self._has_started or not (fallback := stub.backend.fallback(cause)):
            return False
        if stub is self.stub and not self._closed:
            self._backend = fallback
            with contextlib.suppress(SandboxError):
                self._launch()
        return True

    def _on_touch(self, stub: RunningStub, question: int, command: int, paths: list[str]) -> None:
        """Answer the stub's report that a command is about to change these paths."""
        code, preserve = stub.guard.on_touch(command, paths), self._options.preserve

        async def answer() -> None:
            try:
                if preserve and not code:
                    await preserve(paths)
            finally:
                stub.connection.answer_touch(question, code)

        start_task(self._tasks, answer())

    def _on_exit(self, stub: RunningStub) -> None:
        start_task(self._tasks, self._reap(stub))

    async def _reap(self, stub: RunningStub) -> None:
        """Wait for a disconnected stub to exit, or kill it and what it left running."""
        process, loop = stub.connection.process, asyncio.get_running_loop()
        deadline = loop.time() + (0 if stub.connection.hung else _EXIT_SECONDS)
        try:
            while process.poll() is None and loop.time() < deadline:
                await asyncio.sleep(0.001)
        finally:
            process.kill()
            crashed = process.wait() != 0 and stub.connection.started
            if crashed and not stub.backend.capabilities.kills_orphans:
                tree.kill_marked(self._id)
            stub.backend.clean_up()
            self._note(*stub.guard.all_commands_ended())


def start_task(owned: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
    """Start a task, which stays in `owned` until it has ended."""
    owned.add(task := asyncio.create_task(work))
    task.add_done_callback(owned.discard)
