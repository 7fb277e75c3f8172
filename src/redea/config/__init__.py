"""Works out which settings apply to a session.

`redea.settings` defines what a setting is, and each package declares its own. This package collects
them, reads the user's and the project's files, and limits a session to what its server, worker or
parent allows.
"""
