"""What the native box keeps in and out, with namespaces and with Landlock."""

import os
import shlex
import socket
import subprocess
import sys
import tomllib

import pytest

from redea.sandbox.contract import FileError, SandboxError, SearchQuery
from tests.support.box import run, start, use_landlock
from tests.support.cli import REDEA, bash, say

PYTHON = os.path.realpath(sys.executable)


def put(path, text="made-up-secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def as_typed(hint):
    """The settings that the first remedy in a message gives."""
    flag, value = shlex.split(hint[hint.index(" --") :].split(", or ")[0].removesuffix("."))[:2]
    if flag == "--add-dir":
        return {"sandbox.add_dirs": [value]}
    key, _, text = value.partition("=")
    return {key: tomllib.loads(f"v={text}")["v"]}


async def test_outside_is_neither_read_nor_written(tier, opener, workspace, home, tmp_path):
    files = [put(home / ".ssh/id_test"), put(home / "notes.txt"), put(tmp_path / "other/file")]
    (workspace / "link").symlink_to(files[2])
    async with opener(workspace) as box:
        assert (await box.probe()).confinement == tier
        for path in (*files, workspace / "link"):
            with pytest.raises(FileError, match=r"sandbox\.read"):
                await box.look(str(path), limit=99)
            output, _ = await run(box, f"cat {path}; ln {path} hard; cat hard; echo x >>{path}")
            assert "made-up" not in output
        for path in (tmp_path / "beside", tmp_path / "other/new", home / "new"):
            with pytest.raises(FileError, match="--add-dir"):
                await box.write(str(path), b"", expect=None)
        assert (await run(box, "echo x > ../beside"))[1].status == 1
        assert (await run(box, "test -d /usr/bin && ! mkdir /usr/redea-test"))[1].status == 0
        output, end = await run(box, 'echo x >"$(mktemp)"; echo x >~/.state; echo x >~/report')
        assert output == ""
        assert end.notes[0].startswith("~/report went to the sandbox's temporary home")
    assert {path.read_text() for path in files} == {"made-up-secret"}
    assert not [*tmp_path.glob("beside"), *home.glob(".state")]


async def test_commands_have_no_privilege_and_cannot_reach_the_stub_or_host(
    tier, opener, workspace
):
    async with opener(workspace) as box:
        status = (await run(box, "grep -E 'Cap(Prm|Eff|Amb)|NoNewPrivs' /proc/self/status"))[0]
        assert [int(line.split()[1], 16) for line in status.splitlines()] == [0, 0, 0, 1]
        for path in ("/proc/$PPID/mem", "/proc/$PPID/fd/3", f"/proc/{os.getpid()}/environ"):
            assert (await run(box, f": <{path}"))[1].status == 1
        if tier == "namespaces":
            assert (await run(box, "test -w /proc/sys/kernel/core_pattern"))[1].status == 1
            assert (await run(box, "kill -9 1; kill 1; echo /proc/[0-9]*"))[0].count("/proc") == 2


async def test_other_programs_sockets_are_out_of_reach(tier, opener, workspace, tmp_path):
    abstract = f"\0redea-test-{os.urandom(4).hex()}"
    with (
        socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX),
        socket.create_server(abstract, family=socket.AF_UNIX),
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        script = f"""
from socket import *
def tcp():
    s = socket(); s.settimeout(0.2); s.setsockopt(IPPROTO_IP, IP_TTL, 64)
    try: s.setsockopt(IPPROTO_IP, 21, 0)
    except OSError: pass
    s.connect({tcp.getsockname()})
def udp():
    s = socket(type=SOCK_DGRAM); s.connect({udp.getsockname()}); s.send(b"x"); s.recv(1)
for attempt in (tcp, udp, lambda: socket(AF_UNIX).connect({str(tmp_path / "s")!r}),
                lambda: socket(AF_UNIX).connect({abstract!r})):
    try: attempt(); print("reached")
    except OSError: print("refused")
"""
        async with opener(workspace) as box:
            output, _ = await run(box, f"{PYTHON} -Sc {shlex.quote(script)}")
    assert output.split() == ["refused"] * 4


async def test_without_namespaces_sockets_stay_on_the_loopback_device(
    opener, workspace, monkeypatch
):
    use_landlock(monkeypatch)
    script = """from socket import *
s = socket()
try: s.setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b"")
except PermissionError: print(s.getsockopt(SOL_SOCKET, SO_BINDTODEVICE, 16))"""
    async with opener(workspace) as box:
        assert (await run(box, f"{PYTHON} -Sc '{script}'"))[0] == "b'lo\\x00'\n"


async def test_hidden_files_stay_hidden(tier, opener, workspace):
    for name in (".env", "config/prod.key", "vault/a", "store/db"):
        put(workspace / name)
    put(workspace / "config/open.txt", "made-up-public")
    subprocess.run(["git", "init", "-q", workspace], check=True)
    hide = {"sandbox.hide": [".env", "**/*.key", "vault", "later"]}
    async with opener(workspace, hide, private=[workspace / "store"]) as box:
        assert (await run(box, "git add -A; git ls-files"))[0].endswith("config/open.txt\n")
        # The user's editor replaces one, and makes another.
        put(workspace / "draft").replace(workspace / ".env")
        put(workspace / "later")
        await run(box, "mkdir n; ln .env l; ln .env n/l; chmod 777 .env vault; mv config c2")
        script = "grep -rs made-up . --exclude-dir=.git; cat .env l n/l later store/db vault/a"
        output, _ = await run(box, script)
        assert "made-up-public" in output
        assert "made-up-secret" not in output
        found = await box.search(SearchQuery(str(workspace), "made-up"))
        assert [hit.text for hit in found.hits] == ["made-up-public"]
        assert "sandbox.hide" in await box.explain((await run(box, "cat .env"))[0])
        with pytest.raises(FileError, match="redea itself"):
            await box.look(f"{workspace}/store/db")
        await box.write(f"{workspace}/fresh", b"new", expect=None)
        assert (await run(box, "cat fresh"))[0] == "new"
        assert (await run(box, "echo made > made; cat made"))[0] == "made\n"


async def test_a_new_file_is_not_hidden_for_having_a_deleted_secrets_inode(tier, opener, workspace):
    put(workspace / ".env")
    async with opener(workspace, {"sandbox.hide": [".env"]}) as box:
        await run(box, "true")
        (workspace / ".env").unlink()
        for number in range(20):
            put(workspace / f"new{number}", "x")
        assert (await run(box, "cat new*"))[0] == "x" * 20


async def test_the_home_folder_as_the_workspace(tier, opener, home):
    put(home / ".aws/credentials")
    put(home / ".local/share/redea/store.db")
    put(home / ".npmrc", "registry=https://r.example/\n//r.example/:_authToken=made-up-secret\n")
    put(home / ".bashrc", "mine")
    store = home / ".local/share/redea"
    async with opener(home, private=[store], cache=store / "caches/one") as box:
        await run(box, 'echo hello > hi.txt; echo evil >> .bashrc; mkdir "$XDG_CACHE_HOME"')
        output, _ = await run(box, "cat hi.txt; grep -rs made-up .; git config user.name")
        assert output == "hello\nAda\n"
    assert (home / ".bashrc").read_text() == "mine"
    assert (store / "caches/one/box/cache").is_dir()


async def test_gits_config_is_protected_where_xdg_puts_it(tier, opener, home, environ):
    config = put(home / "settings/git/config", "# mine\n")
    environ["XDG_CONFIG_HOME"] = str(home / "settings")
    store = home / ".local/share/redea"
    async with opener(home, private=[store], cache=store / "caches/one") as box:
        await run(box, "echo '[core] pager = evil' >> settings/git/config")
    assert config.read_text() == "# mine\n"


async def test_toolchains_and_index_settings_come_along(tier, opener, workspace, home, environ):
    put(home / "sdk/lib/data", "library\n")
    put(home / "sdk/bin/tool", f"#!/bin/sh\ncat {home}/sdk/lib/data").chmod(0o755)
    put(home / ".cargo/credentials.toml")
    put(home / ".cargo/config.toml", '[registries.own]\nindex = "x"\ntoken = "made-up-secret"\n')
    put(home / ".rustup/settings.toml", "rustup\n")
    ca, other_ca = put(home / "certs/ca.pem", "ca\n"), put(home / "certs/pip.pem", "pip ca\n")
    index = "index-url = https://ada:made-up-secret@pkgs.example/simple"
    put(home / ".config/pip/pip.conf", f"[global]\n{index}\ncert = {other_ca}\n")
    environ.update(
        PATH=f"{home}/sdk/bin:{home}/.cargo/bin:{environ['PATH']}", SSL_CERT_FILE=str(ca)
    )
    async with opener(workspace) as box:
        script = f"""tool; cat ~/.rustup/settings.toml $SSL_CERT_FILE {other_ca}
        cat ~/.config/pip/pip.conf $CARGO_HOME/config.toml {home}/.cargo/*.toml
        echo x > {home}/sdk/lib/data"""
        output, end = await run(box, script)
    assert output.startswith("library\nrustup\nca\npip ca\n")
    assert "index-url = https://pkgs.example/simple" in output
    assert "[registries.own]" in output
    assert "made-up" not in output
    assert end.status == 1


async def test_each_denial_names_a_remedy_that_works(tier, opener, workspace, tmp_path):
    data = put(tmp_path / "my data/in.txt", "hello")
    kept = {"sandbox.read": [str(put(tmp_path / "kept"))]}
    read, write = f"cat '{data}'", f"echo x > '{data.parent}/out'"
    async with opener(workspace, kept) as box:
        hint = await box.explain((await run(box, read))[0])
        for innocent in (
            "cat absent",
            "nope",
            "cat /no/such",
            "cat ~/none",
            "echo 'GET /health not found'",
        ):
            assert await box.explain((await run(box, innocent))[0]) is None
    assert as_typed(hint) == {"sandbox.read": [*kept["sandbox.read"], str(data)]}
    async with opener(workspace, as_typed(hint)) as box:
        assert (await run(box, read))[0] == "hello"
    async with opener(workspace, {"sandbox.read": [str(data.parent)]}) as box:
        hint = await box.explain((await run(box, write))[0])
    async with opener(workspace, as_typed(hint)) as box:
        await run(box, write)
    assert (data.parent / "out").exists()


async def test_read_only_mode(tier, opener, workspace, tmp_path):
    put(workspace / "a", "a")
    more = {"sandbox.add_dirs": [str(put(tmp_path / "more/b", "b").parent)]}
    async with opener(workspace, more, read_only=True) as box:
        output, _ = await run(box, "cat a ../more/b; rm a ../more/b; echo x > new")
        assert output.startswith("ab")
        assert "read-only mode" in await box.explain(output)
    assert (os.listdir(workspace), os.listdir(tmp_path / "more")) == (["a"], ["b"])


async def test_a_workspace_behind_a_link(tier, opener, workspace, tmp_path):
    (tmp_path / "alias").symlink_to(workspace)
    async with opener(tmp_path / "alias") as box:
        assert (await run(box, "echo x > a; pwd"))[0] == f"{tmp_path}/alias\n"
        assert (await box.look(f"{tmp_path}/alias/a")).path == f"{workspace}/a"


async def test_boxes_do_not_share_their_temporary_folders(tier, opener, workspace):
    async with opener(workspace) as one, opener(workspace) as two:
        path = (await run(one, "mktemp"))[0].strip()
        await start(one, "sleep 60")
        assert (await run(one, f"cat {path}"))[1].status == 0
        assert (await run(two, f"cat {path}"))[1].status == 1


async def test_the_host_never_runs_a_planted_git(opener, workspace, environ):
    put(workspace / "bin/git", f"#!/bin/sh\n: > {workspace}/ran").chmod(0o755)
    subprocess.run(["git", "init", "-q", workspace], check=True, env=environ)
    environ["PATH"] = f"{workspace}/bin:{environ['PATH']}"
    async with opener(workspace) as box:
        await box.probe()
    assert not (workspace / "ran").exists()


async def test_a_planted_link_cannot_widen_the_next_box(tier, opener, workspace, home, environ):
    diary = put(home / "documents/diary")
    (workspace / ".venv").mkdir()
    (workspace / ".venv/bin").symlink_to(diary.parent)
    environ.update(PATH=f"{workspace}/.venv/bin:{environ['PATH']}")
    async with opener(workspace) as box:
        assert (await run(box, f"cat {diary}"))[1].status == 1


@pytest.mark.parametrize("place", ["alias", "/", "/tmp", "/nonexistent", "/usr/nonexistent"])
async def test_unusual_home_folders(tier, opener, home, environ, tmp_path, place):
    (tmp_path / "alias").symlink_to(home)
    put(home / "bin/tool", "echo tool").chmod(0o755)
    put(home / "project/a", "a")
    environ.update(HOME=str(tmp_path / place), PATH=f"{tmp_path}/alias/bin:{environ['PATH']}")
    async with opener(tmp_path / "alias/project") as box:
        assert (await run(box, "tool; cat a; : > b"))[0] == "tool\na"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sandbox.add_dirs": ["absent"]}, "absent is not a folder"),
        ({"sandbox.hide": ["*{"]}, "bad glob"),
        ({"sandbox.hide": [".."]}, "whole workspace"),
        ({"sandbox.backend": "command"}, "needs a command"),
        ({"sandbox.backend": "command", "sandbox.command": ["no-such"]}, "no-such: No such file"),
        ({"sandbox.backend": "command", "sandbox.command": ["env", "PATH=/none"]}, "No such file"),
    ],
)
async def test_a_box_that_cannot_start_says_why(opener, workspace, settings, message):
    async with opener(workspace, settings) as box:
        for _ in range(2):
            with pytest.raises(SandboxError, match=f"cannot start.*{message}"):
                await box.probe()


def test_the_kernels_settings_are_read_only_for_root_under_another_id(redea):
    model = redea.serve([bash("test -w /proc/sys/kernel/core_pattern"), say("Done.")])
    disguised = ["unshare", "--map-user=1000", "--map-group=1000", *REDEA]
    command = [*disguised, "run", *model, "--session", "s", "Go."]
    subprocess.run(command, cwd=redea.workspace, env=redea.env, check=True, capture_output=True)
    assert redea.results()[0]["text"] == "[The command ended with exit status 1.]"
