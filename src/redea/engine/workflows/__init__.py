"""Runs a program's workflow in place of the model.

`runner` turns what the workflow awaits into calls, and `checks` notices when a gate or an approval
no longer covers its files.
"""
