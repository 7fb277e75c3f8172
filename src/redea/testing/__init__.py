"""Help with testing agents that are built on redea."""

from redea.extensions.leaks import leaks
from redea.testing.crashing import Crash, crashes
from redea.testing.scripted import ScriptedModel, call

__all__ = ["Crash", "ScriptedModel", "call", "crashes", "leaks"]
