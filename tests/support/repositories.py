"""Real git repositories for tests."""

import os
import subprocess

IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "User"), ("EMAIL", "user@example.com"))
}


def git(folder, *words, check=True):
    """Runs git as the user would, and returns its output."""
    done = subprocess.run(
        ["git", "-c", "protocol.file.allow=always", *map(str, words)],
        cwd=folder,
        env={**os.environ, **IDENTITY, "GIT_CONFIG_GLOBAL": os.devnull},
        capture_output=True,
        errors="surrogateescape",
    )
    assert not (check and done.returncode), done.stderr
    return done.stdout.strip()


def commit(folder, name, text):
    """Commits one file, and returns the commit."""
    (folder / name).write_text(text)
    git(folder, "add", name)
    git(folder, "commit", "-qm", f"Write {name}")
    return git(folder, "rev-parse", "HEAD")


def new_repository(folder, *options):
    """Makes a repository with one commit, of `a.txt`."""
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "-qb", "main", *options)
    git(folder, "config", "user.name", "User")
    git(folder, "config", "user.email", "user@example.com")
    commit(folder, "a.txt", "one\n")
    return folder


def git_state(folder):
    """All that git says of a checkout's HEAD, refs, stash, index and work in progress."""
    git(folder, "fsck", "--connectivity-only")
    return [
        git(folder, "for-each-ref", "--format=%(refname) %(objectname) %(symref)"),
        git(folder, "stash", "list", "--format=%H %gs"),
        git(folder, "ls-files", "-sv"),
        git(folder, "status"),
        git(folder, "rev-parse", "-q", "--verify", "HEAD", check=False),
        git(folder, "worktree", "list"),
    ]
