"""The HTTP API over many sessions, its web page, and the client that `redea attach` uses.

Every request passes `guard`, which wants a token for all but a few named paths. The server's own
settings are a ceiling for its sessions. It stores only tokens: all else is read from the logs.
"""
