"""The supervisor: the Ray driver, which is a thin event loop around the pure policy."""
