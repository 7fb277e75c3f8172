"""The server under load, on loopback: `python benchmarks/server.py [SESSIONS]`.

Each session has a real sandbox and five watchers, and each step runs a command. The scripted model
first paces its replies, which gives the latency, and then answers at once, which saturates the
server. Latency runs from an event's own time, so it includes the commit. The page needs Chromium.
"""

import asyncio
import contextlib
import http.client
import multiprocessing
import os
import random
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parent.parent))

from redea.config.paths import find_paths
from redea.engine.log import acquire_log
from redea.engine.services import Services, open_store
from redea.session import events as e
from redea.session.messages import Call, Text, Usage
from tests.support.cli import REDEA, Redea, bash, say
from tests.support.scripted_model import ScriptedModel

WATCHERS = 5
PACED, UNPACED = 3, 2  # steps
STEPS_A_SECOND = 25
PATIENCE = 100
# From navigation to the first frame with both the last reply and the session's status.
STOPWATCH = """window.opened = new Promise((done) => (function look() {
    const last = document.querySelector(".reply:nth-last-child(2)")?.textContent;
    if (last === "The very end." && document.querySelector(".bar .badge")) done(performance.now());
    else requestAnimationFrame(look);
})())"""


class Seen(msgspec.Struct):
    kind: str
    seq: int = 0
    time: float = 0.0
    outcome: str = ""


def provide(port, asked, paced, unpaced, pause: float) -> None:
    """Holds each session after its first command, and again after the paced steps."""

    def hold(record) -> None:
        if record.step in (1, PACED + 1):
            asked.release()
            (paced if record.step == 1 else unpaced).wait()
        if 1 <= record.step <= PACED:
            time.sleep(pause * (random.random() if record.step == 1 else 1))

    step = bash("echo {i}") | say("Step {i}.") | {"repeat": 1 + PACED + UNPACED}
    with ScriptedModel({"Task": [step, say("Done.")]}, before_reply=hold) as model:
        port.send(model.url)
        time.sleep(PATIENCE * 2)


def tree(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(path.read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.parent.name))
    found = [pid]
    for each in found:
        found += children.get(each, [])
    return found


def megabytes(pid: int) -> float:
    """The proportional set size of a process and all below it."""
    total = 0
    for each in tree(pid):
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{each}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total / 1024


class Client:
    def __init__(self, port: int, token: str) -> None:
        self.port, self.token = port, token
        self.delays: list[float] = []

    def ask(self, path: str, body: object = None) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            data = body and msgspec.json.encode(body)
            link.request(
                "POST" if body else "GET", path, data, {"Authorization": f"Bearer {self.token}"}
            )
            response = link.getresponse()
            assert response.status < 300, response.read()
            return response.read()

    def metric(self, name: str) -> float:
        return float(self.ask("/metrics").decode().split(f"\n{name} ")[1].split()[0])

    async def watch(self, session: str) -> list[int]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 20)
        head = f"Host: localhost\r\nAuthorization: Bearer {self.token}\r\n\r\n"
        writer.write(f"GET /v1/sessions/{session}/events HTTP/1.1\r\n{head}".encode())
        seqs, decode = [], msgspec.json.Decoder(Seen).decode
        with contextlib.closing(writer):
            async for line in reader:  # no message spans two chunks
                if line.startswith(b"data: ") and (seen := decode(line[6:])).seq:
                    self.delays.append(time.time() - seen.time)
                    seqs.append(seen.seq)
                    if seen.kind == "run_ended":
                        assert seen.outcome == "done", line
                        return seqs
        raise AssertionError("a stream ended early")


