"""Translates other harnesses' settings files into redea's own rules, settings, hooks and servers.

Each adapter also says what became of every item, so that none is ignored in silence.
"""
