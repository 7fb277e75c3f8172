"""What the last box of a workspace found, so that a first request need not wait for the next.

Only a full box with no caveat is remembered, and only until something that it looked at changes.
This describes a box to the model. It has no say in what the box allows.
"""

import contextlib
import os
from collections.abc import Mapping

import msgspec

from redea import __version__
from redea.sandbox.contract import Probe
from redea.sandbox.places import INSTALLED
from redea.session.files import digest_of
from redea.settings.declare import Settings


class LastProbe:
    def __init__(self, cache: str, settings: Settings, environ: Mapping[str, str]) -> None:
        self._path = f"{cache}/probe"
        folders = [*environ.get("PATH", "").split(":"), *(f"{cache}/box/{n}" for n in INSTALLED)]
        basis = (
            __version__,
            tuple(os.uname()),
            os.geteuid(),
            environ.get("HOME"),
            sorted(item for item in settings.values.items() if item[0].startswith("sandbox.")),
            [(path, _changed(path)) for path in (*folders, "/etc/os-release")],
        )
        self._key = digest_of(ascii(basis).encode()).encode()

    def recall(self) -> Probe | None:
        with contextlib.suppress(OSError, ValueError), open(self._path, "rb") as file:
            if file.read(len(self._key)) == self._key:
                return msgspec.json.decode(file.read(), type=Probe)
        return None

    def keep(self, probe: Probe | None) -> None:
        with contextlib.suppress(OSError):
            if not probe or probe.caveat or probe.confinement != "namespaces":
                os.unlink(self._path)
            elif probe != self.recall():
                with open(self._path, "wb") as file:
                    file.write(self._key + msgspec.json.encode(probe))


def _changed(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_ctime_ns
