"""Records, restores, compares and copies the user's files. All of it runs on the host.

- `recording/` finds out what each tool call changed.
- `manifests` stores whole trees of files, and `restore` writes changes or a tree back to disk.
- `held` keeps the files that are too bulky for the store, and `tracked` reads those left to git.
- `git/` records git's own data and puts it back, and `git_folders` tells when that has changed.
- `patch` formats changes for `git apply`, and `merge` merges a copy's changes into other files.
- `copies/` gives a subagent, an attempt or an isolated session a private copy of the files.

A version of a file is *kept* if the store has its bytes. A *bulky* file is too large for that, and
is *held* instead: linked or copied into a folder on this machine that no sandbox sees.

Two rules hold throughout. A sandboxed command can change the files at any moment, so nothing here
follows a symbolic link below the root (see `disk`). A record may come from a forged archive, so its
paths and versions are checked before they are used (see `paths` and `manifests.check`).
"""
