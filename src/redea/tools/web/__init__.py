"""Fetches pages for the `web` tool, which `engine.web` puts together."""
