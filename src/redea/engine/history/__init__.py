"""Looks back over a session's log: what it changed, and how to rewind it.

- `changes` sums up the changes since an event, and tells the session's own from other people's.
- `rewind` plans and makes a rewind, and `git` plans its part for git's own data.
- `patches` and `review` show the changes, and `secrets` finds what they must redact.

History is never rewritten: a rewind appends an event.
"""
