"""Puts the commits that a task has saved into a new checkout, and pushes them to its branch.

Git runs here as the worker, outside the sandbox, and so only in repositories that no command has
touched. All that it gets from the task is the pack in the journal.
"""

import contextlib
import os
import re
from functools import partial
from pathlib import Path

from redea.engine.delivery import PushRefused
from redea.engine.log import Log
from redea.engine.recording.saved_commits import MAX_PACK_MB
from redea.engine.services import Services
from redea.engine.workspaces.rebuilding import FileHistory
from redea.errors import EnvironmentFault
from redea.fleet.mirrors import Mirrors, without_git_config
from redea.service.remote_git import COMMIT, LOOK_UP_TIME, SILENCE, GitError, run_git
from redea.settings.declare import Settings
from redea.text import abridged, one_line
from redea.workspace.paths import decode_path

_FIRST_BRANCH = "refs/heads/redea"  # on which a checkout begins
_IDENTITY = "-c", "user.name=redea", "-c", "user.email=redea@localhost"
_REFUSED = r"(?m)^ ! \["  # how git lists a ref that the server has not taken
_TRIES = 3  # of a push, while someone else keeps pushing to the branch first


async def _saved_pack(log: Log) -> bytes | None:
    saved = log.ledger.commits
    return await log.get_blob(saved.pack) if saved and saved.pack else None


async def restore_commits(
    services: Services, log: Log, checkout: Path, past: FileHistory
) -> list[str]:
    """Give a new checkout the saved refs, and the files that only they hold.

    Returns what was lost.
    """
    if not ((saved := log.ledger.commits) and saved.pack):
        return []
    if (pack := await _saved_pack(log)) is None:
        return ["your git commits, which were erased"]
    git = partial(run_git, without_git_config(services.environ), "-C", checkout)
    updates = [f"update {name}\0{target}\0\0" for name, target in saved.refs.items()]
    try:
        await git("index-pack", "--stdin", given=pack)
        await git("update-ref", "-d", _FIRST_BRANCH)
        await git("update-ref", "-z", "--stdin", given="".join(updates).encode())
        if COMMIT.fullmatch(saved.head):
            await git("update-ref", "--no-deref", "HEAD", saved.head)
        else:
            await git("symbolic-ref", "--", "HEAD", saved.head)
        for stash in filter(COMMIT.fullmatch, reversed(saved.stashes)):
            await git("stash", "store", "-m", await git("log", "-1", "--format=%s", stash), stash)
        await git("reset", "-q")
    except GitError as error:
        return [f"some of your git commits, since git says: {error}"]
    # Otherwise the next push would take a file that was too large to record for a deleted one.
    versions = past.versions
    large = (decode_path(p) for p, x in versions.items() if x and x.kind == "file" and not x.kept)
    if paths := b"".join(os.fsencode(path) + b"\0" for path in large):
        with contextlib.suppress(GitError):  # for those that are in no commit
            await git("checkout-index", "-fqz", "--stdin", given=paths)
    return []


async def push_commit(services: Services, mirrors: Mirrors, log: Log, commit: str) -> str:
    """Bring a saved commit to the task's branch, unless it is there. Returns the branch's tip."""
    assert log.ledger.task
    async with mirrors.scratch(log.ledger.task) as folder:
        return await _Push(services, log, folder, commit).run()


