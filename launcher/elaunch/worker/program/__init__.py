"""Ranks that are programs: a shell script, `--no-python`, or another Python in PYTHON_EXEC.

A program may run any number of Python processes. Each one loads `site/sitecustomize.py`, which
calls `attaching` to install the probe with a private status page. A process that starts to train
claims the rank: it asks the fork server for the rank's real page and channel. It asks over a named
socket, so this works even if a wrapper closes all inherited descriptors.
"""
