"""Makes and mounts one copy.

Where overlays work, a copy is a writable layer over a cached checkout of the recorded tree. Small
unrecorded files and folders are copied into the layer. Large files are linked into a read-only one.
Large folders are *borrowed*: mounted from the parent, each under a layer of its own. Elsewhere
every file is copied. What is hidden from the agent is never copied, and the sandbox covers it in
what is borrowed.

A git folder that lies outside the workspace gets an overlay of its own, kept in `git/`.

A copy exists once its description is on disk. Until then, making it starts over.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from redea.checkouts import Checkout
from redea.files import write_settings_file
from redea.session.changes import Change, digest_of
from redea.workspace.contract import Blobs, Hides, nothing_hidden
from redea.workspace.copies.checkouts import Checkouts
from redea.workspace.copies.copying import copy_paths, is_opaque, make_stand_ins
from redea.workspace.copies.mounting import MountHelper, MountRefused
from redea.workspace.copies.relocating import give_own_repository, relocate
from redea.workspace.copies.unrecorded import choose_sources, is_git_lock
from redea.workspace.disk import opened_folder, remove_folder, run_in_thread, sync_all
from redea.workspace.paths import decode_path, encode_path, parents
from redea.workspace.restore import apply

DESCRIPTION_FILE = "view.json"
_WRITABLE = ("files", "layer*/upper", "git/layer*/upper")  # the parts of a copy's folder


class ParentFiles(Struct, frozen=True):
    """The parent's files just after a scan, from which a new copy is made."""

    manifest: str  # the baseline, amended with all changes and adoptions since
    unrecorded: Sequence[str]  # from its recorder
    hides: Hides = nothing_hidden
    stand_ins: Sequence[str] = ()  # hidden files that git would otherwise take for deleted
    checkout: Checkout | None = None  # git's work tree that the real folder is in
    git_path: str = os.defpath  # where the host finds a git that it can trust


class CopyDescription(Struct, omit_defaults=True):
    """How to mount a copy again. It is stored in the copy's folder."""

    checkout: str | None = None  # the manifest under the overlay, or None for a plain copy
    borrowed: list[str] = []
    git: str = ""  # the git folder outside the workspace that it has an overlay on
    git_borrowed: list[str] = []
    is_relocated: bool = False  # it works at a path of its own, and is never mounted


def read_description(folder: Path) -> CopyDescription | None:
    """Return the description of the copy in a folder, or None if it has no whole copy."""
    try:
        return msgspec.json.decode((folder / DESCRIPTION_FILE).read_bytes(), type=CopyDescription)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def is_own_change(folder: Path, borrowed: Sequence[str], path: str) -> bool:
    """Return whether the copy in `folder` can itself have changed a path.

    In a borrowed folder the parent's changes show through, so its layer must have a trace of it.
    """
    top = next((top for top in borrowed if f"{path}/".startswith(f"{top}/")), None)
    if top is None:
        return True
    upper, below = f"{_layer_of(folder, top)}/upper", decode_path(path[len(top) + 1 :])
    for name in (below, *parents(below)) if below else ():
        with contextlib.suppress(OSError):
            mode = os.lstat(f"{upper}/{name}").st_mode
            if name == below or not stat.S_ISDIR(mode) or is_opaque(upper, name):
                return True
    return False


def _layer_of(folder: Path, borrowed: str) -> str:
    return f"{folder}/layer-{digest_of(borrowed.encode())[:16]}"


