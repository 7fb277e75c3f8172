"""Works out what git needs inside the sandbox, and which of its files must not change there.

Git runs the programs that its hooks and config name, and the user runs git outside the sandbox.
"""

import fnmatch
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from redea.checkouts import GitRules, checkout_at, checkout_of, read_pointer, upwards, work_tree
from redea.sandbox.paths import list_folder

ConfigEntries = list[tuple[str, str]]
INDEX = "the index"  # as `holders` names it
_MAX_TIPS = 500

# Keys that name no program, no other file and no credential.
_HARMLESS_KEYS = (
    r"user\.(name|email)|(author|committer)\.(name|email)|init\.defaultbranch|pull\.(rebase|ff)"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|eol"
    r"|autocrlf|safecrlf|precomposeunicode|quotepath|sparsecheckout|sparsecheckoutcone)"
    r"|extensions\.(objectformat|refstorage)|(commit|tag)\.gpgsign|push\.default|gc\.auto"
    r"|merge\.conflictstyle|advice\.\w+|merge\.ff|fetch\.prune|rerere\.enabled|rebase\.auto\w+"
    r"|blame\.ignorerevsfile|push\.(autosetupremote|followtags)|lfs\.(repositoryformatversion|.+\.access)"
    r"|remote\.(pushdefault|.+\.(url|pushurl|fetch|prune|tagopt|promisor|partialclonefilter))"
    r"|branch\..+\.(remote|pushremote|merge|rebase|description)|submodule\.(.+\.)?(url|active|branch)"
)
# Other global keys that are copied inside. Files that they name become readable.
_PERSONAL_KEYS = (
    r"safe\.directory|http\.sslca(info|path)|filter\.lfs\.\w+|init\.templatedir|hook\..+"
    r"|gpg\.ssh\.allowedsignersfile"
)
_HOOK_NAME = r"(pre|post|prepare)-[a-z-]+|(commit|applypatch)-msg|reference-transaction"
# A repository's config can come with a download, so it reveals only files that have such a name.
_RULE_FILE_NAME = r"(?i)(ignore|exclude|attributes)[^/]*$"


class ConfigSetting(NamedTuple):
    scope: str
    origin: str
    key: str
    value: str


class RepositoryAccess(Struct):
    """What a sandbox needs for the repository that holds a folder."""

    readable: list[str] = field(default_factory=list)
    writable: list[str] = field(default_factory=list)
    protected: list[str] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)  # the folders that `core.hooksPath` names
    settings: ConfigEntries = field(default_factory=list)  # the user's own, to copy inside
    config: list[ConfigSetting] = field(default_factory=list)  # all that applies, for the host


def inspect(folder: str, home: str, environ: Mapping[str, str]) -> RepositoryAccess:
    """Find the repository that holds a folder, and what its config names. Git reads the config."""
    top = checkout.top if (checkout := checkout_of(folder, home)) else folder
    found = RepositoryAccess(readable=[top] if top != folder else [])
    for own in dict.fromkeys((folder, top)):
        if gitdir := (checkout := checkout_at(own)) and checkout.common:
            found.writable.append(gitdir)
            found.readable += _hook_programs(f"{gitdir}/hooks")
        if os.path.isfile(f"{own}/.git") or (gitdir and not gitdir.startswith(f"{own}/")):
            found.protected.append(f"{own}/.git")
        found.protected += _control_files(gitdir or f"{own}/.git")
    settings = found.config = _settings(folder, environ)
    for scope, origin, key, value in settings:
        path = with_home(value, home)
        if key == "core.hookspath":
            found.hooks.append(hooks := os.path.normpath(os.path.join(top, path)))
            if scope in ("global", "system"):
                found.settings.append((key, path))
                found.readable += [hooks, *_hook_programs(hooks)]
            else:
                found.readable += _hook_programs(hooks)
        elif fnmatch.fnmatch(key, "include*.path"):
            source = os.path.join(top, origin.removeprefix("file:"))
            found.protected.append(os.path.join(os.path.dirname(source), path))
        elif scope == "global" and re.fullmatch(_PERSONAL_KEYS, key):
            found.settings.append((key, path))
            found.readable += [path] * (
                key.startswith(("http", "init", "gpg")) and path.startswith("/")
            )
        elif scope == "global" and re.fullmatch(r"url\..+\.(push)?insteadof", key):
            has_login = re.search(r"https?://[^/]*@", key + value)
            found.settings += [] if has_login else [(key, value)]
        elif scope == "global" and is_harmless(key, value) and not key.startswith("remote"):
            found.settings.append((key, value))
    users = [setting for setting in settings if setting.scope not in ("local", "worktree")]
    for key, path in _rule_files(users, top, home, environ).items():
        found.settings.append((key, _real(path)))  # even a default, as the home inside may differ
        found.readable += filter(os.path.isfile, [path])
    for path in _rule_files(settings, top, home, environ).values():
        if os.path.isfile(path) and re.search(_RULE_FILE_NAME, _real(path)):
            found.readable.append(path)
    return found


