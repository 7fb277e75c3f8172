"""Runs git on the host, in temporary repositories that no command can have configured."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from redea.checkouts import upwards
from redea.errors import RedeaError

SYSTEM_PATH = f"{os.defpath}:/usr/local/bin:/opt/homebrew/bin:/run/current-system/sw/bin"


class GitError(RedeaError):
    """Git is missing, or failed."""


class Scratch(Struct, frozen=True):
    """A temporary bare repository."""

    folder: Path
    environ: dict[str, str]

    def run(self, *words: str, data: bytes = b"", environ: dict[str, str] | None = None) -> bytes:
        """Run git with `data` as its input, and return its output."""
        try:
            done = subprocess.run(
                ["git", *words],
                input=data,
                env=self.environ | (environ or {}),
                cwd=self.folder,
                capture_output=True,
            )
        except OSError as error:
            raise GitError(f"Cannot run git: {error.strerror}. Install it.") from None
        if done.returncode:
            raise GitError(f"`git {words[0]}` failed: {os.fsdecode(done.stderr).strip()[-300:]}")
        return done.stdout

    def stream(self, *words: str) -> Iterator[bytes]:
        """Run git, and yield its output in pieces."""
        quiet = subprocess.DEVNULL
        try:
            process = subprocess.Popen(
                ["git", *words], env=self.environ, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet
            )
        except OSError as error:
            raise GitError(f"Cannot run git: {error.strerror}. Install it.") from None
        with process:
            while process.stdout and (piece := process.stdout.read(1 << 20)):
                yield piece
        if process.returncode:
            raise GitError(f"`git {words[0]}` failed.")


class Git(Struct, frozen=True):
    """The host's git. No command may be able to write to `private`, or to a folder of `path`."""

    private: Path
    path: str = SYSTEM_PATH

    @contextlib.contextmanager
    def scratch(
        self, objects: str | Path = "", *, sha256: bool = False, reftable: bool = False
    ) -> Iterator[Scratch]:
        """Make a repository with no refs, which reads the objects in a folder."""
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="git-", dir=self.private) as name:
            folder = Path(name)
            (folder / "refs").mkdir()
            (folder / "objects").mkdir()
            (folder / "HEAD").write_text("ref: refs/heads/.invalid\n")
            (folder / "config").write_bytes(plain_config(sha256=sha256, reftable=reftable))
            environ = {
                "PATH": self.path,
                "GIT_DIR": name,
                "GIT_OBJECT_DIRECTORY": str(objects or folder / "objects"),
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_ALLOW_PROTOCOL": "",
            }
            yield Scratch(folder, environ)


def safe_path(path: str, writable: Iterable[str]) -> str:
    """Return a PATH without the folders that are in one of these, or are reached through one."""
    tops = tuple(os.path.join(os.path.realpath(top), "") for top in writable)
    safe = (
        folder
        for folder in path.split(":")
        if folder.startswith("/")
        and not any(f"{os.path.realpath(step)}/".startswith(tops) for step in upwards(folder))
    )
    return ":".join(safe) or SYSTEM_PATH


def uses_sha256(config: bytes) -> bool:
    """Return whether the repository with this config names its objects by SHA-256."""
    return re.search(rb"(?i)objectformat *= *sha256", config) is not None


def plain_config(*, sha256: bool, reftable: bool) -> bytes:
    """Return the smallest config with which git opens a repository."""
    extensions = b"\tobjectformat = sha256\n" * sha256 + b"\trefstorage = reftable\n" * reftable
    core = b"[core]\n\trepositoryformatversion = %d\n" % bool(extensions)
    return core + (extensions and b"[extensions]\n" + extensions)
