"""Deciding when to save, tracking which node holds which snapshot, and coordinating uploads."""
