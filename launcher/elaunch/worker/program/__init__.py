"""Ranks that are programs: a shell script, `--no-python`, or another Python in PYTHON_EXEC.

A program may run any number of Pythons. Each loads `site/sitecustomize.py`, and so `attaching`,
which installs the probe on a private page. One that starts to train asks the fork server
(`tracking`) for the rank's page and channel. It asks over a socket, so a wrapper in between may
close every descriptor.
"""
