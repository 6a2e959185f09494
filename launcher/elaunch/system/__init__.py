"""The operating system and the hardware of one node."""
