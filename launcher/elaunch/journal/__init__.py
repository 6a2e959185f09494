"""The journal of a run: its files, their mirror in storage, and the status folded from them."""
