"""Decides what a session may do, and which secrets must not leave it.

- `approval` judges each call by the rules, and asks a person where they say so. `binding` and
  `command_inputs` find the files and commits for which that approval holds.
- `network_approval` and `change_approval` ask about what a command does while it runs.
- `user_access` and `pushes` lend the user's ports and git login to the sandbox.
- `secrets` learns what to redact, and `secret_commits` keeps that out of git.

Authority comes from the settings and from recorded approvals, never from text.
"""
