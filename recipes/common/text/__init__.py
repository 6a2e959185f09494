"""Plain text as tokens on disk. Start at `corpus.open_corpus`.

A settings schema may call `files.find_files`, which needs no NumPy.
"""
