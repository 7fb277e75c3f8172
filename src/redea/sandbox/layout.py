"""Decides which paths a sandbox can see and change, by assigning each to a zone (`stub.zones`)."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from redea.checkouts import upwards
from redea.sandbox.auto_run import AutoRunPaths
from redea.sandbox.contract import Capabilities, SandboxError, SandboxOptions
from redea.sandbox.git import access, history
from redea.sandbox.git.config import ConfigEntries, ConfigSetting
from redea.sandbox.hidden import HiddenPaths
from redea.sandbox.paths import PathResolver, list_folder, moved, within_any, words
from redea.sandbox.settings import ADD_DIRS, HIDE, READ
from redea.sandbox.stub import zones
from redea.sandbox.stub.zones import HIDDEN, HOME, PROTECTED, TEMPORARY, WRITE, within

# What is readable by default. Relative paths in these tables start at the home folder.
_SYSTEM = words("""
    /usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /sys /snap /nix/store /nix/var/nix/profiles
    /gnu/store /run/current-system /home/linuxbrew/.linuxbrew /var/lib/dpkg /var/lib/apt/lists
    /var/lib/rpm /var/lib/alternatives /var/lib/ca-certificates /var/cache/fontconfig
""")

_TOOLCHAINS = words("""
    .pyenv .rbenv .nodenv .goenv .jenv .nvm .fnm .volta .asdf .rustup .cargo/bin .ghcup .opam .elan
    .juliaup .sdkman/candidates .bun/bin .deno/bin .dotnet .pixi/bin .pixi/envs .rye .nix-profile
    .npm-global .conda/envs .virtualenvs .local/bin .local/lib .local/pipx/venvs
    .local/share/pipx/venvs .local/share/uv/python .local/share/uv/tools .local/share/fnm
    .local/share/mise/installs .local/share/mise/shims .local/share/virtualenvs
    .local/share/pypoetry/venv .cache/pypoetry/virtualenvs .cache/ms-playwright anaconda3 miniconda3
    miniforge3 mambaforge micromamba go/bin .tool-versions
""")

# Files that make something run outside the sandbox later, and so are protected: in a project, and
# in a home folder that was made writable.
_PROJECT_HOOKS = (".redea", ".mcp.json")
_HOME_HOOKS = words("""
    .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .zshrc .zshenv .zprofile
    .zlogin .gitconfig .config/git/config .config/fish/config.fish .config/fish/conf.d
    .config/autostart .config/systemd .config/environment.d .npmrc .config/pip/pip.conf
    .pip/pip.conf .config/uv/uv.toml .cargo/config.toml
""")

# Variables that are passed on, and whose paths become readable.
PATH_VARIABLES = words("""
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS PIP_CERT
    GIT_SSL_CAINFO GIT_SSL_CAPATH CARGO_HTTP_CAINFO NIX_SSL_CERT_FILE NPM_CONFIG_CAFILE
    npm_config_cafile PIP_FIND_LINKS PIP_CONSTRAINT UV_FIND_LINKS UV_CONSTRAINT VIRTUAL_ENV
    CONDA_PREFIX PYENV_ROOT RBENV_ROOT NVM_DIR VOLTA_HOME ASDF_DIR ASDF_DATA_DIR RUSTUP_HOME GOROOT
    JAVA_HOME DOTNET_ROOT ANDROID_HOME CUDA_HOME UV_PYTHON_INSTALL_DIR LOCALE_ARCHIVE PYTHONPATH
    NODE_PATH CPATH LIBRARY_PATH LD_LIBRARY_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH
""")


class Layout:
    """The zones of one sandbox, and the lists that backends need to enforce them.

    Every path here has its links resolved.
    """

    def __init__(self, options: SandboxOptions, capabilities: Capabilities) -> None:
        settings, environ, workspace = options.settings, options.environ, options.workspace
        self.capabilities = capabilities
        self.read_only, self.namespace = options.read_only, options.namespace
        if self.namespace and not capabilities.enforces_zones:
            raise SandboxError("a mounted copy needs the native backend.")
        # What the host puts before a path to reach the file that the sandbox sees there.
        self.host_prefix = f"/proc/{self.namespace}/root" if self.namespace else ""
        self._resolve = PathResolver().resolve
        self.zones: dict[str, str] = {}
        self.links: dict[str, str] = {}  # other names of the zones, to be made inside
        self.given_home = environ.get("HOME") or os.path.expanduser("~")
        self.home = self._real(self.given_home)
        self.workspace = self._real(workspace)
        if not capabilities.remote and not os.path.isdir(self.workspace):
            raise SandboxError(f"the workspace {workspace} is not a folder.")
        self.cache = self._resolve_folder_of(options.package_cache)
        self.shares_cache = bool(options.shared_cache)
        self.original = self._resolve(options.original or workspace)
        private = [*options.private, options.cache]
        self._hidden = HiddenPaths(settings, self.original, self.home, private)
        self.private = self._with_copies(self._hidden.private)
        root = self.host_prefix + self.workspace
        copied = self._hidden.secrets_in_copy(root) if root != self.original else []
        self.secrets = self._with_copies([*self._hidden.secrets, *copied])
        self.protected: list[str] = []
        self.git_settings: ConfigEntries = []  # the user's own, to copy inside
        self.git_config: list[ConfigSetting] = []  # all that applies in the real folder
        self.can_sign = bool(options.user and options.user.uses_git_login)
        roots = [self.workspace, *map(self._folder, settings[ADD_DIRS])]
        self._roots = [*roots, self.original, self.cache]  # all that any command may have written
        # The host runs git, and must not run one that a command could have put on the path.
        folders = [path for path in environ.get("PATH", os.defpath).split(":") if path[:1] == "/"]
        safe = [path for path in folders if not self._commands_can_redirect(path)]
        self.git_environ = {**environ, "PATH": ":".join(safe or [os.defpath])}
        self._tips = functools.cache(lambda root: history.tips(root, self.git_environ))
        # Each of the next steps may overrule the zones that those before it have assigned.
        if capabilities.enforces_zones:
            self._show_system(folders, environ)
        else:
            self.zones["/"] = zones.READ if self.read_only else WRITE
        readable = [self._granted(path) for path in settings[READ]]
        self._hooks: list[str] = []  # git's folders of hooks that are auto-run, and not protected
        self._grant(roots, readable)
        self._hide([*roots, *readable])
        self.pinned = self._pinned_folders()
        guarded = []
        if capabilities.confined and not self.read_only:
            # What happens in a copy has no effect until it is merged.
            guarded = roots if options.shared else roots[1:]
        self.auto_run = AutoRunPaths(guarded, self._hooks)
        self.git_tips = {root: self._tips(root) for root in self.auto_run.roots}
        hidden = {*self.secrets, *self.nested_hidden} if capabilities.enforces_zones else ()
        # The hidden files that git tracks, which need stand-ins.
        self.tracked = history.tracked(filter(os.path.lexists, hidden), self.git_environ)
        # The folders that hold a granted one, where they are part of the private /tmp or home.
        above = set(map(zones.parent, roots)) - self.zones.keys()
        self.temporary_parents = sorted(
            path for path in above if self.zone(path) in (HOME, TEMPORARY)
        )

    def zone(self, path: str) -> str:
        return zones.zone(self.zones, path)

    @property
    def nested_hidden(self) -> list[str]:
        """The hidden paths that are inside a writable folder."""
        writable = [path for path, kind in self.zones.items() if kind == WRITE]
        hidden = [path for path, kind in self.zones.items() if kind == HIDDEN]
        return [path for path in hidden if within_any(path, writable)]

    @functools.cached_property
    def git_excludes(self) -> str:
        """The ignore file that git's config names for the workspace, or "" on another system."""
        if self.capabilities.remote:
            return ""
        return access.file_rules(self.original, self.home, self.git_environ).excludes_file

    def show(self, paths: Iterable[str]) -> None:
        """Make paths readable, unless they have a zone already or would reveal the whole home."""
        for path in filter(os.path.exists, paths):
            # A copy at another path still needs the real folder's `.venv/bin`.
            beside = self.original != self.workspace and within(self._resolve(path), self.original)
            if self._commands_can_redirect(path) and not beside:
                continue
            real = self._real(path)
            if self.zone(real) in (zones.OUTSIDE, HOME, TEMPORARY) and not within(self.home, real):
                self.zones.setdefault(real, zones.READ)

    def original_of(self, path: str) -> str:
        """Return the path in the real folder that a path in the workspace stands for."""
        return moved(path, self.workspace, self.original)

    def _in_workspace(self, path: str) -> str:
        """Return the path in the workspace that stands for one in the real folder."""
        return path if within(path, self.workspace) else moved(path, self.original, self.workspace)

    def _with_copies(self, paths: Sequence[str]) -> list[str]:
        """Add the places that these paths have in a copy that is not at the real folder's path."""
        return list(dict.fromkeys([*paths, *map(self._in_workspace, paths)]))

    def _commands_can_redirect(self, path: str) -> bool:
        """Return whether a command could have chosen where a path leads, like `.venv/bin`."""
        steps = [real := self._resolve(path)]
        if real != path:
            steps += map(self._resolve, upwards(os.path.abspath(path)))
        return any(within_any(step, self._roots) for step in steps)

    def _real(self, path: str) -> str:
        """Resolve a path, and remember the name that it was given by."""
        real = self._resolve(path)
        if real != os.path.abspath(path):
            self.links[os.path.abspath(path)] = real
        return real

    def _resolve_folder_of(self, path: str) -> str:
        """Resolve the links above a path, but not one that it is itself."""
        return os.path.join(self._resolve(os.path.dirname(path)), os.path.basename(path))

    def _granted(self, path: str) -> str:
        """Return the resolved path in the sandbox for one in the settings."""
        return self._in_workspace(self._real(self._hidden.absolute(path)))

    def _folder(self, path: str) -> str:
        real = self._granted(path)
        if not self.capabilities.remote and not os.path.isdir(real):
            raise SandboxError(f"{real} is not a folder. Create it, or drop it from --add-dir.")
        return real

    def _show_system(self, path: list[str], environ: Mapping[str, str]) -> None:
        """Make the system, the toolchains and the folders on the path readable."""
        if self.capabilities.can_mount:
            self.zones.update(dict.fromkeys(("/tmp", "/var/tmp", "/dev/shm"), TEMPORARY))
            possible = os.path.isdir(self.home) or not within_any(self.home, _SYSTEM)
            if possible and self.home != "/":
                self.zones.setdefault(self.home, HOME)
        self.zones.update({"/proc": zones.READ, "/dev": zones.READ})
        self.show(_SYSTEM)
        self.show(os.path.join(self.home, name) for name in _TOOLCHAINS)
        self.show([sys.base_prefix, "/etc/resolv.conf"])
        self.show(filter(_is_installation, map(os.path.dirname, path)))
        self.show(path)
        programs = _linked_programs([x for x in path if not self._commands_can_redirect(x)])
        self.show(filter(_is_installation, {zones.parent(zones.parent(x)) for x in programs}))
        self.show(programs)
        self.show(_paths_in_variables(environ))

    def _grant(self, roots: list[str], readable: list[str]) -> None:
        """Assign the zones for the workspace, the user's grants and their repositories."""
        writable = list(roots)
        if self.capabilities.confined:
            writable += self._inspect_repositories(roots)
        self.zones.update({path: zones.READ for path in readable if not within_any(path, roots)})
        # Toolchains in a granted folder are a part of it, unless that folder is all of home.
        for root in writable:
            if not within(self.home, root):
                for path in [path for path in self.zones if within(path, root)]:
                    del self.zones[path]
        if within_any(self.home, [*roots, *readable]) and self.zones.get(self.home) == HOME:
            del self.zones[self.home]
        for path in sorted(writable):
            if self.zone(path) != WRITE or path in roots:
                self.zones[path] = zones.READ if self.read_only else WRITE
        if self.capabilities.enforces_zones:
            self.zones[self.cache] = WRITE
            self.protected += [os.path.join(self.home, name) for name in _HOME_HOOKS]
            if config := self.git_environ.get("XDG_CONFIG_HOME"):
                self.protected += [
                    os.path.join(config, name.removeprefix(".config/"))
                    for name in _HOME_HOOKS
                    if name.startswith(".config/")
                ]
        self._protect()

    def _inspect_repositories(self, roots: list[str]) -> list[str]:
        """Note what the roots' repositories need, and return the git folders to make writable."""
        writable = []
        for root in roots:
            repository = access.inspect(root, self.home, self.git_environ)
            self.git_settings = self.git_settings or repository.settings
            if root == self.workspace:
                self.show(repository.readable)
                writable += repository.writable
                self.git_config = repository.config
            self.protected += repository.protected
            for folder in repository.hooks:
                (self._hooks if self._is_project_files(folder) else self.protected).append(folder)
            self.protected += self._untracked_project_hooks(root)
        if self.original != self.workspace:
            original = access.inspect(self.original, self.home, self.git_environ)
            self.git_config = original.config
            # Where the real folder has a `.git` file, a copy has a repository of its own.
            self.protected += [x for x in original.protected if x != f"{self.original}/.git"]
            self.protected += self._untracked_project_hooks(self.original)
        return writable

    def _untracked_project_hooks(self, root: str) -> list[str]:
        """Return those of `_PROJECT_HOOKS` to protect.

        One that a branch has must change with a checkout, and so is an auto-run file instead.
        """
        paths = [os.path.join(root, name) for name in _PROJECT_HOOKS]
        tracked = history.in_any_tip(paths, self._tips(root), self.git_environ)
        return [path for path in paths if path not in tracked or os.path.islink(path)]

    def _is_project_files(self, hooks: str) -> bool:
        """Return whether a folder of hooks is a part of the project, which git must update."""
        return hooks.endswith(("/.husky", "/.husky/_", "/.githooks")) or bool(
            history.tracked([hooks], self.git_environ)
        )

    def _protect(self) -> None:
        """Protect the listed paths that are writable. For a link, also protect its target."""
        names = {os.path.abspath(path) for path in self.protected}
        for folder in filter(os.path.isdir, list(names)):
            entries = [os.path.join(folder, name) for name in list_folder(folder)]
            names.update(filter(os.path.islink, entries))
        real = {*map(self._resolve, names), *map(self._resolve_folder_of, names)}
        self.protected = []
        for path in sorted(self._with_copies(list(real))):
            if self.zone(path) == WRITE and path not in self.zones:
                self.zones[path] = PROTECTED
                self.protected.append(path)

    def _hide(self, granted: list[str]) -> None:
        """Hide redea's own folders, known credentials and what `sandbox.hide` names."""
        # In a writable folder they are also hidden in advance, since either side may create them.
        known = self._with_copies(self._hidden.credentials)
        present = [path for path in known if self.zone(path) == WRITE or os.path.exists(path)]
        credentials = present if self.capabilities.enforces_zones else []
        if self.capabilities.enforces_zones and os.geteuid() == 0:
            credentials += _readable_by_root_only("/etc")
        for path in (*self.private, *credentials):
            if path not in granted:
                self.zones[path] = HIDDEN
        for secret in self.secrets:
            if within(self.original, secret):
                raise SandboxError(f"{HIDE.key} hides {secret}, and with it the whole workspace.")
            self.zones = {
                path: kind
                for path, kind in self.zones.items()
                if not within(path, secret) or within(self.workspace, secret)
            }
            self.zones[secret] = HIDDEN
        self.protected = [path for path in self.protected if self.zone(path) == PROTECTED]

    def _pinned_folders(self) -> list[str]:
        """Return the folders that must not be renamed, since that would free what they guard."""
        guarded = [path for path, kind in self.zones.items() if kind in (PROTECTED, HIDDEN)]
        above = {folder for path in guarded for folder in upwards(zones.parent(path))}
        return sorted(path for path in above - {"/"} if self.zone(zones.parent(path)) == WRITE)