def _hook_programs(folder: str) -> list[str]:
    """Return the hooks in a folder. They may be links to programs that lie elsewhere."""
    hooks = (f"{folder}/{name}" for name in list_folder(folder) if re.fullmatch(_HOOK_NAME, name))
    real = {path: os.path.realpath(path) for path in hooks}
    return [
        one
        for path, target in real.items()
        if os.path.isfile(target) and os.stat(target).st_mode & 0o100
        for one in (target, path)
    ]


def exec_path(environ: Mapping[str, str]) -> str:
    """Return the folder of git's own programs, or "" without git."""
    return _output(["--exec-path"], environ).strip()


def place_of(url: str) -> str:
    """Return a remote's host and path, the same for each spelling, or "" if it is a local path."""
    found = re.fullmatch(r"(?:https?|ssh)://(?:[^/]*@)?([^/]+)(.*)", url)
    found = found or re.fullmatch(r"(?:[^/:@]+@)?([^/:@]+):(?!//|:)(.*)", url)
    return f"{found[1].lower()}/{found[2].strip('/').removesuffix('.git')}" if found else ""


def in_any_tip(paths: list[str], tips: list[str], environ: Mapping[str, str]) -> list[str]:
    """Return those of a checkout's paths that its index has, or any of these commits."""
    if not (tips and (top := _top_above(paths[0]))):
        return []
    asked = [(path, tip) for path in paths for tip in ["", *tips[:_MAX_TIPS]]]
    lines = os.fsencode("\n".join(f"{tip}:{os.path.relpath(p, top)}" for p, tip in asked))
    words = ["-C", top, "-c", "core.fsmonitor=", "cat-file", "--batch-check=%(objectname)"]
    found = _output(words, {**environ, "GIT_ALLOW_PROTOCOL": ""}, lines).splitlines()
    return list({path for (path, _), one in zip(asked, found, strict=False) if " " not in one})


def rules(folder: str, home: str, environ: Mapping[str, str]) -> GitRules:
    """Ask git what its config says about the files in a folder."""
    top = checkout.top if (checkout := checkout_of(folder, home)) else folder
    settings = _settings(top, environ)
    excludes, attributes = map(_real, _rule_files(settings, top, home, environ).values())
    line_ends = {x.key: x.value for x in settings if x.key in ("core.autocrlf", "core.eol")}
    return GitRules(excludes, attributes, tuple(line_ends.items()))


