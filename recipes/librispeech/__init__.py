"""Speech recognition with a Conformer-CTC. Start reading at train.py in with_torch or with_jax.

The launcher imports settings.py before it starts anything, so this file imports nothing.
"""
