"""Finds a model's GGUF file, downloading and converting its weights if needed.

The converter and the hub's client take a second to import, so they are imported where they are
used, and a cached model does without them.
"""

from pathlib import Path

from redea.errors import UsageError
from redea.inference.local.cache import cache_path, make_once
from redea.inference.local.source import Report, Source, choose_gguf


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
