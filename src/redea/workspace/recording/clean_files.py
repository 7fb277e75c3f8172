"""Finds the files whose bytes git already has, so that a large repository's baseline is quick.

A file is *clean* if its `stat` is the one in git's index, and its object is held and has exactly
its bytes. Git converts some files as it adds them. Line ends, `ident` and LFS all change the size,
which is compared. The files that an attribute gives any other filter are never clean.

Git's index knows nothing of the files in a copy. So the checkout under a copy has an index of its
own, with entries of the same form, for the files that were written from git's objects.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from redea.checkouts import Checkout, read_text
from redea.errors import RedeaError
from redea.files import write_settings_file
from redea.globs import IgnoreFile, is_ignored, parse_ignore_file
from redea.workspace.contract import Hides, Tree
from redea.workspace.disk import MB
from redea.workspace.git.objects import HeldObjects
from redea.workspace.paths import decode_path, is_git, join
from redea.workspace.recording.git_index import STAT, GitIndex
from redea.workspace.recording.index import Listing, pack_tracked
from redea.workspace.tracked import TrackedFiles, git_id_of

FEWEST_FILES = 1000  # with fewer, reading them all is as quick
_LARGEST = 8 * MB
_ENCODING = sys.getfilesystemencoding()
_ATTRIBUTES = b".gitattributes"
_CHECKOUT_INDEX = "clean"  # a file in the cache folder of a checkout's copies
_FILTERED = r"(?m)^[ \t]*([^#\s]\S*)[ \t].*\b(?:filter=(?!lfs\b)|working-tree-encoding=)"
_SECOND, _WORD = 1_000_000_000, 1 << 32


class CleanFiles:
    """The candidates among a workspace's files. `take` checks those of one folder."""

    def __init__(
        self, entries: dict[bytes, bytes], prefix: bytes, written: int, objects: HeldObjects
    ) -> None:
        """`entries` are those of an index that was `written` at that time, in nanoseconds.

        Their names start with `prefix`, which leads to the workspace.
        """
        self._entries, self._prefix, self._written = entries, prefix, written
        self._repository = bytes.fromhex(objects.folder.name)

    def take(
        self, folder: str, descriptor: int, names: Iterable[str], hides: Hides
    ) -> tuple[Listing, list[str]]:
        """Return the packed entry of each clean file in an open folder, and the other names.

        This runs for every file of a repository, so it is written for speed.
        """
        above = join(folder, "")
        lead, entries = self._prefix + os.fsencode(above), self._entries
        found, rest = {}, []
        for name in names:
            entry = entries.get(lead + (key := name.encode(_ENCODING, "surrogateescape")))
            # Among the names with a dot are `.git`, and the ignore files that a later run reads.
            is_special = name[0] == "." or (not name.isascii() and is_git(name))
            if not entry or is_special or hides(above + name):
                rest.append(name)
                continue
            try:
                info = os.lstat(key, dir_fd=descriptor)
            except FileNotFoundError:
                continue
            changed, changed_ns, written, written_ns, inode, size = STAT.unpack_from(entry)
            if (
                # A file that changed in the same tick as the index may have done so twice.
                info.st_ctime_ns == changed * _SECOND + changed_ns < self._written
                and info.st_mtime_ns == written * _SECOND + written_ns
                and info.st_size == size <= _LARGEST
                and info.st_ino % _WORD == inode
                and info.st_nlink == 1
                and stat.S_ISREG(info.st_mode)
            ):
                found[key] = pack_tracked(info, self._repository + entry[STAT.size :])
            else:
                rest.append(name)
        return found, rest


def find_clean_files(
    index: GitIndex, tracked: TrackedFiles, attributes_file: str
) -> CleanFiles | None:
    """Return the candidates in git's index. None if it has few, or its objects cannot be used."""
    if not (checkout := index.checkout) or index.is_sha256 or index.count() < FEWEST_FILES:
        return None
    entries = index.read()
    if not (objects := _hold_objects(entries, checkout, tracked, "differing")):
        return None
    if filters := list(_filters(entries, checkout.top, checkout.common, attributes_file)):
        entries = {x: entries[x] for x in entries if not _is_filtered(filters, os.fsdecode(x))}
    return CleanFiles(entries, index.prefix, index.written, objects)


