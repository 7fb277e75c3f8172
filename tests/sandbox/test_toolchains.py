"""Real work in the default box, with only the registries allowed."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import redea
from tests.support.box import open_box, run
from tests.support.box_refusing import refusing

pytestmark = pytest.mark.system

SETTINGS = {"network.allow": ["registries"], "sandbox.memory": "768MB", "sandbox.processes": 64}
WORK = {
    "pip": """python3 -m venv env && env/bin/pip -q install pytest
        cat > test_it.py <<END
import concurrent.futures as f
def test_it(tmp_path):
    (tmp_path / "a").write_text("a")
    assert f.ProcessPoolExecutor(2).submit(abs, -1).result() == 1
END
        env/bin/pytest -q && echo works""",
    "uv": """printf '# /// script\\n# dependencies = ["six"]\\n# ///\\nimport six\\n' > it.py
        uv run -q it.py && echo works""",
    "npm": """npm init -y && npm install is-number@7.0.0
        node -e 'require("is-number")(1); require("os").networkInterfaces()
        const s = require("http").createServer((q, a) => a.end("works")).listen(0, async () => {
          console.log(await (await fetch("http://localhost:" + s.address().port)).text())
          process.exit() })'""",
    "cargo": "cargo new -q it; cd it; sed -i 's/Hello, world!/works/' src/main.rs; cargo run -q",
    "c": """printf '#include <stdio.h>\\nint main(){puts("works");}' > it.c; make it && ./it""",
    "go": """printf 'package main\\nfunc main(){println("works")}' > it.go; go run it.go""",
    "java": """cat > It.java <<END
import java.net.*;
class It { public static void main(String[] a) throws Exception {
  java.nio.file.Files.createTempFile("a", "b");
  new Socket("localhost", new ServerSocket(0).getLocalPort());
  java.nio.channels.Selector.open();
  System.out.println("works"); } }
END
        java It.java""",
    "git": """git init -q; : > a; git add a; git -c user.name=a -c user.email=a@b commit -qm works
        git log --format=%s""",
    "files": """mkfifo pipe; (echo a > pipe &); cat pipe > a; chmod 600 a; touch -d @1 a; cp -a a b
        script -qec 'grep -q . /proc/self/maps' /dev/null > /dev/stdout; echo works""",
    "server": """echo works > index.html; python3 -m http.server -b 127.0.0.1 0 > log 2>&1 &
        until grep -qs port log; do sleep 0.05; done
        curl -sS localhost:$(grep -Po 'port \\K[0-9]+' log); kill %1""",
}


@pytest.mark.parametrize("tier", ["namespaces", "landlock-4"], indirect=True)
@pytest.mark.parametrize("work", WORK)
async def test_real_work(work, tier, workspace):
    async with open_box(workspace, SETTINGS) as box:
        output, end = await run(box, "set -e\n" + WORK[work])
    assert output.endswith("works\n"), output
    assert (end.status, end.ended_by, end.notes) == (0, None, ())


@pytest.fixture(scope="module")
def nobody():
    """How to start a host as an ordinary user, whose home has uv and Rust in it."""
    with tempfile.TemporaryDirectory() as folder:
        code, home = Path(folder, "code"), Path(folder, "home")
        shutil.copytree(Path(redea.__file__).parent, code / "redea")
        shutil.copytree(Path(__file__).parents[1] / "support", code / "tests/support")
        install = ["uv", "pip", "install", "-q", "--python=/usr/bin/python3", "--target", code]
        subprocess.run([*install, "--link-mode=copy", "msgspec", "h11", "python-socks"], check=True)
        rust = subprocess.check_output(["rustc", "--print=sysroot"], text=True).strip()
        uv = subprocess.check_output(["uv", "run", "--no-project", "printenv", "UV"], text=True)
        (home / ".local/bin").mkdir(parents=True)
        shutil.copy(uv.strip(), home / ".local/bin")
        (home / "rust").mkdir()
        if rust != "/usr":
            for part in ("bin", "lib"):
                copy = f"cp -al {rust}/{part} {home}/rust || cp -a {rust}/{part} {home}/rust"
                subprocess.run(copy, shell=True, check=True)
        os.chmod(folder, 0o755)
        options = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
        os.chown(home, options.get("user", -1), options.get("group", -1))
        env = {name: value for name, value in os.environ.items() if "CERT" in name or "CA_" in name}
        env.update({name: value for name, value in os.environ.items() if "proxy" in name.lower()})
        env.update(HOME=str(home), PATH=f"{home}/.local/bin:{home}/rust/bin:/usr/bin:/bin")
        yield home, {**options, "env": {**env, "PYTHONPATH": str(code)}, "cwd": code}


@pytest.mark.parametrize("confinement", ["namespaces", "landlock"])
def test_real_work_as_an_ordinary_user(nobody, confinement):
    home, options = nobody
    subprocess.run(["mkdir", home / confinement], check=True, **options)
    steps = [f"(set -e; mkdir {name}; cd {name}\n{script}\n)" for name, script in WORK.items()]
    script = "\n".join(["test $UID != 0 || exit", *steps])
    argv = ["/usr/bin/python3", "-m", "tests.support.box_host", home / confinement]
    argv += [json.dumps(SETTINGS), script]
    if confinement == "landlock":
        argv = [argv[0], "-m", "tests.support.box_refusing", *refusing("docker", *argv)[2:]]
    result = json.loads(subprocess.check_output(argv, **options))
    assert result["confinement"] == confinement
    assert result["output"].splitlines().count("works") == len(WORK), result["output"]
