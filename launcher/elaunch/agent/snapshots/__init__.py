"""A node's snapshots. They belong to its agent, so they outlive the ranks.

`keeper` serves the ranks by the rules of `shelf`. `stock` finds the shelf its memory (`slot`)
within the `budget`, and `uploads` has a process, the `scribe`, write snapshots to the store.
With several nodes, each keeps `copies` for another, and its `relay` fetches what its ranks lack.
"""
