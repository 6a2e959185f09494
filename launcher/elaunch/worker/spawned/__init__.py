"""Ranks that a worker starts itself, as with `mp.spawn`, a nested torchrun or `mpirun`.

A forked child inherits the worker's probe. Any other Python gets one from `sitecustomize` when it
imports a framework. A process connects to the agent for a status page and a log of its own when it
joins a process group, or at its start if its launcher has numbered it. No other process connects,
so a loader's workers and other helpers are never ranks.
"""
