"""Where systems keep programs, and where programs keep credentials. Relative is from home."""


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


SYSTEM = words("""
    /usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /sys /snap /nix/store /nix/var/nix/profiles
    /gnu/store /run/current-system /home/linuxbrew/.linuxbrew /var/lib/dpkg /var/lib/apt/lists
    /var/lib/rpm /var/lib/alternatives /var/lib/ca-certificates /var/cache/fontconfig
""")

TOOLCHAINS = words("""
    .pyenv .rbenv .nodenv .goenv .jenv .nvm .fnm .volta .asdf .rustup .cargo/bin .ghcup .opam .elan
    .juliaup .sdkman/candidates .bun/bin .deno/bin .dotnet .pixi/bin .pixi/envs .rye .nix-profile
    .npm-global .conda/envs .virtualenvs .local/bin .local/lib .local/pipx/venvs
    .local/share/pipx/venvs .local/share/uv/python .local/share/uv/tools .local/share/fnm
    .local/share/mise/installs .local/share/mise/shims .local/share/virtualenvs
    .local/share/pypoetry/venv .cache/pypoetry/virtualenvs .cache/ms-playwright anaconda3 miniconda3
    miniforge3 mambaforge micromamba go/bin .tool-versions .config/git/ignore .config/git/attributes
""")

# The home folder is hidden as a whole. These stay hidden when it, or a part of it, is granted.
CREDENTIALS = words("""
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

# What runs outside the box later, from a project and from a home folder that was made writable.
PROJECT_HOOKS = (".redea", ".mcp.json")
HOME_HOOKS = words("""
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
INSTALLED = ("python/bin", "cargo/bin", "go/bin")  # in the box's cache, and on its path
