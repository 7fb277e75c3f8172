"""Runs this machine's git, with its login, on a task's repository, and pins a ref to a commit."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from redea.errors import RedeaError, UsageError
from redea.processes import async_child
from redea.text import one_line

COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
REMOTE = re.compile(r"(https?|ssh|git|file)://.*|[\w.@-]+:(?!:|//).*")
_CREDENTIALS = re.compile(r"https?://[^/]*@|ssh://[^/]*:[^/]*@")
# Seconds for which git may show no progress.
LOOK_UP_TIME, SILENCE, _LOCAL_TIME = 30, 60, 1800


class GitError(RedeaError):
    def __init__(self, message: str, complaints: str = "") -> None:
        super().__init__(message)
        self.complaints = complaints  # the end of git's standard error
        self.output = ""


class Stalled(GitError):
    """Git made no progress."""


@contextlib.asynccontextmanager
async def running_git(
    environ: Mapping[str, str], *words: str | Path, seconds: float = _LOCAL_TIME, given: bytes = b""
) -> AsyncIterator[asyncio.StreamReader]:
    """Start git and give its output, which must be read to its end. `given` is its input."""
    kept = {
        k: v for k, v in environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    kept |= {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file"}
    kept |= {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": str(SILENCE * 2)}
    if not shutil.which("git", path=kept.get("PATH", os.defpath)):
        raise UsageError("The fleet needs git, which is not on PATH. Install it.")
    with tempfile.TemporaryFile() as complaints, tempfile.TemporaryFile() as stdin:
        stdin.write(given)
        stdin.seek(0)
        async with async_child(  # in a new session, so ssh has no terminal to ask on
            ["git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", *words],
            stdin=stdin,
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
                raise Stalled(f"git made no progress for {seconds:g} seconds") from None
            finally:
                if git.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(git.pid, signal.SIGKILL)
                    await git.communicate()
        if git.returncode:
            complaints.seek(max(complaints.seek(0, os.SEEK_END) - 4000, 0))
            text = complaints.read().decode(errors="replace")
            said = "; ".join(re.findall(r"(?m)^(?:fatal|error|ssh): (.*)", text)[:2])
            raise GitError(one_line(said or "git failed", 400).rstrip("."), text)


async def _extend(limit: asyncio.Timeout, progress: int, seconds: float) -> None:
    """Put the time limit off for as long as git reports progress."""
    size = 0
    while True:
        await asyncio.sleep(1)
        if size != (size := os.fstat(progress).st_size) and not limit.expired():
            limit.reschedule(asyncio.get_running_loop().time() + seconds)


async def run_git(
    environ: Mapping[str, str], *words: str | Path, seconds: float = _LOCAL_TIME, given: bytes = b""
) -> str:
    """Run git, and return its output."""
    text = ""
    try:
        async with running_git(environ, *words, seconds=seconds, given=given) as output:
            text = os.fsdecode(await output.read()).removesuffix("\n")
    except GitError as error:
        error.output = text
        raise
    return text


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
        if not REMOTE.fullmatch(repo):
            raise UsageError(f"{repo} is neither a folder nor an https, ssh, git or file URL.")
        if COMMIT.fullmatch(ref.lower()):  # so whoever submits needs no login of their own
            return repo, ref.lower()
        listed = await run_git(environ, "ls-remote", repo, ref, f"{ref}^{{}}", seconds=LOOK_UP_TIME)
    except GitError as error:
        remedy = (
            "" if os.path.isdir(folder) else " With a full commit id as --ref, only workers do."
        )
        raise UsageError(f"Cannot read the repository {repo}: {error}.{remedy}") from None
    known = {name: commit for commit, name in (line.split("\t") for line in listed.splitlines())}
    names = (f"{start}{ref}" for start in ("", "refs/", "refs/tags/", "refs/heads/"))
    found = (known.get(f"{name}^{{}}", known[name]) for name in names if name in known)
    if not (commit := next(found, "")):
        raise UsageError(f"{repo} has no `{ref}`. Give --ref a branch, a tag or a full commit id.")
    return repo, commit


async def _pin_here(environ: Mapping[str, str], folder: str, ref: str) -> tuple[str, str]:
    own = await run_git(environ, "-C", folder, "rev-parse", "--absolute-git-dir")
    if own != folder and not os.path.lexists(f"{folder}/.git"):
        raise UsageError(f"{folder} is inside a repository. Give --repo the repository's root.")
    try:
        words = "rev-parse", "--verify", "-q", f"{ref}^{{commit}}"
        return folder, await run_git(environ, "-C", folder, *words, seconds=LOOK_UP_TIME)
    except GitError:
        raise UsageError(
            f"{folder} has no commit `{ref}`. Commit, or give another --ref."
        ) from None