def _rule_files(
    settings: list[ConfigSetting], top: str, home: str, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return the paths of the ignore file and the attributes file, by key. Empty means none."""
    folder = os.path.join(environ.get("XDG_CONFIG_HOME") or f"{home}/.config", "git")
    paths = {"core.excludesfile": f"{folder}/ignore", "core.attributesfile": f"{folder}/attributes"}
    paths |= {setting.key: setting.value for setting in settings if setting.key in paths}
    return {key: path and os.path.join(top, with_home(path, home)) for key, path in paths.items()}


def _real(path: str) -> str:
    return path and os.path.realpath(path)


def _settings(folder: str, environ: Mapping[str, str]) -> list[ConfigSetting]:
    """Return git's config for a folder, weakest first."""
    listing = _run(["-C", folder, "config", "-zl", "--show-scope", "--show-origin"], environ)
    rows = zip(listing[::3], listing[1::3], listing[2::3], strict=False)
    return [ConfigSetting(scope, origin, *split_entry(text)) for scope, origin, text in rows]


def with_home(path: str, home: str) -> str:
    return os.path.expanduser(re.sub("^~(?=/)", lambda _: home, path))


def tracked(paths: Iterable[str], environ: Mapping[str, str]) -> list[str]:
    """Return what git tracks at or below these paths, each in the checkout nearest to it."""
    by_top: dict[str, list[str]] = {}
    for path in paths:
        if top := _top_above(path):
            by_top.setdefault(top, []).append(path)
    # Reading the index must not start a monitor or a fetch, which the repository could name.
    offline = {**environ, "GIT_ALLOW_PROTOCOL": ""}
    words = ["-c", "core.fsmonitor=", "--literal-pathspecs", "ls-files", "-z", "--"]
    return [
        path
        for top, asked in by_top.items()
        for start in range(0, len(asked), 500)
        for name in _run(["-C", top, *words, *asked[start : start + 500]], offline)
        if (path := os.path.join(top, name)) == os.path.normpath(path)
    ]


def tips(folder: str, environ: Mapping[str, str]) -> list[str]:
    """Return what HEAD and the refs point at, in the repository that holds a folder."""
    if not any(os.path.lexists(f"{above}/.git") for above in upwards(folder)):
        return []
    return list(set(_output(["-C", folder, "show-ref", "--head", "--hash"], environ).split()))


def has_version(
    folder: str, commits: list[str], path: str, content: bytes, environ: Mapping[str, str]
) -> bool:
    """Return whether these commits, or their ancestors, have a file with this content.

    They are of the repository that holds `folder`. The file may be in another work tree of it.
    """
    if not (commits and (top := _top_above(path))):
        return False
    # A command can write grafts and replacements, which would add its commits to the history.
    plain = {**environ, "GIT_ALLOW_PROTOCOL": "", "GIT_GRAFT_FILE": os.devnull}

    def ask(words: list[str], lines: Iterable[str]) -> set[str]:
        start = ["-C", folder, "--no-replace-objects"]
        return set(_output([*start, *words], plain, os.fsencode("\n".join(lines))).split("\n"))

    blobs, name = _blob_ids(content, len(commits[0])), os.path.relpath(path, top)
    # The quick questions come first, since a long history takes seconds.
    look_up = ["cat-file", "--batch-check=%(objectname)"]
    history = ["rev-list", "--stdin", "--objects", "--no-object-names", "--missing=allow-any"]
    history += ["--full-history", "--", f":(top,literal){name}"]
    return bool(
        blobs & ask(look_up, blobs)
        and (
            blobs & ask(look_up, (f"{commit}:{name}" for commit in commits if name.isprintable()))
            or blobs & ask(history, commits)
        )
    )


def holders(files: Mapping[str, bytes], environ: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Return, by path, where git has each file with this content: on branches, or in the index."""
    offline, found = {**environ, "GIT_ALLOW_PROTOCOL": ""}, dict[str, tuple[str, ...]]()
    tops = {path: top for path in files if path.isprintable() and (top := _top_above(path))}
    for top in set(tops.values()):
        start = ["-C", top, "-c", "core.fsmonitor="]
        refs = _output([*start, "show-ref", "--heads"], offline).split()[1::2]
        places = {ref: f"the branch {ref.removeprefix('refs/heads/')}" for ref in refs}
        if not _output([*start, "symbolic-ref", "-q", "HEAD"], offline):
            places["HEAD"] = "the commit at HEAD"
        places[":0"] = INDEX
        asked = [(path, ref) for path in tops if tops[path] == top for ref in places]
        lines = os.fsencode("\n".join(f"{ref}:{os.path.relpath(p, top)}" for p, ref in asked))
        blobs = _output([*start, "cat-file", "--batch-check=%(objectname)"], offline, lines)
        for (path, ref), blob in zip(asked, blobs.split("\n"), strict=False):
            if " " not in blob and blob in _blob_ids(files[path], len(blob)):
                found[path] = (*found.get(path, ()), places[ref])
    return found


def _top_above(path: str) -> str | None:
    """Return the top of the checkout that is nearest to a file."""
    above = upwards(os.path.dirname(path))
    return next((folder for folder in above if os.path.lexists(f"{folder}/.git")), None)


def _blob_ids(content: bytes, length: int) -> set[str]:
    """Return the ids of this length that git may give a file, with or without its CRLFs."""
    algorithm = "sha1" if length == 40 else "sha256"
    return {
        hashlib.new(algorithm, b"blob %d\0%s" % (len(data), data)).hexdigest()
        for data in (content, content.replace(b"\r\n", b"\n"))
    }


def is_harmless(key: str, value: str) -> bool:
    """Return whether a config entry can neither run a program nor reveal a credential."""
    return (
        bool(re.fullmatch(_HARMLESS_KEYS, key)) and "::" not in value and not value.startswith("-")
    )


def with_changes(
    config: bytes, old: ConfigEntries, new: ConfigEntries, environ: Mapping[str, str]
) -> bytes:
    """Return a config with the changes from `old` to `new` made in it. Git keeps its comments."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config")).write_bytes(config)
        start, now = ["config", "--file", str(file)], parse_config(config, environ)
        for entry in (entry for entry in old if entry not in new):
            _output([*start, "--fixed-value", "--unset-all", "--", *entry], environ)
        for entry in (entry for entry in new if entry not in old and entry not in now):
            _output([*start, "--add", "--", *entry], environ)
        return file.read_bytes()


