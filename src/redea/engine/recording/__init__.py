"""Records in the log what happens to a session's files and to git's data.

- `files` scans the workspace around each call, and `git` does the same for refs and the index.
- `threats` finds the files that a command may destroy, so that bulky ones are copied first.
- `commits` moves commits between folders, and `saved_commits` stores a task's for another worker.
"""
