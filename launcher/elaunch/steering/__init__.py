"""Listing runs, and steering one from outside: the commands' side."""
