"""The checkpoint engine: trees of arrays, streamed to storage. It knows nothing of Ray or jobs."""