class CopyBuilder:
    """Fills and mounts the copy that is kept in `folder`.

    `source` is where the host finds the parent's files, and `parent_namespace` is the process that
    keeps them mounted, if the parent works on a copy too.
    """

    def __init__(
        self,
        folder: Path,
        workspace: str,
        source: str,
        parent_namespace: int | None,
        checkouts: Checkouts,
    ) -> None:
        self.folder, self.workspace, self.source = folder, workspace, source
        self.parent_namespace, self.checkouts = parent_namespace, checkouts
        self._helper: MountHelper | None = None
        self._git_helper: MountHelper | None = None

    @property
    def namespace(self) -> int | None:
        return self._helper.pid if self._helper else None

    def root(self, description: CopyDescription) -> str:
        """Return where the host finds the copy's files."""
        is_overlaid = self.namespace and (description.checkout or description.git)
        return _seen_by(self.namespace, self.workspace) if is_overlaid else f"{self.folder}/files"

    def cache(self, description: CopyDescription) -> Path:
        """Return the recorder's cache folder. All copies on one checkout can share it."""
        name = description.checkout
        return (self.checkouts.folder / name if name else self.folder) / "cache"

    def start_helper(self) -> MountHelper:
        self._helper = self._helper or MountHelper()
        return self._helper

    async def unmount(self) -> None:
        helpers, self._helper, self._git_helper = (self._helper, self._git_helper), None, None
        for helper in filter(None, helpers):
            await helper.close()

    async def probe(self) -> None:
        """Raise `MountRefused` if overlays do not work here, before a checkout is wasted."""
        (empty := self.folder / "empty").mkdir()
        try:
            await self.start_helper().mount(None, self.workspace, [empty], self.folder / "layer")
        finally:
            await self.unmount()

    async def join(self, other: int) -> bool:
        """Share the mounts of another process that has the copy open. False if it has ended."""
        try:
            await self.start_helper().join(other)
        except MountRefused:
            await self.unmount()
        return self.namespace is not None

    async def mount(self, description: CopyDescription) -> None:
        """Mount an existing copy. A plain one that cannot be mounted stays at its own path."""
        try:
            if description.git:
                helper = await self._mount_git(description.git)
                await _borrow(helper, self.folder / "git", description.git_borrowed)
            await self._mount_base(description)
            await _borrow(self.start_helper(), self.folder, description.borrowed)
        except MountRefused:
            await self.unmount()
            if description.checkout or description.git:
                raise

    async def make_overlay(
        self, checkout: str, changes: list[Change], origin: ParentFiles, blobs: Blobs
    ) -> None:
        """Make the copy from a checkout, the changes since, and the unrecorded paths."""

        def hides(path: str) -> bool:
            return origin.hides(path) or is_git_lock(path)

        description, paths = CopyDescription(checkout), map(decode_path, origin.unrecorded)
        await self._overlay_outside_git(description, origin.checkout)
        sources = await run_in_thread(
            lambda: choose_sources(self.source, paths, hides, is_git=False)
        )
        await self._link(self.source, sources.linked, self.folder)
        await self._mount_base(description)
        await apply(root := self.root(description), changes, blobs)
        await copy_paths(self.source, root, sources.copied, hides)
        large = list(map(encode_path, sources.borrowed))
        refused = await _borrow(self.start_helper(), self.folder, large)
        await copy_paths(self.source, root, refused, hides)
        await run_in_thread(make_stand_ins, self.source, root, origin.stand_ins)
        description.borrowed = [path for path in large if decode_path(path) not in refused]
        await self._finish(description)

    async def _overlay_outside_git(
        self, description: CopyDescription, checkout: Checkout | None
    ) -> None:
        """Keep the copy's commits apart, if the workspace is a subfolder or linked work tree."""
        if not checkout:
            return
        both = checkout.common, self.workspace
        if os.path.commonpath(both) in both:  # one is inside the other
            return

        def hides(path: str) -> bool:
            return path.endswith(".lock")

        source, folder = _seen_by(self.parent_namespace, checkout.common), self.folder / "git"
        names = os.listdir(source)
        sources = await run_in_thread(lambda: choose_sources(source, names, hides, is_git=True))
        await self._link(source, sources.linked, folder)
        helper = await self._mount_git(checkout.common)
        large = list(map(encode_path, sources.borrowed))
        refused = await _borrow(helper, folder, large)
        target = _seen_by(helper.pid, checkout.common)
        await copy_paths(source, target, [*sources.copied, *refused], hides)
        description.git = checkout.common
        description.git_borrowed = [path for path in large if decode_path(path) not in refused]

    async def make_plain(self, origin: ParentFiles, private: Collection[str], mount: bool) -> None:
        """Make the copy by copying every file, apart from the hidden and the `private` ones."""

        def hides(path: str) -> bool:
            return path in private or origin.hides(path) or is_git_lock(path)

        os.mkdir(root := f"{self.folder}/files")
        await copy_paths(self.source, root, hides=hides)
        await run_in_thread(make_stand_ins, self.source, root, origin.stand_ins)
        checkout = origin.checkout
        if not mount:
            old = self.workspace if self.parent_namespace else self.source
            await run_in_thread(relocate, root, old)
            if checkout and checkout.top == self.source and os.path.isfile(f"{root}/.git"):
                await give_own_repository(root, checkout, origin.git_path)
        await self._finish(CopyDescription(is_relocated=not mount))

    async def make_like(self, other: Path, description: CopyDescription) -> None:
        """Make the copy from another of the same workspace, which need not be mounted."""
        for top in (top for pattern in _WRITABLE for top in other.glob(pattern)):
            (target := self.folder / top.relative_to(other)).mkdir(parents=True)
            target.chmod(stat.S_IMODE(top.stat().st_mode))
            await copy_paths(str(top), str(target), hides=is_git_lock, is_layer=top.name == "upper")
        for part in ("linked", "git/linked"):
            await run_in_thread(_link_tree, other / part, self.folder / part)
        if description.is_relocated:
            await run_in_thread(relocate, f"{self.folder}/files", f"{other}/files")
        await self._finish(description)

    async def flatten(self, description: CopyDescription, hides: Hides) -> None:
        """Turn the copy into a plain one at a path of its own, for any program to open."""
        files = self.folder / "files"
        if description.checkout:
            await self.mount(description)
            await run_in_thread(remove_folder, files)
            files.mkdir()
            await copy_paths(self.root(description), str(files), hides=hides)
        await self.unmount()
        await run_in_thread(relocate, str(files), self.workspace)
        await self._finish(CopyDescription(is_relocated=True))
        for layer in [*self.folder.glob("layer*"), self.folder / "linked"]:
            await run_in_thread(remove_folder, layer)

    async def _link(self, source: str, paths: Sequence[str], folder: Path) -> None:
        (folder / "linked").mkdir(parents=True)
        await run_in_thread(self.checkouts.link, source, paths, folder / "linked")

    async def _mount_git(self, path: str) -> MountHelper:
        self._git_helper = helper = MountHelper()
        folder = self.folder / "git"
        await helper.mount(self.parent_namespace, path, [folder / "linked"], folder / "layer")
        return helper

    async def _mount_base(self, description: CopyDescription) -> None:
        above = self._git_helper.pid if self._git_helper else self.parent_namespace
        lowers, layer = [self.folder / "files"], None
        if description.checkout:
            lowers = [self.checkouts.folder / description.checkout / "files"]
            if (linked := self.folder / "linked").exists():  # which those of version 0.1.0 lack
                lowers.insert(0, linked)
            layer = self.folder / "layer"
        await self.start_helper().mount(above, self.workspace, lowers, layer)

    async def _finish(self, description: CopyDescription) -> None:
        """Sync the files, and then write the description, with which the copy exists."""
        # A file that lost its content in a power cut would pass for one that was emptied.
        await run_in_thread(sync_all, str(self.folder))
        data = msgspec.json.encode(description)
        await run_in_thread(write_settings_file, self.folder / DESCRIPTION_FILE, data, 0o600)
        with opened_folder(str(self.folder), "") as folder:
            os.fsync(folder)


def _seen_by(process: int | None, path: str) -> str:
    """Return where the host finds what a process with mounts of its own has at a path."""
    return f"/proc/{process}/root{path}" if process else path


async def _borrow(helper: MountHelper, folder: Path, paths: Sequence[str]) -> list[str]:
    return await helper.borrow({decode_path(path): _layer_of(folder, path) for path in paths})


def _link_tree(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=os.link)
