"""Keeps commands from changing the files that make something run outside the sandbox.

There are two kinds. A *protected* file, such as git's config, cannot be changed at all
(`protection`). A change to an *auto-run* file, such as `.envrc`, is undone and *held* until the
user approves it (`held`, `held_versions`). The user may edit both kinds at any time, so `claims`,
the entry point, first works out which changes are a command's.

All of this runs on the host, on files that a command can swap for links at any moment. So it
writes only through file descriptors that `host_files` has opened without following a link.
"""
