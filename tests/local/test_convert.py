import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import numpy as np
import pytest

from redea.errors import UsageError
from redea.inference.local.model import WorkerProcess
from redea.inference.local.source import Source, make_once
from redea.inference.local.worker import locate
from tests.local.models import HEAD, HEADS, KV_HEADS, make_model

PROMPT = [5, 77, 130, 9, 200, 41, 77, 18]


def expected_log_probabilities(weights):
    """The checkpoint's own arithmetic, written out: what llama.cpp must agree with."""
    w = {name.removeprefix("model.").removeprefix("layers.0."): v for name, v in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def heads(x, name):
        split = linear(x, f"self_attn.{name}_proj").reshape(len(x), -1, HEAD).swapaxes(0, 1)
        return (
            norm(split, f"self_attn.{name}_norm") if f"self_attn.{name}_norm.weight" in w else split
        )

    def rotated(x):
        angles = np.outer(range(len(PROMPT)), 100.0 ** (-np.arange(0, HEAD, 2) / HEAD))
        (a, b), cos, sin = np.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x = w["embed_tokens.weight"][PROMPT]
    q, k, v = (heads(norm(x, "input_layernorm"), name) for name in "qkv")
    k, v = (each.repeat(HEADS // KV_HEADS, 0) for each in (rotated(k), v))
    scores = np.exp(np.einsum("hd,htd->ht", rotated(q)[:, -1], k) / np.sqrt(HEAD))
    mixed = np.einsum("ht,htd->hd", scores / scores.sum(-1, keepdims=True), v)
    x = x[-1] + linear(mixed.reshape(-1), "self_attn.o_proj")
    gate, up = (
        linear(norm(x, "post_attention_layernorm"), f"mlp.{n}_proj") for n in ("gate", "up")
    )
    logits = linear(
        norm(x + linear(gate / (1 + np.exp(-gate)) * up, "mlp.down_proj"), "norm"), "lm_head"
    )
    return logits - np.log(np.exp(logits).sum())


@pytest.mark.parametrize(
    ("kind", "quantisation", "tolerance"),
    [
        ("llama", "F16", 0.02),
        ("qwen2", "F16", 0.02),
        ("qwen3", "F16", 0.02),
        ("llama", "Q8_0", 0.2),
    ],
)
async def test_a_converted_model_computes_what_its_checkpoint_does(
    tmp_path, kind, quantisation, tolerance
):
    expected = expected_log_probabilities(make_model(tmp_path / "m", kind, shards=2))
    server = WorkerProcess(f"{tmp_path}/m:{quantisation}", 256, tmp_path / "cache", {})
    try:
        url = await server.start(lambda status: None)
        body = json.dumps(
            {"prompt": PROMPT, "n_predict": 1, "n_probs": 10, "grammar": "root ::= [a-z]"}
        )
        request = Request(
            f"{url}/completion", body.encode(), {"Authorization": f"Bearer {server.key}"}
        )
        with urlopen(request) as response:
            [step] = json.load(response)["completion_probabilities"]
    finally:
        await server.stop()
    found = {token["id"]: token["logprob"] for token in step["top_logprobs"]}
    assert list(found.values()) == pytest.approx(expected[list(found)], abs=tolerance)
    assert len(found) == 10


def convert(tmp_path, quantisation=None, report=lambda status: None):
    return locate(Source(tmp_path / "m", quantisation), tmp_path / "cache", report)


def test_a_model_is_converted_once_and_again_when_it_changes(tmp_path):
    make_model(tmp_path / "m")
    first, statuses = convert(tmp_path), []
    assert convert(tmp_path, report=statuses.append) == first and not statuses
    assert convert(tmp_path, "q4_0").stat().st_size < first.stat().st_size
    make_model(tmp_path / "m", rope_theta=1000)
    assert convert(tmp_path).read_bytes() != first.read_bytes()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "architecture is gpt2, not one of llama, qwen2, qwen3"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "scales its rotary embeddings"),
        ({"hidden_size": "wide"}, "config.json cannot be read"),
        ({"num_hidden_layers": 0}, "unexpected tensor"),
    ],
)
def test_what_does_not_convert_is_refused_with_the_remedy(tmp_path, config, message):
    make_model(tmp_path / "m", **config)
    with pytest.raises(UsageError, match=f"{message}.*Name a GGUF build"):
        convert(tmp_path)


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("model-1.safetensors", 5000, "cut short"),
        ("model-1.safetensors", 0, "cut short"),
        ("model-1.safetensors", None, "lacks model-1.safetensors"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, file, keep, message):
    make_model(tmp_path / "m", shards=2)
    path = tmp_path / "m" / file
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UsageError, match=message):
        convert(tmp_path)
    assert not list(tmp_path.glob("cache/*.gguf*[!k]"))


def test_a_killed_maker_leaves_nothing_and_one_who_waited_takes_over(tmp_path):
    target = tmp_path / "model.gguf"
    program = """
import pathlib, sys
from redea.inference.local.source import make_once
make_once(pathlib.Path(sys.argv[1]), lambda draft: (draft.write_text("ha"), input("\\n")), print)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, target], **pipes) as maker:
        maker.stdout.readline()
        assert not target.exists()
        make_once(target, lambda draft: draft.write_text("whole"), lambda waiting: maker.kill())
    assert target.read_text() == "whole"
    assert not list(tmp_path.glob("*.part"))


def test_racing_converters_do_the_work_once(tmp_path):
    make_model(tmp_path / "m")
    logs = [[] for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        files = set(pool.map(lambda log: convert(tmp_path, report=log.append), logs))
    assert len(files) == 1
    assert sum(any("Converting" in status for status in log) for log in logs) == 1
