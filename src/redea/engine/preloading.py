"""What is not needed at once is loaded while a person types or the model thinks."""

import asyncio
import sys
from collections.abc import Sequence
from importlib import import_module

HEAD_START = 0.03  # for the first request, before other work competes with it
FOR_CALLS = ("redea.policy.judge", "redea.engine.calls", "redea.engine.recovery")
FOR_RUNS = ("redea.sandbox.client", "redea.engine.controller", "redea.inference.transport")


def preload(modules: Sequence[str]) -> None:
    """One for each turn of the loop, so that no key or reply waits for them all."""
    if name := next((name for name in modules if name not in sys.modules), None):
        import_module(name)
        asyncio.get_running_loop().call_later(0.001, preload, modules)
