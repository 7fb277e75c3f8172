"""Looks back over a session's log: what it changed, and how to rewind or fork it.

History is never rewritten. A rewind appends an event, and a fork copies events to a new session.
"""
