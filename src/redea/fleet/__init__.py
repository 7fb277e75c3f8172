"""Runs unattended tasks on many machines.

PostgreSQL holds the journal, and Temporal chooses which worker takes a session. A worker then
resumes it like any other, so there is no second engine. Clients only write to the inbox, through
`redea.service`. A task's repository is hostile input, and the worker's settings are its ceiling.
"""
