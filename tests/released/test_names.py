"""The names that the released manual shows still exist. tests/test_manual.py runs its examples."""

import inspect
import json
import re
from importlib import import_module

import pytest

from tests.support.manual import released_manual
from tests.support.server import Server

MANUAL = released_manual()
OPTIONS = "model base_url workspace tools directors extensions role coding_tools answer settings"
# From the tables of library.md, workflows.md and directors.md, with the parameters that they name.
PARAMETERS = {
    "run": f"session {OPTIONS}",
    "Harness": OPTIONS,
    "Harness.start": "",
    "Harness.run": "",
    "Harness.open": "",
    "Session.wait": "",
    "Session.events": "after deltas",
    "Session.steer": "text queue",
    "Session.decide": "approve request scope reason",
    "Session.interrupt": "",
    "Session.resume": "",
    "Session.rewind": "seq conversation files preview",
    "Session.fork": "seq session workspace",
    "Flow.step": "",
    "Flow.gate": "",
    "Flow.approve": "question",
    "Flow.agent": "prompt agent",
    "Flow.sleep": "seconds",
    "Flow.parallel": "",
    "Pass": "answer",
    "Continue": "message",
    "Push": "director",
    "Done": "message",
    "Fail": "reason",
    "Tell": "message tool schema",
}


def test_the_exported_names_exist():
    for name, exports in MANUAL["exports"].items():
        assert [export for export in exports if not hasattr(import_module(name), export)] == []


def test_the_library_takes_the_same_parameters():
    for name, parameters in PARAMETERS.items():
        found = import_module("redea")
        for part in name.split("."):
            found = getattr(found, part)
        assert set(parameters.split()) <= set(inspect.signature(found).parameters), name


@pytest.mark.parametrize("command", MANUAL["commands"])
def test_a_command_keeps_its_flags(redea, command):
    shown = redea(command, "--help").stdout
    words = set(re.findall(r"[\w-]+", shown))
    for argument in MANUAL["commands"][command]:
        flags = re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", argument)
        choices = re.search(r"[a-z-]+(\|[a-z-]+)+", argument)
        assert {*flags, *(choices[0].split("|") if choices else ())} <= words, argument


def test_the_settings_keep_their_keys(redea):
    listed = json.loads(redea("config", "--json").stdout)
    assert [key for key in MANUAL["settings"] if key not in listed] == []


def test_the_server_keeps_its_routes_and_commands(redea):
    server = Server(redea, [])
    assert server.ask("/health", token="").status == 200
    document = server.ask("/openapi.json", token="").body
    routes = {"GET /health", "GET /openapi.json"} | {
        f"{method.upper()} {path}" for path, item in document["paths"].items() for method in item
    }
    # The manual writes `DELETE …/shares` for a route that ends with the id of a share.
    routes |= {re.sub(r"/\{\w+\}$", "", route) for route in routes if route.startswith("DELETE")}
    assert set(MANUAL["routes"]) <= routes
    described = json.dumps(document)
    assert [kind for kind in MANUAL["command_kinds"] if f'"{kind}"' not in described] == []
