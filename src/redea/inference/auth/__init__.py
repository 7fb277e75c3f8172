"""Authenticates requests to providers.

`keys` finds a provider's `Key`: in a variable, else from the command that stands for that variable,
else from the login that the profile names. The logins are in `clouds` and `chatgpt`.

- No key is recorded in a session or given to the sandbox.
- Whatever may start a program runs in a child process, with a PATH that the model cannot write to.
"""
