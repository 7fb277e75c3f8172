"""MCP servers behind one fixed tool. The SDK is imported only when a server is first used."""
