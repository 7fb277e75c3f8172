"""Finds a command's inputs besides its arguments: the files that define its tasks, and commits."""

import posixpath
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from redea.policy.partial_words import is_known

PACKAGE = "package.json"
_PYTHON = "pyproject.toml"
# The programs that run what a file defines, and the names that they look for.
_RUNNERS = {
    "npm yarn pnpm bun npx bunx npm-run-all run-s run-p lerna": f"{PACKAGE} .npmrc .yarnrc.yml",
    "turbo nx": f"{PACKAGE} turbo.json nx.json project.json",
    "deno": f"{PACKAGE} deno.json deno.jsonc",
    "make gmake": "GNUmakefile makefile Makefile",
    "just": "justfile Justfile .justfile",
    "task": "Taskfile.yml Taskfile.yaml taskfile.yml taskfile.yaml",
    "mise": "mise.toml .mise.toml",
    "rake": "Rakefile rakefile Rakefile.rb",
    "composer": "composer.json",
    "poe pdm hatch poetry uv rye": _PYTHON,
    "pixi": f"pixi.toml {_PYTHON}",
    "pipenv": "Pipfile",
    "tox": f"tox.ini tox.toml {_PYTHON}",
    "nox": "noxfile.py",
    "invoke inv": "tasks.py",
    "fab": "fabfile.py",
    "gulp": "gulpfile.js gulpfile.mjs",
    "grunt": "Gruntfile.js",
    "cargo": "Cargo.toml Makefile.toml .cargo/config.toml",
    "mix": "mix.exs",
    "mvn mvnw": "pom.xml",
    "gradle gradlew": "build.gradle build.gradle.kts settings.gradle settings.gradle.kts",
    "docker-compose": "compose.y*ml docker-compose*.y*ml",
    "terraform tofu": "*.tf *.tfvars",
}
_DEFINITIONS = {name: files.split() for names, files in _RUNNERS.items() for name in names.split()}

_GIT_VALUE_OPTIONS = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")
# Subcommands whose lasting effect does not depend on which commits the refs name.
_GIT_IGNORES_COMMITS = """add blame clean clone config describe diff fetch grep init log ls-files
    ls-remote mv remote rev-list rev-parse rm shortlog show status"""


class GitUse(NamedTuple):
    """The parts of a repository that decide what one git command does."""

    location: tuple[str, ...]  # the options that say which repository it is
    revisions: tuple[str, ...]  # the words that may name a commit
    refs: tuple[str, ...]  # prefixes such as refs/tags, below which every ref counts
    pushes: bool
    commits: bool  # so that what is staged counts


def definition_files(words: Sequence[str]) -> list[str]:
    """Return the names of the files that define what this command runs."""
    name = posixpath.basename(words[0]) if words else ""
    if name in ("docker", "podman") and "compose" in words[1:]:
        name = "docker-compose"
    return _DEFINITIONS.get(name, [])


def scripts_run(words: Sequence[str], scripts: dict[str, str]) -> dict[str, str]:
    """Return those scripts of a package.json that a package manager's command may run."""
    names = (f"{stage}{word}" for word in words[1:] for stage in ("pre", "", "post"))
    return {name: scripts[name] for name in names if name in scripts}


def git_use(words: Sequence[str]) -> GitUse | None:
    """Return what decides a git command's effect, or None if no commit does."""
    if not words or posixpath.basename(words[0]) != "git":
        return None
    at, location = 1, list[str]()
    while at < len(words) and words[at].startswith("-"):
        option = words[at : at + 1 + (words[at] in _GIT_VALUE_OPTIONS)]
        location += option if re.match(r"-C$|--git-dir", option[0]) else ()
        at += len(option)
    if at >= len(words) or words[at] in _GIT_IGNORES_COMMITS.split():
        return None
    action, arguments = words[at], words[at + 1 :]
    operands = [
        word
        for option, word in pairwise([action, *arguments])
        if not (
            word.startswith("-") or re.fullmatch(r"-[a-z]*m|--message|-o|--push-option", option)
        )
    ]
    if action == "push":  # after the remote, each is SOURCE or SOURCE:DESTINATION
        names = [word.partition(":")[0].lstrip("+") for word in operands[1:]] or ["HEAD"]
    else:
        named = [] if action == "pull" else operands  # which are the remote's
        names = ["HEAD", *(end.lstrip("^") for word in named for end in re.split(r"\.\.\.?", word))]
        names += ["refs/stash"] * (action == "stash")
    is_open = any(not is_known(word) or "*" in word or word == ":" for word in operands)
    options = set(arguments) if action == "push" else set()
    refs = ["refs/heads"] * bool(is_open or options & {"--all", "--branches", "--mirror"})
    refs += ["refs/tags"] * bool(is_open or options & {"--tags", "--follow-tags", "--mirror"})
    revisions = dict.fromkeys(
        name for name in names if re.fullmatch(r"[^\x00-\x20:-][^\x00-\x20:]*", name)
    )
    return GitUse(tuple(location), (*revisions,), (*refs,), action == "push", action == "commit")
