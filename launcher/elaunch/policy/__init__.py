"""Decides what happens in a run. Nothing in this package does I/O or reads a clock.

Start with `states`, and then read `run`.
"""
