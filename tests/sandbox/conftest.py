import getpass
import os
import shutil
import socket
import subprocess
import time
from functools import partial

import pytest

from redea.sandbox.backends import landlock
from tests.support.box import open_box, use_landlock

NATIVE = ["namespaces", "landlock", "landlock-4"]  # the last as on Ubuntu 24.04's kernel
BACKENDS = ["namespaces", "landlock", "none", "env", pytest.param("ssh", marks=pytest.mark.system)]


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.org\n")
    return tmp_path / "home"


@pytest.fixture
def environ(home):
    return {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(home), "LANG": "C.UTF-8"}


@pytest.fixture(scope="session")
def ssh(tmp_path_factory):
    """The command that logs in to a real sshd of our own on loopback."""
    folder = tmp_path_factory.mktemp("sshd")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nSetEnv HOME={folder}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    program = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin:/usr/bin")
    with subprocess.Popen([program, "-D", "-f", folder / "config", "-E", folder / "log"]) as server:
        while not (folder / "log").exists() or "listening" not in (folder / "log").read_text():
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.01)
        options = ["BatchMode=yes", f"UserKnownHostsFile={folder}/known", "IdentitiesOnly=yes"]
        options += ["KexAlgorithms=curve25519-sha256", f"IdentityFile={folder}/user"]
        login = f"{getpass.getuser()}@127.0.0.1"
        yield ["ssh", "-F/dev/null", f"-p{port}", *(f"-o{option}" for option in options), login]
        server.terminate()


def choose(name, request, monkeypatch):
    """The settings for a backend. A real refusal of namespaces has tests of its own."""
    if name.startswith("landlock"):
        use_landlock(monkeypatch)
    if name == "landlock-4":
        monkeypatch.setattr(landlock, "MAX_ABI", 4)
    if name in ("env", "ssh"):
        command = request.getfixturevalue("ssh") if name == "ssh" else ["env"]
        return {"sandbox.backend": "command", "sandbox.command": command}
    return {"sandbox.backend": "none" if name == "none" else "native"}


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    return choose(request.param, request, monkeypatch)


@pytest.fixture(params=NATIVE)
def tier(request, monkeypatch):
    choose(request.param, request, monkeypatch)
    return request.param.partition("-")[0]


@pytest.fixture
def opener(environ, tmp_path):
    return partial(open_box, environ=environ, cache=tmp_path / "cache")


@pytest.fixture
async def box(opener, workspace, backend):
    async with opener(workspace, backend) as opened:
        yield opened


@pytest.fixture
def shell(environ, workspace):
    def shell(script):
        options = {"cwd": workspace, "env": environ, "text": True, "stderr": subprocess.STDOUT}
        return subprocess.check_output(["bash", "-ec", script], **options)

    return shell
