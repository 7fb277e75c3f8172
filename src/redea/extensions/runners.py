"""The two ways to run a user's function: in a thread of this process, or in a worker process.

A function that is passed to the library gets a thread, since it belongs to the caller's program. It
can only be asked to stop. Extension files get workers, which can be killed.
"""

import asyncio
import collections
import contextlib
import contextvars
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Coroutine, Mapping
from typing import Any

import msgspec

from redea.errors import RedeaError, UsageError
from redea.extensions import messages as m
from redea.extensions.calling import Channel, perform
from redea.extensions.declare import UserFunction
from redea.extensions.remote import calls_sync_remote
from redea.processes import ChildProcess

_CANCEL_GRACE = 0.25  # seconds that a cancelled function has to notice and clean up
_EXIT_GRACE = 1.0  # seconds that an idle worker has to exit by itself
_LOAD_TIMEOUT = 60.0
_WAIT_FOR_IDLE_WORKER = 0.1  # seconds, which is about what it costs to start another
_MAX_WORKERS = 4  # not counting those that run jobs
_MAX_QUEUED_PROGRESS = 1000
_MAX_OUTPUT_BYTES = 2000  # of what a worker prints, in one progress line or crash report

_IMPORT_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# Without -P the workspace would come first on the path, and the model could plant a module there.
_WORKER_ARGUMENTS = (
    *("-P", "-u", "-Xfaulthandler", "-c"),
    f"import sys; sys.path.append({_IMPORT_ROOT!r}); "
    "from redea.extensions.worker import main; main()",
)

# The keys of the calls whose threads still run. It is global, since a thread can outlive a session.
_running_keys: list[str] = []


class WorkerCrashed(RedeaError):
    """A worker ended during a request, or could not start."""


class Listener:
    """Handles what a user's code sends or prints during one request. This base ignores it all."""

    is_job = False  # the request has become a background job

    async def handle(self, message: m.Interim) -> m.Answer | None:
        return None

    def printed(self, text: str) -> None:
        pass


class ThreadRunner:
    """Runs each call of one function in a new thread."""

    can_kill = False

    def __init__(self, function: UserFunction) -> None:
        self._function = function

    async def invoke(self, invoke: m.Invoke, listener: Listener) -> m.Finished:
        """Run a call. If this is cancelled, it tells the function and waits a moment for it."""
        if invoke.stage == "reconcile" and invoke.key in _running_keys:
            raise RedeaError(f"`{invoke.name}` is still running, so it may yet take effect.")
        thread = _CallThread(self._function, invoke, listener)
        try:
            return await thread.relay()
        except asyncio.CancelledError:
            thread.cancel()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(thread.relay(), _CANCEL_GRACE)
            raise


class _CallThread(Channel):
    """The thread of one call. For an async function it only waits, while the session's loop works.

    The thread leaves its messages and its result in attributes, and wakes `relay` to deliver them.
    """

    def __init__(self, function: UserFunction, invoke: m.Invoke, listener: Listener) -> None:
        super().__init__()
        self._function, self._invoke, self._listener = function, invoke, listener
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._progress = collections.deque[m.Interim](maxlen=_MAX_QUEUED_PROGRESS)
        self._become_job: m.BecomeJob | None = None  # kept apart, since the queue drops old entries
        self._result: m.Finished | BaseException | None = None
        self._wakeup, self._wakeup_sent = asyncio.Event(), False
        if invoke.stage == "run":
            _running_keys.append(invoke.key)
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._work], name=invoke.name, daemon=True).start()

    def _work(self) -> None:
        result: m.Finished | BaseException
        try:
            result = perform(self._function, self._invoke, self)
        except BaseException as error:
            result = error
        if self._invoke.stage == "run":
            _running_keys.remove(self._invoke.key)
        self._result = result
        self._wake_relay()

    def _wake_relay(self) -> None:
        if not self._wakeup_sent:  # or a flood of progress would fill the loop's own queue
            self._wakeup_sent = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wakeup.set)

    async def relay(self) -> m.Finished:
        """Pass the thread's messages to the listener until it ends, and return its result."""
        while True:
            self._wakeup.clear()
            self._wakeup_sent, result = False, self._result
            if self._become_job and not self._listener.is_job:
                await self._listener.handle(self._become_job)
            for _ in range(len(self._progress)):
                await self._listener.handle(self._progress.popleft())
            if isinstance(result, BaseException):
                raise result
            if result is not None:
                return result
            await self._wakeup.wait()

    def send(self, message: m.Interim) -> None:
        if isinstance(message, m.BecomeJob):
            self._become_job = message
        else:
            self._progress.append(message)
        self._wake_relay()

    def ask(self, question: m.Interim) -> m.Answer:
        if threading.get_ident() == self._loop_thread:
            raise UsageError(
                "This call of a @redea.remote function would block the event loop that has to "
                "serve it. Make the function `async def`, or call it with asyncio.to_thread."
            )
        answer: m.Answer = self._wait_on(self._run_on_session_loop, self._listener.handle(question))
        return answer

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        function = self._function
        callees = filter(None, (function.callee, function.reconcile, function.key))
        # A sync remote call blocks its loop, so that must not be the session's, which serves it.
        blocks = any(calls_sync_remote(callee.function) for callee in callees)
        return self._wait_on(asyncio.run if blocks else self._run_on_session_loop, awaitable)

    def _run_on_session_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


