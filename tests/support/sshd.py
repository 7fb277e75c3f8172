"""A real sshd on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import time

import pytest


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
