"""Builds the variables and the config files that commands get, which hold no credentials."""

import fnmatch
import os
import re
from collections.abc import Collection, Mapping

from redea.checkouts import read_text
from redea.sandbox.git.config import render_config
from redea.sandbox.hidden import (
    PACKAGE_CONFIGS,
    PERSONAL_CONFIGS,
    USER_IN_URL,
    VARIABLE_IN_CONFIG,
    without_credentials,
)
from redea.sandbox.hosts import Allowlist
from redea.sandbox.layout import PATH_VARIABLES, Layout
from redea.sandbox.paths import list_folder, within_any, words
from redea.sandbox.settings import ENV
from redea.sandbox.stub import zones
from redea.settings.declare import Settings

_INHERITED = PATH_VARIABLES + words("""
    PATH HOME USER LOGNAME SHELL LANG LANGUAGE TZ CI CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS
    MAKEFLAGS PYTHONDONTWRITEBYTECODE PYTHONUTF8 PYENV_VERSION CONDA_DEFAULT_ENV NODE_ENV
    NODE_OPTIONS RUSTFLAGS RUST_BACKTRACE RUSTUP_TOOLCHAIN GOFLAGS GOPROXY GOSUMDB GONOSUMDB
    GOPRIVATE GOTOOLCHAIN CGO_ENABLED GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME
    GIT_COMMITTER_EMAIL EMAIL PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST PIP_NO_INDEX
    PIP_DEFAULT_TIMEOUT UV_INDEX UV_DEFAULT_INDEX UV_INDEX_URL UV_EXTRA_INDEX_URL UV_NATIVE_TLS
    UV_SYSTEM_CERTS UV_HTTP_TIMEOUT UV_PYTHON NPM_CONFIG_REGISTRY npm_config_registry YARN_REGISTRY
    COREPACK_NPM_REGISTRY
""")
_STORE_CREDENTIALS = words("""
    REDEA_STORE PGPASSWORD AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
    AWS_CONTAINER_AUTHORIZATION_TOKEN
""")
PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
PROXY_URL = "http://127.0.0.1:{port}"  # the stub fills in the port
_NON_INTERACTIVE = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "SYSTEMD_PAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR"), "true"),
    "TERM": "dumb",
    "NO_COLOR": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PYTHONUNBUFFERED": "1",
    "npm_config_update_notifier": "false",
    "COREPACK_ENABLE_DOWNLOAD_PROMPT": "0",
}
_SET_INSIDE = words("_ PWD OLDPWD SHLVL HOSTNAME TMPDIR NO_PROXY no_proxy COLUMNS LINES PS1")
_CACHES = {
    "XDG_CACHE_HOME": "cache",
    "npm_config_cache": "npm",
    "YARN_GLOBAL_FOLDER": "yarn",
    "BUN_INSTALL_CACHE_DIR": "bun",
    "CARGO_HOME": "cargo",
    "GOPATH": "go",
    "GRADLE_USER_HOME": "gradle",
    "CONDA_PKGS_DIRS": "conda",
    "NUGET_PACKAGES": "nuget",
}
_INSTALLED = ("python/bin", "cargo/bin", "go/bin")  # these are put on the path
_SYSTEM_CONFIGS = words("""
    /etc/pip.conf /etc/xdg/pip/pip.conf /etc/uv/uv.toml /etc/npmrc /usr/etc/npmrc
    /usr/local/etc/npmrc /etc/gitconfig
""")
# The variables with which the user can put a config file elsewhere.
_CONFIG_VARIABLES = {".config/pip/pip.conf": "PIP_CONFIG_FILE", ".npmrc": "NPM_CONFIG_USERCONFIG"}
_VISIBLE = (zones.READ, zones.WRITE, zones.PROTECTED)
_FILE_SETTING = (
    r"""(?im)^\s*(?:cert|cafile|cainfo|find-links|constraint)\s*=\s*["']?(?:file://)?(/[^\s"']+)"""
)


