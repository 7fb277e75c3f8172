"""A model that redea serves itself, and the handle on the process that runs it."""

import asyncio
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from subprocess import PIPE

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.inference.auth.keys import Keys
from redea.inference.contract import Delta, Model, ProviderError, Reply, Request, Transport
from redea.inference.local.source import Report
from redea.inference.profile import Profile
from redea.inference.wire import HttpModel
from redea.processes import async_child

_KEY = "REDEA_LOCAL_KEY"  # never set in any process: the name only carries the key to the codec
_EXIT_SECONDS = 0.5  # how long after a failed request a crashing worker may take to exit
_LOG_BYTES = 2000


class WorkerJob(Struct, frozen=True):
    """What a worker is sent, on its standard input."""

    name: str  # what follows `local/`
    cache: str
    context: int  # tokens of prompt and reply together
    key: str  # sent here because other users can read a command line


class Progress(Struct, frozen=True, tag=True):
    text: str


class Ready(Struct, frozen=True, tag=True):
    url: str


class Failed(Struct, frozen=True, tag=True):
    text: str


WorkerMessage = Progress | Ready | Failed


class WorkerProcess:
    """One worker process. It is started once, and `stop` is safe at any stage."""

    def __init__(self, name: str, context: int, cache: Path, environ: Mapping[str, str]) -> None:
        self.key = secrets.token_urlsafe(32)
        self._job = WorkerJob(name, str(cache.absolute()), context, self.key)
        self._environ = environ
        self._stack = AsyncExitStack()
        self._process: asyncio.subprocess.Process | None = None
        self._log: asyncio.Task[str] | None = None

    async def start(self, report: Report) -> str:
        """Fetch, convert and load the model as needed, and return the server's URL."""
        # Without -P, a numpy.py in the current folder, which a model may write, would run there.
        argv = [sys.executable, "-P", "-m", "redea.inference.local.worker"]
        child = async_child(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=self._environ)
        process = self._process = await self._stack.enter_async_context(child)
        assert process.stdin and process.stdout and process.stderr
        self._log = asyncio.create_task(_tail(process.stderr))
        process.stdin.write(msgspec.json.encode(self._job) + b"\n")
        async for line in process.stdout:
            match msgspec.json.decode(line, type=WorkerMessage):
                case Progress(text):
                    report(text)
                case Ready(url):
                    return str(url)
                case Failed(text):
                    raise ProviderError("fatal", text)
        raise ProviderError("fatal", await self.describe_exit())

    async def ended(self, within: float) -> bool:
        """Return whether the process has exited, waiting up to `within` seconds for that."""
        assert self._process
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                await self._process.wait()
        return self._process.returncode is not None

    async def describe_exit(self) -> str:
        """Return an error message for a worker that exited by itself, with the end of its log."""
        assert self._process and self._log
        status = await self._process.wait()
        log = await asyncio.shield(self._log)
        how = f"signal {-status}" if status < 0 else f"status {status}"
        return (
            f"llama.cpp could not run local/{self._job.name} ({how}). The model may be damaged, "
            "too new for it, or too large for this machine's memory: try another one, or give it "
            f"a smaller window in model.rules.\n{log}"
        ).strip()

    async def stop(self) -> None:
        if self._process is None or self._log is None:
            return
        async with self._stack:
            with suppress(ProcessLookupError):
                self._process.kill()  # it keeps nothing, and cache files appear only when whole
            await self._process.wait()
            await self._log


class LocalModel:
    """Implements `Model`. It starts a worker at the first request, and again if that one dies."""

    def __init__(
        self, profile: Profile, transport: Transport, environ: Mapping[str, str], cache: Path
    ) -> None:
        self._profile, self._transport = profile, transport
        self._environ, self._cache = environ, cache
        self._starting = asyncio.Lock()
        self._running: tuple[WorkerProcess, Model] | None = None

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        async with self._starting:
            if self._running and await self._running[0].ended(within=0):
                await self.close()
            server, client = self._running = self._running or await self._start(on_delta)
        try:
            return await client.complete(request, on_delta)
        except ProviderError as error:
            if error.failure == "transient" and await server.ended(within=_EXIT_SECONDS):
                raise ProviderError("transient", await server.describe_exit()) from None
            raise

    async def close(self) -> None:
        running, self._running = self._running, None
        if running:
            await running[0].stop()

    async def _start(self, on_delta: Callable[[Delta], None]) -> tuple[WorkerProcess, Model]:
        profile = self._profile
        # With no window stated, llama.cpp takes as much of the model's own as memory allows.
        context = profile.window + (profile.max_output or 0) if profile.window else 0
        server = WorkerProcess(profile.model, context, self._cache, self._environ)
        try:
            url = await server.start(lambda text: on_delta(Delta("status", text)))
        except BaseException:
            await server.stop()
            raise
        on_delta(Delta("status", "Reading the prompt"))
        # llama.cpp may drop a connection just as it is reused, and a new one costs nothing here.
        headers = {**profile.headers, "connection": "close"}
        served = replace(profile, base_url=f"{url}/v1", key_env=(_KEY,), headers=headers)
        return server, HttpModel(served, self._transport, Keys({_KEY: server.key}))


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while data := await stream.read(65536):
        kept = (kept + data)[-_LOG_BYTES:]
    return "\n".join(kept.decode(errors="replace").splitlines()[-6:])
