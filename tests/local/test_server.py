"""The worker's life, with a real llama.cpp and a model of random weights."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from redea.inference.contract import Constraints, ProviderError
from redea.inference.local.model import WorkerProcess
from redea.inference.local.source import Source
from redea.inference.local.worker import locate
from tests.local.models import hub, make_model, talking, wait_until_gone, workers

pytestmark = pytest.mark.slow

LETTERS = Constraints(grammar="root ::= [a-z]{8}")
ENDLESS = Constraints(grammar="root ::= [a-z] root")


@pytest.fixture
def folder(tmp_path):
    make_model(tmp_path / "m")
    return tmp_path / "m"


@pytest.fixture
def gguf(folder, tmp_path):
    return locate(Source(folder), tmp_path / "made", lambda status: None)


@pytest.fixture
def served(gguf, tmp_path):
    """A hub with the model as a GGUF file, padded to a size that is worth announcing."""
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/m-Q8_0.gguf").write_bytes(gguf.read_bytes().ljust(24_000_000, b"\0"))
    with hub(tmp_path / "repo") as server:
        yield server


def reaching(server, tmp_path):
    return {
        "HF_ENDPOINT": server.url,
        "HF_HOME": f"{tmp_path}/hf",
        "HF_HUB_CACHE": f"{tmp_path}/hf",
    }


async def test_it_starts_when_first_asked_and_stops_when_closed(folder, tmp_path, capfd):
    async with talking(folder, tmp_path) as ask:
        assert not workers()
        replies = await asyncio.gather(ask(demand=LETTERS), ask(demand=LETTERS))
        assert all(reply.blocks[0].text.isalpha() for reply in replies)
        assert len(workers()) == 1
    assert not workers()
    assert capfd.readouterr() == ("", "")


async def test_a_relative_file_in_a_folder_that_has_modules_of_its_own(gguf, monkeypatch):
    monkeypatch.chdir(gguf.parent)
    Path("xllamacpp.py").write_text("raise SystemExit(7)")
    async with talking(f"./{gguf.name}", Path("cache")) as ask:
        assert (await ask(demand=LETTERS)).usage.output


async def test_the_server_wants_its_key(gguf, tmp_path):
    server = WorkerProcess(str(gguf), 256, tmp_path, {})
    try:
        url = await server.start(lambda status: None)
        with pytest.raises(HTTPError, match="401"):
            urlopen(f"{url}/v1/chat/completions", b"{}")
    finally:
        await server.stop()


async def test_an_overflow_names_the_real_window(gguf, tmp_path):
    async with talking(gguf, tmp_path, window=248) as ask:
        with pytest.raises(ProviderError) as raised:
            await ask("x" * 1000)
    assert (raised.value.failure, raised.value.window) == ("overflow", 256)


@pytest.mark.parametrize(("keep", "message"), [(0, "not a GGUF file"), (20_000, "may be damaged")])
async def test_a_bad_file_is_a_clear_and_final_error(gguf, tmp_path, keep, message):
    gguf.write_bytes(gguf.read_bytes()[:keep])
    async with talking(gguf, tmp_path) as ask:
        with pytest.raises(ProviderError, match=message) as raised:
            await ask()
        assert raised.value.failure == "fatal" and "Traceback" not in str(raised.value)
        assert not workers()


async def test_a_server_that_dies_is_reported_and_started_again(gguf, tmp_path):
    def kill(delta):
        for pid in workers() if delta.kind == "text" else ():
            os.kill(pid, signal.SIGKILL)

    async with talking(gguf, tmp_path, max_output=2000) as ask:
        with pytest.raises(ProviderError, match="signal 9") as raised:
            await ask(demand=ENDLESS, on_delta=kill)
        assert raised.value.failure == "transient"
        assert (await ask(demand=LETTERS)).stop == "end"


async def cancelled_at(ask, when, demand=LETTERS):
    task = asyncio.create_task(ask("Hi", demand, lambda delta: when(delta) and task.cancel()))
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("stage", ["Converting", "Loading"])
async def test_cancelling_a_start_leaves_no_process_and_spoils_nothing(folder, tmp_path, stage):
    async with talking(folder, tmp_path) as ask:
        await cancelled_at(ask, lambda delta: delta.text.startswith(stage))
        assert not workers()
        assert (await ask(demand=LETTERS)).usage.output


async def test_cancelling_a_reply_keeps_the_model_loaded(gguf, tmp_path):
    async with talking(gguf, tmp_path, max_output=2000) as ask:
        await cancelled_at(ask, lambda delta: delta.kind == "text", ENDLESS)
        before = workers()
        assert (await ask(demand=LETTERS)).stop == "end"
        assert workers() == before


@pytest.mark.parametrize("listed", [True, False])
async def test_a_download_states_its_size_and_survives_being_cancelled(served, tmp_path, listed):
    statuses = []
    served.lists_sizes = listed
    served.flowing.clear()
    async with talking("org/model", tmp_path, reaching(served, tmp_path)) as ask:
        await cancelled_at(ask, lambda delta: "%" in delta.text and ": 0%" not in delta.text)
        served.flowing.set()
        await ask(demand=LETTERS, on_delta=lambda delta: statuses.append(delta.text))
    progress = [status for status in statuses if "%" in status]
    assert progress[0] == "Downloading org/model (24 MB): 0%"
    assert progress[-1] == "Downloading org/model (24 MB): 100%"
    assert not list(tmp_path.rglob("*.incomplete"))


async def test_a_fetched_model_works_without_the_hub(folder, tmp_path):
    with hub(folder) as server:
        environ = reaching(server, tmp_path)
        async with talking("org/model", tmp_path / "first", environ) as ask:
            await ask(demand=LETTERS)
    for cache in ("first", "empty"):
        async with talking("org/model", tmp_path / cache, environ) as ask:
            assert (await ask(demand=LETTERS)).usage.output


async def test_a_model_that_cannot_convert_is_refused_before_its_weights_come(tmp_path):
    make_model(tmp_path / "m", model_type="mamba")
    with hub(tmp_path / "m") as server:
        async with talking("org/model", tmp_path, reaching(server, tmp_path)) as ask:
            with pytest.raises(ProviderError, match="architecture is mamba"):
                await ask()
    assert "model.safetensors" not in server.fetched


async def test_a_model_that_cannot_be_fetched_names_the_remedies(folder, tmp_path):
    with hub(folder) as server:
        async with talking("org/other", tmp_path, reaching(server, tmp_path)) as ask:
            with pytest.raises(ProviderError, match=r"org/other \(HTTP 404\).*HF_TOKEN.*--model"):
                await ask()
    async with talking("org/model", tmp_path, reaching(server, tmp_path)) as ask:
        with pytest.raises(ProviderError, match=r"Check the connection.*--model"):
            await ask()


HOST = """
import asyncio, pathlib, sys
from tests.local.models import talking

async def main():
    async with talking("org/model", pathlib.Path(sys.argv[1])) as ask:
        await ask(on_delta=lambda delta: print(delta.text, flush=True))
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("stage", [b"Downloading", b"Loading", b"Reading"])
def test_the_worker_dies_with_a_host_that_is_killed(served, tmp_path, stage, pytestconfig):
    if stage == b"Downloading":
        served.flowing.clear()
    with subprocess.Popen(
        [sys.executable, "-c", HOST, tmp_path],
        cwd=pytestconfig.rootpath,
        env=os.environ | reaching(served, tmp_path),
        stdout=subprocess.PIPE,
    ) as host:
        try:
            assert any(line.startswith(stage) for line in host.stdout)
            [worker] = workers(host.pid)
        finally:
            host.kill()
    wait_until_gone(worker)
