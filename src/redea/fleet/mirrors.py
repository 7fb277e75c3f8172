"""A worker's cache of the commits that it has fetched, from which it makes checkouts.

A repository is hostile, so nothing in it is run.
"""

import asyncio
import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from redea.errors import EnvironmentFault, RedeaError
from redea.service.remote_git import (
    COMMIT,
    LOOK_UP_TIME,
    REMOTE,
    SILENCE,
    GitError,
    Stalled,
    run_git,
    running_git,
)
from redea.session.events import Submitted
from redea.settings.declare import Settings
from redea.workspace.settings import MAX_FILES, MAX_TOTAL_MB

_PAUSES = (1, 4)  # between attempts to fetch
# The files of rules that git reads by default are the worker's, and must not shape a task's result.
_CHECKOUT_CONFIG = f"""\
[user]
\tname = redea
\temail = redea@localhost
[core]
\tattributesFile = {os.devnull}
\texcludesFile = {os.devnull}
\tautocrlf = false
\teol = lf
"""


class Mirrors:
    """Keeps one bare repository for each that tasks name."""

    def __init__(self, folder: Path, environ: Mapping[str, str], settings: Settings) -> None:
        self._folder, self._environ, self._settings = folder, environ, settings
        self._locks: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failures: dict[Path, tuple[float, str, RedeaError]] = {}  # when, and of which commit

    async def check_out(self, task: Submitted, target: Path) -> bytes:
        """Check a task's commit out at `target`. Returns its paths, each ended by a NUL."""
        mirror = await self._fetched(task.repo, task.commit)
        try:
            return await _clone(without_git_config(self._environ), mirror, task.commit, target)
        except GitError as error:
            raise RedeaError(f"The worker cannot check out {task.commit[:12]}: {error}.") from None

    @contextlib.asynccontextmanager
    async def scratch(self, task: Submitted) -> AsyncIterator[Path]:
        """Make a temporary bare repository, which can read the history of a task's commit."""
        mirror = await self._fetched(task.repo, task.commit)
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            await _init(
                without_git_config(self._environ), task.commit, folder := Path(name), "--bare"
            )
            _borrow(mirror, folder)
            yield folder

    async def _fetched(self, repo: str, commit: str) -> Path:
        """Return the repository's mirror, once it has the commit."""
        # `submit` has checked both, but anyone who can write to the store can make a task.
        is_address = REMOTE.fullmatch(repo) or repo.startswith("/")
        if not (is_address and COMMIT.fullmatch(commit)) or repo.startswith("-"):
            raise RedeaError("The task names no repository and commit. Submit it again.")
        name = hashlib.sha256(os.fsencode(f"{len(commit)} {repo}")).hexdigest()[:32]
        mirror, asked = self._folder / name, time.monotonic()
        async with self._locks[mirror]:
            # Those that waited for a fetch of the same commit share its failure.
            if (last := self._failures.get(mirror)) and last[0] > asked and last[1] == commit:
                raise last[2]
            try:
                await self._fetch(mirror, repo, commit)
            except GitError as error:
                failure = await self._explain(error, repo, commit)
                self._failures[mirror] = time.monotonic(), commit, failure
                raise failure from None
        return mirror

    async def _explain(self, error: GitError, repo: str, commit: str) -> RedeaError:
        """The error for a failed fetch.

        If this worker can read the repository, the task is at fault. Otherwise the worker is.
        """
        if not isinstance(error, Stalled):
            with contextlib.suppress(GitError):
                await run_git(self._environ, "ls-remote", "--", repo, "HEAD", seconds=LOOK_UP_TIME)
                return RedeaError(
                    f"The worker cannot check out {commit[:12]} of {repo}: {error}. See that it "
                    "is pushed, to a complete repository, and resume."
                )
        remedy = "Check the address, and give the worker a git login for it."
        return EnvironmentFault("fetch", f"It cannot read {repo}: {error}. {remedy}")

    async def _fetch(self, mirror: Path, repo: str, commit: str) -> None:
        environ, pinned = self._environ, f"refs/pinned/{commit}"
        if (mirror / pinned).exists():
            return
        if not mirror.exists():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as draft:
                await _init(without_git_config(environ), commit, Path(draft, "new"), "--bare")
                with contextlib.suppress(OSError):  # another worker of this machine was first
                    os.rename(Path(draft, "new"), mirror)
        for pause in (*_PAUSES, None):
            try:
                await _download(environ, mirror, repo, commit)
                break
            except GitError as error:
                if pause is None or isinstance(error, Stalled):
                    raise
                await asyncio.sleep(pause)
        await self._check_size(mirror, commit)
        await run_git(environ, "-C", mirror, "update-ref", pinned, commit)

    async def _check_size(self, mirror: Path, commit: str) -> None:
        """Refuse a commit over the limits. A few objects can describe more than any disk holds."""
        files, room = self._settings[MAX_FILES], self._settings[MAX_TOTAL_MB] << 20
        words = "-C", mirror, "ls-tree", "-r", "-t", "-l", commit
        async with running_git(self._environ, *words) as listing:
            async for line in listing:
                size = line.split(maxsplit=4)[3]
                files, room = files - 1, room - (int(size) if size.isdigit() else 0)
                if files < 0 or room < 0:
                    limit = MAX_FILES if files < 0 else MAX_TOTAL_MB
                    raise RedeaError(
                        f"Commit {commit[:12]} is over the worker's {limit.key} of "
                        f"{self._settings[limit]:,}. Raise that on the workers, and resume."
                    )


