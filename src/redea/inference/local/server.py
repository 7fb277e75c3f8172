"""The host's handle on one worker process."""

import asyncio
import secrets
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from subprocess import PIPE

import msgspec

from redea.inference.contract import ProviderError
from redea.inference.local.messages import Failed, Job, News, Ready, Status
from redea.inference.local.source import Report
from redea.processes import async_child

_LOG_BYTES = 2000


class Server:
    """Starts once. `stop` is safe at any stage."""

    def __init__(self, name: str, context: int, cache: Path, environ: Mapping[str, str]) -> None:
        self.key = secrets.token_urlsafe(32)
        self._job = Job(name, str(cache.absolute()), context, self.key)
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
            match msgspec.json.decode(line, type=News):
                case Status(text):
                    report(text)
                case Ready(url):
                    return str(url)
                case Failed(text):
                    raise ProviderError("fatal", text)
        raise ProviderError("fatal", await self.obituary())

    async def ended(self, within: float) -> bool:
        assert self._process
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                await self._process.wait()
        return self._process.returncode is not None

    async def obituary(self) -> str:
        """Why the worker ended by itself."""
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


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while data := await stream.read(65536):
        kept = (kept + data)[-_LOG_BYTES:]
    return "\n".join(kept.decode(errors="replace").splitlines()[-6:])
