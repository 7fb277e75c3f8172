"""The process that prepares a model and serves it until its standard input closes.

It reads one `WorkerJob`, and answers with `WorkerMessage`s, each as a line of JSON.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from redea.errors import RedeaError
from redea.inference.local.model import Failed, Progress, Ready, WorkerJob, WorkerMessage
from redea.inference.local.source import format_size, parse
from redea.inference.local.weights import locate

_PROMPT_CACHE_MIB = 1024  # for conversations that take turns; llama.cpp's own default is 8 GiB
_ERRORS_ONLY = 1
_LOG_DELAY = 0.1  # seconds for llama.cpp's logging thread to finish


class _Reporter:
    """Sends messages to redea's process, without repeating a progress message."""

    def __init__(self, pipe: BinaryIO) -> None:
        self.pipe = pipe
        self.last = ""

    def send(self, message: WorkerMessage) -> None:
        self.pipe.write(msgspec.json.encode(message) + b"\n")

    def report(self, text: str) -> None:
        if text != self.last:
            self.last = text
            self.send(Progress(text))


def main() -> None:
    reporter = _Reporter(os.fdopen(os.dup(1), "wb", buffering=0))
    os.dup2(2, 1)  # so that nothing a library prints is taken for a message
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=WorkerJob)
    try:
        file = locate(parse(job.name), Path(job.cache), reporter.report)
        reporter.report(f"Loading the model ({format_size(file.stat().st_size)})")
        server = _serve(file, job)
    except RedeaError as error:
        reporter.send(Failed(str(error)))
    except Exception as error:
        reporter.send(
            Failed(f"Could not prepare local/{job.name}: {type(error).__name__}: {error}")
        )
    else:
        reporter.send(Ready(server.listening_address))
    os.read(0, 1)
    os._exit(0)  # without waiting for llama.cpp's threads


def _serve(file: Path, job: WorkerJob) -> Any:
    # OpenMP's threads spin for long by default, which is ruinous while a build shares the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    import xllamacpp  # type: ignore[import-untyped]  # heavy

    params = xllamacpp.CommonParams()
    params.model.path = str(file)
    params.model_alias = {job.name}
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [job.key]
    params.ui = params.endpoint_slots = params.warmup = False
    params.n_ctx = job.context
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.verbosity = _ERRORS_ONLY
    # Thinking takes minutes a step on a processor, and a grammar leaves no room for it.
    params.enable_reasoning = 0
    params.default_template_kwargs = {"enable_thinking": "false"}
    try:
        return xllamacpp.Server(params)
    except RuntimeError:  # which says nothing; the host shows llama.cpp's own log instead
        time.sleep(_LOG_DELAY)
        os._exit(1)


if __name__ == "__main__":
    main()