# A mounted copy of a subfolder is a file system of its own, at whose edge git would stop looking.
ACROSS_MOUNTS = {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}


def inherited(layout: Layout, environ: Mapping[str, str]) -> dict[str, str]:
    """Return those of the host's variables that builds need."""
    env = {name: re.sub(USER_IN_URL, "", environ[name]) for name in environ if _is_inherited(name)}
    if layout.original != layout.workspace:  # an active virtual environment must be the copy's
        real = re.compile(rf"(?<![^:]){re.escape(layout.original)}(?![^/:])")
        env = {name: real.sub(lambda _: layout.workspace, value) for name, value in env.items()}
    env.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    env.setdefault("HOME", layout.given_home)
    return env | ACROSS_MOUNTS if layout.namespace else env


def unset_remotely(environ: Mapping[str, str]) -> list[str]:
    """Return the names to unset on a remote system, in case the host's variables came along."""
    return [
        name
        for name, value in environ.items()
        if not _is_inherited(name) or re.search(USER_IN_URL, value)
    ]


def not_passed(settings: Settings, environ: Mapping[str, str]) -> set[str]:
    """Return the names of the host's variables that commands lack, and that could be granted."""
    inside = {*common_variables(settings, environ), *PROXIES, *_CACHES, *_SET_INSIDE}
    return {name for name in environ.keys() - inside if environ[name] and not _is_inherited(name)}


def registry_variables(layout: Layout, environ: Mapping[str, str]) -> list[str]:
    """Return the variables that the user's and the project's settings for npm refer to."""
    own = environ.get("NPM_CONFIG_USERCONFIG") or f"{layout.home}/.npmrc"
    paths = [own, f"{layout.original}/.npmrc", f"{layout.original}/.yarnrc.yml"]
    return [name for path in paths for name in re.findall(VARIABLE_IN_CONFIG, read_text(path))]


def _installed(layout: Layout, tmp: str) -> str:
    """Return the folder for what commands install. Workspaces share only their downloads."""
    return f"{tmp}/.installed" if layout.shares_cache else layout.cache


def with_caches(layout: Layout, env: dict[str, str], tmp: str) -> dict[str, str]:
    """Add the variables that make package managers use the sandbox's own cache."""
    env = env | {name: f"{layout.cache}/{folder}" for name, folder in _CACHES.items()}
    env["UV_LINK_MODE"] = "copy"  # the cache is another mount, and uv warns of each try
    own = _installed(layout, tmp)
    if layout.shares_cache:
        env |= {"CARGO_INSTALL_ROOT": f"{own}/cargo", "GOBIN": f"{own}/go/bin"}
    if not any(name.startswith("python") for name in list_folder(f"{layout.home}/.local/lib")):
        env["PYTHONUSERBASE"] = f"{own}/python"  # pip's way round a read-only Python
    env["PATH"] += "".join(f":{own}/{name}" for name in _INSTALLED)
    return env


