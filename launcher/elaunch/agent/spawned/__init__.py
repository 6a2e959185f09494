"""The agent's side of the ranks that its workers start themselves. See `worker/spawned/`."""
