"""Click prediction with DLRM. Start reading at train.py.

The launcher imports settings.py before it starts anything, so this file imports nothing.
"""
