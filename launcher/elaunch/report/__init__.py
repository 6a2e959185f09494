"""Presents a run's journal and logs to people. Nothing here writes to a run."""
