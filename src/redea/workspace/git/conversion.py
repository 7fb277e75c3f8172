"""Converts files to the form in which git stores them, since a patch is applied to that form.

Git itself converts line ends, encodings and `$Id$`, in a temporary repository that has the user's
attributes and none of the user's filters. A filter is a program, so none is ever run.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping

from msgspec import Struct

from redea.workspace.git.program import Git, GitError, Scratch

ATTRIBUTES = ".gitattributes"
_LINE_ENDS = {"text", "eol", "crlf"}
_ENCODING = "working-tree-encoding"
_LFS_VERSION = b"version https://git-lfs.github.com/spec/v1\n"


class Repository(Struct, frozen=True):
    """What is known of the repository that holds a workspace. Paths start at its top."""

    prefix: str = ""  # leads to the workspace
    sha256: bool = False
    line_ends: tuple[tuple[str, str], ...] = ()  # git's settings for them
    attributes: Mapping[str, bytes] = {}  # each .gitattributes that may matter, by its folder
    info_attributes: bytes = b""
    user_attributes: bytes = b""
    staged: Mapping[bytes, str] = {}  # the id of each file in its index


def object_id(data: bytes, *, sha256: bool) -> str:
    content = b"blob %d\0%s" % (len(data), data)
    return hashlib.new("sha256" if sha256 else "sha1", content, usedforsecurity=False).hexdigest()


class Converter:
    """Converts the changes to some paths of a workspace. It waits for git, so use a thread."""

    def __init__(self, git: Git, repository: Repository, paths: Collection[str]) -> None:
        self._git, self._repository, self._paths = git, repository, paths
        self.sha256 = repository.sha256
        self._ask_git_once = functools.cache(self._ask_git)
        # The paths that a user should be told about:
        self.lfs: set[str] = set()  # the new side is the content, where git would store a pointer
        self.inexact: set[str] = set()  # a filter applies, or git could not convert a side
        self.alike: set[str] = set()  # the two sides differ only until they are converted

    def convert(self, path: str, old: bytes, new: bytes) -> tuple[bytes, bytes]:
        """Return the two sides of a change as a patch must have them. A missing file is empty."""
        name = self._repository.prefix + path
        try:
            attributes = self._attributes.get(name, {})
            if attributes.get("filter") == "lfs":
                # A new pointer is of no use without its content, and LFS lets content through.
                if _pointer(new) != new:
                    self.lfs.add(path)
                return old if self._is_staged(name, old) else _pointer(old), new
            if "filter" in attributes:
                self.inexact.add(path)
            is_text = self._repository.line_ends or _LINE_ENDS & attributes.keys()
            if (is_text and b"\r\n" in old + new) or {_ENCODING, "ident"} & attributes.keys():
                old, new = self._ask_git_once(path, old, new)
                if old == new:
                    self.alike.add(path)
        except GitError:
            self.inexact.add(path)
        return old, new

    @functools.cached_property
    def _attributes(self) -> dict[str, dict[str, str]]:
        """The attributes that are set or have a value, by the path from the top."""
        known, found = self._repository, dict[str, dict[str, str]]()
        if known.attributes or known.info_attributes or known.user_attributes:
            names = b"".join(os.fsencode(f"{known.prefix}{path}\0") for path in self._paths)
            with self._work_tree() as git:
                listed = git.run("check-attr", "--all", "--stdin", "-z", data=names)
            words = os.fsdecode(listed).split("\0")
            for name, key, value in zip(words[::3], words[1::3], words[2::3], strict=False):
                if value != "unset":
                    found.setdefault(name, {})[key] = value
        return found

    def _ask_git(self, path: str, old: bytes, new: bytes) -> tuple[bytes, bytes]:
        name = self._repository.prefix + path
        with self._work_tree() as git:

            def add(data: bytes) -> tuple[str, bytes]:
                printed = git.run("hash-object", "-w", "--stdin", f"--path={name}", data=data)
                added = printed.decode().strip()
                return added, git.run("cat-file", "blob", added)

            old_id, stored = add(old)
            # A file that was committed with its CRLFs keeps them, whatever the attributes say now.
            # Unless the index tells, that is one which a checkout would not have written.
            if stored != old and not self._is_staged(name, stored):
                checked_out = git.run("cat-file", "--filters", f"--path={name}", old_id)
                is_verbatim = self._is_staged(name, old) or checked_out != old
                if is_verbatim and _ENCODING not in self._attributes.get(name, {}):
                    return old, new
            try:
                return stored, add(new)[1]
            except GitError:  # it is not in the encoding that it should have
                self.inexact.add(path)
                return stored, new

    def _is_staged(self, name: str, data: bytes) -> bool:
        return self._repository.staged.get(os.fsencode(name)) == object_id(data, sha256=self.sha256)

    @contextlib.contextmanager
    def _work_tree(self) -> Iterator[Scratch]:
        """Make a repository whose work tree has nothing but the attributes."""
        known = self._repository
        with self._git.scratch(sha256=known.sha256) as git:
            tree = git.folder / "tree"
            tree.mkdir()
            files = {tree / folder / ATTRIBUTES: data for folder, data in known.attributes.items()}
            files[git.folder / "info/attributes"] = known.info_attributes
            files[users := git.folder / "user-attributes"] = known.user_attributes
            for file, data in files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
            settings = [("core.attributesfile", str(users)), *known.line_ends]
            environ = {"GIT_WORK_TREE": str(tree), "GIT_CONFIG_COUNT": str(len(settings))}
            for number, (key, value) in enumerate(settings):
                environ |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
            yield Scratch(tree, git.environ | environ)


def _pointer(data: bytes) -> bytes:
    """Return what Git LFS stores in place of a file."""
    if not data or (data.startswith(_LFS_VERSION) and len(data) < 1024):
        return data
    digest = hashlib.sha256(data).hexdigest().encode()
    return _LFS_VERSION + b"oid sha256:%s\nsize %d\n" % (digest, len(data))
