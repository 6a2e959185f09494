"""The supervisor: a thin loop on Ray around a pure policy."""
