"""What people see of a session, as pure projections of its log.

Every screen shows these, and works out nothing of its own. Nothing here does I/O, and no logic
reads the text that is made here.
"""
