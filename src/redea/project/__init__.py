"""Reads the files in which a project or a user instructs the agent.

These are AGENTS.md, skills, slash commands, agent definitions and .env files. A repository may be
hostile, so every reader limits what it reads and none runs anything.
"""
