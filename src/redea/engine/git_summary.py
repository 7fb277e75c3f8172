"""Tells the model, before its first step, the branch and the work that is not committed."""

import contextlib

from redea.engine.access.command_inputs import SAFE_GIT
from redea.sandbox.capture import capture
from redea.sandbox.contract import Command, FileError, Sandbox
from redea.text import abridged, one_line

_DEADLINE = 0.3  # seconds. The first request waits, so a large repository gets only its branch.
_MAX_OUTPUT_BYTES = 1 << 20
_LISTED_PATHS = 10
# `git status` runs filters, so it is left out where the repository's own settings name any.
_SCRIPT = f"""\
git() {{ GIT_OPTIONAL_LOCKS=0 {SAFE_GIT} "$@"; }}
git log -1 --no-color --format='%h (%D) %s' --decorate-refs=HEAD --decorate-refs=refs/heads ||
    echo 'no commit yet'
filters=$(git config --show-scope --name-only --get-regexp '^filter\\.')
case $filters in *local*filter.* | *worktree*filter.*) exit 1 ;; esac
git -c color.status=false -c status.branch=false status --short --ignore-submodules=dirty"""


async def git_summary(sandbox: Sandbox, workspace: str) -> str:
    """Describe the repository that the workspace is in. Empty if git gives no answer in time."""
    status, output = 1, b""
    with contextlib.suppress(FileError):
        command = Command(_SCRIPT, workspace, deadline=_DEADLINE, stderr=False)
        status, output = await capture(sandbox, command, _MAX_OUTPUT_BYTES)
    if not (lines := [line[:200] for line in output.decode(errors="replace").splitlines()]):
        return ""
    text = f"When you began, git was at {one_line(lines[0], 200)}"
    if status:
        return text
    changed = "".join(f"\n{line}" for line in abridged(lines[1:], _LISTED_PATHS))
    return f"{text}\nNot committed:{changed or ' nothing.'}"
