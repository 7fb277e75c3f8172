"""Hooks: the user's shell commands, which run at events of a session, such as before a call.

They follow Claude Code's protocol, so that scripts written for it work. `settings` declares a hook,
`protocol` builds its input and reads its output, and `engine.hooks` runs it.
"""
