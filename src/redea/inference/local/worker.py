"""The process that prepares a model and serves it until its standard input closes.

It reads one `WorkerJob`, and answers with `WorkerMessage`s, each as a line of JSON. The converter
and the hub's client take a second to import, so they are imported where they are used, and a cached
model does without them.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from redea.errors import RedeaError, UsageError
from redea.inference.local.model import Failed, Progress, Ready, WorkerJob, WorkerMessage
from redea.inference.local.source import (
    Report,
    Source,
    cache_path,
    choose_gguf,
    format_size,
    make_once,
    parse,
)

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


def locate(source: Source, cache: Path, report: Report) -> Path:
    """Return the path of the model's GGUF file, or of its first part."""
    if isinstance(source.place, str):
        file = _cached_from_hub(source, cache, report)
    elif source.place.is_dir():
        file = _from_folder(source.place, source, cache, report)
    else:
        file = source.place
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise UsageError(
                f"{file} is not a GGUF file. For safetensors, name the folder that holds them."
            )
    return file


def _from_folder(folder: Path, source: Source, cache: Path, report: Report) -> Path:
    if parts := choose_gguf((file.name for file in folder.iterdir()), source):
        return folder / parts[0]
    from redea.inference.local.convert import converted, precision_of

    return converted(folder, folder.name, precision_of(source.quantisation), cache, report)


def _cached_from_hub(source: Source, cache: Path, report: Report) -> Path:
    """Return the file that this name led to before, and ask the hub only if there is none."""
    pointer = cache_path(cache, str(source.place), source, ".path")
    if pointer.exists() and not Path(pointer.read_text()).exists():
        pointer.unlink(missing_ok=True)
    make_once(
        pointer, lambda draft: draft.write_text(str(_from_hub(source, cache, report))), report
    )
    return Path(pointer.read_text())


def _from_hub(source: Source, cache: Path, report: Report) -> Path:
    from redea.inference.local.convert import METADATA_FILES, converted, precision_of, read_layout
    from redea.inference.local.hub import Repository

    repository = Repository(str(source.place), report)
    if parts := choose_gguf(repository.sizes, source):
        return repository.fetch(parts) / parts[0]
    # Whatever can rule the model out comes before the large download.
    precision = precision_of(source.quantisation)
    small = [name for name in METADATA_FILES if name in repository.sizes or name == "config.json"]
    layout = read_layout(repository.fetch(small))
    folder = repository.fetch(layout.weights)
    return converted(folder, repository.name, precision, cache, report)


if __name__ == "__main__":
    main()