class WorkerPool:
    """A session's workers: usually one, and more while jobs or slow parallel calls occupy it."""

    can_kill = True

    def __init__(self, load: m.Load, workspace: str, environ: Mapping[str, str]) -> None:
        self._load, self._workspace, self._environ = load, workspace, dict(environ)
        self._idle: list[_WorkerProcess] = []
        self._busy: dict[_WorkerProcess, Listener] = {}
        self._freed = asyncio.Event()

    async def start(self) -> m.Catalog:
        """Start the first worker, and return what the files declare."""
        self._idle.append(worker := _WorkerProcess(self._workspace, self._environ))
        catalog = await self._load_files(worker)
        self._load.siblings = catalog.siblings
        return catalog

    async def invoke(self, invoke: m.Invoke, listener: Listener) -> m.Finished:
        """Run a call. If this is cancelled, it kills the worker."""
        reply = await self.request(invoke, listener)
        assert isinstance(reply, m.Finished)
        return reply

    async def request(self, request: m.Request, listener: Listener) -> m.Reply:
        await self._wait_for_room()
        is_new = not self._idle
        worker = _WorkerProcess(self._workspace, self._environ) if is_new else self._idle.pop()
        self._busy[worker] = listener
        try:
            if is_new:
                await self._load_files(worker)
            return await worker.request(request, listener)
        finally:
            del self._busy[worker]
            if worker.alive:
                self._idle.append(worker)
            self._freed.set()

    async def _wait_for_room(self) -> None:
        """Return once a live worker is idle, or another one should be started.

        A short call frees its worker sooner than a new one could start, so this waits a moment.
        """
        waited = False
        while True:
            if self._idle and not self._idle[-1].alive:
                await self._idle.pop().kill()
                continue
            calls = sum(not listener.is_job for listener in self._busy.values())
            if self._idle or not calls or (waited and calls < _MAX_WORKERS):
                return
            self._freed.clear()
            waited = True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_IDLE_WORKER):
                    await self._freed.wait()
                waited = False

    async def _load_files(self, worker: "_WorkerProcess") -> m.Catalog:
        loading = f"Loading {', '.join(file.path for file in self._load.files)}"
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT):
                reply = await worker.request(self._load, Listener())
        except TimeoutError:
            raise UsageError(f"{loading} took over {_LOAD_TIMEOUT:g} s, and was ended.") from None
        except WorkerCrashed as crash:
            raise UsageError(f"{loading} failed. {crash}") from None
        if isinstance(reply, m.Finished):
            await worker.kill()
            raise UsageError(reply.text)
        assert isinstance(reply, m.Catalog)
        return reply

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(w.close() for w in idle), *(w.kill() for w in self._busy))


Runner = ThreadRunner | WorkerPool


