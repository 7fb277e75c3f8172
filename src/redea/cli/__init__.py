"""The `redea` command. `main` picks a command, and each other module holds a few related ones.

A command reaches sessions only through `redea.service`. It raises RedeaError for anything that the
user can mend, and `main` prints that without a traceback. Standard output gets only results.
"""
