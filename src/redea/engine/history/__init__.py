"""Looks back over a session's log: what it changed, and how to rewind it.

History is never rewritten: a rewind appends an event.
"""