class _WorkerProcess:
    """The session's end of one worker. Messages use a socket, so printing cannot disturb them."""

    def __init__(self, workspace: str, environ: Mapping[str, str]) -> None:
        self._socket, their_socket = socket.socketpair()
        self._output, their_output = os.pipe()
        try:
            self._process = ChildProcess(
                [sys.executable, *_WORKER_ARGUMENTS, str(their_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=(their_socket.fileno(),),
                cwd=workspace,
                env=environ,
            )
        except OSError as error:
            os.close(self._output)
            self._socket.close()
            raise WorkerCrashed(f"The extensions' process cannot start: {error}.") from None
        finally:
            their_socket.close()
            os.close(their_output)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._listener = Listener()
        self._recent_output, self._partial_line, self._killed = b"", b"", False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._output, False)
        self._loop.add_reader(self._output, self._read_output)

    @property
    def alive(self) -> bool:
        return not self._killed and not (self._streams and self._streams[0].at_eof())

    async def request(self, request: m.Request, listener: Listener) -> m.Reply:
        """Send a request and return its reply. If this raises anything, the process has ended."""
        self._listener, self._recent_output = listener, b""
        try:
            await self._send(request)
            while not isinstance(message := await self._receive(), m.Reply):
                if answer := await listener.handle(message):
                    await self._send(answer)
            self._read_output()
            return message
        except asyncio.CancelledError:
            await self._cancel_and_kill()
            raise
        except BaseException:
            await self.kill()
            raise
        finally:
            self._listener = Listener()

    async def _send(self, message: m.Message) -> None:
        self._streams = self._streams or await asyncio.open_unix_connection(
            sock=self._socket, limit=m.MAX_MESSAGE_BYTES
        )
        with contextlib.suppress(ConnectionError):  # `_receive` will report how it ended
            self._streams[1].write(msgspec.json.encode(message) + b"\n")
            await self._streams[1].drain()

    async def _receive(self) -> m.Reply | m.Interim:
        assert self._streams
        try:
            line = await self._streams[0].readline()
            message: m.Reply | m.Interim = msgspec.json.decode(line, type=m.Reply | m.Interim)
            return message
        except (ConnectionError, ValueError, msgspec.DecodeError):
            await self.kill()
        status = self._process.returncode
        how = (
            f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        )
        last = _last_lines(self._recent_output).strip()
        last = f" Its last output:\n{last}" if last else ""
        raise WorkerCrashed(f"The extensions' process ended with {how}.{last}")

    def _read_output(self) -> None:
        """Pass whole printed lines to the listener, and keep the latest for a crash report."""
        try:
            data = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._output)
        self._recent_output = (self._recent_output + data)[-2 * _MAX_OUTPUT_BYTES :]
        lines, _, rest = (self._partial_line + data).rpartition(b"\n")
        self._partial_line = rest[-_MAX_OUTPUT_BYTES:]
        if lines:
            self._listener.printed(_last_lines(lines))

    async def _cancel_and_kill(self) -> None:
        try:
            if self._streams and not self._killed:
                os.kill(self._process.pid, signal.SIGTERM)  # which sets `ctx.cancelled`
                with contextlib.suppress(TimeoutError, WorkerCrashed):
                    async with asyncio.timeout(_CANCEL_GRACE):
                        while isinstance(await self._receive(), m.ShowProgress):
                            pass
        finally:
            await self.kill()

    async def close(self) -> None:
        """Let an idle worker exit by itself, so that its files are flushed and `atexit` runs."""
        try:
            if self._streams and self.alive:
                with contextlib.suppress(OSError):  # TimeoutError is one
                    self._streams[1].write_eof()
                    await asyncio.wait_for(self._streams[0].read(), _EXIT_GRACE)
        finally:
            await self.kill()

    async def kill(self) -> None:
        """Kill the worker's process group, and wait until the worker has ended."""
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # not yet reaped, so the id is its own
            self._read_output()
            self._loop.remove_reader(self._output)
            os.close(self._output)
            if self._streams:
                self._streams[1].transport.abort()
            else:
                self._socket.close()
        while self._process.poll() is None:
            await asyncio.sleep(0.002)


def _last_lines(data: bytes) -> str:
    """Return the end of some output in whole lines, since half a secret would not be redacted."""
    if len(data) > _MAX_OUTPUT_BYTES:
        data = data[-_MAX_OUTPUT_BYTES:].partition(b"\n")[2]
    return data.decode(errors="replace")
