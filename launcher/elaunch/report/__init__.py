"""What a run's journal says. Nothing here writes to a run."""