async def load(client: Client, pid: int, sessions: int, asked, paced, unpaced) -> None:
    async def all_held() -> None:
        for _ in range(sessions):
            while not await asyncio.to_thread(asked.acquire, timeout=5):
                assert client.metric("redea_sessions_running") == sessions, "a run has failed"

    before, began = megabytes(pid), time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        new = [{"id": f"s{n}", "prompt": f"Task {n}"} for n in range(sessions)]
        list(pool.map(lambda body: client.ask("/v1/sessions", body), new))
    await all_held()
    running, each = client.metric("redea_sessions_running"), (megabytes(pid) - before) / sessions
    print(f"{running:.0f} sessions running after {time.monotonic() - began:.1f} s")
    print(f"memory: {before:.0f} MB idle, {each:.1f} MB for each session with its sandbox")
    names = [f"s{n}" for n in range(sessions)] * WATCHERS
    watchers = asyncio.gather(*map(client.watch, names))
    while await asyncio.to_thread(client.metric, "redea_streams_open") < len(names):
        await asyncio.sleep(0.2)
    await asyncio.sleep(1)

    for label, gate, steps in (("paced", paced, PACED), ("saturated", unpaced, UNPACED + 1)):
        client.delays.clear()
        cpu, began = client.metric("process_cpu_seconds_total"), time.monotonic()
        gate.set()
        await (all_held() if gate is paced else watchers)
        seconds = time.monotonic() - began
        busy = (client.metric("process_cpu_seconds_total") - cpu) / seconds
        cuts = statistics.quantiles(client.delays, n=100)
        print(
            f"{label}: {sessions * steps / seconds:.0f} steps a second, server CPU {busy:.0%}, "
            f"{len(client.delays):,} deliveries, median {cuts[49] * 1000:.0f} ms, "
            f"99th percentile {cuts[98] * 1000:.0f} ms"
        )
    whole = sum(seqs == list(range(1, seqs[-1] + 1)) for seqs in await watchers)
    print(f"{whole:,} of {len(names):,} watchers got every event once and in order")


async def lengthen(environ: dict[str, str], session: str, events: int) -> None:
    paths = find_paths(environ)
    store = await open_store(paths, environ)
    async with acquire_log(Services(store, paths, environ), session) as log:
        log.record(e.RunStarted(log.state.workspace))
        log.record(e.UserMessage("Go on."))
        while (n := log.next_seq) < events:
            text, call = f"Now **part {n}**, in `a.py`.", Call(f"c{n}", "bash", '{"command": "ls"}')
            log.record(e.AssistantMessage(text, (Text(text), call), "", "m", usage=Usage(n, 20)))
            log.record(e.ToolStarted(call.id, "bash", "bash ls", "opaque", call.id))
            log.record(e.ToolResult(call.id, "bash", "ok", "a line of output\n" * 30))
        log.record(e.AssistantMessage("The very end.", (Text("The very end."),), "", "m"))
        log.record(e.RunEnded(session, "done", "The very end."))
        await log.commit()
    await store.close()


def open_page(client: Client, session: str) -> None:
    from playwright.sync_api import sync_playwright

    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            page = browser.new_context(bypass_csp=True).new_page()  # with nothing cached
            page.add_init_script(STOPWATCH)
            time.sleep(2)  # the browser's own start is not the page's
            page.goto(f"http://127.0.0.1:{client.port}/#token={client.token}&session={session}")
            times.append(page.evaluate("window.opened"))
            page.close()
    print(f"a 10,000-event session opens in {', '.join(f'{ms:.0f}' for ms in times)} ms")


def main(sessions: int, redea: Redea) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gates = multiprocessing.Semaphore(0), multiprocessing.Event(), multiprocessing.Event()
    ours, theirs = multiprocessing.Pipe()
    pause = sessions / STEPS_A_SECOND
    multiprocessing.Process(target=provide, args=(theirs, *gates, pause), daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--model", "anthropic/scripted", "--base-url", ours.recv(), "--port", str(port)]
    place = {"cwd": redea.workspace, "env": redea.env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*REDEA, "serve", *flags], **place) as server:
        try:
            link = next(line for line in server.stdout if "#token=" in line)
            client = Client(port, link.strip().partition("#token=")[2])
            redea("run", *flags[:4], "--session", "long", "--max-steps", "1", "Task", status=4)
            asyncio.run(lengthen(redea.env, "long", 10_000))
            open_page(client, "long")
            asyncio.run(asyncio.wait_for(load(client, server.pid, sessions, *gates), PATIENCE))
        finally:
            server.kill()


if __name__ == "__main__":
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the start")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 200, Redea(Path(folder)))
