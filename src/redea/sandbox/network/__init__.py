"""Carries a sandbox's network connections, which the stub passes to the host.

Commands have no network of their own. Outgoing connections reach `proxy`, and `router` decides on
each. Incoming ones arrive at the ports that `ports` has published. Git's fetches, pushes and
signatures go from `git_helper`, inside the sandbox, to `git_relay`, which adds the user's
`git_login`. `manager` is the entry point.
"""
