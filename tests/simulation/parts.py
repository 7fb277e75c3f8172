"""The parts of the world that the simulation injects: clock, store, provider and sandbox."""

import asyncio
import contextlib
import hashlib
import json
import selectors
from urllib.parse import urlsplit

from redea.inference.contract import ProviderError
from redea.journal.contract import StoreError
from redea.journal.sqlite import SqliteStore
from redea.sandbox.contract import Exit, FileChanged, Fingerprint, PathInfo, Probe, SandboxError
from tests.support import scripted_model as wire


class Loop(asyncio.SelectorEventLoop):
    """Time jumps to the next timer, so a run is deterministic and waits for nothing."""

    def __init__(self):
        self.now = 0.0
        loop = self

        class Jump(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None and loop.now < 1e5, "the engine is stuck"
                loop.now += timeout
                return []

        super().__init__(Jump())

    def time(self):
        return self.now


class Crashed(StoreError):
    pass


class Store(SqliteStore):
    sim = None

    async def append(self, lease, batch):
        self.sim.risk("write")
        await super().append(lease, batch)
        self.sim.durable += [(lease.session, record) for record in batch.records]
        self.sim.risk("write")


class Response:
    def __init__(self, sim, status, data, cut=False):
        self.sim, self.status, self.data, self.cut = sim, status, data, cut

    def header(self, name):
        return None

    async def chunks(self):
        data = (
            self.data[: self.sim.random.randrange(len(self.data) // 2)] if self.cut else self.data
        )
        while data:
            size = self.sim.random.randrange(1, 1500)
            await asyncio.sleep(0.02)
            yield data[:size]
            data = data[size:]


class Provider:
    """Checks each request as strictly as the scripted server does, and answers at random."""

    def __init__(self, sim):
        self.sim = sim

    async def close(self):
        pass

    @contextlib.asynccontextmanager
    async def request(self, method, url, headers, body):
        self.sim.risk("request")
        dialect, body = wire.DIALECTS[urlsplit(url).path], json.loads(body)
        yield self._answer(dialect, body)

    def _answer(self, dialect, body):
        sim, random = self.sim, self.sim.random
        try:
            dialect.check(body)
        except wire.Rejected as error:
            sim.violate(f"a request was rejected: {error}")
        prompt = dialect.prompt(body)
        items = dialect.items(body)
        is_for_notes = "Write notes on them" in json.dumps(items[-1])
        if body.get("tools"):
            sim.check_prefix(items, prompt, is_for_notes)
        fault = random.random() if sim.faulty else 1
        if (tokens := len(prompt) // 4) > sim.window:
            error = wire.Rejected(
                dialect.overflow(tokens, sim.window), code="context_length_exceeded"
            )
        elif fault < 0.05:
            error = wire.Rejected("Busy.", random.choice([429, 500, 529]))
        elif fault < 0.08:
            raise ProviderError("transient", "The connection failed.")
        else:
            notes = wire.Reply(sim.serial(), "sim", "Progress: some.", (), False, tokens, 0, "Hm.")
            reply = notes if is_for_notes and random.random() < 0.7 else self._reply(body, tokens)
            stream = b"".join(dialect.stream(reply, body))
            return Response(sim, 200, stream, cut=fault < 0.12)
        return Response(sim, error.status, json.dumps(dialect.error(error)).encode())

    def _reply(self, body, tokens):
        sim, random = self.sim, self.sim.random
        calls = (
            [sim.propose() for _ in range(random.choice([1, 1, 1, 2, 3]))]
            if sim.wants_more(body)
            else []
        )
        # Some servers use the same ids again and again.
        ids = [f"call_{n}" if sim.reuses_ids else f"call_{sim.serial()}" for n in range(len(calls))]
        made = tuple(wire.Call(i, name, text) for i, (name, text) in zip(ids, calls, strict=True))
        odd = sim.faulty and random.random() < 0.08
        text = random.choice(["", " "]) if odd else "Words. " * random.choice([1, 1, 200])
        thinking = random.choice(["", "Hm."])
        cut_off = sim.faulty and random.random() < 0.04
        return wire.Reply(sim.serial(), "sim", text, made, cut_off, tokens, 0, thinking)


class Process:
    def __init__(self, sim, script, sink):
        self.task = asyncio.create_task(self._work(sim, script, sink))

    async def _work(self, sim, script, sink):
        await asyncio.sleep(sim.random.random() * 0.1)
        sim.effect(script.split()[-1], "bash")
        await sink(b"some output\n" * sim.random.choice([1, 1, 900]))
        await asyncio.sleep(sim.random.choice([0.01, 0.3]))
        if sim.faulty and sim.random.random() < 0.05:
            raise SandboxError("The stub died.")

    async def exited(self):
        await asyncio.wait([self.task])
        return (
            Exit(137, ended_by="kill") if self.task.cancelled() else self.task.result() or Exit(0)
        )

    gone = exited

    async def kill(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)


class Box:
    def __init__(self, sim, workspace):
        self.sim, self.workspace, self.processes = sim, workspace, []

    async def probe(self):
        await asyncio.sleep(0.01)
        return Probe("Sim", "bash", self.workspace, (), "namespaces", confined=True, can_mount=True)

    async def resolve(self, path):
        return path

    async def look(self, path, *, limit=0):
        await asyncio.sleep(0.001)
        if (data := self.sim.files.get(path)) is None:
            return PathInfo(path, "missing")
        return PathInfo(path, "file", len(data), hashlib.sha256(data).hexdigest(), data)

    async def untouched(self, paths):
        return set()

    async def fingerprints(self, paths, *, trees):
        found = [await self.look(path) for path in paths]
        return [Fingerprint(info.path, info.kind, info.digest) for info in found]

    async def write(self, path, data, *, expect):
        if (await self.look(path)).digest != expect:
            raise FileChanged(path)
        self.sim.effect(data.decode().strip(), "write", lambda: self.sim.files.update({path: data}))
        await asyncio.sleep(0.01)
        if self.sim.faulty and self.sim.random.random() < 0.1:
            raise SandboxError("The reply was lost.")

    async def spawn(self, command, sink):
        self.processes.append(Process(self.sim, command.script, sink))
        return self.processes[-1]

    async def needs_approval(self, path, content=None):
        return False

    async def explain(self, output, command):
        return None

    async def close(self):
        for process in self.processes:
            await process.kill()
