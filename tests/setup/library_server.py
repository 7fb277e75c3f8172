"""An MCP server, made with the SDK, that has a resource, a prompt and a structured result."""

import os

from mcp.server.mcpserver import Context, MCPServer
from mcp_types import CallToolResult, TextContent

server = MCPServer("library")


@server.resource("books://dune")
def dune() -> str:
    return "A desert planet."


@server.prompt()
def summarise(title: str, style: str) -> str:
    return f"Summarise {title} in this style: {style}"


@server.tool()
def stock(ctx: Context) -> CallToolResult:
    data = {"cwd": os.getcwd(), "meta": ctx.request_context.meta}
    return CallToolResult(content=[TextContent(text="In stock.")], structured_content=data)


server.run()