class _Push:
    """One push, from a temporary repository."""

    def __init__(self, services: Services, log: Log, folder: Path, commit: str) -> None:
        assert log.ledger.task
        self._services, self._log, self._task = services, log, log.ledger.task
        self._commit, self._ref = commit, f"refs/heads/{self._task.branch}"
        self._git = partial(run_git, without_git_config(services.environ), "-C", folder)
        self._with_login = partial(run_git, services.environ, "-C", folder)

    async def run(self) -> str:
        await self._unpack()
        await self._refuse_secrets()
        for _ in range(_TRIES):
            theirs = await self._fetch_tip()
            if theirs and await self._descends_from(theirs, self._commit):
                return theirs
            tip = await self._with_their_commits(theirs) if theirs else self._commit
            await self._log.check_lease()
            if (refusal := await self._send(tip)) is None:
                return tip
            if await self._fetch_tip() == theirs:
                break
        raise self._failure(f"the server refused it: {refusal}")

    def _failure(self, reason: str) -> PushRefused:
        return PushRefused(self._log.session, self._task.branch, reason)

    def _fault(self, error: GitError) -> EnvironmentFault:
        remedy = "Give the worker a git login that may write there."
        return EnvironmentFault("push", f"It cannot push to {self._task.repo}: {error}. {remedy}")

    async def _unpack(self) -> None:
        if (pack := await _saved_pack(self._log)) is None:
            raise self._failure(f"its commits are damaged or over {MAX_PACK_MB} MB")
        try:
            await self._git("index-pack", "--stdin", "--strict", given=pack)
        except GitError as error:
            raise self._failure(f"git finds its commits malformed: {error}") from None
        if not (
            COMMIT.fullmatch(self._commit)
            and await self._descends_from(self._commit, self._task.commit)
        ):
            raise self._failure("its commits do not follow the one that it began with")

    async def _refuse_secrets(self) -> None:
        """Fail if a commit adds a secret of the worker's, such as a token that commands get."""
        secrets = {x.value: x.name for x in self._services.secrets(Settings())}
        log = partial(self._git, "log", f"{self._task.commit}..{self._commit}")
        patches = await log("-p", "-m", "-U0", "--text", "--format=")
        lines = re.sub(r"(?m)^(?:[-@].*\n|\+)", "", patches)
        added = await log("--format=%an %ae %cn %ce %B") + lines
        if name := next((name for value, name in secrets.items() if value in added), None):
            raise self._failure(
                f"one of its commits holds the value of {name} and must be rewritten"
            )

    async def _descends_from(self, commit: str, ancestor: str) -> bool:
        try:
            await self._git("merge-base", "--is-ancestor", ancestor, commit)
        except GitError:
            return False
        return True

    async def _fetch_tip(self) -> str:
        """Fetch the branch, and return its commit. Empty if there is no such branch."""
        source = "--", self._task.repo, self._ref
        try:
            listed = await self._with_login("ls-remote", *source, seconds=LOOK_UP_TIME)
            if not any(line.endswith(f"\t{self._ref}") for line in listed.splitlines()):
                return ""
            await self._with_login("fetch", "--progress", "--no-tags", *source, seconds=SILENCE)
        except GitError as error:
            raise self._fault(error) from None
        return await self._git("rev-parse", "FETCH_HEAD")

    async def _with_their_commits(self, theirs: str) -> str:
        """Return our commit, or its merge with what a reviewer has added to the branch."""
        ours, pushed = self._commit, self._log.ledger.pushed
        if await self._descends_from(ours, theirs):
            return ours
        if not (pushed and pushed.commit and await self._descends_from(theirs, pushed.commit)):
            raise self._failure("that branch has other work, which redea never overwrites")
        try:
            tree = await self._git("merge-tree", "--write-tree", "--name-only", "-z", theirs, ours)
        except GitError as error:
            # After the tree come the paths that conflict, and an empty entry.
            paths = error.output.partition("\0\0")[0].split("\0")[1:]
            why = f"conflict with it in {', '.join(abridged(paths, 10))}"
            why = why if paths else f"git cannot merge: {error}"
            raise self._failure(f"someone has added commits there that {why}") from None
        tree = tree.rstrip("\0")
        parents, message = ("-p", theirs, "-p", ours), "Merge the task's new commits"
        return await self._git(*_IDENTITY, "commit-tree", *parents, "-m", message, tree)

    async def _send(self, tip: str) -> str | None:
        """Push without force. Returns the server's reason if it refuses."""
        flags = "--progress", "--no-verify", "--no-follow-tags", "--no-signed"
        try:
            await self._with_login(
                "push", *flags, "--", self._task.repo, f"{tip}:{self._ref}", seconds=SILENCE
            )
        except GitError as error:
            if not re.search(_REFUSED, error.complaints):
                raise self._fault(error) from None
            said = re.findall(r"(?m)^(?:remote: | ! .*\()([^%\n]*?)[).]? *$", error.complaints)
            return one_line("; ".join(filter(None, said)) or str(error), 600)
        return None