def common_variables(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep programs from prompting, and those of `sandbox.env`."""
    env = dict(_NON_INTERACTIVE)
    # Whoever has a shared store's keys can rewrite any session, so no pattern passes them on.
    unmatched = _STORE_CREDENTIALS if environ.get("REDEA_STORE") else ()
    for entry in settings[ENV]:
        name, given, value = entry.partition("=")
        matched = (n for n in fnmatch.filter(environ, name) if n == name or n not in unmatched)
        env.update({name: value} if given else {n: environ[n] for n in matched})
    return env


def proxy_variables(allowlist: Allowlist) -> dict[str, str]:
    """Return the variables that point programs at the proxy."""
    env = dict.fromkeys(PROXIES, PROXY_URL)
    env["NODE_USE_ENV_PROXY"] = "1"
    if None not in allowlist.loopback_ports():
        env.update(dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1"))
    return env


def java_variables(layout: Layout, tmp: str) -> dict[str, str]:
    """Return the variables that point Gradle and Maven at the proxy, as they ignore the usual."""
    proxy = " ".join(
        f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={{port}}"
        for scheme in ("http", "https")
    )
    repository = _installed(layout, tmp).replace("{", "{{").replace("}", "}}") + "/maven"
    # Maven splits its options at spaces, whatever the quotes.
    cache = "" if " " in repository else f" -Dmaven.repo.local={repository}"
    return {"GRADLE_OPTS": proxy, "MAVEN_OPTS": proxy + cache}


def personal_files(
    layout: Layout, environ: Mapping[str, str], home: str, passed: Collection[str]
) -> dict[str, bytes]:
    """Return copies of the user's config files for git and package tools, to put in `home`.

    The certificates and folders that they name are made readable in the layout. A login stays only
    if it is the name of a variable that is `passed` to commands.
    """
    config = environ.get("XDG_CONFIG_HOME") or f"{layout.home}/.config"
    sources = {
        f"{home}/{name}": os.path.join(layout.home, re.sub(r"^\.config", lambda _: config, name))
        for name in PACKAGE_CONFIGS
    }
    for name, variable in _CONFIG_VARIABLES.items():
        if environ.get(variable):
            sources[f"{home}/{name}"] = environ[variable]
    cargo = environ.get("CARGO_HOME") or f"{layout.home}/.cargo"
    sources[f"{layout.cache}/cargo/config.toml"] = f"{cargo}/config.toml"
    files = {}
    for target, source in sources.items():
        if text := without_credentials(_text_unless_hidden(layout, source), passed):
            layout.show(re.findall(_FILE_SETTING, text))
            files[target] = os.fsencode(text)
    return {**files, **_git_files(layout, home)}


def substitutes(layout: Layout, passed: Collection[str]) -> dict[str, bytes]:
    """Return the visible config files that hold credentials, each with a copy that does not."""
    found = {}
    for name in (*_SYSTEM_CONFIGS, *PERSONAL_CONFIGS):
        path = os.path.realpath(os.path.join(layout.home, name))
        if layout.zone(path) in _VISIBLE:
            text = read_text(path)
            layout.show(re.findall(_FILE_SETTING, text) if name in _SYSTEM_CONFIGS else ())
            if (safe := without_credentials(text, passed)) != text:
                found[path] = os.fsencode(safe)
    return found


def _text_unless_hidden(layout: Layout, path: str) -> str:
    return "" if within_any(os.path.realpath(path), layout.secrets) else read_text(path)


def _git_files(layout: Layout, home: str) -> dict[str, bytes]:
    """Return a .gitconfig, and a file that makes git ignore the hidden paths."""
    entries = [x for x in layout.git_settings if layout.can_sign or not x[0].endswith(".gpgsign")]
    # `git add -A` would stop at a file that it cannot read.
    hidden = [
        re.sub(r"[*?\[\\ ]", r"\\\g<0>", path.removeprefix(layout.workspace))
        for path, kind in layout.zones.items()
        if kind == zones.HIDDEN and zones.within(path, layout.workspace)
    ]
    files = {}
    if hidden:
        own = dict(entries).get("core.excludesfile", "")
        users = read_text(own) if own and layout.zone(own) in _VISIBLE else ""
        patterns = [users, *(f"**{name}" for name in hidden), ""]
        files[f"{home}/.git-excludes"] = os.fsencode("\n".join(patterns))
        entries.append(("core.excludesfile", f"{home}/.git-excludes"))
    if layout.tracked and layout.capabilities.can_mount:
        # The stand-ins for hidden files can match the index in size and time, and in no more.
        entries += [("core.checkstat", "minimal"), ("core.trustctime", "false")]
    return {**files, f"{home}/.gitconfig": render_config(entries)}


def _is_inherited(name: str) -> bool:
    return name in _INHERITED or name.startswith("LC_")
