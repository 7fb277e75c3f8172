"""One llama.cpp server for a `local/` model, so that every harness meets the same weights."""

import os
import sys
from typing import Any

from redea.config.paths import find_paths
from redea.inference.local.source import parse
from redea.inference.local.worker import locate
from redea.inference.profile import Profile


def serve(profile: Profile, threads: int | None) -> Any:
    """It listens on loopback, at `listening_address`, for as long as it is referred to."""
    import xllamacpp

    cache = find_paths(os.environ).cache / "models"
    params = xllamacpp.CommonParams()
    params.model.path = str(locate(parse(profile.model), cache, _report))
    params.hostnames = ["127.0.0.1"]
    params.n_ctx = (profile.window or 0) + (profile.max_output or 0)
    params.n_parallel = 1
    params.ui = params.warmup = False
    params.verbosity = 1  # errors only
    params.enable_reasoning = 0
    params.default_template_kwargs = {"enable_thinking": "false"}
    if threads:
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    return xllamacpp.Server(params)


def _report(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="\r", file=sys.stderr)
