"""Folders on any fsspec store, with the few operations that checkpoints need."""

from elaunch.checkpoint.storage.folder import Folder, open_folder

__all__ = ["Folder", "open_folder"]
