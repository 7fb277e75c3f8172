"""Pins a ref to a commit, and checks it out. A repository is hostile, so nothing in it is run."""

import asyncio
import contextlib
import fnmatch
import hashlib
import os
import re
import shutil
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from redea.config.declarations import FLEET_REPOS
from redea.errors import RedeaError, UsageError
from redea.processes import async_child
from redea.settings.declare import Settings
from redea.text import one_line
from redea.workspace.settings import MAX_FILES, MAX_TOTAL_MB

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_REMOTE = re.compile(r"(https?|ssh|git|file)://.*|[\w.@-]+:(?!:|//).*")
_CREDENTIALS = re.compile(r"https?://[^/]*@|ssh://[^/]*:[^/]*@")
_LOOK_UP_TIME = 30
_SILENCE = 60
_LOCAL_TIME = 1800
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


class GitError(RedeaError):
    pass


class _Stalled(GitError):
    pass


@contextlib.asynccontextmanager
async def _running(
    environ: Mapping[str, str], *words: str | Path, seconds: float
) -> AsyncIterator[asyncio.StreamReader]:
    """Start git and give its output, which must be read to its end."""
    kept = {
        k: v for k, v in environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    kept |= {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file"}
    kept |= {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": str(_SILENCE * 2)}
    if not shutil.which("git", path=kept.get("PATH", os.defpath)):
        raise UsageError("The fleet needs git, which is not on PATH. Install it.")
    with tempfile.TemporaryFile() as complaints:
        async with async_child(  # in a new session, so ssh has no terminal to ask on
            ["git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", *words],
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=complaints,
            env=kept,
            umask=0o022,
        ) as git:
            assert git.stdout is not None
            try:
                async with asyncio.timeout(seconds) as limit:
                    watch = asyncio.create_task(_extend(limit, complaints.fileno(), seconds))
                    try:
                        yield git.stdout
                        await git.wait()
                    finally:
                        watch.cancel()
            except TimeoutError:
                raise _Stalled(f"git made no progress for {seconds:g} seconds") from None
            finally:
                if git.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(git.pid, signal.SIGKILL)
                    await git.communicate()
        if git.returncode:
            complaints.seek(max(complaints.seek(0, os.SEEK_END) - 4000, 0))
            said = re.findall(
                r"(?m)^(?:fatal|error|ssh): (.*)", complaints.read().decode(errors="replace")
            )
            raise GitError(one_line("; ".join(said[:2]) or "git failed", 400).rstrip("."))


async def _extend(limit: asyncio.Timeout, progress: int, seconds: float) -> None:
    """Put the time limit off for as long as git reports progress."""
    size = 0
    while True:
        await asyncio.sleep(1)
        if size != (size := os.fstat(progress).st_size) and not limit.expired():
            limit.reschedule(asyncio.get_running_loop().time() + seconds)


async def _git(environ: Mapping[str, str], *words: str | Path, seconds: float = _LOCAL_TIME) -> str:
    async with _running(environ, *words, seconds=seconds) as output:
        return os.fsdecode(await output.read()).removesuffix("\n")


async def pin(environ: Mapping[str, str], repo: str, ref: str) -> tuple[str, str]:
    """Return the repository as a worker will name it, and the commit that `ref` stands for now."""
    if _CREDENTIALS.match(repo):
        raise UsageError(
            "The repository's URL holds credentials, which would be stored. Leave them out, and "
            "give the workers a git credential helper or an SSH key."
        )
    if not (repo and ref and f"{repo}{ref}".isprintable()) or "-" in (repo[0], ref[0]):
        raise UsageError("--repo takes a git URL or a folder, and --ref a branch, tag or commit.")
    folder = os.path.realpath(os.path.expanduser(repo))
    try:
        if os.path.isdir(folder):
            return await _pin_here(environ, folder, ref)
        if not _REMOTE.fullmatch(repo):
            raise UsageError(f"{repo} is neither a folder nor an https, ssh, git or file URL.")
        listed = await _git(environ, "ls-remote", repo, ref, f"{ref}^{{}}", seconds=_LOOK_UP_TIME)
    except GitError as error:
        raise UsageError(f"Cannot read the repository {repo}: {error}.") from None
    known = {name: commit for commit, name in (line.split("\t") for line in listed.splitlines())}
    names = (f"{start}{ref}" for start in ("", "refs/", "refs/tags/", "refs/heads/"))
    found = (known.get(f"{name}^{{}}", known[name]) for name in names if name in known)
    if not _COMMIT.fullmatch(commit := next(found, ref)):
        raise UsageError(f"{repo} has no `{ref}`. Give --ref a branch, a tag or a full commit id.")
    return repo, commit


async def _pin_here(environ: Mapping[str, str], folder: str, ref: str) -> tuple[str, str]:
    own = await _git(environ, "-C", folder, "rev-parse", "--absolute-git-dir")
    if own != folder and not os.path.lexists(f"{folder}/.git"):
        raise UsageError(f"{folder} is inside a repository. Give --repo the repository's root.")
    try:
        words = "rev-parse", "--verify", "-q", f"{ref}^{{commit}}"
        return folder, await _git(environ, "-C", folder, *words, seconds=_LOOK_UP_TIME)
    except GitError:
        raise UsageError(
            f"{folder} has no commit `{ref}`. Commit, or give another --ref."
        ) from None


class Mirrors:
    """A worker's cache of the commits that it has fetched."""

    def __init__(self, folder: Path, environ: Mapping[str, str], settings: Settings) -> None:
        self._folder, self._environ, self._settings = folder, environ, settings
        self._locks: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failures: dict[Path, tuple[float, str, str]] = {}

    async def check_out(self, repo: str, commit: str, target: Path) -> bytes:
        """Check a commit out at `target`. Returns its paths, each ended by a NUL."""
        self._check(repo, commit)
        name = hashlib.sha256(os.fsencode(f"{len(commit)} {repo}")).hexdigest()[:32]
        mirror, asked = self._folder / name, time.monotonic()
        try:
            async with self._locks[mirror]:
                # Those that waited for a fetch of the same commit share its failure.
                failed_at, failed, failure = self._failures.get(mirror, (0.0, "", ""))
                if failed_at > asked and failed == commit:
                    raise GitError(failure)
                try:
                    await self._fetch(mirror, repo, commit)
                except GitError as error:
                    self._failures[mirror] = time.monotonic(), commit, str(error)
                    raise
            return await _clone(_pristine(self._environ), mirror, commit, target)
        except GitError as error:
            raise RedeaError(
                f"The worker cannot check out {commit[:12]} of {repo}: {error}. See that it "
                "is pushed, to a complete repository that workers can read, and resume."
            ) from None

    def _check(self, repo: str, commit: str) -> None:
        plain = _REMOTE.fullmatch(repo) or repo.startswith("/")
        if not (plain and _COMMIT.fullmatch(commit)) or repo.startswith("-"):
            raise RedeaError("The task names no repository and commit. Submit it again.")
        climbs = re.search(r"(^|[/:])(\.|%2e){2}(/|%2f|$)", repo, re.IGNORECASE)
        patterns = self._settings[FLEET_REPOS]
        if not any(p == "*" or (fnmatch.fnmatchcase(repo, p) and not climbs) for p in patterns):
            raise RedeaError(f"The worker's {FLEET_REPOS.key} does not allow {repo}.")

    async def _fetch(self, mirror: Path, repo: str, commit: str) -> None:
        environ, pinned = self._environ, f"refs/pinned/{commit}"
        if (mirror / pinned).exists():
            return
        if not mirror.exists():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as draft:
                await _init(_pristine(environ), commit, Path(draft, "new"), "--bare")
                with contextlib.suppress(OSError):  # another worker of this machine was first
                    os.rename(Path(draft, "new"), mirror)
        for pause in (*_PAUSES, None):
            try:
                await _download(environ, mirror, repo, commit)
                break
            except GitError as error:
                if pause is None or isinstance(error, _Stalled):
                    raise
                await asyncio.sleep(pause)
        await self._check_size(mirror, commit)
        await _git(environ, "-C", mirror, "update-ref", pinned, commit)

    async def _check_size(self, mirror: Path, commit: str) -> None:
        """Refuse a commit over the limits. A few objects can describe more than any disk holds."""
        files, room = self._settings[MAX_FILES], self._settings[MAX_TOTAL_MB] << 20
        words = "-C", mirror, "ls-tree", "-r", "-t", "-l", commit
        async with _running(self._environ, *words, seconds=_LOCAL_TIME) as listing:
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
    fetch = (
        "-C",
        mirror,
        "fetch",
        "--progress",
        "--keep",
        "--update-shallow",
        "--no-tags",
        "--",
        repo,
    )
    try:
        await _git(environ, *fetch, commit, seconds=_SILENCE)
    except _Stalled:
        raise
    except GitError:  # some servers give only what a ref names
        everything = "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"
        await _git(environ, *fetch, *everything, seconds=_SILENCE)
    await _git(environ, "-C", mirror, "cat-file", "-e", f"{commit}^{{commit}}")


def _pristine(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which git is the same on every worker, and knows no filter."""
    kept = {k: v for k, v in environ.items() if k == "GIT_EXEC_PATH" or not k.startswith("GIT_")}
    no_system = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    return kept | no_system | {"GIT_CONFIG_GLOBAL": os.devnull}


async def _init(environ: Mapping[str, str], commit: str, folder: Path, *flags: str) -> None:
    hashes = "sha1" if len(commit) == 40 else "sha256"
    await _git(environ, "init", "-q", "--template=", f"--object-format={hashes}", *flags, folder)


async def _clone(environ: Mapping[str, str], mirror: Path, commit: str, target: Path) -> bytes:
    """Make a clone that has only this commit's history, and shares no file with the mirror."""
    await _init(environ, commit, target)
    own = target / ".git"
    if (mirror / "shallow").exists():
        shutil.copy(mirror / "shallow", own)
    (borrowed := own / "objects/info/alternates").write_bytes(bytes(mirror / "objects") + b"\n")
    with (own / "config").open("a") as config:
        config.write(_CHECKOUT_CONFIG)
    (own / "info").mkdir(exist_ok=True)
    (own / "info/attributes").write_text("* -ident\n")  # or the patch would not apply
    await _git(environ, "-C", target, "checkout", "-q", "-B", "redea", commit)
    await _git(environ, "-C", target, "repack", "-q", "-a", "-n", "--window=0")
    borrowed.unlink()
    return os.fsencode(await _git(environ, "-C", target, "ls-files", "-z"))
