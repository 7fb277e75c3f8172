"""A local model's files: which of them its name means, and where they are cached.

A file in the cache is whole or absent, even if processes are killed or race.
"""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from redea.errors import RedeaError, UsageError

Report = Callable[[str], None]
"""Tells the user what the wait is for."""

FORMS = "local/ORG/REPO, local/ORG/REPO:Q4_K_M, local//path/to/folder or local/./file.gguf"
PREFERRED = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0", "F16", "BF16")

_REPO = r"(?a)(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?"
_SHARD = r"-\d{5}-of-(\d{5})(?=\.gguf$)"


class Source(Struct, frozen=True):
    """Where a model is, and which build of it is wanted. Its repr is part of a cache key."""

    place: Path | str  # on disk, or a repository on the hub
    quantisation: str | None = None


def parse(name: str) -> Source:
    """Parse what follows `local/` in a model's name."""
    if name.startswith(("/", "./", "../", "~/")):
        return _on_disk(name)
    if match := re.fullmatch(_REPO, name):
        return Source(match[1], match[2])
    raise UsageError(f"local/{name} names no model. Write {FORMS}.")


def _on_disk(name: str) -> Source:
    path = Path(name).expanduser().absolute()
    if path.exists():
        return Source(path)
    folder, colon, quantisation = str(path).rpartition(":")
    if colon and folder and Path(folder).is_dir():
        return Source(Path(folder), quantisation)
    raise UsageError(f"There is no model at {path}. Name a GGUF file or a model's folder.")


def choose_gguf(files: Iterable[str], source: Source) -> list[str]:
    """Return the parts of the wanted GGUF model in order, or none to use the safetensors."""
    names = sorted(files)
    models: dict[str, list[str]] = {}
    for name in names:
        if name.lower().endswith(".gguf") and not re.search("mmproj|imatrix", name, re.I):
            models.setdefault(re.sub(_SHARD, "", name), []).append(name)
    for wanted in [source.quantisation] if source.quantisation else PREFERRED:
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}(\.gguf)?$", re.I)
        if found := [model for model in models if pattern.search(model)]:
            return _whole(models[min(found, key=len)], source)
    if len(models) == 1 and not source.quantisation:
        return _whole(models.popitem()[1], source)
    if any(name.endswith(".safetensors") for name in names):
        return []
    if not models:
        raise UsageError(
            f"{source.place} has no GGUF or safetensors weights. Name a GGUF build of the model."
        )
    raise UsageError(
        f"Choose one of the files in {source.place} by ending the model's name with a colon and "
        f"its quantisation or file name: {', '.join(models)}."
    )


def _whole(parts: list[str], source: Source) -> list[str]:
    """Return the parts of a split model, or raise if some are missing."""
    if (shard := re.search(_SHARD, parts[0])) and int(shard[1]) != len(parts):
        raise UsageError(
            f"{source.place} has {len(parts)} of the {int(shard[1])} parts of {parts[0]}. "
            "Fetch the others."
        )
    return parts


def format_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def cache_path(cache: Path, label: str, identity: object, suffix: str) -> Path:
    """Return a path that shows `label` to a person, and is unique to `identity`."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    readable = re.sub(r"[^\w.-]+", "--", label, flags=re.ASCII)[-100:]
    return cache / f"{readable}-{digest}{suffix}"


def make_once(target: Path, make: Callable[[Path], object], report: Report) -> Path:
    """Have `make` write the file, unless it exists or another process is already making it."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report("Waiting for another process that is preparing the same model")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _make_atomically(target, make)
    return target


def _make_atomically(target: Path, make: Callable[[Path], object]) -> None:
    # Under the lock one name will do, and the next attempt overwrites what a killed one left.
    draft = Path(f"{target}.part")
    try:
        make(draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def require_space(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if free < size:
        raise RedeaError(
            f"The model needs {format_size(size)} in {folder}, which has {format_size(free)} free. "
            "Make room, or choose a smaller model."
        )
