"""redea: an agent harness.

The public API is what this module and `redea.testing` export. All else may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redea.api.blocking import run, send
    from redea.api.events import (
        ApprovalDecided,
        ApprovalRequested,
        AssistantMessage,
        Delta,
        Event,
        RequestFailed,
        RunEnded,
        ToolCall,
        ToolResult,
        ToolStarted,
        UserMessage,
    )
    from redea.api.harness import Harness, Session
    from redea.api.results import Merge, Request, Result, Rewind, Usage
    from redea.api.streams import Retry, Stream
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
    "ApprovalDecided",
    "ApprovalRequested",
    "AssistantMessage",
    "Context",
    "Continue",
    "Delta",
    "Director",
    "Done",
    "Event",
    "Fail",
    "Flow",
    "Harness",
    "Merge",
    "Pass",
    "Push",
    "RedeaError",
    "Request",
    "RequestFailed",
    "Result",
    "Retry",
    "Rewind",
    "RunEnded",
    "Session",
    "StepFailed",
    "Stream",
    "Tell",
    "ToolCall",
    "ToolResult",
    "ToolStarted",
    "Turn",
    "Usage",
    "UsageError",
    "UserMessage",
    "Yield",
    "after_call",
    "before_call",
    "command",
    "director",
    "remote",
    "run",
    "send",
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
    "api.results",
    "api.events",
    "api.streams",
    "api.harness",
    "api.blocking",
)


def __getattr__(name: str) -> Any:
    for module_name in _MODULES if name in __all__ else ():
        if hasattr(module := import_module(f"redea.{module_name}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'redea' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
