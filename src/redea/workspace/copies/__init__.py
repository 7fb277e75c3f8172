"""Gives a subagent, an attempt or an isolated session a private copy of a workspace's files.

`manager` is the entry point. A copy is an overlay on a cached checkout of the recorded tree where
the system allows that, and a plain copy elsewhere. Where possible it is mounted at the workspace's
own path, in a namespace that `mount_helper` keeps open, so that absolute paths still work.

A copy holds work that exists nowhere else, so it is not a cache, and it outlives the process. On
disk, copies are called views (`view-*/view.json`).
"""
