"""Asks git, on the host, about the repositories that a sandbox works in.

A repository may have come with a download, and commands can write to it. So nothing here lets git
run a program that the repository names.
"""
