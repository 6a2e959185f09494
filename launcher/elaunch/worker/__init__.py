"""All that runs in a rank, and the fork server that starts ranks. Nothing here imports Ray."""
