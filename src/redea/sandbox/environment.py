"""The variables and personal settings that commands get: what builds need, and no credentials."""

import fnmatch
import os
import re
from collections.abc import Mapping

from redea.sandbox import git, places
from redea.sandbox.hosts import Allowlist
from redea.sandbox.layout import NATIVE, Layout
from redea.sandbox.places import words
from redea.sandbox.settings import ENV
from redea.sandbox.stub import zones
from redea.sandbox.survey import listing
from redea.settings.declare import Settings

PASSED = places.PATH_VARIABLES + words("""
    PATH HOME USER LOGNAME SHELL LANG LANGUAGE TZ CI CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS
    MAKEFLAGS PYTHONDONTWRITEBYTECODE PYTHONUTF8 PYENV_VERSION CONDA_DEFAULT_ENV NODE_ENV
    NODE_OPTIONS RUSTFLAGS RUST_BACKTRACE RUSTUP_TOOLCHAIN GOFLAGS GOPROXY GOSUMDB GONOSUMDB
    GOPRIVATE GOTOOLCHAIN CGO_ENABLED GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME
    GIT_COMMITTER_EMAIL EMAIL PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST PIP_NO_INDEX
    PIP_DEFAULT_TIMEOUT UV_INDEX UV_DEFAULT_INDEX UV_INDEX_URL UV_EXTRA_INDEX_URL UV_NATIVE_TLS
    UV_SYSTEM_CERTS UV_HTTP_TIMEOUT UV_PYTHON NPM_CONFIG_REGISTRY npm_config_registry YARN_REGISTRY
    COREPACK_NPM_REGISTRY
""")
STORE = words("""
    REDEA_STORE PGPASSWORD AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
    AWS_CONTAINER_AUTHORIZATION_TOKEN
""")
PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
UNATTENDED = {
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
CACHES = {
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
PERSONAL_INDEXES = (".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml", ".npmrc")
SYSTEM_INDEXES = words("""
    /etc/pip.conf /etc/xdg/pip/pip.conf /etc/uv/uv.toml /etc/npmrc /usr/etc/npmrc
    /usr/local/etc/npmrc /etc/gitconfig
""")
USER_IN_URL = r"(?<=://)[^/\s]*@"
SECRET_LINE = (
    r"(?im)^[^=\n]*(?:token|password|secret|_auth|extraheader|\bkey(?:file)?\b|client.cert)"
    r"[^=\n]*=.*\n?"
)
FILE_SETTING = (
    r"""(?im)^\s*(?:cert|cafile|cainfo|find-links|constraint)\s*=\s*["']?(?:file://)?(/[^\s"']+)"""
)


def without_credentials(text: str) -> str:
    return text and re.sub(SECRET_LINE, "", re.sub(USER_IN_URL, "", text))


def passed(name: str) -> bool:
    return name in PASSED or name.startswith("LC_")


def withheld(environ: Mapping[str, str]) -> list[str]:
    """The names to unset where the environment is another machine's, in case ours came along."""
    return [
        name for name, value in environ.items() if not passed(name) or re.search(USER_IN_URL, value)
    ]


def variables(
    layout: Layout, settings: Settings, environ: Mapping[str, str], scratch: str, tmp: str | None
) -> dict[str, str]:
    env = {}
    if layout.tier != "command":
        env = {name: re.sub(USER_IN_URL, "", environ[name]) for name in environ if passed(name)}
        env.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
        env.setdefault("HOME", layout.given_home)
    if layout.tier == "none":  # there is no proxy of ours to go through
        names = (*PROXIES, "NO_PROXY", "no_proxy", "TMPDIR", "CARGO_HOME", "GOPATH")
        env.update({name: environ[name] for name in names if name in environ})
    if layout.tier in NATIVE:
        env.update({name: f"{layout.cache}/{folder}" for name, folder in CACHES.items()})
        env["UV_LINK_MODE"] = "copy"  # the cache is another mount, and uv warns of each try
        if not any(name.startswith("python") for name in listing(f"{layout.home}/.local/lib")):
            env["PYTHONUSERBASE"] = f"{layout.cache}/python"  # pip's way round a read-only Python
        env["PATH"] += "".join(f":{layout.cache}/{name}" for name in places.INSTALLED)
    if layout.tier == "landlock":
        env.update(HOME=f"{scratch}/home", TMPDIR=tmp or scratch)
        env["JAVA_TOOL_OPTIONS"] = f"-Djava.io.tmpdir={scratch} -Duser.home={scratch}/home"
    env.update(UNATTENDED)
    # Whoever has a shared store's keys can rewrite any session, so no pattern passes them on.
    unmatched = STORE if environ.get("REDEA_STORE") else ()
    for entry in settings[ENV]:
        name, given, value = entry.partition("=")
        matched = (n for n in fnmatch.filter(environ, name) if n == name or n not in unmatched)
        env.update({name: value} if given else {n: environ[n] for n in matched})
    return env


def proxy_variables(layout: Layout, allowlist: Allowlist) -> dict[str, str]:
    """With `{port}` for the stub to fill in."""
    if layout.tier == "none":
        return {}
    env = dict.fromkeys(PROXIES, "http://127.0.0.1:{port}")
    env["NODE_USE_ENV_PROXY"] = "1"
    if None not in allowlist.loopback_ports():
        env.update(dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1"))
    java = " ".join(
        f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={{port}}"
        for scheme in ("http", "https")
    )
    if layout.tier in NATIVE:
        repository = layout.cache.replace("{", "{{").replace("}", "}}") + "/maven"
        own = f" -Dmaven.repo.local={repository}" * (" " not in repository)
        env.update(GRADLE_OPTS=java, MAVEN_OPTS=java + own)
    return env


def personal_files(layout: Layout, environ: Mapping[str, str], home: str) -> dict[str, bytes]:
    """Copies for the box's home. Certificates and folders that they name become readable."""
    config = environ.get("XDG_CONFIG_HOME") or f"{layout.home}/.config"
    sources = {
        f"{home}/{name}": os.path.join(layout.home, re.sub(r"^\.config", lambda _: config, name))
        for name in PERSONAL_INDEXES
    }
    for name, variable in (
        ("config/pip/pip.conf", "PIP_CONFIG_FILE"),
        ("npmrc", "NPM_CONFIG_USERCONFIG"),
    ):
        sources[f"{home}/.{name}"] = environ.get(variable) or sources[f"{home}/.{name}"]
    cargo = environ.get("CARGO_HOME") or f"{layout.home}/.cargo"
    sources[f"{layout.cache}/cargo/config.toml"] = f"{cargo}/config.toml"
    files = {}
    for target, source in sources.items():
        if text := without_credentials(readable_text(layout, source)):
            layout.show(re.findall(FILE_SETTING, text))
            files[target] = os.fsencode(text)
    return {**files, **git_files(layout, home)}


def readable_text(layout: Layout, path: str) -> str:
    hidden = any(zones.within(os.path.realpath(path), secret) for secret in layout.secrets)
    return "" if hidden else git.text_of(path)


def git_files(layout: Layout, home: str) -> dict[str, bytes]:
    # The keys that sign are hidden, and `git add -A` would stop at a file that it cannot read.
    entries = [entry for entry in layout.personal if not entry[0].endswith(".gpgsign")]
    hidden = [
        re.sub(r"[*?\[\\ ]", r"\\\g<0>", path.removeprefix(layout.workspace))
        for path, kind in layout.zones.items()
        if kind == zones.HIDDEN and zones.within(path, layout.workspace)
    ]
    files = {}
    if hidden:
        own = dict(entries).get("core.excludesfile", f"{layout.home}/.config/git/ignore")
        patterns = [readable_text(layout, own), *(f"**{name}" for name in hidden), ""]
        files[f"{home}/.git-excludes"] = os.fsencode("\n".join(patterns))
        entries.append(("core.excludesfile", f"{home}/.git-excludes"))
    if layout.tracked and layout.tier == "namespaces":
        # The stand-ins for hidden files can match the index in size and time, and in no more.
        entries += [("core.checkstat", "minimal"), ("core.trustctime", "false")]
    return {**files, f"{home}/.gitconfig": git.render(entries)}


def substitutes(layout: Layout) -> dict[str, bytes]:
    """Settings that are in plain view and hold credentials, each with a copy that does not."""
    found = {}
    personal = (*PERSONAL_INDEXES, ".gitconfig", ".cargo/config.toml")
    for name in (*SYSTEM_INDEXES, *personal):
        path = os.path.realpath(os.path.join(layout.home, name))
        if layout.zone(path) in (zones.READ, zones.WRITE, zones.PROTECTED):
            text = git.text_of(path)
            layout.show(re.findall(FILE_SETTING, text) if name in SYSTEM_INDEXES else ())
            if without_credentials(text) != text:
                found[path] = os.fsencode(without_credentials(text))
    return found
