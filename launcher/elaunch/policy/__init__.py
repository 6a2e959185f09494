"""The decisions about a run. Nothing in this package does I/O or reads a clock."""
