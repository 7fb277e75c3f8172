"""Reads git's index, which lists a checkout's tracked files and what each was like when added.

A command can write the index, so a bad one only ever counts as empty.
"""

import bisect
import contextlib
import os
import struct

from redea.checkouts import Checkout, read_text
from redea.files import read_regular
from redea.workspace.disk import MB, opened_folder, read_content
from redea.workspace.git.program import uses_sha256

_MAX_BYTES = 512 * MB
_EXTENDED = 0x40  # in the first byte of an entry's flags: two more bytes of flags follow
# How an entry begins: the seconds and nanoseconds of the change time and of the write time, then
# the inode and the size, each cut to 32 bits, then the id of the file's object.
STAT = struct.Struct(">IIII4xI12xI")


class GitIndex:
    """The index of the checkout that holds a workspace. It is read when it is first needed."""

    def __init__(self, workspace: str, checkout: Checkout | None) -> None:
        self.checkout = checkout
        top = os.path.join(checkout.top if checkout else workspace, "")
        self.prefix = os.fsencode(os.path.join(workspace, "").removeprefix(top))
        self.written = 0  # the index's modification time, in nanoseconds
        self._names: list[bytes] | None = None
        self.refresh()

    @property
    def is_sha256(self) -> bool:
        config = read_text(f"{self.checkout.common}/config") if self.checkout else ""
        return uses_sha256(config.encode(errors="replace"))

    def refresh(self) -> None:
        """Forget what was read, if the index has been written since."""
        with contextlib.suppress(OSError):
            written = os.stat(f"{self.checkout.own}/index").st_mtime_ns if self.checkout else 0
            if written != self.written:
                self._names, self.written = None, written

    def count(self) -> int:
        """Return how many entries the index says that it has, without reading them."""
        if self.checkout is None:
            return 0
        try:
            header = read_regular(f"{self.checkout.own}/index", 12) or b""
            return int.from_bytes(header[8:])
        except OSError:
            return 0

    def tracks(self, path: str) -> bool:
        """Return whether git tracks a path from the workspace, or anything below it."""
        if self._names is None:
            self.read()
        names, name = self._names or [], self.prefix + os.fsencode(path)
        at, below = bisect.bisect_left(names, name), bisect.bisect_left(names, name + b"/")
        return names[at : at + 1] == [name] or any(
            found.startswith(name + b"/") for found in names[below : below + 1]
        )

    def read(self) -> dict[bytes, bytes]:
        """Return each entry's `STAT` and id, by its path from the checkout's top."""
        entries: dict[bytes, bytes] = {}
        if self.checkout:
            with (
                contextlib.suppress(OSError, ValueError, IndexError, struct.error),
                opened_folder(self.checkout.own, "") as folder,
            ):
                # A split index has most of its entries in a shared file.
                shared = (x for x in os.listdir(folder) if x.startswith("sharedindex."))
                for name in (*shared, "index"):
                    data = read_content(folder, name, _MAX_BYTES) or b""
                    entries |= _parse(data, STAT.size + (32 if self.is_sha256 else 20))
        self._names = sorted(entries)
        return entries


def _parse(data: bytes, length: int) -> dict[bytes, bytes]:
    """Return the first `length` bytes of each entry by its name, in the formats 2, 3 and 4."""
    version, count = struct.unpack_from(">II", data, 4)
    entries, start, name = {}, 12, b""
    for _ in range(count):
        flags = start + length
        at = flags + (4 if data[flags] & _EXTENDED else 2)
        if version < 4:
            end = data.index(0, at)
            name, following = data[at:end], start + ((end - start + 8) & ~7)
        else:  # the number of bytes to take off the last name, then those to add
            dropped = data[at] & 0x7F
            while data[at] & 0x80 and dropped < len(name):
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            end = data.index(0, at + 1)
            name, following = (name[: len(name) - dropped] + data[at + 1 : end])[:4096], end + 1
        entries[name], start = data[start:flags], following
    return entries
