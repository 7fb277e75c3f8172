"""A quick run of each fuzzer, on the same inputs every time."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import TARGETS

pytestmark = pytest.mark.slow

COUNTS = {"stub_frames": 13, "front_matter": 300, "rules": 300}


@pytest.mark.parametrize("name", TARGETS)
def test_no_input_crashes_or_hangs_a_parser(name):
    command = [sys.executable, "-m", "tests.fuzz", name, "--count", str(COUNTS.get(name, 1000))]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
