"""The repositories of one workspace: reading and holding them, and asking git about them."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from redea.files import read_regular, write_settings_file
from redea.session.changes import Version, digest_of
from redea.session.git import STASH, GitValue, common_folder
from redea.workspace.git.folder import LARGEST_FILE, GitFolder
from redea.workspace.git.objects import CopyBudget, HeldObjects, held_folder
from redea.workspace.git.program import Git, GitError, Scratch
from redea.workspace.git.reading import Reading
from redea.workspace.git.refs import PACKED, copied_tables

_SUBMODULE_MODE = b"160000"


class Repositories:
    """Reads, holds and queries the git folders of the workspace at `root`.

    Each method blocks, and takes a git folder by its path from the root, as the log spells it.
    """

    def __init__(self, root: str, git: Git, held: Path | None, copy: str = "") -> None:
        """Without `held`, nothing can be put back, except in a copy whose objects are still there.

        `copy` is the folder that keeps the copy, if the workspace is one.
        """
        self.root, self.git, self.held = root, git, held
        self.identity = copy or root  # the same in every process, which a copy's root is not
        self.can_restore = bool(held or copy)
        self._index_ids: dict[str, str] = {}  # by the digest of the file

    def folder(self, name: str) -> GitFolder:
        return GitFolder(self.root, name)

    def objects(self, name: str) -> HeldObjects:
        assert self.held
        return HeldObjects(held_folder(self.held, self.folder(common_folder(name)).path), self.git)

    def objects_folder(self, name: str, *, held: bool) -> str | Path:
        """Return the folder of a repository's held objects if there is one, or else its own."""
        own = f"{self.folder(common_folder(name)).path}/objects"
        return self.objects(name).objects if held and self.held else own

    def read(self, folders: Iterable[str], pointers: Collection[str]) -> list[Reading]:
        """Read these folders and those inside them. Of `pointers`, only the `.git` file is read."""
        names, readings, budget = sorted(folders), [], CopyBudget()
        for name in names:
            readings.append(reading := Reading(self.folder(name)))
            try:
                if name in pointers:
                    reading.read_pointer()
                else:
                    self._read(reading, budget)
            except (OSError, GitError) as error:
                cause = error.strerror if isinstance(error, OSError) else str(error)
                reading.failure = f"Git's data in {reading.folder.path} was not recorded: {cause}"
            names += (inner for inner in reading.inner if inner not in names)
        return readings

    def _read(self, reading: Reading, budget: CopyBudget) -> None:
        folder, entries = reading.folder, reading.entries
        reading.read(common := self.folder(common_folder(folder.name)))
        objects: str | Path = f"{common.path}/objects"
        if self.held and entries:
            (held := self.objects(folder.name)).keep(common.root, common.below, budget)
            objects = held.objects
        if reading.has_tables:
            with copied_tables(folder, self.git, objects, sha256=reading.is_sha256) as tables:
                reading.add_refs(tables.read())
                reading.add_stash(tables.stash_log() if STASH in entries else b"")
        if index := entries.get("index"):
            if index.blob not in self._index_ids:
                self._index_ids[index.blob] = self._index_id(reading)
            entries["index"] = GitValue(self._index_ids[index.blob], index.blob)

    def _index_id(self, reading: Reading) -> str:
        """Return a digest of what is staged. The file's own changes with each `git status`."""
        files = {name: data for name, (_, data) in reading.contents.items()}
        try:
            return digest_of(self._list_index(files, sha256=reading.is_sha256))
        except GitError:
            return reading.entries["index"].blob

    def _list_index(self, files: Mapping[str, bytes], *, sha256: bool) -> bytes:
        with self.git.scratch(sha256=sha256) as git:
            for name in files:
                if name == "index" or name.startswith("sharedindex."):
                    (git.folder / name).write_bytes(files[name])
            is_sparse = b"sdir\0\0\0\0" in files["index"]
            sparse = ["-c", "core.sparseCheckout", "-c", "core.sparseCheckoutCone"]
            words = ["ls-files", "-svz"]
            if is_sparse:
                words = [*sparse, "-c", "index.sparse", *words, "--sparse"]
            return git.run(*words)

    def staged_objects(self, name: str, index: bytes, *, sha256: bool) -> set[str]:
        """Return the objects that an index names, or none if git cannot read it."""
        folder = self.folder(name)
        files = {x: folder.read(x) for x in folder.names("") if x.startswith("sharedindex.")}
        try:
            lines = self._list_index({**files, "index": index}, sha256=sha256).split(b"\0")[:-1]
        except GitError:
            return set()
        rows = (line.split(b" ", 3) for line in lines)
        return {target.decode() for _, mode, target, _ in rows if mode != _SUBMODULE_MODE}

    def missing(self, name: str, ids: Collection[str], *, held: bool) -> set[str]:
        """Return those objects that are not held, or that the repository itself lacks."""
        if not ids:
            return set()
        try:
            with self._scratch(name, ids, held=held) as git:
                words = ["cat-file", "--batch-check=%(objectname)", "--buffer"]
                found = git.run(*words, data="\n".join(ids).encode())
        except GitError:
            return set(ids)
        return set(ids) - set(os.fsdecode(found).split("\n"))

    def repair(self, name: str, tips: Collection[str], sizes: Mapping[str, int] | None) -> bool:
        """Put the held objects back if the history of `tips` lacks any. Returns whether it did.

        `sizes` are those that some object files had. If they are all unchanged, nothing is checked.
        """
        now = {path: os.lstat(path).st_size for path in sizes or () if os.path.lexists(path)}
        if now == sizes or not (tips := set(tips) - self.missing(name, tips, held=True)):
            return False
        folder = self.folder(name)
        is_partial = any(x.endswith(".promisor") for x in folder.names("objects/pack"))
        words = ["rev-list", "--stdin", "--objects", "--quiet"]
        if is_partial:
            words.append("--missing=allow-any")
        # A file of another size is damaged. If some are only gone, git may have repacked them.
        with contextlib.suppress(GitError), self._scratch(name, tips, held=False) as git:
            if now.items() <= (sizes or {}).items():
                git.run(*words, data="\n".join(tips).encode())
                return False
        return self.objects(name).put_back(folder.root, folder.below)

    def pushed(
        self,
        name: str,
        leaving: Collection[str],
        staying: Iterable[str],
        remote: Mapping[str, str],
        since: float,
    ) -> tuple[list[str], list[str]]:
        """Return the pushed commits that only `leaving` leads to, and the refs that have them.

        `remote` has the commit of each remote-tracking ref. A commit made before `since` does not
        count, since it came from the remote, as by a clone or a pull.
        """
        asked = "\n".join([*leaving, *(f"^{commit}" for commit in staying)]).encode()
        max_age = f"--max-age={int(since)}"
        listing = ["rev-list", "--ignore-missing", "--topo-order", max_age, "--stdin"]
        with self._scratch(name, leaving, held=True) as git:
            lines = (f"{commit} {ref}\n" for ref, commit in remote.items())
            (git.folder / PACKED).write_bytes(os.fsencode("".join(lines)))
            unpushed = set(git.run(*listing, "--not", "--remotes", data=asked).split())
            found = [x.decode() for x in git.run(*listing, data=asked).split() if x not in unpushed]
            words = ["for-each-ref", "--format=%(refname:lstrip=2)", "--contains"]
            return found, os.fsdecode(git.run(*words, found[-1])).split() if found else []

    @contextlib.contextmanager
    def _scratch(self, name: str, ids: Collection[str], *, held: bool) -> Iterator[Scratch]:
        folder = self.folder(common_folder(name))
        objects = self.objects_folder(name, held=held)
        with self.git.scratch(objects, sha256=len(next(iter(ids))) == 64) as git:
            (git.folder / "shallow").write_bytes(folder.read("shallow"))
            yield git

    def hold_setup(self, name: str, version: Version, data: bytes) -> str:
        """Hold a config, a hook or a pointer, and return the name of the held file."""
        packed = msgspec.msgpack.encode((version, data))
        file = self._setup_folder(name) / digest_of(packed)
        if self.held_setup(name, file.name) is None:
            write_settings_file(file, packed, 0o600)
        return file.name

    def held_setup(self, name: str, held: str) -> tuple[Version, bytes] | None:
        """Return what `hold_setup` was given, unless that is gone or damaged."""
        if not self.held:
            return None
        packed = read_regular(self._setup_folder(name) / os.path.basename(held), LARGEST_FILE)
        if packed is None or digest_of(packed) != held:
            return None
        return msgspec.msgpack.decode(packed, type=tuple[Version, bytes])

    def _setup_folder(self, name: str) -> Path:
        return self.objects(name).folder / "setup"
