"""The recipe in PyTorch, under FSDP2."""
