"""A checkpoint in a file of memory.

Each rank only copies its share (`copying`). Another process then checksums the copies and lays them
out as a checkpoint's files (`sealing`), which can be loaded or stored like any other (`image`).
"""
