"""Says which paths are hidden from a session, even where they lie in a folder that it may use.

This is the only list of them. The sandbox covers them, and they are left out of the record of the
files and of subagents' copies.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from redea.checkouts import read_text
from redea.globs import compile_glob
from redea.sandbox.contract import SandboxError
from redea.sandbox.paths import PathResolver, moved, words
from redea.sandbox.settings import ADD_DIRS, HIDE, READ
from redea.sandbox.stub.zones import within
from redea.settings.declare import Settings

# The home folder is hidden as a whole. These stay hidden when it, or a part of it, is granted.
# Relative paths in these tables start at the home folder.
_CREDENTIALS = words("""
    .ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .pypirc .pgpass .my.cnf
    .vault-token .terraform.d .password-store .pki .mozilla .thunderbird .oci .s3cfg .boto
    .bash_history .zsh_history .python_history .psql_history .Xauthority .claude .claude.json .codex
    .gemini .cargo/credentials .cargo/credentials.toml .gem/credentials .m2/settings.xml
    .gradle/gradle.properties .yarnrc.yml .cache/huggingface/token .cache/huggingface/stored_tokens
    .config/gh .config/glab-cli .config/gcloud .config/op .config/git/credentials .config/rclone
    .config/sops .config/containers/auth.json .config/pypoetry/auth.toml .config/google-chrome
    .config/chromium .config/BraveSoftware .local/share/keyrings .local/share/uv/credentials
    .local/share/fish/fish_history /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow-
    /etc/security/opasswd /etc/sudoers /etc/sudoers.d /etc/ssh /etc/ssl/private /etc/pki/tls/private
    /etc/krb5.keytab /etc/letsencrypt /etc/wireguard /etc/NetworkManager/system-connections
    /etc/kubernetes /etc/rancher /etc/docker /etc/apt/auth.conf /etc/apt/auth.conf.d
    /etc/environment /run/user /run/secrets /run/docker.sock /run/dbus /run/systemd /run/containerd
""")
if sys.platform == "darwin":  # Library has keychains, cookies and what starts at login
    _CREDENTIALS += words("Library .colima .lima .orbstack .rd .zsh_sessions .bash_sessions")
# Config files that may hold credentials. Commands get them with those taken out.
PACKAGE_CONFIGS = (".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml", ".npmrc")
PERSONAL_CONFIGS = (*PACKAGE_CONFIGS, ".gitconfig", ".cargo/config.toml")
USER_IN_URL = r"(?<=://)[^/\s]*@"
VARIABLE_IN_CONFIG = r"\$\{(\w+)\??\}"
_SECRET_LINE = (
    r"(?im)^[^=\n]*(?:token|password|secret|_auth|extraheader|\bkey(?:file)?\b|client.cert)"
    r"[^=\n]*=.*\n?"
)
HIDDEN_BY = (HIDE, READ, ADD_DIRS)  # the settings that decide


class HiddenPaths:
    """The hidden paths of a session, with their links resolved. Each list is made on first use.

    `workspace` is the real folder, also if the session works on a copy. `private` are redea's own.
    """

    def __init__(
        self, settings: Settings, workspace: str, home: str, private: Sequence[str]
    ) -> None:
        self._settings, self._resolve = settings, PathResolver().resolve
        self._workspace, self._home = self._resolve(workspace), self._resolve(home)
        self.private = [self._resolve(path) for path in private]

    def absolute(self, path: str) -> str:
        """Return what a path in the sandbox's settings stands for."""
        return os.path.join(self._workspace, re.sub("^~(?=/|$)", lambda _: self._home, path))

    @cached_property
    def secrets(self) -> list[str]:
        """What `sandbox.hide` names. A plain path need not exist."""
        found = []
        for pattern in self._settings[HIDE]:
            start, glob = _split_glob(pattern)
            if os.path.lexists(literal := self.absolute(pattern)) or not glob:
                found.append(literal)
            found += _matches(self.absolute(start), glob) if glob else ()
        return sorted(set(map(self._resolve, found)))

    def secrets_in_copy(self, root: str) -> list[str]:
        """What the globs match in a copy of the workspace, as paths in the real folder."""
        return [
            self._resolve(moved(path, root, self._workspace))
            for start, glob in map(_split_glob, self._settings[HIDE])
            if glob and within(folder := self.absolute(start), self._workspace)
            for path in _matches(moved(folder, self._workspace, root), glob)
        ]

    @cached_property
    def credentials(self) -> list[str]:
        """The well-known places of credentials that were not granted. They need not exist."""
        granted = map(self.absolute, (".", *self._settings[ADD_DIRS], *self._settings[READ]))
        known = (os.path.join(self._home, name) for name in _CREDENTIALS)
        return sorted({*map(self._resolve, known)} - {*map(self._resolve, granted)})

    def hides(self, path: str) -> bool:
        """Return whether a path from the workspace is hidden, and so all that is below it."""
        path = f"{self._workspace.rstrip('/')}/{path}"
        return path in self._all or any(glob.fullmatch(path) for glob in self._globs)

    @cached_property
    def _all(self) -> set[str]:
        """Every hidden path that is known now, with the config files here that hold a login."""
        configs = {self._resolve(os.path.join(self._home, name)) for name in PERSONAL_CONFIGS}
        inside = (path for path in configs if path.startswith(self._workspace))
        with_logins = (p for p in inside if without_credentials(text := read_text(p)) != text)
        return {*self.private, *self.credentials, *self.secrets, *with_logins}

    @cached_property
    def _globs(self) -> list[re.Pattern[str]]:
        """The globs, for files that appear later and that the next sandbox will hide."""
        return [
            re.compile(
                re.escape(os.path.join(self._resolve(self.absolute(start)), ""))
                + _compile(glob).pattern,
                re.DOTALL,
            )
            for start, glob in map(_split_glob, self._settings[HIDE])
            if glob
        ]


def without_credentials(text: str, variables: Collection[str] = ()) -> str:
    """Return a config without its logins, apart from those that only name one of `variables`."""

    def kept(line: re.Match[str]) -> str:
        named = re.fullmatch(
            rf"""\s*["']?{VARIABLE_IN_CONFIG}["']?\s*""", line[0].partition("=")[2]
        )
        return line[0] if named and named[1] in variables else ""

    return text and re.sub(_SECRET_LINE, kept, re.sub(USER_IN_URL, "", text))


def _split_glob(pattern: str) -> tuple[str, str]:
    """Return the plain folder that a pattern starts with, and the rest if it has wildcards."""
    start = re.sub(r"[^/]*[*?\[{].*", "", pattern, flags=re.DOTALL)
    return start, pattern[len(start) :].rstrip("/")


def _compile(glob: str) -> re.Pattern[str]:
    try:
        return compile_glob(f"/{glob}")
    except re.error as error:
        raise SandboxError(f"{HIDE.key} has the bad glob {glob}: {error.msg}.") from None


def _matches(folder: str, glob: str) -> Iterator[str]:
    """Yield the paths below a folder that match. Unlike the `glob` module, this follows no link."""
    regex = _compile(glob)
    for top, folders, files in os.walk(folder):
        above = os.path.join(top, "").removeprefix(os.path.join(folder, ""))
        names = {name for name in (*folders, *files) if regex.fullmatch(above + name)}
        yield from (os.path.join(top, name) for name in names)
        deeper = "**" in glob or above.count("/") < glob.count("/")
        folders[:] = [name for name in folders if deeper and name not in (*names, ".git")]