def parse_config(data: bytes, environ: Mapping[str, str]) -> ConfigEntries:
    return [split_entry(text) for text in _run(["config", "-zl", "--file", "-"], environ, data)]


def render_config(entries: Iterable[tuple[str, str]]) -> bytes:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'

    lines = []
    for key, value in entries:
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        lines.append(f"[{section}{dot and ' ' + quoted(subsection)}]\n\t{name} = {quoted(value)}\n")
    return os.fsencode("".join(lines))


def _run(arguments: list[str], environ: Mapping[str, str], data: bytes = b"") -> list[str]:
    """Run git, and return the entries of its NUL-separated output."""
    return _output(arguments, environ, data).split("\0")[:-1]


def _output(arguments: list[str], environ: Mapping[str, str], data: bytes = b"") -> str:
    """Run git on the host. None of our uses runs a hook."""
    try:
        done = subprocess.run(
            ["git", *arguments], input=data, env=environ, capture_output=True, timeout=5, cwd="/"
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)


def split_entry(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("\n")
    return key, value if separator else "true"


def _control_files(gitdir: str) -> list[str]:
    """Return the files that tell git what to run, or where to find those that do."""
    found = [f"{gitdir}/{name}" for name in ("config", "hooks", "config.worktree", "commondir")]
    for linked in _subfolders(f"{gitdir}/worktrees"):
        found += [f"{linked}/{name}" for name in ("config.worktree", "commondir", "gitdir")]
        found += filter(os.path.isfile, [read_pointer(linked, "gitdir")])
        for module in _submodule_folders(f"{linked}/modules"):
            found += _control_files(module)
    for module in _submodule_folders(f"{gitdir}/modules"):
        found += _control_files(module)
    if (tree := work_tree(gitdir)) and os.path.isfile(f"{tree}/.git"):
        found.append(f"{tree}/.git")
    return found


def _submodule_folders(folder: str) -> Iterator[str]:
    for path in _subfolders(folder):
        if os.path.isfile(f"{path}/HEAD"):
            yield path
        else:  # a submodule's name may have slashes
            yield from _submodule_folders(path)


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
