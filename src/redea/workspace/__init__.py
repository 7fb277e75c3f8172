"""Records, restores, compares and copies the user's files. All of it runs on the host.

- `recording/` finds out what each tool call changed.
- `manifests` stores whole trees of files, and `restore` writes changes or a tree back to disk.
- `held` keeps the files that are too bulky for the store, and `tracked` reads those left to git.
- `patch` formats changes for `git apply`, and `merge` merges a subagent's into its parent's files.
- `copies/` gives each writing subagent a private copy of the files.

Two rules hold throughout. A sandboxed command can change the files at any moment, so nothing here
follows a symbolic link below the root (see `disk`). A record may come from a forged archive, so its
paths and versions are checked before they are used (see `paths` and `manifests.check`).
"""