def _is_installation(prefix: str) -> bool:
    """Return whether the folder above a `bin` holds its libraries, and is not a project."""
    names = set(list_folder(prefix))
    libraries = names & {"lib", "libexec", "pyvenv.cfg", "conda-meta"}
    return bool(libraries) and ".git" not in names and os.path.basename(prefix) != ".local"


def _linked_programs(folders: list[str]) -> list[str]:
    """Return where the links in the user's own folders of programs lead."""
    own = (x for x in folders if x not in ("/bin", "/sbin", "/usr/bin", "/usr/sbin"))
    links = (f"{folder}/{name}" for folder in own for name in list_folder(folder))
    found = (os.path.join(os.path.dirname(x), os.readlink(x)) for x in links if os.path.islink(x))
    return [os.path.normpath(x) for x in found if os.path.isfile(x) and os.access(x, os.X_OK)]


def _paths_in_variables(environ: Mapping[str, str]) -> list[str]:
    """Return the certificates, toolchains and package folders that variables point at."""
    return [
        path.removeprefix("file://")
        for name in PATH_VARIABLES
        for path in re.split(r"\s+|:(?!//)", environ.get(name, ""))
        if path.startswith(("/", "file:///"))
    ]


def _readable_by_root_only(folder: str, depth: int = 2) -> list[str]:
    """Return what others may not read. Root owns it, so it can even without capabilities."""
    found = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    continue
                if not entry.stat().st_mode & 0o004:
                    found.append(entry.path)
                elif depth > 1 and entry.is_dir():
                    found += _readable_by_root_only(entry.path, depth - 1)
    except OSError:
        pass
    return found
