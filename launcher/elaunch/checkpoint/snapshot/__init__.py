"""A checkpoint in a file of memory.

Each rank only copies its share (`copying`). Another process then checksums the copies and lays them
out as a checkpoint's files (`sealing`), which can be read like any other (`image`). The nodes'
parts of the manifest (`catalog`) are put together to restore (`gathering`) or store it (`storing`).
"""
