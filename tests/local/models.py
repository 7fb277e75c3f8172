"""A model small enough to make on the spot, a hub that serves it, and a way to talk to it."""

import hashlib
import json
import os
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from gguf.vocab import bytes_to_unicode
from msgspec.structs import replace

from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.connect import open_encoder, open_model, with_tools
from redea.inference.transport import HttpTransport
from redea.session.messages import User
from redea.settings.declare import Settings

WIDTH, HEADS, KV_HEADS = 64, 4, 2
HEAD = WIDTH // HEADS
TEMPLATE = "{% for m in messages %}{{ m['content'] }}{% endfor %}"
TOKENS = [*bytes_to_unicode().values(), "ab", "<|end|>"]


def make_model(folder, kind="llama", *, shards=1, **config):
    """One layer of random weights, which are returned. Its tokens are bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = _weights(kind)
    names = (
        [f"model-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: names[index % shards] for index, name in enumerate(weights)}
    for file in names:
        _save(folder / file, {name: weights[name] for name in weights if homes[name] == file})
    documents = {
        "config.json": {
            "model_type": kind,
            "vocab_size": len(TOKENS) + 2,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "max_position_embeddings": 4096,
            "rope_theta": 100,
            **config,
        },
        "tokenizer.json": {
            "model": {"vocab": {t: i for i, t in enumerate(TOKENS[:-1])}, "merges": [["a", "b"]]},
            "added_tokens": [{"id": len(TOKENS) - 1, "content": TOKENS[-1], "special": True}],
            "pre_tokenizer": {"type": "ByteLevel"},
        },
        "tokenizer_config.json": {"eos_token": TOKENS[-1], "chat_template": TEMPLATE},
    }
    if shards > 1:
        documents["model.safetensors.index.json"] = {"weight_map": homes}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return weights


def _weights(kind):
    shapes = {"model.embed_tokens.weight": (len(TOKENS) + 2, WIDTH), "model.norm.weight": (WIDTH,)}
    shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    layer = {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    layer |= {f"mlp.{name}_proj.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    for name, rows in {"q": WIDTH, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD, "o": WIDTH}.items():
        layer[f"self_attn.{name}_proj.weight"] = (rows, WIDTH)
        if kind == "qwen2" and name != "o":
            layer[f"self_attn.{name}_proj.bias"] = (rows,)
        if kind == "qwen3" and name in "qk":
            layer[f"self_attn.{name}_norm.weight"] = (HEAD,)
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    chance = np.random.default_rng(0)
    drawn = {n: chance.normal("norm" in n, 0.2, shape).astype("f4") for n, shape in shapes.items()}
    return {name: (w.view("u4") & 0xFFFF0000).view("f4") for name, w in drawn.items()}


def _save(file, weights):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        stored = (values.view("u4") >> 16).astype("<u2").tobytes()
        span = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": span}
        data += stored
    encoded = json.dumps(header).encode()
    file.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


@contextmanager
def hub(folder):
    """Serves `folder` as org/model. Large files stall halfway while `flowing` is clear."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            file = folder / path.removeprefix("/org/model/resolve/main/").lstrip("/")
            if path == "/api/models/org/model":
                files = [{"rfilename": f.name, "size": f.stat().st_size} for f in folder.iterdir()]
                files = files if server.lists_sizes else [f | {"size": None} for f in files]
                self.answer(200, json.dumps({"id": "org/model", "siblings": files}).encode())
            elif file.is_file():
                server.fetched += [file.name] * (self.command == "GET")
                self.answer(200, file.read_bytes())
            else:
                self.answer(404, b"{}")

        do_HEAD = do_GET

        def answer(self, status, data):
            self.send_response(status)
            self.send_header("Content-Length", len(data))
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            if self.command == "GET":
                with suppress(ConnectionError):
                    self.wfile.write(data[: len(data) * 2 // 3])
                    if len(data) > 1e6:
                        server.flowing.wait()
                    self.wfile.write(data[len(data) * 2 // 3 :])

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched, server.flowing = [], threading.Event()
        server.flowing.set()
        server.lists_sizes = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.flowing.set()
            server.shutdown()


@asynccontextmanager
async def talking(name, cache, environ=None, tools=(), **quirks):
    """Yields `ask(prompt, demand, on_delta)`, which gives the reply."""
    profile = catalog.resolve(f"local/{name}", Settings(), {})
    profile = replace(profile, **{"window": 2048, "max_output": 8, **quirks})
    transport = HttpTransport(Settings(), {})
    model = open_model(profile, transport, Keys({**os.environ, **(environ or {})}), cache)
    model = with_tools(model, profile, tools)

    async def ask(prompt="Hi", demand=None, on_delta=lambda delta: None):
        encoder = open_encoder(profile, "", tools, "")
        encoder.extend([User(prompt)], {})
        return await model.complete(encoder.request(demand), on_delta)

    try:
        yield ask
    finally:
        await model.close()
        await transport.close()


def workers(parent=None):
    """The process ids of a process's workers."""
    lists = Path(f"/proc/{parent or os.getpid()}/task").glob("*/children")
    children = [int(pid) for file in lists for pid in file.read_text().split()]
    return [pid for pid in children if b"local.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def wait_until_gone(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        while Path(f"/proc/{pid}/cmdline").read_bytes():
            time.sleep(0.02)
