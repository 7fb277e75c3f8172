"""The manual and the examples do what they say."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from scripts import reference
from tests.support.box_refusing import refusing
from tests.support.cli import REDEA, bash, call, say
from tests.support.manual import (
    PAGES,
    ROOT,
    blocks,
    changed_programs,
    changed_settings,
    examples,
    programs,
)

pytestmark = pytest.mark.slow

# The released manual's examples run here too, unless they are the same as today's.
PROGRAMS = {name: (code, examples()) for name, code in programs().items()} | changed_programs()
del PROGRAMS["support_chat.py"]  # a server, which tests/library/test_support_chat.py runs
SETTINGS = blocks("toml") | changed_settings()


@pytest.mark.parametrize("name", sorted(PROGRAMS))
def test_each_program_runs_and_each_extension_loads(redea, name):
    (code, beside), flags = PROGRAMS[name], redea.serve([say('"Done."')] * 9)
    path = redea.write("../program.py", code)
    if "import redea" in code and not re.search(r"redea\.(run|send|Harness)\(|crashes\(", code):
        redea("run", *flags, "--extension", path, "Go.")
        return
    for file, text in beside.items():
        redea.write(f"../examples/{file}", text)
    env = {
        "REDEA_MODEL": flags[1],
        "ANTHROPIC_BASE_URL": flags[3],
        "PYTHONPATH": str(redea.root / "examples"),
    }
    done = subprocess.run(
        [sys.executable, path], cwd=redea.workspace, env=redea.env | env, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("name", SETTINGS)
def test_each_settings_example_is_valid(redea, name):
    redea.write("../redea-home/config.toml", SETTINGS[name])
    redea("config")


def test_the_tutorial_prints_what_it_shows(redea):
    """Each block of commands runs in a shell, and the block after it quotes what it printed."""
    fix = call("edit", path="backoff.py", old="first * 2**n", new="min(first * 2**n, limit)")
    read = call("read", path="backoff.py")
    scripts = {
        "Fix backoff.py": [read, fix, say("delays() now caps each wait at the limit.")],
        "Delete notes.txt": [bash("rm notes.txt"), say("I deleted notes.txt.")],
        "Create a .gitignore": [call("write", path=".gitignore", content="__pycache__\n")],
        "describe it": [read, call("write", path="README.md", content="Delays.\n")],
    }
    flags = redea.serve(scripts)
    env = redea.env | {"REDEA_MODEL": flags[1], "ANTHROPIC_BASE_URL": flags[3]}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    _install, *steps = re.findall(r"(?ms)^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", tutorial)
    folder, statuses = redea.workspace, []
    for commands, shown in steps:
        done = subprocess.run(
            ["sh", "-ec", commands], cwd=folder, env=env, input="", capture_output=True, text=True
        )
        printed = done.stdout + done.stderr
        assert [line for line in shown.splitlines() if line not in printed] == [], printed
        folder = redea.workspace / "redea-tutorial"
        statuses.append(done.returncode)
    assert statuses == [0, 0, 0, 0, 0, 3, 0, 4, 0]


def test_each_shell_example_names_real_commands_and_flags():
    lines = "\n".join(blocks("sh").values()).replace("\\\n", " ")
    used = re.findall(r"(?m)^(?:uv run )?redea ([a-z]+)\b([^|>$\n]*)", lines)
    assert len(used) > 20
    for name, rest in used:
        words = shlex.split(rest, comments=True)
        flags = {
            word.partition("=")[0]
            for word in words[: [*words, "--"].index("--")]
            if word.startswith("--")
        }
        assert flags <= set(reference.parser_of(name)._option_string_actions), (name, rest)


def test_the_references_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run scripts/reference.py"


def test_a_star_is_escaped_only_outside_code():
    assert reference.cell('"*" or `*.org`') == '"\\*" or `*.org`'


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    pages = [page.relative_to(index.parent) for page in PAGES if index.parent in page.parents]
    assert [str(page) for page in pages if f"({page})" not in index.read_text()] == ["README.md"]


def test_the_architecture_names_real_files():
    paths = re.findall(r"`([\w/]+/[\w.]*)`", (ROOT / "docs/internals/architecture.md").read_text())
    assert len(paths) > 20
    assert [
        p for p in paths if not ((ROOT / p).exists() or (ROOT / "src/redea" / p).exists())
    ] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text()) if anchor else []
            slugs = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert not anchor or anchor in slugs, (page.name, target, anchor)


@pytest.mark.hub
@pytest.mark.timeout(900)
def test_the_first_command_works_where_namespaces_are_refused(redea):
    first = shlex.split(blocks("sh")["README-0"].splitlines()[0])
    env = {**os.environ, **redea.env, "HF_HUB_CACHE": HF_HUB_CACHE}
    done = subprocess.run(
        refusing("ubuntu", *REDEA, *first[3:]),
        cwd=redea.workspace,
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Landlock" in done.stderr, done.stderr
    assert redea.read("hello.txt").strip() == "Hello, world!"


@pytest.mark.system
def test_it_runs_when_installed_from_a_git_url(redea, tmp_path):
    """uv builds a wheel from the commit, and installs that with the locked dependencies."""
    python = tmp_path / "venv/bin/python"
    locked = subprocess.check_output(
        ["uv", "export", "-q", "--frozen", "--no-dev", "--no-emit-project", "--no-hashes"], cwd=ROOT
    )
    (tmp_path / "locked.txt").write_bytes(locked)
    subprocess.run(["uv", "venv", "-q", "-p", sys.executable, "venv"], cwd=tmp_path, check=True)
    install = [
        "uv",
        "pip",
        "install",
        "-q",
        "-p",
        python,
        "-c",
        "locked.txt",
        f"git+{ROOT.as_uri()}",
    ]
    subprocess.run(install, cwd=tmp_path, check=True)
    command = [
        python.with_name("redea"),
        "run",
        *redea.serve([bash("touch made"), say("Done.")]),
        "Go.",
    ]
    assert subprocess.check_output(command, cwd=redea.workspace, env=redea.env) == b"Done.\n"
    assert redea.read("made") == ""
