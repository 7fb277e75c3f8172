"""Finds out which files changed, so that the log can record it and a rewind can undo it.

`recorder` is the entry point. It stores a baseline of the whole workspace in the background. After
that each scan visits only the paths that `watcher` reports, and `scanner` compares them with the
`index` of what was last seen. A change is never missed in silence: when the watcher is unsure the
whole tree is scanned, and when that fails the recorder raises.
"""
