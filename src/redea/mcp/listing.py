"""Lists a server's tools, and removes malformed tools and result blocks before the SDK sees them.

The SDK would refuse a whole page or result for one such entry.
"""

import json
from typing import Any

import mcp_types as types
from mcp import Client
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import MCPError
from mcp_types.methods import validate_server_result

_MAX_PAGES = 100
_MAX_NOTES = 10
_REVISION = "2025-11-25"  # the protocol's revision with the strictest rules for a tool's schema


class ToolLister:
    """Reads all pages of a server's tools. The client must have `screen` as its middleware."""

    def __init__(self) -> None:
        self.notes: list[str] = []  # on what the latest listing left out

    async def tools(self, client: Client) -> list[types.Tool]:
        self.notes = []
        tools: dict[str, types.Tool] = {}
        cursor: str | None = None
        asked: set[str | None] = set()
        # Only an absent cursor ends the list, but some servers put an empty one on their last page.
        # Those answer it with an error, or start again.
        while cursor not in asked:
            if len(asked) == _MAX_PAGES:
                self.notes.append(f"Only the first {_MAX_PAGES} pages of its tools were read.")
                break
            asked.add(cursor)
            try:
                page = await client.list_tools(cursor=cursor)
            except MCPError as error:
                has_none = error.code == types.METHOD_NOT_FOUND
                if has_none and not client.server_capabilities.tools:
                    break
                if cursor == "" and error.code == types.INVALID_PARAMS:
                    break
                raise
            tools |= {tool.name: tool for tool in page.tools}
            cursor = page.next_cursor
        return list(tools.values())

    async def screen(self, message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
        result = await call_next(message)
        if message.method == "tools/call" and isinstance(result.get("content"), list):
            return result | {"content": [*map(_readable_block, result["content"])]}
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        kept = []
        for listed in result["tools"]:
            tool = _used_fields(listed if isinstance(listed, dict) else {})
            try:
                validate_server_result("tools/list", _REVISION, {"tools": [tool]})
            except ValueError:
                note = f"Its tool `{str(tool['name'])[:128]}` is malformed, and was left out."
                if note not in self.notes and len(self.notes) < _MAX_NOTES:
                    self.notes.append(note)
            else:
                kept.append(tool)
        return result | {"tools": kept}


def _readable_block(block: Any) -> Any:
    """Return a block of a call's result, or a note in place of one that the SDK would refuse."""
    try:
        validate_server_result("tools/call", _REVISION, {"content": [block]})
    except ValueError:
        return {"type": "text", "text": f"[A block that cannot be read: {json.dumps(block)[:300]}]"}
    return block


def _used_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Keep only the fields that the model is shown, and default the schema's type to "object"."""
    schema = tool.get("inputSchema") or {}
    return {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "inputSchema": {"type": "object", **schema} if isinstance(schema, dict) else schema,
    }
