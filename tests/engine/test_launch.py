"""A launch is mostly imports, so this holds them to what the first request or the prompt needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from redea.cli import importing
from redea.memo import memoized

UP_TO_THE_REQUEST = """
import os, sys
from redea.cli.main import main
from redea.cli.deferring import import_libraries
import_libraries()
from redea.engine import preloading
preloading.HEAD_START = 600  # on a busy machine, what is loaded later could come first
from redea.inference.transport import HttpTransport

def report(*_):
    print(*sys.modules, flush=True)
    os._exit(0)

HttpTransport.post = report
main()
"""
UP_TO_THE_PROMPT = """
from redea.cli import deferring
deferring.import_libraries(), deferring.import_toolkit()
import sys, redea.terminal.app, redea.terminal.local, redea.cli.interactive
"""
LATER = (
    *("redea.engine.calls", "redea.engine.recovery", "redea.engine.compactor"),
    *("redea.engine.rewinding", "redea.policy.judge", "redea.tools.files", "redea.tools.bash"),
    *("redea.workspace.recorder", "redea.sandbox.proxy", "redea.extensions.host", "tomllib"),
)


def loaded(redea, code, *words):
    done = subprocess.run(
        [sys.executable, "-c", code, *words],
        cwd=redea.workspace,
        env=redea.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def libraries(modules):
    names = {name.partition(".")[0] for name in modules if not name.startswith("_")}
    return names - sys.stdlib_module_names - {"redea", "sitecustomize", "typing_extensions"}


def test_the_first_request_waits_for_few_modules(redea):
    for _ in range(2):  # the first may have to read the table of models
        modules = loaded(redea, UP_TO_THE_REQUEST, "run", "--model", "anthropic/any", "Go.")
    assert libraries(modules) == {"msgspec", "pyreqwest"}
    assert modules.isdisjoint([*LATER, "difflib", "ctypes", "shutil", "http", "email"])
    assert modules.isdisjoint(["ssl", "inspect", "dataclasses", "platform", "typing_extensions"])
    assert len([name for name in modules if name.startswith("redea")]) <= 160


def test_the_terminal_shows_its_prompt_before_the_engine_is_loaded(redea):
    modules = loaded(redea, f"{UP_TO_THE_PROMPT}print(*sys.modules)")
    assert libraries(modules) == {"msgspec", "prompt_toolkit", "rich"}
    assert modules.isdisjoint([*LATER, "redea.engine.controller", "redea.sandbox.client"])


def test_the_libraries_still_reach_what_they_were_imported_without(redea):
    code = """
from redea.cli.deferring import import_libraries
import_libraries()
import argparse, asyncio, logging, msgspec, subprocess, sys, uuid

async def secure():
    server = await asyncio.start_server(lambda _, peer: peer.write(b"No TLS here."), "127.0.0.1")
    try:
        await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=True)
    except OSError:
        logging.basicConfig(stream=sys.stdout)
        logging.exception(repr(asyncio.current_task()))

asyncio.run(secure())
print(msgspec.json.schema(uuid.UUID), msgspec.inspect.type_info(int), asyncio.sslproto.SSLProtocol)
print(argparse.ArgumentParser().format_help(), subprocess.getoutput("echo decoded"))
import gettext, platform, typing_extensions
print(gettext.NullTranslations.__name__, platform.uname().system, typing_extensions.__name__)
"""
    wanted = {"ssl.SSLError:", "'uuid'}", "usage:", "decoded", "NullTranslations", "Linux"}
    assert loaded(redea, code) >= {*wanted, "typing_extensions"}


def test_the_short_cut_to_bytecode_never_runs_stale_code(tmp_path):
    shutil.copytree(Path(importing.__file__).parent, tmp_path / "redea/cli")
    (tmp_path / "redea/__init__.py").touch()
    code = (
        "from redea.cli import importing; importing.install(); import redea.part as part;"
        "print(part.WORD, type(part.__loader__).__module__ == importing.__name__)"
    )

    def imported():
        run = [sys.executable, "-E", "-c", code]
        return subprocess.check_output(run, cwd=tmp_path, text=True).split()

    (tmp_path / "redea/part.py").write_text("WORD = 'one'")
    assert [imported(), imported()] == [["one", "False"], ["one", "True"]]
    (tmp_path / "redea/part.py").write_text("WORD = 'another'")
    assert imported() == ["another", "False"]


def test_what_is_kept_is_made_again_when_it_is_stale_or_torn(tmp_path):
    source, kept, made = tmp_path / "source", tmp_path / "kept", []

    def get(path=kept):
        return memoized(str(path), [str(source)], lambda: made.append(1) or source.read_bytes())

    source.write_text("one")
    assert (get(), get(), len(made)) == (b"one", b"one", 1)
    source.write_text("another")
    assert get() == b"another"
    os.truncate(kept, kept.stat().st_size - 1)
    assert get() == get(tmp_path / "no folder/kept") == b"another"
