"""A node's snapshots. They belong to its agent, so they outlive the ranks.

`keeper` serves the ranks by the rules of `shelf`. `stock` finds the shelf its memory (`slot`)
within the `budget`, and `scribe` is the process that turns a snapshot into a stored checkpoint.
With several nodes, each keeps `copies` for another, and its `relay` fetches what its ranks lack.
"""
