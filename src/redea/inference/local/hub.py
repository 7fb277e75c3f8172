"""Downloads a model from the Hugging Face hub into the hub's usual cache."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils._http import hf_request_event_hook
from huggingface_hub.utils.tqdm import tqdm

from redea.errors import RedeaError
from redea.inference.local.source import Report, format_size, require_space
from redea.network.authorities import named_authorities
from redea.network.httpx import RoutedTransport
from redea.network.proxies import any_proxy

_TIMEOUT_SECONDS = 30
_ABANDONED_SECONDS = 600
_MIN_PROGRESS_BYTES = 20_000_000  # bytes; the files that describe a model come to less
_ALTERNATIVES = (
    "choose another model with --model: a file (local/./model.gguf), a smaller one "
    "(local/HuggingFaceTB/SmolLM2-1.7B-Instruct), or a hosted one with its provider's key set."
)


class Repository:
    """A model's repository on the hub. If the hub cannot be reached, its cached files are used."""

    def __init__(self, name: str, report: Report) -> None:
        self.name = name
        self.report = report
        self.home = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        self.cached = _cached_files(self.home)
        _use_proxies_and_authorities()
        self.sizes = self._list()

    def _list(self) -> dict[str, int]:
        self.report(f"Looking up {self.name}")
        try:
            info = huggingface_hub.model_info(
                self.name, files_metadata=True, timeout=_TIMEOUT_SECONDS
            )
        except Exception as error:  # the client's errors share no base class
            if self.cached:
                return {name: file.stat().st_size for name, file in self.cached.items()}
            raise self._explain(error) from error
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def fetch(self, names: Sequence[str]) -> Path:
        """Download the files, and return the folder that their names are relative to."""
        if missing := [name for name in names if name not in self.sizes]:
            raise RedeaError(
                f"{self.name} lacks {', '.join(missing)}. Try again, or {_ALTERNATIVES}"
            )
        wanted = [name for name in names if name not in self.cached]
        self.sizes |= {name: self._measure(name) for name in wanted if not self.sizes[name]}
        total = sum(self.sizes[name] for name in wanted)
        _remove_partial_downloads(self.home)
        require_space(Path(constants.HF_HUB_CACHE), total)
        done = 0
        paths = []
        for name in names:
            paths.append(self._download(name, done, total))
            done += self.sizes[name] if name in wanted else 0
        _remove_partial_downloads(self.home)
        return paths[0].parents[names[0].count("/")]

    def _measure(self, name: str) -> int:
        """Ask for one file's size, which a mirror may leave out of the listing."""
        url = huggingface_hub.hf_hub_url(self.name, name)
        try:
            return huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size or 0
        except Exception as error:
            raise self._explain(error) from error

    def _download(self, name: str, before: int, total: int) -> Path:
        most = 0

        def show(count: int) -> None:
            nonlocal most
            most = max(most, count)  # one file may have two bars, for the network and the disk
            if total >= _MIN_PROGRESS_BYTES:
                percent = min(100, 100 * (before + most) // total)
                self.report(f"Downloading {self.name} ({format_size(total)}): {percent}%")

        show(0)
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, tqdm_class=_bar(show)))
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> RedeaError:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403, 404):
            return RedeaError(
                f"{constants.ENDPOINT} does not offer {self.name} (HTTP {status}). Check the name, "
                f"set HF_TOKEN if the model is gated or private, or {_ALTERNATIVES}"
            )
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        return RedeaError(
            f"Could not fetch {self.name} from {constants.ENDPOINT}: {cause}. "
            f"Check the connection and try again, or {_ALTERNATIVES}"
        )


def _use_proxies_and_authorities() -> None:
    """Replace the hub's client, which serves the whole process, if the user has named either."""
    if not (any_proxy(os.environ) or named_authorities(os.environ)):
        return
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(
            transport=RoutedTransport(os.environ),
            trust_env=False,
            event_hooks={"request": [hf_request_event_hook]},  # it carries out HF_HUB_OFFLINE
            follow_redirects=True,
            timeout=None,
        )
    )
    constants.HF_HUB_DISABLE_XET = True  # its client cannot be replaced


def _cached_files(home: Path) -> dict[str, Path]:
    if not (home / "refs/main").is_file():
        return {}
    snapshot = home / "snapshots" / (home / "refs/main").read_text().strip()
    return {str(file.relative_to(snapshot)): file for file in snapshot.rglob("*") if file.is_file()}


def _remove_partial_downloads(home: Path) -> None:
    """Delete what killed downloads left, which the client neither resumes nor removes."""
    for file in home.glob("blobs/*.incomplete"):
        with suppress(FileNotFoundError):
            arrived = file.with_name(file.name.partition(".")[0]).exists()
            if arrived or time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()


def _bar(show: Callable[[int], None]) -> Any:
    """Return a class to replace the client's progress bars, which passes each count to `show`."""

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self.n = options.get("initial", 0)

        def update(self, n: float = 1) -> None:
            self.n += n
            show(int(self.n))

    return Bar
