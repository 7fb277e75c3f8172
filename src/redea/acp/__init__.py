"""Serves editors over the Agent Client Protocol.

`agent` answers the protocol's methods, and each `Conversation` ties one session to the editor.
Standard output carries only the protocol.
"""
