"""Runs the sessions that work for another one, each with a driver of its own.

`subagents` carries out the `task` tool, and `attempts` tries one task several times at once.
`running` has what they share: the budget, the settings, and the reports to the parent.
"""
