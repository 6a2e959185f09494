"""Anonymous files in memory, which processes share by passing the descriptor."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """From libc, because conda-forge's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), f"memfd:{name}")
    return descriptor
