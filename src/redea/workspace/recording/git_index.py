"""Reads git's index, which lists the tracked files of a checkout.

A command can write the index, so a bad one only ever counts as empty.
"""

import bisect
import contextlib
import os
import re
import struct
from collections.abc import Iterator

from redea.checkouts import checkout_at, read_text, upwards
from redea.workspace.disk import MB, opened_folder, read_content

_MAX_BYTES = 512 * MB
_STAT_BYTES = 40
_EXTENDED = 0x40  # in the first byte of an entry's flags: two more bytes of flags follow


class GitIndex:
    """The index of the checkout that holds a workspace. It is read when it is first needed."""

    def __init__(self, workspace: str) -> None:
        top = next((x for x in upwards(workspace) if os.path.lexists(f"{x}/.git")), workspace)
        self.checkout = checkout_at(top)
        self._prefix = os.fsencode(f"{workspace}/".removeprefix(os.path.join(top, "")))
        self._names: list[bytes] | None = None
        self._stamp: int | None = None
        self.refresh()

    def refresh(self) -> None:
        """Forget what was read, if the index has been written since."""
        with contextlib.suppress(OSError):
            stamp = self.checkout and os.stat(f"{self.checkout.own}/index").st_mtime_ns
            if stamp != self._stamp:
                self._names, self._stamp = None, stamp

    def tracks(self, path: str) -> bool:
        """Return whether git tracks a path from the workspace, or anything below it."""
        if self._names is None:
            self._names = self._read_names()
        names, name = self._names, self._prefix + os.fsencode(path)
        at, below = bisect.bisect_left(names, name), bisect.bisect_left(names, name + b"/")
        return names[at : at + 1] == [name] or any(
            found.startswith(name + b"/") for found in names[below : below + 1]
        )

    def _read_names(self) -> list[bytes]:
        if self.checkout is None:
            return []
        is_sha256 = re.search(
            r"(?i)objectformat *= *sha256", read_text(f"{self.checkout.common}/config")
        )
        try:
            with opened_folder(self.checkout.own, "") as folder:
                # A split index has most of its entries in a shared file.
                files = [
                    x for x in os.listdir(folder) if re.fullmatch(r"index|sharedindex\.\w+", x)
                ]
                contents = [read_content(folder, name, _MAX_BYTES) or b"" for name in files]
            return sorted(
                name for data in contents for name in _names(data, 32 if is_sha256 else 20)
            )
        except (OSError, ValueError, IndexError, struct.error):
            return []


def _names(data: bytes, id_bytes: int) -> Iterator[bytes]:
    """Yield the name of each entry, in any of the formats 2, 3 and 4."""
    version, count = struct.unpack_from(">II", data, 4)
    start, name = 12, b""
    for _ in range(count):
        at = start + _STAT_BYTES + id_bytes
        at += 4 if data[at] & _EXTENDED else 2
        if version < 4:
            end = data.index(0, at)
            name, start = data[at:end], start + ((end - start + 8) & ~7)
        else:  # the number of bytes to take off the last name, then those to add
            dropped = data[at] & 0x7F
            while data[at] & 0x80 and dropped < len(name):
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            end = data.index(0, at + 1)
            name, start = (name[: len(name) - dropped] + data[at + 1 : end])[:4096], end + 1
        yield name