async def _download(environ: Mapping[str, str], mirror: Path, repo: str, commit: str) -> None:
    flags = "--progress", "--keep", "--update-shallow", "--no-tags"
    fetch = "-C", mirror, "fetch", *flags, "--", repo
    try:
        await run_git(environ, *fetch, commit, seconds=SILENCE)
    except Stalled:
        raise
    except GitError:  # some servers give only what a ref names
        everything = "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"
        await run_git(environ, *fetch, *everything, seconds=SILENCE)
    await run_git(environ, "-C", mirror, "cat-file", "-e", f"{commit}^{{commit}}")


def without_git_config(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which git is the same on every worker, and knows no filter."""
    kept = {k: v for k, v in environ.items() if k == "GIT_EXEC_PATH" or not k.startswith("GIT_")}
    no_system = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    return kept | no_system | {"GIT_CONFIG_GLOBAL": os.devnull}


async def _init(environ: Mapping[str, str], commit: str, folder: Path, *flags: str) -> None:
    hashes = "sha1" if len(commit) == 40 else "sha256"
    await run_git(environ, "init", "-q", "--template=", f"--object-format={hashes}", *flags, folder)


def _borrow(mirror: Path, git_folder: Path) -> Path:
    """Let a new repository read the mirror's objects, until the file that is returned is gone."""
    if (mirror / "shallow").exists():
        shutil.copy(mirror / "shallow", git_folder)
    (link := git_folder / "objects/info/alternates").write_bytes(bytes(mirror / "objects") + b"\n")
    return link


async def _clone(environ: Mapping[str, str], mirror: Path, commit: str, target: Path) -> bytes:
    """Make a clone that has only this commit's history, and shares no file with the mirror."""
    await _init(environ, commit, target)
    own = target / ".git"
    borrowed = _borrow(mirror, own)
    with (own / "config").open("a") as config:
        config.write(_CHECKOUT_CONFIG)
    (own / "info").mkdir(exist_ok=True)
    (own / "info/attributes").write_text("* -ident\n")  # or the patch would not apply
    await run_git(environ, "-C", target, "checkout", "-q", "-B", "redea", commit)
    await run_git(environ, "-C", target, "repack", "-q", "-a", "-n", "--window=0")
    borrowed.unlink()
    return os.fsencode(await run_git(environ, "-C", target, "ls-files", "-z"))
