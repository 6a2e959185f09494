"""The messages and records that elaunch's processes share. Nothing here does I/O."""
