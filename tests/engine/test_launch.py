"""A run loads a heavy library only if it uses it."""

import re

from tests.support.cli import bash, say

HEAVY = {
    "acp", "chardet", "google", "h11", "huggingface_hub", "jsonschema_rs", "mcp", "numpy", "PIL",
    "prompt_toolkit", "psycopg", "pydantic", "rich", "starlette", "temporalio", "yaml",
}  # fmt: skip


def test_a_plain_run_loads_no_heavy_library(redea):
    redea.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imports = redea.run([bash("touch made"), say("Done.")]).stderr
    loaded = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", imports))
    assert "redea.engine" in loaded
    assert not loaded & {*HEAVY, "redea.terminal", "redea.acp"}
