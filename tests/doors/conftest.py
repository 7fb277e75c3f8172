import pytest

from tests.support.git_server import PASSWORD, git_server
from tests.support.network import Authority
from tests.support.repositories import git


@pytest.fixture
def configure(redea):
    """Sets a key in the user's global git config."""

    def configure(key, value):
        git(redea.root, "config", "--file", "home/.gitconfig", "--add", key, value)

    configure("user.name", "Ada")
    configure("user.email", "ada@example.org")
    return configure


@pytest.fixture
def origin(redea, configure):
    """An HTTPS server that is allowed, and whose password the user's credential helper has."""
    authority = Authority(redea.root / "ca" / "ca.pem")
    with git_server(redea.root / "server", authority.tls) as port:
        credentials = redea.root / "home/.git-credentials"
        credentials.write_text(f"https://ada:{PASSWORD}@127.0.0.1:{port}\n")
        configure("credential.helper", "store")
        configure("http.sslCAInfo", authority.file)
        redea.home.mkdir()
        (redea.home / "config.toml").write_text(f'network.allow = ["127.0.0.1:{port}"]')
        yield f"https://127.0.0.1:{port}/app.git"
