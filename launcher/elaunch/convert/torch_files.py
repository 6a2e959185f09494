"""Reads what `torch.save` wrote. Tensors are memory-mapped, if the file's format allows that."""

import argparse
import mmap
import os
import pathlib
import pickle
import re
import sys
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from elaunch.convert.libraries import summary
from elaunch.protocol.errors import UsageError

# Training scripts often save their arguments. Building these classes has no side effects.
_HARMLESS: list[Any] = [argparse.Namespace, pathlib.PosixPath]


def read(path: Path, trust: bool) -> Any:
    try:
        loaded = unpickle(path, str(path), trust, mapped=_can_be_mapped(path))
    except RuntimeError as error:
        if "unable to mmap" not in str(error):
            raise
        loaded = _map_shared(path, trust)
    return loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded


def unpickle(file: Path | IO[bytes], name: str, trust: bool, mapped: bool = False) -> Any:
    try:
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(file, map_location="cpu", weights_only=not trust, mmap=mapped)
    except pickle.UnpicklingError as error:
        if trust or "weights_only" not in str(error):
            raise
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise untrusted(name, named[1] if named else "data that weights_only refuses") from None
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"{name} holds an object whose class cannot be imported ({summary(error)}). "
            "Install its package, or add the code that saved it to PYTHONPATH"
        ) from None


def untrusted(name: str, content: str) -> UsageError:
    return UsageError(
        f"{name} holds {content}, and unpickling that could run code. "
        "If you trust the checkpoint's author, add --trust"
    )


def _map_shared(path: Path, trust: bool) -> Any:
    """Linux refuses a private mapping that is larger than its memory, but not a shared one."""
    with zipfile.ZipFile(path) as archive:
        orders = {archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")}
    # torch opens a shared mapping for writing. It writes only to swap bytes, so that is ruled out.
    if orders - {sys.byteorder.encode()} or not os.access(path, os.W_OK):
        raise UsageError(
            f"{path} is larger than this machine's memory, so torch can map it only if it is "
            "writable and has this machine's byte order. Import a writable copy, or use a larger "
            "machine"
        )
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return unpickle(path, str(path), trust, mapped=True)


def _can_be_mapped(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False  # The format of torch before 1.6.
        try:
            members = zipfile.ZipFile(file).infolist()
        except zipfile.BadZipFile:
            raise EOFError("the end of the archive is missing") from None
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise UsageError(
            f"{path} is a TorchScript program. Save its weights first, with "
            "torch.save(torch.jit.load(path).state_dict(), other_path)"
        )
    # torch would map the compressed bytes of an archive that another tool has packed again.
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)
