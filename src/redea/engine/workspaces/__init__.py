"""Where a session's files are, and how work comes back from there.

- `places` has the `Workspace` protocol and the user's folder, and `copies` a session's own copy.
- `past_files` and `rebuilding` make a folder from the record, for a fork or on another machine.
- `merging` brings one session's changes into another's files. `set_aside` allows for its stashes.
"""
