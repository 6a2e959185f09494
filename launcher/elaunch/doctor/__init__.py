"""Checks on whether this node can run a job, each with the fix for what it finds."""
