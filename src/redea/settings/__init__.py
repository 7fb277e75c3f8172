"""Typed settings: how one is declared, and how layers of values are checked and merged.

Each package declares its own settings, and `redea.config` collects them. A layer that is not
trusted can only make a session stricter, and each declaration says what stricter means for it.
"""
