"""Merges the work of an isolated session, when a person asks, and takes such a merge back.

The real folder's side of an isolated session is a session of its own, `NAME.merge`, which never
runs. Its log records each merge as a parent's records that of a subagent. The isolated session's
own `merged` events say how far its work has been merged, and which event of that log goes with it.
"""
