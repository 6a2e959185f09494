"""Warm starts: ranks are forked from a template process that has made their heavy imports.

The template imports only what a cold rank would, in the same order and with the same environment:
first what the script begins with (`opening`), then what its ranks were seen to import (`witness`).
"""