def write_checkout_index(root: Path, tree: Tree, cache: Path) -> None:
    """List the tracked files of a tree that has just been checked out at `root`."""
    entries = {}
    for path, version in tree.items():
        if version.kind == "tracked":
            info = os.lstat(f"{root}/{(name := decode_path(path))}")
            times = *divmod(info.st_ctime_ns, _SECOND), *divmod(info.st_mtime_ns, _SECOND)
            status = STAT.pack(*times, info.st_ino % _WORD, info.st_size)
            entries[os.fsencode(name)] = status + git_id_of(version)
    if entries:
        write_settings_file(cache / _CHECKOUT_INDEX, msgspec.msgpack.encode(entries), 0o600)


def find_clean_files_of_copy(
    cache: Path, checkout: Checkout, tracked: TrackedFiles
) -> CleanFiles | None:
    """Return the candidates that `write_checkout_index` listed. `checkout` is the real folder's."""
    try:
        written = (file := cache / _CHECKOUT_INDEX).stat().st_mtime_ns
        entries = msgspec.msgpack.decode(file.read_bytes(), type=dict[bytes, bytes])
    except (OSError, msgspec.DecodeError):
        return None
    objects = _hold_objects(entries, checkout, tracked, "differing-in-copy")
    return CleanFiles(entries, b"", written, objects) if objects else None


def _hold_objects(
    entries: dict[bytes, bytes], checkout: Checkout, tracked: TrackedFiles, cache: str
) -> HeldObjects | None:
    """Hold a repository's objects, and remove the entries that they do not serve.

    Returns None if they cannot be used at all.
    """
    # A command can name any repository as an alternate, whose files a rewind would then hand it.
    if read_text(f"{checkout.common}/objects/info/alternates"):
        return None
    objects = tracked.objects_of(checkout.common)
    try:
        objects.keep(*os.path.split(checkout.common))
        places = _differing(entries, objects, tracked, objects.folder / cache)
    except (OSError, ValueError, RedeaError):
        return None
    names = list(entries) if places else []
    for place in places:
        del entries[names[place]]
    return objects


def _differing(
    entries: dict[bytes, bytes], objects: HeldObjects, tracked: TrackedFiles, cache: Path
) -> list[int]:
    """Return the positions of the entries whose objects are not held, or have another size.

    The `cache` for the answer lies beside the objects, so that it goes when they go.
    """
    pairs = [entry[STAT.size - 4 :] for entry in entries.values()]  # each size and id
    key = hashlib.sha256(b"".join(pairs)).digest()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        known, places = msgspec.msgpack.decode(cache.read_bytes(), type=tuple[bytes, list[int]])
        if known == key:
            return places
    with tracked.git.scratch(objects.objects) as git:
        ids = "\n".join([pair[4:].hex() for pair in pairs]).encode()
        sizes = git.run("cat-file", "--batch-check=%(objectsize)", "--buffer", data=ids)
    places = [
        place
        for place, (pair, size) in enumerate(zip(pairs, sizes.splitlines(), strict=True))
        if size != b"%d" % int.from_bytes(pair[:4])
    ]
    write_settings_file(cache, msgspec.msgpack.encode((key, places)), 0o600)
    return places


def _filters(
    entries: dict[bytes, bytes], top: str, common: str, attributes_file: str
) -> Iterator[tuple[str, IgnoreFile]]:
    """Yield each folder whose attributes name a filter, with the patterns of those lines."""
    files = [attributes_file, f"{common}/info/attributes", f"{top}/.gitattributes"]
    inner = (os.fsdecode(x) for x in entries if x.endswith(b"/" + _ATTRIBUTES))
    folders = dict.fromkeys(files, "") | {f"{top}/{x}": x[: -len(_ATTRIBUTES)] for x in inner}
    for file, folder in folders.items():
        if patterns := re.findall(_FILTERED, read_text(file)):
            # A macro may stand on any line, and a quoted pattern may have spaces.
            patterns = ["*" if x.startswith(("[attr]", '"')) else x for x in patterns]
            yield folder, parse_ignore_file(os.fsencode("\n".join(patterns)), folder)


def _is_filtered(filters: list[tuple[str, IgnoreFile]], path: str) -> bool:
    return is_ignored((file for folder, file in filters if path.startswith(folder)), path, False)
