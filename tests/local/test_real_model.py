"""The smallest real model, fetched from the hub (269 MB the first time), through `redea run`."""

import os

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = "Create a file named hello.txt with the text Hello, world!"


@pytest.mark.hub
@pytest.mark.timeout(900)
def test_a_real_model_changes_a_real_file(redea):
    # The user's own variables say how to reach the hub.
    env = {**os.environ, **redea.env, "HF_HUB_CACHE": HF_HUB_CACHE}
    done = redea("run", "--session", "s", "--model", MODEL, "--max-steps", "5", TASK, env=env)
    assert redea.read("hello.txt").strip() == "Hello, world!"
    assert "hello.txt" in done.stdout
    assert "Loading the model (145 MB)" in done.stderr

    first, second = (event["usage"] for event in redea.events("assistant_message")[:2])
    assert second["cache_read"] >= first["input"] - 5
    redea("replay", "s")
