import subprocess
import sys
from functools import partial

import pytest

from redea.sandbox.backends import landlock
from tests.support.box import open_box, use_landlock

NATIVE = ["namespaces", "landlock", "landlock-4"]  # the last as on Ubuntu 24.04's kernel
BACKENDS = ["namespaces", "landlock", "none", "env", pytest.param("ssh", marks=pytest.mark.system)]
PATH = "/usr/local/bin:/usr/bin:/bin"
if sys.platform == "darwin":
    NATIVE, BACKENDS, PATH = ["seatbelt"], ["seatbelt", "none", "env"], f"{PATH}:/sbin"
else:
    collect_ignore = ["test_on_macos.py"]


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
    return {"PATH": PATH, "HOME": str(home), "LANG": "C.UTF-8"}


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
