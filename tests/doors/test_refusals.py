"""Each refusal names a grant, and that grant works as it is printed."""

import re
import shlex
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from tests.doors.test_ports import connecting, echo_server
from tests.support import cli
from tests.support.cli import bash, say
from tests.support.registry import TOKEN, npm_registry

pytestmark = pytest.mark.slow


def refused_and_granted(redea, step, *flags):
    """The results of a step, without and with the flag that the first one names."""
    redea.run([step, say("Done.")], *flags)
    (refusal,) = redea.texts()
    grant = shlex.split(re.search(r"--set '.*?'", refusal)[0])
    redea("run", *redea.serve([step, say("Done.")]), *flags, *grant, "--session", "t", "Again.")
    (result,) = redea.events("tool_result", "t")
    assert result["status"] == "ok", result["text"]
    return refusal, result["text"]


@pytest.mark.parametrize(
    "command", ["python3 -c 'import os; print(os.environ[\"STAGE\"])'", "echo $STAGE"]
)
def test_a_variable(redea, command):
    redea.env["STAGE"] = "staging"
    refusal, result = refused_and_granted(redea, bash(command))
    assert "every command can read it" in refusal and "staging" not in refusal
    assert result == "staging"


def test_a_variable_that_the_command_sets_or_the_user_lacks_is_not_named(redea):
    redea.env["STAGE"] = "staging"
    script = [bash("for STAGE in a; do echo $STAGE $PWD; done; : ${OTHER?}"), say("Done.")]
    redea.run(script)
    assert "sandbox.env" not in redea.texts()[0]


@pytest.mark.system
def test_a_token_that_the_settings_of_npm_refer_to(redea, both_boxes):
    with npm_registry(redea.root / "home") as port:
        redea.env["NPM_TOKEN"] = TOKEN
        step = bash(
            "npm install -s --loglevel error left-pad && cat node_modules/left-pad/index.js"
        )
        allowed = f'network.allow=["127.0.0.1:{port}"]'
        refusal, result = refused_and_granted(redea, step, "--set", allowed)
    assert "NPM_TOKEN" in refusal and "padded" in result


def test_a_login_that_is_written_out(redea):
    (redea.root / "home/.npmrc").write_text(f"//a.example/:_authToken={TOKEN}\n")
    redea.run([bash("cat ~/.npmrc; echo npm error code E401; false"), say("Done.")])
    assert "~/.npmrc holds a login" in redea.texts()[0] and "_authToken" not in redea.texts()[0]


def test_a_socket(redea, both_boxes):
    redea.stack.callback(shutil.rmtree, folder := tempfile.mkdtemp())  # a socket's path is short
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(path := f"{folder}/docker.sock")
        daemon.listen()
        client = f"import socket; socket.socket(socket.AF_UNIX).connect('{path}')"
        step = bash(f'python3 -c "{client}" 2>&- || ! echo Cannot connect to unix://{path}.')
        if both_boxes == "namespaces":
            assert "the whole machine" in refused_and_granted(redea, step)[0]
        else:
            redea.run([step, say("Done.")])
            assert "only a command with `outside`" in redea.texts()[0]


def test_a_gpu(redea, monkeypatch):
    """In a mount namespace whose /dev has a GPU that is really /dev/zero."""
    devices = (
        "mkdir dev; mount -t tmpfs none dev; for d in null zero urandom nvidia0; do : > dev/$d; "
        "mount --bind /dev/${d/nvidia0/zero} dev/$d; done; ln -s /proc/self/fd dev/fd; "
        'mount --rbind dev /dev; cd "$0"; exec "$@"'
    )
    wrapper = ["unshare", "-Urm", "bash", "-c", f"cd $(mktemp -d -p ..); {devices}"]
    monkeypatch.setattr(cli, "REDEA", [*wrapper, str(redea.workspace), *cli.REDEA])
    step = bash("(echo > /dev/nvidia0) 2>&- || ! echo No CUDA GPUs are available")
    assert "The sandbox has no GPU" in refused_and_granted(redea, step)[0]


def test_a_local_service(redea, both_boxes):
    with echo_server("127.0.0.1") as port:
        step = connecting("127.0.0.1", port)
        step["tool_calls"][0]["arguments"]["command"] += f" || ! echo localhost:{port} refused"
        assert refused_and_granted(redea, step)[1] == "PING"


def test_a_denial_is_explained_although_the_status_is_zero(redea, both_boxes):
    redea.run([bash("touch /opt/x 2>&1 | tail -1"), say("Done.")])
    assert redea.statuses() == ["ok"] and "--add-dir /opt" in redea.texts()[0]


def test_a_program_on_the_path_that_links_to_a_hidden_folder_runs(redea, both_boxes):
    home = redea.root / "home"
    for folder in ("bin", "tools/greet/bin", "tools/greet/lib", ".ssh"):
        (home / folder).mkdir(parents=True)
    (home / "tools/greet/lib/text").write_text("Hello")
    (home / "tools/notes").write_text("Private")
    program = home / "tools/greet/bin/greet"
    program.write_text('#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/text"')
    program.chmod(0o755)
    (home / "bin/greet").symlink_to("../tools/greet/bin/greet")
    redea.env["PATH"] += f":{home}/bin"
    redea.run([bash("greet"), bash(f"cat {home}/tools/notes"), say("Done.")])
    assert redea.texts()[0] == "Hello" and redea.statuses()[1] == "error"


def test_a_report_in_the_private_tmp_can_be_found(redea):
    name = f"/tmp/{redea.root.name}.md"
    printed = redea.run([bash(f"echo All well > {name}"), say(f"I wrote {name}.")]).stderr
    assert "a /tmp that the user does not see" in redea.sent() and not Path(name).exists()
    assert Path(re.search(r"You find it at (\S+),", printed)[1]).read_text() == "All well\n"
