"""What can be told from a call's result, for showing it."""

from redea.session.events import ToolResult


def diff_of(result: ToolResult) -> str:
    view = result.view or {}
    patch = view.get("patch") if view.get("type") == "diff" else None
    return patch if isinstance(patch, str) else ""
