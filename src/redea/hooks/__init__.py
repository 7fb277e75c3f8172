"""Shell commands that the user has run at points of a session, which `engine.hooks` does.

They speak Claude Code's protocol, so that the scripts written for it work. `protocol` has that.
"""
