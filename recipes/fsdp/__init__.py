"""A decoder language model with fully sharded state. Start at either with_*/train.py.

The launcher imports settings.py before it starts anything, so this file imports nothing.
"""
