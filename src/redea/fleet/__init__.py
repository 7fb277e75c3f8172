"""Unattended runs on many machines. PostgreSQL holds the journal, and Temporal places the work."""
