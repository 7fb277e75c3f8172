"""redea: an agent harness.

The public API is what this module and `redea.testing` export. All else may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redea.api import Harness, Merge, Result, Rewind, Session, run
    from redea.directors.contract import (
        Continue,
        Director,
        Done,
        Fail,
        Pass,
        Push,
        Tell,
        Turn,
        Yield,
    )
    from redea.errors import RedeaError, UsageError
    from redea.extensions.declare import (
        Context,
        after_call,
        before_call,
        command,
        director,
        tool,
    )
    from redea.extensions.flow import Flow, StepFailed, workflow
    from redea.extensions.remote import remote
    from redea.extensions.settings import setting

__version__ = "0.1.0"
__all__ = [
    "Context",
    "Continue",
    "Director",
    "Done",
    "Fail",
    "Flow",
    "Harness",
    "Merge",
    "Pass",
    "Push",
    "RedeaError",
    "Result",
    "Rewind",
    "Session",
    "StepFailed",
    "Tell",
    "Turn",
    "UsageError",
    "Yield",
    "after_call",
    "before_call",
    "command",
    "director",
    "remote",
    "run",
    "setting",
    "tool",
    "workflow",
]
# Python imports this file before any module of redea, the command line and the extensions' worker
# included. So each name is loaded on first use, from the first of these modules that has it.
_MODULES = (
    "errors",
    "directors.contract",
    "extensions.declare",
    "extensions.settings",
    "extensions.flow",
    "extensions.remote",
    "api",
)


def __getattr__(name: str) -> Any:
    for module_name in _MODULES if name in __all__ else ():
        if hasattr(module := import_module(f"redea.{module_name}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'redea' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
